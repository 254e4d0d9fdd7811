"""Finds the parallel loops whose threads would get in each other's way."""

from collections.abc import Iterator
from math import prod

from xdsl.ir import Operation

from accc.dialects import cuda
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.runtime.formats import identity, parse_number
from accc.targets.cuda.shared import shape_of_buffer


def _writes(root: Operation) -> Iterator[lt.LeafOp | lt.CopyOp]:
    return (x for x in root.walk() if isinstance(x, lt.LeafOp | lt.CopyOp))


def conflicts(loop: lt.ForOp) -> bool:
    """Whether two iterations write one element, unless both write the same value there."""
    dim = loop.dim.data
    for op in _writes(loop) if loop.trips > 1 else ():
        target = lt.tile_op(op.target)
        if not loop.is_ancestor(target) and dim not in target.used_dims:
            sources = map(lt.tile_op, op.operands[:-1])
            if lt.reads_target(op) or any(dim in x.used_dims for x in sources):
                return True
    return False


def shared_reduction(op: lt.AccumulateOp) -> str | None:
    """The function of a reduction to one value in registers, which a team's lanes can share."""
    leaves = [x for x in _writes(op) if x.target is op.accumulator and op.body.is_ancestor(x)]
    total = op.accumulator.owner
    if len(leaves) != 1 or not isinstance(leaf := leaves[0], lt.ContractOp | lt.ReduceOp):
        return None
    function = leaf.function.data if isinstance(leaf, lt.ReduceOp) else "add"
    private = isinstance(total, lt.BufferOp) and total.over and prod(shape_of_buffer(total)) == 1
    inside = any(x.kind_name == "thread" for x in leaf.loops[len(op.loops) :])
    neutral = parse_number(op.initial.data) == identity(function, format_of(op.accumulator))
    alone = all(x is leaf or op.accumulator not in x.operands for x in op.body.walk())
    return function if private and inside and neutral and alone else None


def team_can_share(outer: lt.ForOp, inner: list[lt.ForOp]) -> bool:
    """Whether a team's lanes can take turns at the `inner` thread loops.

    Each lane has its own registers, and runs everything outside those loops. So a loop may leave
    behind only elements of an output, and a part of a `shared_reduction`.
    """
    for op in _writes(outer):
        tiles = list(map(lt.tile_op, op.operands))
        read = tiles if lt.reads_target(op) else tiles[:-1]
        if any(isinstance(x, cuda.SharedOp) for x in tiles) or any(
            isinstance(x, lt.OutputOp) for x in read
        ):
            return False
    for loop in inner:
        sums = [x for x in loop.ancestors() if isinstance(x, lt.AccumulateOp)]
        shared = [x.accumulator for x in sums if x.body.is_ancestor(loop) and shared_reduction(x)]
        for op in _writes(loop):
            target = lt.tile_op(op.target)
            stored = isinstance(target, lt.OutputOp) and loop.dim.data in target.used_dims
            if not (stored or loop.is_ancestor(target) or op.target in shared):
                return False
    return True
