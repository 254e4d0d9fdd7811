"""Writes the OpenCL program of a function: a source file for each distinct kernel, and a plan."""

import json
from math import prod
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp, f64
from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue

from accc.backends.cfamily.scalars import comment
from accc.backends.emitted import Emitted, index_check
from accc.backends.opencl.buffers import assign_buffers
from accc.backends.opencl.kernel import OpenclKernel
from accc.backends.storage import storage_of
from accc.dialects import looptree as lt
from accc.dialects import nn, program
from accc.dialects.attributes import bytes_of, format_of, shape_of
from accc.dialects.looptree.config import choice_for_report
from accc.dialects.weights import Weights
from accc.runtime.artifact import PLAN
from accc.runtime.errors import Error
from accc.runtime.formats import width
from accc.targets import Target
from accc.targets.opencl.device import MODELLED, QUAD
from accc.targets.opencl.settings import OpenclSettings

PRELUDE = "kernels/prelude.cl"


def prelude() -> str:
    return Path(__file__).with_name("prelude.cl").read_text("utf-8")


def _modelled(nest: lt.NestOp) -> dict[str, Any]:
    match program.from_attribute(nest.attributes.get(MODELLED)):
        case {"reason": str(reason), "nanoseconds": int(nanoseconds)}:
            return {"reason": reason, "seconds": nanoseconds * 1e-9}
    return {"reason": "tiled by hand"}


def _work(nest: lt.NestOp) -> tuple[int, int]:
    """The multiply-add instructions and the bytes that it cannot do without.

    Four products of bytes count as one. A mask may skip any share of them, so those do not count.
    """
    ops, extents = list(nest.walk()), nest.extents
    products = [op for op in ops if isinstance(op, lt.ContractOp)]
    used = (lt.dims_used_by(op.operands) for op in products)
    count = max((prod(extents.get(dim, 1) for dim in dims) for dims in used), default=0)
    sums = [format_of(op.target) for op in products]
    masked = any(isinstance(op, lt.MaskOp) for op in ops)
    touched: dict[SSAValue, int] = {}
    for view in (op for op in ops if isinstance(op, lt.ViewOp)):
        size = prod(extents.get(dim, 1) for dim in view.used_dims) * width(format_of(view.source))
        touched[view.source] = min(touched.get(view.source, 0) + size, bytes_of(view.source))
    return 0 if masked else count // (QUAD if "int32" in sums else 1), sum(touched.values())


def emit(
    module: ModuleOp, target: Target[OpenclSettings], weights: Weights, kind: str = "gpu"
) -> Emitted:
    """`kind` is the kind of device that the kernels were shaped for."""
    block, emitted = program.main_block(module), Emitted()
    buffer_of, sizes = assign_buffers(block)
    # Layers with the same source and launch share one kernel.
    numbers: dict[tuple[str, int], int] = {}
    kernels: list[dict[str, Any]] = []
    sources: list[str] = []
    comments: list[str] = []
    launches, faults = [], []
    for op in block.ops:
        if isinstance(op, nn.WeightOp | nn.ReshapeOp | ReturnOp):
            continue
        if not isinstance(op, lt.NestOp) or any(storage_of(x) not in buffer_of for x in op.tensors):
            raise Error(f"in {program.describe(op)}: this {op.name} cannot run through OpenCL")
        kernel = OpenclKernel(op)
        launch = {
            "blocks": kernel.blocks,
            "threads": kernel.threads,
            "shared_bytes": kernel.shared_bytes,
        }
        number = numbers.setdefault((kernel.source(""), kernel.blocks), len(numbers))
        entry = f"kernel_{number}"
        if number == len(kernels):
            kernels.append({"file": f"kernels/{entry}.cl", "entry": entry, **launch})
            sources.append(kernel.source(entry))
            comments.append("")
        if names := program.node_names(op):
            comments[number] += comment(", ".join(names)) + "\n"
        buffers = [buffer_of[storage_of(x)] for x in kernel.parameters]
        if error := index_check(op):
            buffers.append(len(sizes))
            faults.append((len(sizes), error))
            sizes.append(4)
        result = buffer_of[op.outputs[0]], shape_of(op.outputs[0]), format_of(op.outputs[0])
        launches.append({"kernel": number, "buffers": buffers, "result": result, "work": _work(op)})
        emitted.layers[op] = {"kernel": kernels[number]["file"], **launch, **_modelled(op)}
        emitted.layers[op] |= choice_for_report(op)

    for each, heading, source in zip(kernels, comments, sources, strict=True):
        emitted.files[each["file"]] = heading + source
    emitted.files[PRELUDE] = prelude()
    types = (x.type for op in module.walk() for x in op.results)
    plan = {
        "device": target.settings.device,
        "kind": kind,
        "float64": any(getattr(type, "element_type", type) == f64 for type in types),
        "prelude": PRELUDE,
        "kernels": kernels,
        "launches": launches,
        "faults": faults,
        "bytes": sizes,
        "weights": {
            x.handle.data: buffer_of[x.result] for x in block.ops if isinstance(x, nn.WeightOp)
        },
        "inputs": [buffer_of[x] for x in block.args],
        "outputs": [buffer_of[storage_of(x)] for x in program.returned(block)],
    }
    emitted.files[PLAN] = json.dumps(plan)
    emitted.totals = {"kernel_launches": len(launches), "arena_bytes": sum(sizes)}
    return emitted
