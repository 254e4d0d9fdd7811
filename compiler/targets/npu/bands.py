"""The band of rows that a fused producer nest passes to its consumers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of
from accc.dialects.index import Index
from accc.dialects.looptree.operator import Access, access_of
from accc.scheduling.bands import Link, Turns

# An axis of a tensor in any shape: how many elements the axes before it have, and its size.
Cut: TypeAlias = tuple[int, int]


def cut_by(access: Access, dim: str, extent: int) -> tuple[int, Cut] | None:
    """The one axis that a dimension walks, if it walks just all of that, and nothing else does."""
    walked = [i for i, index in enumerate(access.indices) if dim in index.variables]
    for axis in walked if len(walked) == 1 else ():
        if access.indices[axis].variable == dim and access.shape[axis] == extent:
            return axis, (prod(access.shape[:axis]), extent)
    return None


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


def lockstep_depth(nest: lt.NestOp) -> int:
    """How many loops a fused nest shares with the others. It is 0 in a chain."""
    depths = {band.depth for x in nest.tensors if (band := accel.band_of(x))}
    if len(depths) > 1:
        where = program.describe(nest)
        raise PassFailedException(f"in {where}: its bands must agree on their `lockstep`")
    return max(depths, default=0)


def band_loops(nest: lt.NestOp) -> list[lt.ForOp]:
    """The loop over the bands of a fused nest, after those around it."""
    loops: list[lt.ForOp] = []
    for _ in range(max(lockstep_depth(nest), 1)):
        *others, loop = list((loops[-1] if loops else nest).body.ops) or [nest]
        if (
            not isinstance(loop, lt.ForOp)
            or loop.dim.data in (*nest.reduced, *(x.dim.data for x in loops))
            or loop.conditions
            or any(not isinstance(op, lt.TileOp | lt.TransferOp) for op in others)
            or any(isinstance(op, accel.PartialsOp) for op in others)
        ):
            raise PassFailedException(
                f"in {program.describe(nest)}: a fused nest computes in one last loop, over a "
                "dimension of its result, and spills no partial sums"
            )
        loops.append(loop)
    return loops


def band_loop(nest: lt.NestOp) -> lt.ForOp:
    return band_loops(nest)[-1]


def _cuts(window: lt.WindowOp) -> list[tuple[int, Cut, int]]:
    """For each loop of a nest in lockstep: the axis that it cuts, where that is, and its step."""
    access, nest, cuts = access_of(window.result), window.nest, []
    for loop in band_loops(nest):
        extent = nest.extents[loop.dim.data]
        if (found := cut_by(access, loop.dim.data, extent)) is None:
            raise PassFailedException(
                f"in {program.describe(nest)}: the loop over {loop.dim.data} must walk one whole "
                "axis of each band"
            )
        cuts.append((*found, min(loop.step.data, extent)))
    return cuts


def tile_steps(window: lt.WindowOp) -> dict[int, int]:
    """For a view or an output of a band in lockstep, each axis that is cut, and its step."""
    return {axis: step for axis, _, step in _cuts(window)}


def have_same_tiles(output: lt.OutputOp, users: Iterable[Operation]) -> bool:
    """Whether nests in lockstep read a tensor in the tiles in which one writes its output."""
    made = [cut[1:] for cut in _cuts(output)]
    return all(isinstance(x, lt.ViewOp) and [cut[1:] for cut in _cuts(x)] == made for x in users)


def tile_lifetimes(members: Sequence[lt.NestOp]) -> list[tuple[int, int]]:
    """Of nests in lockstep, in the order of their turns: the first and the last turn in which each
    tile between them is in use. One that is only loaded may come early, so it always is."""
    lasts = {x: turn for turn, nest in enumerate(members) for x in nest.sources}
    return [
        (0, len(members) - 1)
        if program.note(nest, program.KIND) == "load"
        else (turn, lasts[nest.outputs[0]])
        for turn, nest in enumerate(members[:-1])
    ]


def output_of(tensor: SSAValue) -> lt.OutputOp:
    nest = tensor.owner
    found = (
        [x for x in nest.body.ops if isinstance(x, lt.OutputOp)]
        if isinstance(nest, lt.NestOp)
        else []
    )
    if len(found) != 1:
        raise PassFailedException("a band is the only output of a nest")
    return found[0]


def band_bytes(tensor: SSAValue) -> int:
    """The room of a band, whose producer and consumers must agree on it."""
    if not (encoding := accel.band_of(tensor)) or not encoding.depth:
        return band(tensor).size
    output, users = output_of(tensor), [use.operation for use in tensor.uses]
    made = [cut[1:] for cut in _cuts(output)]
    if not users or not have_same_tiles(output, users):
        raise PassFailedException(
            f"in {program.describe(output)}: nests in lockstep must cut their band into the same "
            "tiles; give their loops the same order and steps"
        )
    return bytes_of(tensor) // prod(cut[1] for cut, _ in made) * prod(step for _, step in made)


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
