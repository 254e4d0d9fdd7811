"""What the recordings leave out, against plain loops that follow each design's description."""

from itertools import product

import numpy as np
import pytest

from accc.runtime.errors import SimulationError
from accc.runtime.ila import language as ila
from accc.runtime.ila.datapath import ANSWER, dense, narrow, shift_right
from accc.runtime.ila.machine import Machine
from accc.runtime.numbers import OVERFLOWS, ROUNDINGS, AdaptivFloat, Fixed
from accc.runtime.numbers import narrow as narrow_array
from accc.runtime.numbers import shift_right as shift_array
from accc.runtime.offload import hlscnn, vta
from accc.runtime.offload.flexasr import flexasr, layout


def poke(machine, address, data=0):
    machine.issue({"mode": "W", "address": address, "data": data})


def packed(fields, **values):
    return sum(int(value) << fields[name][0] for name, value in values.items())


@pytest.mark.parametrize(("rounding", "overflow"), [*zip(ROUNDINGS, OVERFLOWS * 2, strict=False)])
def test_the_language_rounds_as_the_number_library_does(rounding, overflow):
    machine = Machine(ila.Ila("toy", (ila.Memory("m", 4096),), ()))
    x, values = dense("m", "int32", 0, 600), np.arange(-300, 300)
    machine.view(x)[:] = values
    machine.perform(ila.Write(x, narrow(shift_right(x, 2, rounding), 6, overflow)))
    expected = narrow_array(shift_array(values, 2, rounding), 6, overflow)
    assert np.array_equal(machine.view(x)[0], expected)


def vta_loops(fields, uops, acc, inp, wgt):
    steps = product(range(fields["iter_out"]), range(fields["iter_in"]), uops)
    for outer, inner, uop in steps:
        dst, src, w = (
            base + outer * fields.get(f"{name}_out", 0) + inner * fields.get(f"{name}_in", 0)
            for name, base in zip(("dst", "src", "wgt"), uop, strict=True)
        )
        if fields["opcode"] == vta.GEMM:
            acc[dst] = 0 if fields["reset"] else acc[dst] + wgt[w].astype(np.int32) @ inp[src]
            continue
        x = acc[dst]
        y = np.full(16, fields["imm"], np.uint16).view(np.int16) if fields["use_imm"] else acc[src]
        y = y.astype(np.int32)
        shifted = np.where(y < 0, x << (-y & 31), x >> (y & 31))
        acc[dst] = (np.minimum(x, y), np.maximum(x, y), x + y, shifted, x * y)[fields["op"]]


def test_vta_steps_that_collide_keep_their_order():
    random, machine = np.random.default_rng(0), Machine(vta.vta())
    tiles = dense("acc", "int32", 0, 64, 16), dense("inp", "int8", 0, 64, 16)
    state = [machine.view(tile)[0] for tile in (*tiles, dense("wgt", "int8", 0, 64, 16, 16))]
    for _ in range(150):
        for memory in state:
            memory[...] = random.integers(-100, 100, memory.shape)
        uops = random.integers(0, random.choice([1, 3, 16]), (random.integers(4), 3)).tolist()
        words = np.array([d | s << 11 | w << 22 for d, s, w in uops], np.uint32)
        machine.registers["uop"][8 : 8 + words.nbytes] = words.view(np.uint8)
        gemm = bool(random.integers(2))
        names = [f"{x}_{loop}" for x in ("dst", "src", "wgt")[: 2 + gemm] for loop in ("out", "in")]
        fields = {name: int(random.choice([0, 1, 4, 8])) for name in names}
        fields |= {"iter_out": int(random.integers(4)), "iter_in": int(random.integers(1, 4))}
        fields |= {"opcode": vta.GEMM if gemm else vta.ALU, "reset": random.random() < 0.2}
        if not gemm:
            fields |= {"op": random.integers(5), "use_imm": random.integers(2)}
            fields["imm"] = int(random.integers(-9, 9)) & 0xFFFF
        expected = [memory.copy() for memory in state]
        vta_loops(fields, uops, *expected)
        machine.issue({"word": packed(vta.FIELDS, uop_begin=2, uop_end=2 + len(uops), **fields)})
        assert np.array_equal(state[0], expected[0]), fields


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"opcode": 5}, "0 instructions of vta decode"),
        ({"type": vta.INP, "sram": 2047, "y_size": 1, "x_size": 2}, "inp bytes 32752 to 32784"),
        (
            {"opcode": vta.STORE, "type": vta.OUT, "y_size": 1, "x_size": 1, "x_pad0": 1},
            "cannot pad",
        ),
    ],
)
def test_vta_refuses_what_it_cannot_do(fields, message):
    with pytest.raises(SimulationError, match=message):
        Machine(vta.vta()).issue({"word": packed(vta.FIELDS, **fields)})


def test_vta_stores_overlapping_rows_in_order():
    machine = Machine(vta.vta())
    machine.view(dense("acc", "int32", 0, 6, 16))[0] = np.arange(6)[:, None]
    sizes = {"y_size": 2, "x_size": 3, "x_stride": 1}
    machine.issue({"word": packed(vta.FIELDS, opcode=vta.STORE, type=vta.OUT, **sizes)})
    assert machine.view(dense("dram", "int8", 0, 4, 16))[0, :, 0].tolist() == [0, 3, 4, 5]


def test_control_cannot_differ_between_samples():
    machine = Machine(vta.vta(), lanes=2)
    machine.view(dense("dram", "uint8", 0, 1))[1] = 1
    with pytest.raises(SimulationError, match="uop would differ between samples"):
        machine.issue({"word": packed(vta.FIELDS, type=vta.UOP, y_size=1, x_size=1)})


def hlscnn_loops(numerics, x, w, out, strides, flags):
    """x is [block, row, column, 8], w [filter, block, row, column, 8] and out [f, r, c, 8]."""
    acts, sums = numerics.activations, numerics.accumulator
    lane, taps = (len(w) - 1) % 8, w.shape[2:4]
    for f, block, row, column, i, j in np.ndindex(len(w), *x.shape[:3], *taps):
        p, q = row - i + taps[0] // 2, column - j + taps[1] // 2
        inside = 0 <= p < x.shape[1] and 0 <= q < x.shape[2]
        if (row - i) % strides[0] or (column - j) % strides[1] or not inside:
            continue
        exact = x[block, row, column].astype(np.int64) @ w[f, block, i, j]
        partial = sums.convert(exact, acts.fraction + numerics.weights.fraction)
        total = int(acts.convert(partial, sums.fraction))
        if (block, i, j) != (0, 0, 0) or flags["accumulate"]:
            total += int(out[f, p, q, lane])
        fraction = acts.fraction
        if (block + 1, i + 1, j + 1) == w.shape[1:4] and (flags["use_bias"] or flags["relu"]):
            bias = (flags["bias"] ^ 0x8000) - 0x8000
            total = sums.convert((total << 14 - fraction) + bias * flags["use_bias"], 14)
            total, fraction = max(total, 0) if flags["relu"] else total, sums.fraction
        out[f, p, q] = 0
        out[f, p, q, lane] = acts.convert(total, fraction)


@pytest.mark.parametrize("seed", range(8))
def test_hlscnn_against_its_loop_nest(seed):
    random = np.random.default_rng(seed)
    modes = [(random.choice(ROUNDINGS), random.choice(OVERFLOWS)) for _ in range(2)]
    weights, sums = (
        (Fixed(8, 6), Fixed(32, 16)) if seed % 2 else (Fixed(16, 14), Fixed(24, 14, *modes[1]))
    )
    numerics = hlscnn.Numerics(weights, Fixed(16, 7, *modes[0]), sums)
    machine, (filters, blocks) = Machine(hlscnn.hlscnn(numerics)), random.integers(1, 3, 2).tolist()
    (rows, columns), taps, strides = (
        random.integers(*r, 2).tolist() for r in ((3, 6), (1, 4), (1, 3))
    )
    tiles = (
        dense("soc", "int16", 4096, blocks, rows, columns, 8),
        dense("soc", numerics.weight_format, 0, filters, blocks, *taps, 8),
        dense("outputs", "int16", 0, filters, rows, columns, 8),
    )
    x, w, out = (machine.view(tile)[0] for tile in tiles)
    for array, bits in ((x, 12 + seed % 4), (w, weights.bits - 1), (out, 10)):
        array[...] = random.integers(-1 << bits, 1 << bits, array.shape)
    flags = dict(
        zip(("use_bias", "relu", "accumulate"), random.integers(0, 2, 3).tolist(), strict=True)
    )
    flags["bias"] = int(random.integers(1 << 16))
    hlscnn_loops(numerics, x, w, expected := out.copy(), strides, flags)
    registers = {
        hlscnn.LENGTH: -(-w.nbytes // 16),
        hlscnn.INPUT_BASE: 4096,
        hlscnn.INPUT_SIZE: columns | rows << 10 | 8 * blocks - 3 << 20,
        hlscnn.KERNEL: taps[1] | taps[0] << 8 | strides[1] << 16 | strides[0] << 19,
        hlscnn.CHANNEL: packed(hlscnn.CHANNEL_FIELDS, filters=filters, **flags),
    }
    for number, value in registers.items():
        poke(machine, 4 * number, value << 8 * (4 * number % 16))
    poke(machine, 0x4000)
    poke(machine, 4 * hlscnn.START)
    assert np.array_equal(out, expected)
    machine.issue({"mode": "R", "address": 0x32024010, "data": 0})
    assert machine.view(ANSWER).tobytes() == expected[0, 0, 1].tobytes()


class Chip:
    """FlexASR with random memories, set up as a 32 by 64 linear layer from region 0 to region 1."""

    def __init__(self, fast=False, program=(0x30, 0x40), **core):
        self.machine, random = Machine(flexasr(), fast=fast), np.random.default_rng(0)
        for name in ("large", "small", "weights", "inputs"):
            data = self.machine.data[name]
            data[...] = np.resize(random.integers(0, 256, 4099, np.uint8), data.shape)
        self.set(layout.LARGE_REGIONS, vectors0=2, vectors1=4, base1=256)
        self.set(layout.SMALL_REGIONS, base1=8)
        for pe in range(4):
            self.set(layout.CORE, pe, valid=1, use_bias=1, managers=1, outputs=1, **core)
            self.set(layout.MANAGERS[0], pe, b_weight=1, b_bias=2, b_input=2, inputs=2, base_bias=9)
            self.set(
                layout.ACTIVATION, pe, valid=1, b=4, length=len(program), outputs=1, output_base=pe
            )
            self.set(layout.PROGRAM[0], pe, all=int.from_bytes(bytes(program), "little"))

    def set(self, register, pe=None, **fields):
        poke(self.machine, layout.partition(pe) + register.offset, register.pack(**fields))

    def start(self, unit=layout.CONTROL, **fields):
        self.set(unit, **{"valid": 1, "region2": 1, "vectors1": 2, "vectors2": 4, **fields})
        poke(self.machine, layout.start_address(unit))
        self.machine.issue({"mode": "Q", "address": 0, "data": 0})
        return self

    def rows(self, base, vectors):
        """[timestep, vector, lane] of a region's first block."""
        return self.machine.view(dense("large", "uint8", base * 16, vectors, 16, 16))[0].swapaxes(
            0, 1
        )


def test_flexasr_interleaves_the_two_directions():
    plain = Chip().start(steps1=5).rows(256, 4)[:5]
    both = Chip().start(mode=1, steps1=5).start(mode=2, steps1=5).rows(256, 4)
    assert np.array_equal(both[0:10:2], plain)
    assert np.array_equal(both[1:10:2], plain)


def test_flexasr_decodes_from_the_small_buffer():
    chip = Chip()
    small = chip.machine.view(dense("small", "uint8", 0, 12, 16))[0]
    small[:2] = chip.rows(0, 2)[0]
    chip.start(mode=3, steps1=1)
    assert np.array_equal(small[8:], Chip().start(steps1=1).rows(256, 4)[0])


def test_flexasr_looks_clustered_weights_up():
    clustered, plain = Chip(cluster=1), Chip()
    table = np.random.default_rng(1).integers(0, 256, 16, np.uint8)
    for pe in range(4):
        clustered.set(layout.CLUSTERS[0], pe, all=int.from_bytes(table.tobytes(), "little"))
        indices = clustered.machine.view(dense("weights", "uint8", pe << 20, 256))[0]
        weights = table[np.stack([indices & 15, indices >> 4], 1).ravel()]
        plain.machine.view(dense("weights", "uint8", pe << 20, 512))[0] = weights
    assert np.array_equal(*(chip.start(steps1=2).rows(256, 4) for chip in (clustered, plain)))


def test_flexasr_copies_rectifies_and_complements():
    """relu(x) + (1 - x) is at least 1, and exactly that where x is not negative."""
    codes = Chip().start(steps1=3).rows(256, 4)[:3]
    chip = Chip(program=(0x30, 0x74, 0xC0, 0xD4, 0x00, 0x81, 0x40)).start(steps1=3)
    x, y = (AdaptivFloat.from_register(4).decode(c) for c in (codes, chip.rows(256, 4)[:3]))
    assert (y[x > 0] == 1).all()
    assert np.allclose(y[(x < 0) & (x > -2)], 1 - x[(x < 0) & (x > -2)], rtol=0.07)


def test_flexasr_pads_with_zeros():
    before, after = Chip().rows(0, 2), Chip().start(layout.ZERO_PAD, steps1=3, steps2=7).rows(0, 2)
    before[3:7] = 0
    assert np.array_equal(before, after)


@pytest.mark.parametrize(
    "fields", [{"steps1": 32}, {"steps1": 7}, {"steps1": 3, "region2": 0}, {"steps1": 3, "rnn": 1}]
)
def test_timesteps_side_by_side_leave_the_same_state(fields):
    fast, slow = (Chip(fast, (0x30, 0xC0, 0x40)).start(**fields).machine for fast in (True, False))
    for name, data in slow.data.items():
        assert np.array_equal(fast.data[name], data), name


def test_flexasr_reads_back_only_the_fields_of_a_register():
    machine, address = Machine(flexasr()), layout.partition(2) + layout.CORE.offset
    for written, expected in ((None, 0x010100000000), ((1 << 128) - 1, 0xFF0F01010101)):
        if written:
            poke(machine, address, written)
        machine.issue({"mode": "R", "address": address, "data": 0})
        assert int.from_bytes(machine.view(ANSWER).tobytes(), "little") == expected


def test_flexasr_folds_and_ignores_addresses_as_its_decoders_do():
    machine = Machine(flexasr())
    poke(machine, 0x35601010, 7)
    poke(machine, 0x35400060, 9)
    machine.issue({"mode": "R", "address": 0x35600010, "data": 0})
    assert machine.view(ANSWER)[0, 0] == 7


def test_what_would_hang_flexasr_is_an_error():
    with pytest.raises(SimulationError, match="waits on an empty queue"):
        Chip(program=(0x30, 0x34, 0x40)).start(steps1=1)
    with pytest.raises(SimulationError, match="no interrupt comes"):
        Chip().start(valid=0)
