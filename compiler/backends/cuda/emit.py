"""Writes the CUDA program of a function: a source file for each distinct kernel, and a plan."""

import hashlib
import json
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue

from accc.backends.cfamily.scalars import comment
from accc.backends.cuda import bounds
from accc.backends.cuda.blocked import BlockedKernel
from accc.backends.cuda.few_rows import FewRowsKernel
from accc.backends.cuda.general import GeneralKernel
from accc.backends.cuda.hopper import HopperKernel
from accc.backends.cuda.host import Size, host_files
from accc.backends.cuda.joining import ALIGNMENT
from accc.backends.cuda.kernel import ENTRY, CudaKernel, Printed
from accc.backends.cuda.narrow import NarrowKernel
from accc.backends.cuda.prologue import PrologueKernel
from accc.backends.cuda.staged import StagedKernel
from accc.backends.cuda.streamed import StreamedKernel
from accc.backends.cuda.tiled import TiledKernel
from accc.backends.emitted import Emitted, index_check
from accc.backends.storage import Arena, storage_of
from accc.dialects import looptree as lt
from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.weights import Weights
from accc.runtime.artifact import PLAN
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.integers import round_up
from accc.targets import Target
from accc.targets.cuda.product import has_fragments, product_unit
from accc.targets.cuda.settings import CudaSettings
from accc.targets.cuda.units import WGMMA_PROLOGUE, Family

_PRINTERS: Mapping[Family, type[CudaKernel]] = {
    Family.STAGED: StagedKernel,
    Family.SPECIALISED: HopperKernel,
    Family.TILED: TiledKernel,
    Family.FEW_ROWS: FewRowsKernel,
    Family.BLOCKED: BlockedKernel,
    Family.NARROW: NarrowKernel,
}


def emit(module: ModuleOp, target: Target[CudaSettings], weights: Weights) -> Emitted:
    block, emitted = program.main_block(module), Emitted()
    gpu = target.settings.gpu
    memory = _Memory(block, weights)
    # Layers with the same source and launch share one kernel.
    kernels: dict[tuple[object, ...], tuple[int, Printed, list[str]]] = {}
    launches: list[dict[str, Any]] = []
    faults: list[str] = []
    for op in block.ops:
        if isinstance(op, nn.WeightOp | nn.DequantizeOp | nn.ReshapeOp | lt.JoinOp | ReturnOp):
            continue
        if not isinstance(op, lt.NestOp) or not all(map(memory.has, op.tensors)):
            raise Error(f"in {program.describe(op)}: this {op.name} cannot run on a GPU")
        unit = product_unit(op)
        plain = StreamedKernel if has_fragments(op) else GeneralKernel
        printer = _PRINTERS[unit.family] if unit else plain
        kernel = (PrologueKernel if unit is WGMMA_PROLOGUE else printer)(op, gpu, weights).printed()
        key = (kernel.source, *kernel.parts, *_launch(kernel).values())
        number, _, layers = kernels.setdefault(key, (len(kernels), kernel, []))
        layers.append(", ".join(program.node_names(op)))
        result = op.outputs[0]
        launches.append(
            {
                "kernel": number,
                "tensors": [memory.number(x.value) for x in kernel.arguments],
                "maps": [x.map for x in kernel.arguments if x.map],
                "result": (memory.number(result), prod(shape_of(result)), format_of(result)),
            }
        )
        if lt.join_of(result):
            launches[-1]["part"] = lt.written_part(result)
        if error := index_check(op):
            launches[-1]["fault"] = len(faults)
            faults.append(error)
        described = bounds.describe(op, kernel, target.settings)
        emitted.layers[op] = {"kernel": _file(number), **_launch(kernel), **described}

    entries = []
    for number, kernel, layers in kernels.values():
        names = "".join(comment(layer) + "\n" for layer in layers if layer)
        parts = {_file(number, f"_part_{i}"): part for i, part in enumerate(kernel.parts)}
        emitted.files |= {_file(number): names + kernel.source, **parts}
        linked = {"parts": list(parts), "registers": kernel.registers} if parts else {}
        start = {"entry": ENTRY, "overlap": gpu.overlaps_launches}
        entries.append({"file": _file(number), **start, **_launch(kernel), **linked})
    headers = sorted(Path(__file__).parent.glob("*.cuh"))
    emitted.files |= {f"kernels/{path.name}": path.read_text("utf-8") for path in headers}
    plan = {
        "arch": gpu.arch,
        "headers": {path.name: f"kernels/{path.name}" for path in headers},
        "kernels": entries,
        "launches": launches,
        "faults": faults,
        "inputs": [memory.number(x) for x in block.args],
        "outputs": [memory.number(x) for x in program.returned(block)],
        "arena_bytes": memory.size,
        "offsets": memory.offsets,
        "weights": memory.handles,
    }
    emitted.files[PLAN], emitted.weights = json.dumps(plan), memory.stored
    signature = (program.specs(module, key) for key in (program.INPUTS, program.OUTPUTS))
    independent = program.note(program.main_function(module), program.INDEPENDENT) or []
    stored = [(x, memory.offsets[n], memory.stored[x].nbytes) for x, n in memory.handles.items()]
    emitted.files |= host_files([Size(plan, next(signature), next(signature), independent)], stored)
    emitted.totals = {"kernel_launches": len(launches), "arena_bytes": memory.size}
    emitted.totals |= bounds.totals(list(emitted.layers.values()), target.settings)
    return emitted


def _launch(kernel: Printed) -> Mapping[str, Any]:
    return {key: getattr(kernel, key) for key in ("blocks", "threads", "shared_bytes")}


def _file(number: int, suffix: str = "") -> str:
    return f"kernels/kernel_{number}{suffix}.cu"


class _Memory:
    """Numbers the tensors of one arena: the activations, and then the weights that kernels read."""

    def __init__(self, block: Block, weights: Weights) -> None:
        arena, self._weights = Arena(block, ALIGNMENT, with_weights=False), weights
        self._numbers: dict[object, int] = {x: i for i, x in enumerate(arena.tensors)}
        self.offsets, self.size = [arena.address(x) for x in arena.tensors], arena.size
        self.stored: dict[str, Array] = {}
        self.handles: dict[str, int] = {}

    def has(self, tensor: SSAValue) -> bool:
        stored = storage_of(tensor)
        return stored in self._numbers or isinstance(stored.owner, nn.WeightOp | nn.DequantizeOp)

    def number(self, value: SSAValue | Array) -> int:
        key: object
        if isinstance(value, SSAValue):
            key, array = storage_of(value), self._weights.constant(storage_of(value))
        else:
            key, array = hashlib.sha256(value.data).digest(), value
        if key not in self._numbers:
            if array is None:
                raise Error("narrow weights are read on a narrow unit, or widened by a map")
            handle = f"w{len(self.stored)}"
            self._numbers[key] = self.handles[handle] = len(self.offsets)
            self.stored[handle] = array
            self.offsets.append(round_up(self.size, ALIGNMENT))
            self.size = self.offsets[-1] + array.nbytes
        return self._numbers[key]
