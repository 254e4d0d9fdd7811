"""Chains of nests that can run band by band: how they link, and how they are posed to Shoehorn."""

from collections.abc import Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from math import prod

from xdsl.ir import SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of
from accc.dialects.index import Index
from accc.dialects.looptree.operator import Access, Operator, access_of
from accc.passes.chip import Chip
from accc.passes.tiling_problem import Posed, pose
from accc.scheduling.bands import Link, Turns
from accc.scheduling.shoehorn.fusion import Member


def _axis_of(access: Access, dim: str) -> int | None:
    """The one axis that a dimension walks, forwards."""
    walked = [i for i, index in enumerate(access.indices) if dim in index.variables]
    forwards = len(walked) == 1 and access.indices[walked[0]].coefficient(dim) > 0
    return walked[0] if forwards else None


def link_between(
    made: Access, read: Access, dim: str, extents: Mapping[str, int]
) -> tuple[str, Link] | None:
    """The maker's dimension that gives the rows which a reader walks along `dim`, and the link.

    The two may see the tensor in different shapes, if those agree on what a row is.
    """
    if (axis := _axis_of(read, dim)) is None:
        return None
    rows, index = read.shape[axis], read.indices[axis]
    for i, own in enumerate(made.indices):
        same = made.shape[i] == rows and prod(made.shape[:i]) == prod(read.shape[:axis])
        if same and own.variable and _axis_of(made, own.variable) == i:
            stride = index.coefficient(dim)
            first, last = (index - Index.of(dim) * stride).range(extents)
            return own.variable, Link(rows, extents[dim], stride, first, last)
    return None


@dataclass(frozen=True)
class Chain:
    """Untiled nests, of which each reads the one before, and alone does."""

    nests: Sequence[lt.NestOp]
    operators: Sequence[Operator]

    def cuts(self) -> Iterator[list[tuple[str, Link | None]]]:
        """Each way to cut it into bands: every member's dimension, and link to the one before."""
        for dim in self.operators[-1].dims:
            cut: list[tuple[str, Link | None]] = []
            for i, operator in reversed(list(enumerate(self.operators))):
                reads = (*operator.inputs, *operator.extras)
                if any(dim in x.dims and _axis_of(x, dim) is None for x in reads):
                    break
                if i == 0:
                    yield [(dim, None), *cut]
                    break
                (read,) = (x for x in reads if x.source is self.nests[i - 1].outputs[0])
                found = link_between(self.operators[i - 1].output, read, dim, operator.extents)
                if found is None:
                    break
                cut, dim = [(dim, found[1]), *cut], found[0]

    def posed(self, resident: AbstractSet[SSAValue], chip: Chip) -> list[Posed]:
        on_chip = {*resident, *(nest.outputs[0] for nest in self.nests[:-1])}
        return [
            pose(operator, on_chip, nest.outputs[0] in on_chip, chip)
            for nest, operator in zip(self.nests, self.operators, strict=True)
        ]

    def members(
        self, posed: Sequence[Posed], cut: Sequence[tuple[str, Link | None]]
    ) -> tuple[Member, ...]:
        sizes = [0, *(bytes_of(nest.outputs[0]) for nest in self.nests)]
        return tuple(
            Member(x.problem, dim, link, size // link.rows if link else 0)
            for x, (dim, link), size in zip(posed, cut, sizes, strict=False)
        )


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
    maker, views = tensor.owner, [use.operation for use in tensor.uses]
    if isinstance(maker, lt.NestOp) and len(maker.outputs) == len(views) == 1:
        view, outputs = views[0], [x for x in maker.body.ops if isinstance(x, lt.OutputOp)]
        if isinstance(view, lt.ViewOp) and len(outputs) == 1:
            making, reading = band_loop(maker), band_loop(view.nest)
            made, read = access_of(outputs[0].result), access_of(view.result)
            found = link_between(made, read, reading.dim.data, view.nest.extents)
            if found and found[0] == making.dim.data:
                axes = _axis_of(made, found[0]) or 0, _axis_of(read, reading.dim.data) or 0
                turns = found[1].turns(making.step.data, reading.step.data)
                return Band(*axes, turns, bytes_of(tensor) // found[1].rows * turns.height)
    where = program.describe(views[0]) if views else "the function"
    raise PassFailedException(
        f"in {where}: a band has one maker and one view, and the last loops of their nests must "
        "both walk its rows"
    )
