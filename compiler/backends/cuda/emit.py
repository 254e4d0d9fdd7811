"""Writes the CUDA program of a function: a source file for each distinct kernel, and a plan."""

import json
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp

from accc.backends.cfamily.scalars import comment
from accc.backends.cuda.kernel import ENTRY, CudaKernel
from accc.backends.emitted import Emitted
from accc.backends.storage import Arena, storage_of
from accc.dialects import looptree as lt
from accc.dialects import nn, program
from accc.dialects.weights import Weights
from accc.runtime.artifact import PLAN
from accc.runtime.errors import Error
from accc.targets import Target
from accc.targets.gpu import Gpu


def emit(module: ModuleOp, target: Target, weights: Weights) -> Emitted:
    block, gpu, emitted = program.main_block(module), Gpu(target.settings["arch"]), Emitted()
    arena = Arena(block, 256)
    number = {tensor: i for i, tensor in enumerate(arena.tensors)}
    # Layers with the same source and launch share one kernel.
    kernels: dict[tuple[str, int, int], dict[str, Any]] = {}
    layers_of: dict[str, list[str]] = {}
    launches = []
    for op in block.ops:
        if isinstance(op, nn.WeightOp | nn.ReshapeOp | ReturnOp):
            continue
        if not isinstance(op, lt.NestOp) or any(storage_of(x) not in number for x in op.tensors):
            raise Error(f"in {program.describe(op)}: this {op.name} cannot run on a GPU")
        kernel = CudaKernel(op, gpu)
        launch = {
            "blocks": kernel.blocks,
            "threads": kernel.threads,
            "shared_bytes": kernel.shared_bytes,
        }
        entry: dict[str, Any] = {
            "file": f"kernels/kernel_{len(kernels)}.cu",
            "entry": ENTRY,
            **launch,
        }
        entry = kernels.setdefault((kernel.source, kernel.blocks, kernel.shared_bytes), entry)
        layers_of.setdefault(entry["file"], []).append(", ".join(program.node_names(op)))
        tensors = [number[storage_of(x)] for x in kernel.parameters]
        launches.append({"kernel": list(layers_of).index(entry["file"]), "tensors": tensors})
        emitted.layers[op] = {"kernel": entry["file"], **launch}

    for (source, _, _), entry in kernels.items():
        names = (comment(layer) + "\n" for layer in layers_of[entry["file"]] if layer)
        emitted.files[entry["file"]] = "".join(names) + source
    headers = sorted(Path(__file__).parent.glob("*.cuh"))
    emitted.files |= {f"kernels/{path.name}": path.read_text("utf-8") for path in headers}
    plan = {
        "arch": gpu.arch,
        "headers": {path.name: f"kernels/{path.name}" for path in headers},
        "kernels": list(kernels.values()),
        "launches": launches,
        "arena_bytes": arena.size,
        "offsets": [arena.address(tensor) for tensor in number],
        "weights": {
            x.handle.data: number[x.result] for x in block.ops if isinstance(x, nn.WeightOp)
        },
        "inputs": [number[x] for x in block.args],
        "outputs": [number[storage_of(x)] for x in program.returned(block)],
    }
    emitted.files[PLAN] = json.dumps(plan)
    emitted.totals = {"kernel_launches": len(launches), "arena_bytes": arena.size}
    return emitted
