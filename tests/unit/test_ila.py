"""The ILA framework: the simulator's rules, and a proof from the same definition."""

import json
from dataclasses import replace

import numpy as np
import pytest
import z3

from accc.runtime.errors import SimulationError
from accc.runtime.ila import language as ila
from accc.runtime.ila.symbolic import SymbolicState
from accc.runtime.npu.model import npu
from accc.runtime.npu.program import Descriptor
from accc.runtime.npu.simulator import Simulator
from accc.runtime.scalar import Body, Step

MODEL = npu(scratchpad_bytes=64, dram_bytes=32)


def port(name, format, address, shape, strides, **window):
    fields = {"format": format, "address": address, "shape": shape, "strides": strides, **window}
    return {f"{name}.{key}": value for key, value in fields.items()}


def run(model, *commands):
    simulator = Simulator(model, [Descriptor(command, []) for command in commands])
    return simulator, lambda: simulator.execute(np.arange(len(commands)))


def load(source=0, target=0, count=8):
    return {
        "op": "load",
        **port("out", "uint8", target, [count], [1]),
        **port("in0", "uint8", source, [count], [1]),
    }


# out[k, p] += sum over r of x[p + r - 1] * w[k, r], with x of 3 int8 at 0, w of 2x3 at 4.
MAC = {
    "op": "mac",
    "axes": [2],
    **port("out", "int32", 16, [2, 3, 1], [12, 4, 0]),
    **port("in0", "int8", 0, [3], [1], before=[1], after=[1], fill="0"),
    "in0.extents": [1, 3, 3],
    "in0.origin": [0],
    "in0.steps": [[0], [1], [1]],
    **port("in1", "int8", 4, [2, 3], [3, 1], before=[0, 0], after=[0, 0], fill="0"),
    "in1.extents": [2, 1, 3],
    "in1.origin": [0, 0],
    "in1.steps": [[1, 0], [0, 0], [0, 1]],
}


def prove_mac(model):
    """Z3's verdict on whether any contents of memory make `mac` differ from a convolution."""
    before, after = SymbolicState(model), SymbolicState(model)
    after.execute(MAC)

    def small(address):
        return z3.SignExt(24, before.byte("scratchpad", address))

    def wide(state, address):
        return z3.Concat(*(state.byte("scratchpad", address + i) for i in (3, 2, 1, 0)))

    claims = [
        after.byte("scratchpad", at) == before.byte("scratchpad", at)
        for at in (*range(16), *range(40, 64))
    ]
    for k, p in np.ndindex(2, 3):
        at = 16 + 12 * k + 4 * p
        taps = [small(p + r - 1) * small(4 + 3 * k + r) for r in range(3) if 0 <= p + r - 1 < 3]
        claims.append(wide(after, at) == wide(before, at) + sum(taps))
    solver = z3.Solver()
    solver.add(z3.Not(z3.And(claims)))
    return solver.check()


def test_z3_proves_the_integer_mac_for_all_data():
    assert prove_mac(MODEL) == z3.unsat


def test_z3_finds_a_planted_bug():
    def subtracting(instruction):
        (write,) = instruction.updates
        return replace(
            instruction, updates=(replace(write, value=replace(write.value, function="sub")),)
        )

    instructions = tuple(subtracting(i) if i.name == "mac" else i for i in MODEL.instructions)
    assert prove_mac(replace(MODEL, instructions=instructions)) == z3.sat


def vector(function):
    windows = {
        "before": [0],
        "after": [0],
        "fill": "0",
        "extents": [8],
        "origin": [0],
        "steps": [[1]],
    }
    result = "bool" if function in ("eq", "lt", "le") else "int8"
    body = Body(("int8", "int8"), (Step(function, result, (0, 1)),)).cast_to("int16")
    return {
        "op": "vector",
        "program": body.to_json(),
        **port("out", "int16", 32, [8], [2]),
        **port("in0", "int8", 0, [8], [1], **windows),
        **port("in1", "int8", 8, [8], [1], **windows),
    }


@pytest.mark.parametrize(
    "command", [MAC, *map(vector, ["add", "sub", "mul", "div", "min", "max", "xor", "lt", "le"])]
)
def test_both_evaluators_agree(command):
    memory = np.random.default_rng(1).integers(0, 256, 64, np.uint8)
    simulator, execute = run(MODEL, command)
    scratchpad = simulator.memories["scratchpad"].dense("uint8", [64])
    scratchpad.poke(0, memory)
    execute()
    before, after = SymbolicState(MODEL), SymbolicState(MODEL)
    after.execute(command)
    known = [(before.byte("scratchpad", i), z3.BitVecVal(int(x), 8)) for i, x in enumerate(memory)]
    proved = [z3.simplify(z3.substitute(after.byte("scratchpad", i), known)) for i in range(64)]
    assert [x.as_long() for x in proved] == scratchpad.peek(0)[0].tolist()


def test_traffic_is_counted():
    simulator, execute = run(MODEL, load(count=8), load(8, 8, 3))
    simulator.memories["dram"].dense("uint8", [32]).poke(0, np.arange(32))
    execute()
    assert simulator.take_counters()["dram_bytes"] == 11


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (load(source=25), "a read of dram bytes 25 to 33 is out of range"),
        (load(target=57), "a write of scratchpad bytes 57 to 65 is out of range"),
        (load(target=-1), "out of range"),
        (load(source=9), "never written"),
        (MAC, "never written"),
        (MAC | {"in0.origin": [1]}, "a window reaches 1 to 5 on an axis of 5"),
        (load() | {"out.format": "int8"}, "cannot write uint8"),
        ({"op": "halt"}, "0 instructions of npu decode"),
    ],
)
def test_breaking_a_rule_is_an_error(command, message):
    simulator, execute = run(MODEL, command)
    simulator.memories["dram"].dense("uint8", [16]).poke(0, np.arange(16))
    with pytest.raises(SimulationError, match=message):
        execute()


def test_an_ila_is_stored_as_data():
    assert ila.from_json(json.loads(json.dumps(ila.to_json(MODEL)))) == MODEL


def test_an_opaque_function_is_a_table_in_simulation_and_unknown_in_proofs():
    cell = ila.Tile("m", "int8", 0, (1,), (1,))
    halve = ila.OpaqueFunction("halve", "int8", tuple(i // 2 for i in range(256)))
    instruction = ila.Instruction("halve", True, (ila.Write(cell, ila.Opaque("halve", cell)),))
    model = ila.Ila("toy", (ila.Memory("m", 1),), (instruction,), (halve,))
    simulator, execute = run(model, {})
    memory = simulator.memories["m"].dense("int8", [1])
    memory.poke(0, np.array([10]))
    execute()
    assert memory.peek(0).item() == 5
    state = SymbolicState(model)
    state.execute({})
    assert state.byte("m", 0).decl().name() == "halve"
