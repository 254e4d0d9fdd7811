"""Writes the ILA program of a function: the model, the commands, and the plan that joins them."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue

from accc.backends.emitted import Emitted
from accc.backends.npu import watching
from accc.backends.npu.addresses import address_ranges, scratchpad_map
from accc.backends.npu.estimates import Usage, estimate, roofline
from accc.backends.npu.nests import Machine, nest_commands, partials_bytes
from accc.backends.npu.stream import Commands, StreamBuilder
from accc.backends.storage import Arena
from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of, format_of, shape_of
from accc.dialects.weights import Weights
from accc.runtime.artifact import PLAN
from accc.runtime.errors import Error
from accc.runtime.ila import language
from accc.runtime.npu import model as npu
from accc.runtime.npu.program import DESCRIPTORS, ILA, STREAM
from accc.targets import Target
from accc.targets.npu.bands import band
from accc.targets.npu.settings import NpuSettings, array_shape


def emit(module: ModuleOp, target: Target[NpuSettings], weights: Weights) -> Emitted:
    block = program.main_block(module)
    scratch = {op: partials_bytes(op) for op in block.ops if isinstance(op, lt.NestOp)}
    arena, stream, emitted = Arena(block, 64, dict(scratch.items())), StreamBuilder(), Emitted()
    memories, usages = address_ranges(module, target.settings), dict[Operation, Usage]()
    machine = Machine(arena, memories, array_shape(target.settings.array), stream)

    def tensor(value: SSAValue) -> dict[str, Any]:
        if accel.resident_address(value) is not None or accel.is_band(value):
            raise Error("the host cannot reach a tensor on chip; accel.spill it first")
        return {
            "address": arena.address(value),
            "shape": shape_of(value),
            "format": format_of(value),
        }

    steps: list[dict[str, Any]] = []
    numbers: dict[Operation, int] = {}
    for op in block.ops:
        if isinstance(op, nn.WeightOp | nn.ReshapeOp | ReturnOp):
            continue
        if not isinstance(op, accel.MoveOp):
            numbers[op] = len(numbers)
        if any(map(accel.is_band, op.results)):
            band(op.results[0])  # which makes sure that a consumer will run it
            continue
        step: dict[str, Any] = {"name": next(iter(program.node_names(op)), op.name)}
        if isinstance(op, nn.TensorOp):
            operands = [tensor(x) for x in op.operands]
            step |= {
                "host": op.to_host().to_json(),
                "operands": operands,
                "result": tensor(op.result),
            }
            emitted.layers[op] = {"dram_bytes": 0}
        else:
            commands, shares = _commands(op, machine)
            step["start"] = stream.length
            stream.append(commands)
            step["end"] = stream.length
            for layer, share in shares.items():
                usages.setdefault(layer, Usage()).add(share)
            if isinstance(op, lt.NestOp):
                base = memories[accel.SCRATCHPAD].start
                step["bands"] = watching.bands_of(op, commands, base, numbers)
        if op in numbers:
            step |= {"layer": numbers[op], "stored": watching.stored(op.results[0], arena)}
        steps.append(step)

    constants = [op for op in block.ops if isinstance(op, nn.WeightOp)]
    plan = {
        "memory": npu.DRAM,
        "weights": {op.handle.data: tensor(op.result) for op in constants},
        "inputs": [tensor(x) for x in block.args],
        "outputs": [tensor(x) for x in program.returned(block)],
        "steps": steps,
    }
    words, on_chip = io.BytesIO(), max(memory.stop for memory in memories.values())
    np.save(words, stream.stream(), allow_pickle=False)
    emitted.files = {
        ILA: json.dumps(language.to_json(npu.npu(on_chip, arena.size))),
        DESCRIPTORS: stream.descriptors(),
        STREAM: words.getvalue(),
        PLAN: json.dumps(plan),
    }
    for op, usage in usages.items():
        macs = program.from_attribute(op.attributes.get(program.MACS)) or 0
        emitted.layers[op] = estimate(usage, macs, target.settings)
    for key in ("dram_bytes", "instructions", "seconds", "joules"):
        emitted.totals[key] = sum(layer.get(key, 0) for layer in emitted.layers.values())
    emitted.totals["roofline"] = roofline(target.settings)
    layers = [op for op in block.ops if op in emitted.layers]
    emitted.totals["scratchpad"] = scratchpad_map(block, layers, memories)
    return emitted


def _commands(op: Operation, machine: Machine) -> tuple[Commands, Mapping[Any, Usage]]:
    """The commands of an op, and the share of each layer in them."""
    if isinstance(op, lt.NestOp):
        return nest_commands(op, machine)
    if not isinstance(op, accel.MoveOp):
        raise Error(f"{op.name} cannot run on the accelerator or on the host")
    fields: dict[str, Any] = {"op": "load" if isinstance(op, accel.FetchOp) else "store"}
    for port, value in (("out", op.result), ("in0", op.source)):
        address = accel.resident_address(value)
        fields |= {
            f"{port}.format": "uint8",
            f"{port}.address": machine.arena.address(value) if address is None else address,
            f"{port}.shape": [bytes_of(value)],
            f"{port}.strides": [1],
        }
    usage = Usage(1, bytes_of(op.result), bytes_of(op.result))
    return machine.stream.commands(np.zeros(1, np.int64), fields), {_charged(op): usage}


def _charged(op: Operation) -> Operation:
    """The layer that pays for an op: a spill's producer, and a fetch's first consumer."""
    if isinstance(op, accel.SpillOp) and isinstance(op.source.owner, lt.NestOp):
        return op.source.owner
    consumer: Operation | None = op
    while isinstance(op, accel.FetchOp) and consumer is not None:
        if isinstance(consumer, lt.NestOp) and op.result in consumer.sources:
            return consumer
        consumer = consumer.next_op
    return op
