"""Where a kernel's buffers lie in shared memory."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.ir import SSAValue

from accc.dialects import cuda
from accc.dialects import looptree as lt
from accc.dialects.index import Index
from accc.targets.cuda.product import refusal

# Tensor-core operands start on the period of the widest swizzle.
TILE_ALIGNMENT = 1024
# Floats after each row of a tensor-core sum, which spread the rows over the banks.
SUM_PADDING, SPARSE_SUM_PADDING = 8, 4
# A TMA pipeline has two 8-byte mbarriers for each stage.
PIPELINE_BARRIER_BYTES = 256
MAX_PIPELINE_STAGES = PIPELINE_BARRIER_BYTES // 16


@dataclass(frozen=True)
class Layout:
    """The properties of a `cuda.shared`."""

    at: int
    layout: str = "row_major"
    pitch: int | None = None
    stride: int | None = None

    @staticmethod
    def of(op: cuda.SharedOp) -> "Layout":
        pitch, stride = (x.data if x else None for x in (op.pitch, op.stride))
        return Layout(op.at.data, op.layout.data, pitch, stride)

    def __str__(self) -> str:
        return " ".join(f"{key} {x}" for key, x in vars(self).items() if x is not None)


@dataclass(frozen=True)
class SharedPlan:
    """All of a kernel's shared memory: `size` bytes, with any mbarriers from `barriers` on."""

    buffers: Mapping[SSAValue, Layout]
    size: int
    barriers: int | None = None


def swizzle(row_bytes: int) -> str:
    return f"swizzle{min(row_bytes, 128)}"


def block_sizes(op: lt.NestedOp) -> dict[str, int]:
    """The ranges at an op. A block's tile keeps its size even where the tensor is smaller."""
    sizes = op.nest.extents
    for loop in op.loops:
        dim, step = loop.dim.data, loop.step.data
        sizes[dim] = step if loop.kind_name == "grid" else min(sizes[dim], step)
    return sizes


def shape_of_buffer(op: lt.StorageOp) -> list[int]:
    sizes, shape = block_sizes(op), [1] * len(op.indices)
    for axis, index in enumerate(op.indices):
        for atom, coefficient in index.terms:
            if any(sizes[dim] > 1 for dim in Index.of(atom).variables):
                if not isinstance(atom, str) or coefficient < 0:
                    raise refusal(op.nest, "a buffer like a view needs indices that rise linearly")
                shape[axis] += coefficient * (sizes[atom] - 1)
    return shape
