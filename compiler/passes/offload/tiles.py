"""Poses a linear layer to Shoehorn, and walks the tiles of its answer."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from xdsl.utils.exceptions import PassFailedException

from accc.scheduling import shoehorn

Box = dict[str, range]
COMPUTE, FINISH = -1, -2


class Event(NamedTuple):
    """An operand's buffer now holds `box`; or that box is to be computed, or is finished."""

    what: int
    box: Box


def operand(extents: dict[str, int], dims: str, width: int, memory: int) -> shoehorn.Operand:
    axes = (shoehorn.Axis(((dim, 1),), 0, extents[dim] - 1) for dim in dims)
    return shoehorn.Operand(tuple(axes), width, memory)


@lru_cache(maxsize=256)
def search(problem: shoehorn.Problem, sizes: tuple[int, ...]) -> shoehorn.Shoehorn:
    return shoehorn.Shoehorn(problem, [shoehorn.Memory(size) for size in sizes])


@lru_cache(maxsize=256)
def best(problem: shoehorn.Problem, sizes: tuple[int, ...], space: int) -> shoehorn.Tiling:
    tiling = search(problem, sizes).best(space)
    if tiling is None:
        raise PassFailedException(f"no tiling of {problem.extents} fits memories of {sizes} bytes")
    return tiling


def pieces(whole: range, step: int) -> list[range]:
    return [range(at, min(at + step, whole.stop)) for at in whole[::step]]


def walk(problem: shoehorn.Problem, tiling: shoehorn.Tiling) -> Iterator[Event]:
    def visit(nodes: Sequence[str | shoehorn.Stage], box: Box) -> Iterator[Event]:
        if not nodes:
            yield Event(COMPUTE, box)
        elif isinstance(node := nodes[0], str):
            for piece in pieces(box[node], tiling.steps[node]):
                yield from visit(nodes[1:], box | {node: piece})
        else:
            yield Event(node.operand, box)
            yield from visit(nodes[1:], box)
            if node.operand == problem.output:
                yield Event(FINISH, box)

    return visit(tiling.nodes, {dim: range(size) for dim, size in problem.extents.items()})


def loops(tiling: shoehorn.Tiling) -> str:
    dims = [node for node in tiling.nodes if isinstance(node, str)]
    return " ".join(f"{dim}:{tiling.steps[dim]}" for dim in dims) or "one tile"
