"""Each mapping's commands against its specification: by simulation, and by proof."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from accc.runtime.ila import language as ila
from accc.runtime.ila.machine import Machine
from accc.runtime.offload import vta
from accc.runtime.offload.flexasr import layout
from accc.runtime.offload.hlscnn import BASE, KERNEL
from accc.targets import load_target
from accc.targets.offload.accelerators import load
from accc.targets.offload.flexasr.common import spelled
from accc.targets.offload.mapping import Layer, Placement
from accc.tools.verify import COUNTEREXAMPLE, PROVED, UNKNOWN, Claim, verify

INT8 = "int8*0.05", "int8*0.01", "int32*0.0005", "int8*0.9"
TINY_VTA = {"input_buffer": 160, "weight_buffer": 768, "accumulator_buffer": 704}
TINY_FLEXASR = {"global_buffer": "6KiB", "pe_weight_buffer": "1KiB"}
TINY_HLSCNN = {"weight_scratchpad": 448, "output_scratchpad": "1KiB"}
WIDE = {"weights": "fixed16.13", "activations": "fixed8.3:half_even:wrap"}


def accelerator(name, settings=None):
    return load(load_target(name, settings))[name]


def linear(m, n, k, numbers, relu=False):
    return Layer("linear", ((m, k), (n, k), (n,)), {"relu": relu}, numbers)


def conv(x, w, strides, pads, activations="fixed16.7", weights="fixed8.6"):
    options = {"strides": strides, "pads": pads}
    return Layer("conv2d", (x, w), options, (activations, weights, activations))


def lstm(t, b, i, h):
    shapes = (t, b, i), (4, h, i), (4, h, h), (4, h), (b, h), (b, h)
    return Layer("lstm", shapes, {}, spelled(3, 0, 1, 2, 3, 3, 3))


def pool(function, rows, columns, rounds):
    options = {"function": function, "rounds": rounds}
    return Layer("pool_rows", ((rows, columns),), options, spelled(-3, -3))


CASES = [
    ("vta", {}, linear(300, 48, 144, INT8, relu=True)),
    ("vta", {}, linear(1, 16, 16400, INT8)),
    ("vta", TINY_VTA, linear(13, 80, 112, INT8)),
    ("vta", TINY_VTA, linear(3, 176, 16, INT8)),
    ("vta", TINY_VTA, linear(40, 16, 32, INT8, relu=True)),
    ("flexasr", {}, linear(19, 128, 48, spelled(12, -4, 6, 5), relu=True)),
    ("flexasr", TINY_FLEXASR, linear(53, 192, 32, spelled(3, 1, 2, 4))),
    ("flexasr", TINY_FLEXASR, linear(16, 384, 16, spelled(3, 1, 2, 4))),
    ("flexasr", {"global_buffer": "2KiB"}, lstm(18, 1, 32, 64)),
    ("flexasr", {}, lstm(2, 2, 16, 128)),
    ("flexasr", TINY_FLEXASR, pool("max", 200, 48, 3)),
    ("flexasr", TINY_FLEXASR, pool("mean", 192, 48, 6)),
    (
        "flexasr",
        TINY_FLEXASR,
        Layer("layer_norm", ((70, 96), (96,), (96,)), {"epsilon": "0"}, spelled(9, 3, 2, 5)),
    ),
    ("flexasr", {}, Layer("attention", ((2, 48), (37, 48)), {}, spelled(0, 2, 3))),
    ("hlscnn", {}, conv((2, 11, 9, 7), (9, 11, 3, 2), (2, 1), (1, 0, 2, 1))),
    ("hlscnn", {}, conv((1, 1, 1, 2100), (2, 1, 1, 3), (1, 2), (0, 1, 0, 1))),
    ("hlscnn", {}, conv((1, 2, 2, 1), (300, 2, 1, 1), (1, 1), (0, 0, 0, 0))),
    ("hlscnn", TINY_HLSCNN, conv((1, 17, 11, 12), (5, 17, 3, 3), (1, 3), (1, 1, 1, 1))),
    (
        "hlscnn",
        WIDE,
        conv((1, 9, 5, 5), (3, 9, 2, 2), (1, 1), (0, 0, 0, 0), "fixed8.3", "fixed16.13"),
    ),
]


@pytest.mark.parametrize(("name", "settings", "layer"), CASES)
def test_tiled_routines_meet_their_specification_and_their_menu(name, settings, layer):
    found = accelerator(name, settings)
    claim = Claim.of(found, layer)
    operands = claim.random_operands(4)
    actual, expected = claim.simulate(operands, fast=True)
    assert np.array_equal(actual, expected)
    assert len(np.unique(expected)) > 4
    claim.emitted.run(machine := Machine(claim.model))
    counted = machine.counters + claim.emitted.transfers(claim.model)
    menu = [x.traffic for x in found.mapping(layer.operation).pareto_set(layer) if not x.resident]
    assert counted["dram_read_bytes"] + counted["dram_write_bytes"] == min(menu)


def test_resident_tensors_are_fetched_and_spilled():
    layer = linear(21, 192, 32, spelled(3, 1, 2, 4))
    placement = Placement(0, 0, (6400, -1, -1, 256), (0, 3))
    claim = Claim.of(accelerator("flexasr", {"pe_weight_buffer": 512}), layer, placement)
    assert np.array_equal(*claim.simulate(claim.random_operands(2), fast=True))


def test_vta_passes_a_token_wherever_the_queue_changes():
    tokens, last = Counter(), 1
    for action in Claim.of(accelerator("vta", TINY_VTA), CASES[2][2]).emitted.actions:
        if isinstance(action, ila.Command):
            word = dict(action.fields)["word"]
            f = {name: word >> low & (1 << n) - 1 for name, (low, n) in vta.FIELDS.items()}
            loads = f["opcode"] == vta.LOAD and f["type"] in (vta.INP, vta.WGT)
            queue = 0 if loads else 2 if f["opcode"] == vta.STORE else 1
            assert not tokens or (f["pop_prev"], f["pop_next"]) == (last < queue, last > queue)
            tokens[queue - 1, queue] -= f["pop_prev"]
            tokens[queue + 1, queue] -= f["pop_next"]
            assert min(tokens.values()) == 0
            tokens[queue, queue - 1] += f["push_prev"]
            tokens[queue, queue + 1] += f["push_next"]
            last = queue
    assert not +tokens


def example(name, operation, number=0):
    found = accelerator(name)
    return Claim.of(found, found.mapping(operation).examples()[number])


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("vta", "linear"),
        ("hlscnn", "conv2d"),
        pytest.param("flexasr", "pool_rows", marks=pytest.mark.slow),
    ],
)
def test_a_mapping_is_proved_with_nothing_abstracted(name, operation):
    verdict = verify(example(name, operation), 120)
    assert (verdict.status, verdict.abstracted) == (PROVED, [])


@pytest.mark.parametrize("operation", ["linear", "layer_norm", "attention"])
def test_a_proof_names_what_it_abstracted(operation):
    verdict = verify(example("flexasr", operation), 120)
    assert verdict.status == PROVED
    assert "integer" in verdict.abstracted


def with_commands(claim, change):
    actions = [
        ila.Command(tuple(change(dict(x.fields)).items())) if isinstance(x, ila.Command) else x
        for x in claim.emitted.actions
    ]
    assert actions != list(claim.emitted.actions)
    return replace(claim, emitted=replace(claim.emitted, actions=tuple(actions)))


def saturates_early(command):
    word = command["word"]
    return {"word": word - (1 << 112) if word & 7 == vta.ALU and word >> 112 == 127 else word}


def flipped(address, bits):
    return lambda x: x | {"data": x["data"] ^ bits} if x["address"] == address else x


@pytest.mark.parametrize(
    ("name", "operation", "bug"),
    [
        ("vta", "linear", saturates_early),
        ("hlscnn", "conv2d", flipped(BASE + 4 * KERNEL, 3 << 16 << 96)),  # a column stride of 2
        ("flexasr", "linear", flipped(layout.partition(2) + layout.MANAGERS[0].offset, 1 << 16)),
        ("flexasr", "pool_rows", flipped(layout.GLOBAL_BUFFER + layout.REDUCE.offset, 1 << 8)),
    ],
)
def test_a_planted_bug_yields_a_counterexample(name, operation, bug):
    claim = with_commands(example(name, operation), bug)
    verdict = verify(claim, 120)
    assert verdict.status == COUNTEREXAMPLE
    found = verdict.counterexample
    actual, expected = claim.simulate([np.array([x]) for x in found["operands"]])
    assert actual[0, *found["index"]] == found["actual"] != expected[0, *found["index"]]


def test_z3_finds_a_bug_that_random_data_misses():
    claim = example("hlscnn", "conv2d", 1)
    x, result = claim.emitted.operands[0], claim.emitted.result
    first, y = (replace(tile, shape=(1,), strides=(0,)) for tile in (x, result))
    rare = ila.Write(y, ila.apply("select", first.eq(12345), y + 1, y))
    emitted = replace(claim.emitted, actions=(*claim.emitted.actions, rare))
    verdict = verify(replace(claim, emitted=emitted), 120)
    assert (verdict.status, verdict.reason[:11]) == (COUNTEREXAMPLE, "found by Z3")
    assert np.ravel(verdict.counterexample["operands"][0])[0] == 12345


@pytest.mark.slow
def test_relying_on_a_cleared_accumulator_is_found():
    def no_reset(command):
        resets = command["word"] & 7 == vta.GEMM and command["word"] >> 7 & 1
        return {"word": command["word"] & ~(0x3FFF << 35) if resets else command["word"]}

    layer = linear(1, 16, 16, ("int8*1", "int8*1", "int32*1", "int8*1"))
    verdict = verify(with_commands(Claim.of(accelerator("vta"), layer), no_reset), 120)
    assert verdict.status == COUNTEREXAMPLE
    assert "earlier layers" in verdict.reason


@pytest.mark.slow
def test_a_proof_that_runs_out_of_time_is_unknown():
    verdict = verify(example("flexasr", "pool_rows"), 1e-6)
    assert verdict.status == UNKNOWN
