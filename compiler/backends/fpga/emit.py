"""Writes the FPGA program of a function: both forms of its source, a plan, and a host program."""

import json
from math import prod
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp, f64
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue

from accc.backends.cfamily.scalars import comment
from accc.backends.emitted import Emitted, index_check
from accc.backends.fpga import host, summary
from accc.backends.fpga.engine import Engine
from accc.backends.fpga.stream import StreamKernel
from accc.backends.opencl.buffers import assign_buffers
from accc.backends.opencl.emit import prelude
from accc.backends.storage import storage_of
from accc.dialects import looptree as lt
from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.masks import MASK
from accc.dialects.nn.scalar import to_body
from accc.dialects.weights import Weights
from accc.runtime.artifact import PLAN
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS
from accc.runtime.fpga.image import PORTABLE, SOURCE, stamp_of
from accc.scheduling.fpga.explore import shortage
from accc.targets import Target
from accc.targets.fpga import engine_nest
from accc.targets.fpga.engine_nest import EngineLayer
from accc.targets.fpga.hardware import Hardware
from accc.targets.fpga.layer_table import epilogue_of
from accc.targets.fpga.platform import board_of, model_of
from accc.targets.fpga.read_tree import read_tree
from accc.targets.fpga.settings import FpgaSettings

# The engine's addresses are 32-bit, and it doubles them to divide.
_MAX_ELEMENTS = (1 << 31) - (1 << 24)

_VENDOR = """\
#pragma OPENCL EXTENSION cl_intel_channels : enable

// Every kernel is a single work-item, whose loops the compiler turns into pipelines.
#define TASK __attribute__((max_global_work_dim(0))) __kernel

// build.sh names this kernel after the source's digest, by which the runtime knows the image.
#ifdef STAMP
TASK void STAMP(void) {}
#endif
"""


def _nests(module: ModuleOp) -> list[lt.NestOp]:
    nests = []
    for op in program.main_block(module).ops:
        if isinstance(op, lt.NestOp):
            nests.append(op)
        elif not isinstance(op, nn.WeightOp | nn.ReshapeOp | ReturnOp):
            raise Error(f"in {program.describe(op)}: this {op.name} cannot run on an FPGA")
    return nests


def _title(op: Operation) -> str:
    return ", ".join(program.node_names(op))


def emit(module: ModuleOp, target: Target[FpgaSettings], weights: Weights) -> Emitted:
    board, model, block = board_of(target), model_of(target), program.main_block(module)
    nests = _nests(module)
    layers = {nest: layer for nest in nests if (layer := engine_nest.read(nest))}
    engine = Engine(list(layers.values())) if layers else None
    buffer_of, sizes = assign_buffers(block)
    # A loader reads its last word whole. Ports that a layer does not use get a buffer to spare.
    slack = engine.word_bytes if engine else 1
    faults = {x: (len(sizes) + i, index_check(x)) for i, x in enumerate(filter(index_check, nests))}
    sizes = [*(size + slack for size in sizes), *[4] * len(faults), slack]
    if sum(sizes) > board.ddr_bytes:
        raise Error(
            f"the network does not fit the FPGA: its tensors need {sum(sizes):,} bytes of DDR, and "
            f"{board.name} has {board.ddr_bytes:,}. Use a smaller batch, or --set format=int8"
        )

    def buffer(tensor: SSAValue | None) -> int:
        return len(sizes) - 1 if tensor is None else buffer_of[storage_of(tensor)]

    steps, kernel_of = [], {}
    # Nests with the same source share one kernel.
    streams: dict[str, tuple[str, StreamKernel, list[lt.NestOp]]] = {}
    for nest in nests:
        step: dict[str, Any] = {"layer": None}
        if engine and nest in layers:
            kernel_of[nest] = "engine"
            step["layer"] = engine.arguments(list(layers).index(nest))
            tensors = _engine_calls(nest, layers[nest], engine)
        else:
            kernel = StreamKernel(nest)
            new = f"kernel_{len(streams)}", kernel, list[lt.NestOp]()
            kernel_of[nest], _, users = streams.setdefault(kernel.text("", False), new)
            users.append(nest)
            tensors = [(kernel_of[nest], list(kernel.parameters))]
        result = nest.outputs[0]
        fault = faults[nest][:1] if nest in faults else ()
        step["calls"] = [(name, [*map(buffer, each), *fault]) for name, each in tensors]
        step["result"] = buffer(result), prod(shape_of(result)), format_of(result)
        steps.append(step)

    trees = {nest: read_tree(nest) for nest in nests}
    distinct = [trees[users[0]] for _, _, users in streams.values()]
    parts = Hardware.parts_of(
        list(layers.values()), engine.table if engine else None, distinct, board
    )
    estimate = Hardware(parts, [(tree, 1) for tree in trees.values()]).estimate(board, model)
    if problem := shortage(estimate.used, board):
        raise Error(f"the design does not fit the FPGA: it needs {problem}")

    def source(vendor: bool) -> str:
        texts = [
            "".join(comment(_title(nest)) + "\n" for nest in users) + kernel.text(name, vendor)
            for name, kernel, users in streams.values()
        ]
        if engine:
            listed = "".join(comment(f"  {_title(nest)}") + "\n" for nest in layers)
            form = engine.source("channels" if vendor else "portable")
            texts.insert(0, f"// The layers on the engine:\n{listed}\n{form}")
        return "\n".join([prelude(), *([_VENDOR] if vendor else []), *texts])

    types = (x.type for op in module.walk() for x in op.results)
    plan = {
        "float64": any(getattr(type, "element_type", type) == f64 for type in types),
        "on_chip_bytes": engine.on_chip_bytes if engine else 0,
        "steps": steps,
        "faults": list(faults.values()),
        "bytes": sizes,
        "weights": {
            x.handle.data: buffer(x.result) for x in block.ops if isinstance(x, nn.WeightOp)
        },
        "inputs": [*map(buffer, block.args)],
        "outputs": [*map(buffer, program.returned(block))],
    }
    emitted, design = Emitted(), source(vendor=True)
    stamp, relaxed = stamp_of(design.encode()), not any(_adds_large(x, weights) for x in nests)
    emitted.files = {
        SOURCE: design,
        PORTABLE: source(vendor=False),
        PLAN: json.dumps(plan),
        "host.c": host.host_program(module, plan, [*map(_title, nests)], stamp),
        "build.sh": host.build_script(board, relaxed),
    }
    for nest, tree in trees.items():
        said = summary.of_nest(tree, layers.get(nest), board, model, estimate.clock_mhz)
        emitted.layers[nest] = {"kernel": kernel_of[nest], **said}
    emitted.totals = summary.of_design(
        module, engine.design if engine else None, estimate, board
    ) | {
        "traffic_bytes": sum(layer["traffic_bytes"] for layer in emitted.layers.values()),
        "arena_bytes": sum(sizes),
        "aoc": host.aoc_command(board, relaxed, stamp),
    }
    return emitted


def _adds_large(nest: lt.NestOp, weights: Weights) -> bool:
    """Whether it adds a constant that absorbs, as a mask or `(y + c) - c` does on purpose."""
    for op in (x for x in nest.walk() if isinstance(x, lt.MapOp)):
        body = to_body(op.body)
        added = {
            i
            for x in body.steps
            if x.function in ("add", "sub") and x.format in FLOATS
            for i in x.operands
        }
        literals = (body.steps[i - len(op.inputs)].literal for i in added if i >= len(op.inputs))
        if any(text and abs(float(text)) >= MASK for text in literals):
            return True
    constants = (weights.constant(x) for x in nest.sources if format_of(x) in FLOATS)
    return any(x is not None and np.abs(x).max() >= MASK for x in constants)


def _engine_calls(
    nest: lt.NestOp, layer: EngineLayer, engine: Engine
) -> list[tuple[str, list[SSAValue | None]]]:
    """The engine's four kernels, and the tensors that each takes."""
    product, epilogue = layer.product, epilogue_of(layer.product)
    if max(*(prod(shape_of(x)) for x in nest.tensors), *product.extents.values()) > _MAX_ELEMENTS:
        raise Error(
            f"in {program.describe(nest)}: a tensor has over {_MAX_ELEMENTS:,} elements; "
            "use a smaller batch"
        )
    own = dict(
        zip(epilogue.ports, (extra.source for extra in product.epilogue_operands), strict=True)
    )
    own[epilogue.out] = nest.outputs[0]
    a, b = (access.source for access in product.inputs)
    ports = [own.get(port) for port in engine.table.ports]
    return [("load_a", [a]), ("load_b", [b]), ("multiply", []), ("store", ports)]
