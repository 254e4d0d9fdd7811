"""Writes the ILA program of a function: the model, the commands, and the plan that joins them."""

import io
import itertools
import json
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue

from accc.backends.emitted import Emitted
from accc.backends.ila.nests import NestEmitter, partials_bytes
from accc.backends.ila.stream import Commands, StreamBuilder
from accc.backends.storage import Arena
from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of, format_of, shape_of
from accc.dialects.weights import Weights
from accc.runtime.artifact import PLAN
from accc.runtime.errors import Error
from accc.runtime.ila import language, npu
from accc.runtime.ila.program import DESCRIPTORS, ILA, STREAM
from accc.targets import Target


def emit(module: ModuleOp, target: Target, weights: Weights) -> Emitted:
    block = program.main_block(module)
    scratch = {op: partials_bytes(op) for op in block.ops if isinstance(op, lt.NestOp)}
    arena, stream, emitted = Arena(block, 64, dict(scratch.items())), StreamBuilder(), Emitted()

    def tensor(value: SSAValue) -> dict[str, Any]:
        if accel.resident_address(value) is not None:
            raise Error("the host cannot reach a tensor on chip; accel.spill it first")
        return {
            "address": arena.address(value),
            "shape": shape_of(value),
            "format": format_of(value),
        }

    steps: list[dict[str, Any]] = []
    layers = itertools.count()
    for op in block.ops:
        if isinstance(op, nn.WeightOp | nn.ReshapeOp | ReturnOp):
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
            commands, dram_bytes = _commands(op, arena, stream)
            step["start"] = stream.length
            stream.append(commands)
            step["end"] = stream.length
            layer = emitted.layers.setdefault(_charged(op), {"dram_bytes": 0, "instructions": 0})
            layer["dram_bytes"] += dram_bytes
            layer["instructions"] += len(commands.rows)
        if not isinstance(op, accel.MoveOp):
            step |= {"layer": next(layers), "stored": _stored(op.results[0], arena)}
        steps.append(step)

    weights = [op for op in block.ops if isinstance(op, nn.WeightOp)]
    plan = {
        "memory": npu.DRAM,
        "weights": {op.handle.data: tensor(op.result) for op in weights},
        "inputs": [tensor(x) for x in block.args],
        "outputs": [tensor(x) for x in program.returned(block)],
        "steps": steps,
    }
    words = io.BytesIO()
    np.save(words, stream.stream(), allow_pickle=False)
    emitted.files = {
        ILA: json.dumps(language.to_json(npu.npu(target.settings["buffer"], arena.size))),
        DESCRIPTORS: stream.descriptors(),
        STREAM: words.getvalue(),
        PLAN: json.dumps(plan),
    }
    for key in ("dram_bytes", "instructions"):
        emitted.totals[key] = sum(layer.get(key, 0) for layer in emitted.layers.values())
    return emitted


def _stored(value: SSAValue, arena: Arena) -> dict[str, Any]:
    """Where a layer's result lies when the layer ends, for whoever watches the run."""
    address = accel.resident_address(value)
    return {
        "memory": npu.DRAM if address is None else npu.SCRATCHPAD,
        "address": arena.address(value) if address is None else address,
        "shape": shape_of(value),
        "format": format_of(value),
    }


def _commands(op: Operation, arena: Arena, stream: StreamBuilder) -> tuple[Commands, int]:
    """The commands of an op, and the bytes that they move to and from DRAM."""
    if isinstance(op, lt.NestOp):
        emitter = NestEmitter(op, arena, stream)
        return emitter.commands, emitter.dram_bytes
    if not isinstance(op, accel.MoveOp):
        raise Error(f"{op.name} cannot run on the accelerator or on the host")
    fields: dict[str, Any] = {"op": "load" if isinstance(op, accel.FetchOp) else "store"}
    for port, value in (("out", op.result), ("in0", op.source)):
        address = accel.resident_address(value)
        fields |= {
            f"{port}.format": "uint8",
            f"{port}.address": arena.address(value) if address is None else address,
            f"{port}.shape": [bytes_of(value)],
            f"{port}.strides": [1],
        }
    return stream.commands(np.zeros(1, np.int64), fields), bytes_of(op.result)


def _charged(op: Operation) -> Operation:
    """The layer that pays for an op: a spill's producer, and a fetch's first reader."""
    if isinstance(op, accel.SpillOp) and isinstance(op.source.owner, lt.NestOp):
        return op.source.owner
    reader: Operation | None = op
    while isinstance(op, accel.FetchOp) and reader is not None:
        if isinstance(reader, lt.NestOp) and op.result in reader.sources:
            return reader
        reader = reader.next_op
    return op
