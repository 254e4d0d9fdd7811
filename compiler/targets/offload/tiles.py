"""The loops of a call: their text in the IR, their search by Shoehorn, and their tiles."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from xdsl.utils.exceptions import PassFailedException

from accc.scheduling import shoehorn
from accc.scheduling.errors import InvalidSolution, check
from accc.scheduling.shoehorn.validate import measure

Box = dict[str, range]
COMPUTE, FINISH = -1, -2


@dataclass(frozen=True)
class Loops:
    """From the outside in: loops as (dimension, step), and the number of each operand's buffer."""

    nodes: tuple[tuple[str, int] | int, ...] = ()
    hoisted: bool = False

    @staticmethod
    def of(tiling: shoehorn.Tiling) -> "Loops":
        nodes = ((x, tiling.steps[x]) if isinstance(x, str) else x.operand for x in tiling.nodes)
        return Loops(tuple(nodes), tiling.hoisted)

    @staticmethod
    def parse(text: str, hoisted: bool) -> "Loops":
        nodes: list[tuple[str, int] | int] = []
        for word in text.split():
            if not (match := re.fullmatch("@([0-9])|([a-z]):([1-9][0-9]{0,8})", word)):
                raise PassFailedException(f"tiles has {word!r}; write DIMENSION:STEP or @OPERAND")
            nodes.append(int(match[1]) if match[1] else (match[2], int(match[3])))
        return Loops(tuple(nodes), hoisted)

    def __str__(self) -> str:
        return " ".join(f"@{x}" if isinstance(x, int) else f"{x[0]}:{x[1]}" for x in self.nodes)

    @property
    def steps(self) -> dict[str, int]:
        return dict(x for x in self.nodes if not isinstance(x, int))

    @property
    def schedule(self) -> str:
        """For the report."""
        return " ".join(f"{dim}:{step}" for dim, step in self.steps.items()) or "one tile"

    def plain(self, dims: str) -> dict[str, int]:
        """The steps, for a mapping whose buffers and order of loops are fixed."""
        named = [x[0] if isinstance(x, tuple) else x for x in self.nodes]
        if self.hoisted or named != [dim for dim in dims if dim in named]:
            raise PassFailedException(f"its tiles are loops over {', '.join(dims)}, in that order")
        return self.steps

    def tiling(self, problem: shoehorn.Problem, sizes: Sequence[int]) -> shoehorn.Tiling:
        """Checked against memories of these sizes, and with its traffic counted."""
        steps, memories = self.steps, [shoehorn.Memory(size) for size in sizes]
        buffers = sorted(x for x in self.nodes if isinstance(x, int))
        if (
            buffers != list(range(problem.output + 1))
            or len(steps) + len(buffers) < len(self.nodes)
            or not steps.keys() <= problem.extents.keys()
        ):
            raise PassFailedException(
                f"its tiles have each of @0 to @{problem.output} once, and at most one loop over "
                f"each of {', '.join(problem.extents)}"
            )
        nodes = tuple(shoehorn.Stage(x) if isinstance(x, int) else x[0] for x in self.nodes)
        steps = {dim: min(x, problem.extents[dim]) for dim, x in steps.items()}
        tiling = shoehorn.Tiling(nodes, steps, self.hoisted, None, (), 0)
        try:
            spaces, traffic = measure(problem, tiling, memories)
            for dim, step in steps.items():
                unit = problem.unit(dim)
                whole = step == problem.extents[dim]
                check(whole or step % unit == 0, f"a tile of {dim} is a multiple of {unit}")
            for space, size in zip(spaces, sizes, strict=True):
                check(space <= size, f"the buffers take {space} bytes of {size}")
        except InvalidSolution as error:
            raise PassFailedException(f"its tiles do not work: {error}") from None
        return replace(tiling, spaces=spaces, traffic=traffic)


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
