"""The band of rows that a fused producer nest passes to its consumer."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from xdsl.ir import SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of
from accc.dialects.index import Index
from accc.dialects.looptree.operator import Access, access_of
from accc.scheduling.bands import Link, Turns


def axis_walked(access: Access, dim: str) -> int | None:
    """The one axis that a dimension walks, forwards."""
    walked = [i for i, index in enumerate(access.indices) if dim in index.variables]
    forwards = len(walked) == 1 and access.indices[walked[0]].coefficient(dim) > 0
    return walked[0] if forwards else None


def link_between(
    made: Access, read: Access, dim: str, extents: Mapping[str, int]
) -> tuple[str, Link] | None:
    """The producer's dimension for the rows that a consumer walks along `dim`, and the link.

    The two may see the tensor in different shapes, if those agree on what a row is.
    """
    if (axis := axis_walked(read, dim)) is None:
        return None
    rows, index = read.shape[axis], read.indices[axis]
    for i, own in enumerate(made.indices):
        same = made.shape[i] == rows and prod(made.shape[:i]) == prod(read.shape[:axis])
        if same and own.variable and axis_walked(made, own.variable) == i:
            stride = index.coefficient(dim)
            first, last = (index - Index.of(dim) * stride).range(extents)
            return own.variable, Link(rows, extents[dim], stride, first, last)
    return None


@dataclass(frozen=True)
class Band:
    """The band of a tensor between two tiled nests. Rows lie along these axes of their windows."""

    made_axis: int
    read_axis: int
    turns: Turns
    size: int


def band_loop(nest: lt.NestOp) -> lt.ForOp:
    *others, loop = nest.body.ops
    if (
        not isinstance(loop, lt.ForOp)
        or loop.dim.data in nest.reduced
        or any(not isinstance(op, lt.TileOp | lt.TransferOp) for op in others)
        or any(isinstance(op, accel.PartialsOp) for op in others)
    ):
        raise PassFailedException(
            f"in {program.describe(nest)}: a fused nest computes in one last loop, over a "
            "dimension of its result, and spills no partial sums"
        )
    return loop


def band(tensor: SSAValue) -> Band:
    producer, views = tensor.owner, [use.operation for use in tensor.uses]
    if isinstance(producer, lt.NestOp) and len(producer.outputs) == len(views) == 1:
        view, outputs = views[0], [x for x in producer.body.ops if isinstance(x, lt.OutputOp)]
        if isinstance(view, lt.ViewOp) and len(outputs) == 1:
            making, reading = band_loop(producer), band_loop(view.nest)
            made, read = access_of(outputs[0].result), access_of(view.result)
            found = link_between(made, read, reading.dim.data, view.nest.extents)
            if found and found[0] == making.dim.data:
                axes = axis_walked(made, found[0]) or 0, axis_walked(read, reading.dim.data) or 0
                turns = found[1].turns(making.step.data, reading.step.data)
                return Band(*axes, turns, bytes_of(tensor) // found[1].rows * turns.height)
    where = program.describe(views[0]) if views else "the function"
    raise PassFailedException(
        f"in {where}: a band has one producer and one view, and the last loops of their nests must "
        "both walk its rows"
    )
