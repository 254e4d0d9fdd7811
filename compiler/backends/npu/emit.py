"""Writes the ILA program of a function: the model, the commands, and the plan that joins them."""

import io
import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation

from accc.backends.emitted import Emitted
from accc.backends.npu import watching
from accc.backends.npu.addresses import Dram, scratchpad_map
from accc.backends.npu.board import for_board
from accc.backends.npu.figures import figures
from accc.backends.npu.machine import Machine
from accc.backends.npu.nests import nest_commands
from accc.backends.npu.stream import Commands, StreamBuilder
from accc.backends.npu.waits import resolve_waits
from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.weights import Weights
from accc.runtime.artifact import PLAN
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.ila import language
from accc.runtime.npu import model as npu
from accc.runtime.npu.contention import timeline_of
from accc.runtime.npu.footprints import Footprints
from accc.runtime.npu.hardware import CHIP, DRAM, OUTPUTS
from accc.runtime.npu.program import DESCRIPTORS, ILA, STREAM, WAITS
from accc.targets import Target
from accc.targets.npu.bands import band_bytes
from accc.targets.npu.chip import scratchpad_size
from accc.targets.npu.layouts import byte_strides
from accc.targets.npu.rtl import design_of, resources
from accc.targets.npu.settings import NpuSettings
from accc.targets.npu.tiles import operand_of


def emit(module: ModuleOp, target: Target[NpuSettings], weights: Weights) -> Emitted:
    block, size = program.main_block(module), scratchpad_size(module, target.settings.buffer)
    hardware = replace(target.settings, buffer=size).hardware
    dram, stream, emitted = Dram(block, hardware), StreamBuilder(), Emitted()
    memories = {x.name: hardware.addresses[x.name][0] for x in hardware.levels_per(CHIP)}
    machine, tensor = Machine(dram, hardware, stream), dram.place

    pauses: list[int] = []  # the host waits for all units, and they for it
    steps: list[dict[str, Any]] = []
    numbers: dict[Operation, int] = {}
    for op in block.ops:
        if isinstance(op, nn.WeightOp | nn.ReshapeOp | accel.JoinOp | ReturnOp):
            continue
        if not isinstance(op, accel.MoveOp):
            numbers[op] = len(numbers)
        if any(map(accel.is_band, op.results)):
            band_bytes(op.results[0])  # which makes sure that a consumer will run it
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
            pauses.append(stream.rows)
        else:
            commands = _commands(op, machine)
            step["start"] = stream.length
            stream.append(commands)
            step["end"] = stream.length
            if isinstance(op, lt.NestOp):
                base = memories[accel.SCRATCHPAD].start
                step["bands"] = watching.bands_of(op, commands, base, numbers)
        if op in numbers:
            step |= {"layer": numbers[op], "stored": watching.stored(op.results[0], dram)}
        steps.append(step)

    ops, (waits, issuers) = list(stream.op_numbers), resolve_waits(stream, pauses, hardware)
    payers = [_charged(op) for op in ops]
    constants = [op for op in block.ops if isinstance(op, nn.WeightOp)]
    plan: dict[str, Any] = {
        "memory": DRAM,
        "weights": {op.handle.data: tensor(op.result) for op in constants},
        "inputs": [tensor(x) for x in block.args],
        "outputs": [tensor(x) for x in program.returned(block)],
        "steps": steps,
        "hardware": asdict(hardware),
        "ops": [
            {"label": _label(op), "name": next(iter(program.node_names(payer)), payer.name)}
            for op, payer in zip(ops, payers, strict=True)
        ],
    }
    words, on_chip = stream.stream(), max(own[-1].stop for own in hardware.addresses.values())
    if hardware.rtl:
        plan["chip"], emitted.files = for_board(
            plan, stream, waits, dram.size, target, weights.used_by(module)
        )
    emitted.files |= {
        ILA: json.dumps(language.to_json(npu.npu(on_chip, dram.size, dram.flash_size))),
        DESCRIPTORS: stream.descriptors_text(),
        STREAM: _saved(words),
        WAITS: _saved(np.column_stack([waits, issuers]).astype(np.int32)),
        PLAN: json.dumps(plan),
    }
    counted = {*numbers, *payers}
    layers = [op for op in block.ops if op in counted]
    position = {op: i for i, op in enumerate(layers)}
    timeline = timeline_of(Footprints(stream.descriptors, words, hardware), waits)
    owners = np.array([position[payer] for payer in payers], np.int64)[issuers]
    emitted.totals, shares = figures(timeline, owners, len(layers), hardware)
    emitted.layers = dict(zip(layers, shares, strict=True)) | emitted.layers
    if hardware.rtl:
        emitted.totals["fpga"] = asdict(resources(design_of(target.settings)))
    emitted.totals["scratchpad"] = scratchpad_map(block, layers, memories)
    return emitted


def _saved(array: Array) -> bytes:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _label(op: Operation) -> str:
    return op.label.data if isinstance(op, accel.CommandOp) and op.label else op.name


def _commands(op: Operation, machine: Machine) -> Commands:
    if isinstance(op, lt.NestOp):
        return nest_commands(op, machine)
    if not isinstance(op, accel.MoveOp):
        raise Error(f"{op.name} cannot run on the accelerator or on the host")
    fields, is_fetch = machine.transfer(op, op.source, op.result), isinstance(op, accel.FetchOp)
    for port, value in (("out", op.result), ("in0", op.source)):
        address = accel.resident_address(value)
        fields |= {
            f"{port}.format": format_of(value),
            f"{port}.address": machine.dram.address(value) if address is None else address,
            f"{port}.shape": list(shape_of(value)),
            f"{port}.strides": byte_strides(value.type, shape_of(value)),
            f"{port}.operand": operand_of(op.result) if is_fetch else OUTPUTS,
        }
    return machine.stream.commands(op, np.zeros(1, np.int64), fields)


def _charged(op: Operation) -> Operation:
    """The layer that pays for an op: a spill's producer, and a fetch's first consumer."""
    if isinstance(op, lt.NestedOp):
        return op.nest
    if isinstance(op, accel.SpillOp) and isinstance(op.source.owner, lt.NestOp):
        return op.source.owner
    consumer: Operation | None = op
    while isinstance(op, accel.FetchOp) and consumer is not None:
        if isinstance(consumer, lt.NestOp) and op.result in consumer.sources:
            return consumer
        consumer = consumer.next_op
    return op
