"""Mappings: how a product is spread over an array, and what the levels below the scratchpad keep.

A mapping reads from the outside in, as in `sums(outputs) k:8 rf(weights) p:4 c:16@rows`: a loop has
a dimension and a number of iterations, a spatial one also an axis of the array, and a level keeps
the tile that the loops after it cover. What stands before a `|` is the same for the scratchpad.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, reduce
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from accc.runtime.integers import ceil_div
from accc.runtime.npu.hardware import AXES, CORE, OPERANDS, OUTPUTS, Accesses, Hardware

# An axis of an operand: the dimensions that walk it, each with its coefficient.
Terms = tuple[tuple[str, int], ...]
# For some dimensions, the sizes that instructions have along them, each after its number.
Shapes = Callable[[Sequence[str]], Iterable[tuple[Any, dict[str, Any]]]]


class MappingError(ValueError):
    """A mapping is malformed, or does not suit its product or the machine."""


class Loop(NamedTuple):
    dim: str
    trips: int
    axis: str = ""

    def __str__(self) -> str:
        return f"{self.dim}:{self.trips}" + f"@{self.axis}" * bool(self.axis)


class Keep(NamedTuple):
    level: str
    operand: str

    def __str__(self) -> str:
        return f"{self.level}({self.operand})"


def _trips(loops: Iterable[Loop]) -> dict[str, int]:
    trips: dict[str, int] = {}
    for loop in loops:
        trips[loop.dim] = trips.get(loop.dim, 1) * loop.trips
    return trips


@dataclass(frozen=True)
class Mapping:
    """Without an `outer` part, the scratchpad's tiles are left to the search. So are its loops if
    it `is_open`, which a `*` says: it then names the operands that lie there whole."""

    nodes: tuple[Loop | Keep, ...] = ()
    outer: tuple[Loop | Keep, ...] | None = None
    is_open: bool = False

    @staticmethod
    def parse(text: str) -> "Mapping":
        before, bar, text = text.rpartition("|")
        if "|" in before:
            raise MappingError("a mapping has at most one |")
        if bar:
            is_open = before.rstrip().endswith("*")
            outer = Mapping.parse(before.rstrip().removesuffix("*")).nodes
            loops = tuple(x for x in outer if isinstance(x, Loop) and not x.axis)
            kept = {x.operand for x in outer if isinstance(x, Keep)}
            if len(_trips(loops)) + len(kept) < len(outer):
                raise MappingError(
                    "before the | come only loops in time, one for each dimension, and at most one "
                    "memory for each operand"
                )
            if is_open and loops:
                raise MappingError("a * stands for all loops before the |; remove it, or them")
            return Mapping(Mapping.parse(text).nodes, outer, is_open)
        nodes: list[Loop | Keep] = []
        loop = rf"(\w+):([1-9][0-9]{{0,8}})(?:@({'|'.join(AXES)}))?"
        for word in text.lower().split():
            if match := re.fullmatch(loop, word):
                nodes += [Loop(match[1], int(match[2]), match[3] or "")] * (match[2] != "1")
            elif match := re.fullmatch(rf"(\w+)\(({'|'.join(OPERANDS)})\)", word):
                nodes.append(Keep(match[1], match[2]))
            else:
                raise MappingError(
                    f"{word!r} is neither a loop, such as k:4 or k:16@columns, nor a level with "
                    "one of its operands, such as local(weights)"
                )
        return Mapping(tuple(nodes))

    def __str__(self) -> str:
        outer = () if self.outer is None else (*self.outer, "* |" if self.is_open else "|")
        return " ".join(map(str, (*outer, *self.nodes)))

    def outer_steps(self, extents: dict[str, int]) -> dict[str, int]:
        """The tile in the scratchpad: what the loops within it cover, or else an even share."""
        inner, steps = _trips(x for x in self.nodes if isinstance(x, Loop)), {}
        for dim, trips, _ in (x for x in self.outer or () if isinstance(x, Loop)):
            covers = inner.get(dim, 1) * trips >= extents[dim] > inner.get(dim, 1)
            steps[dim] = inner.get(dim, 1) if covers else ceil_div(extents[dim], trips)
        return steps

    @property
    def outer_keeps(self) -> dict[str, frozenset[str]]:
        """The operands that have a place in the scratchpad's loops, each with those around it."""
        outer = self.outer or ()
        return {
            node.operand: frozenset(x.dim for x in outer[:i] if isinstance(x, Loop))
            for i, node in enumerate(outer)
            if isinstance(node, Keep)
        }

    @cached_property
    def spatial(self) -> list[Loop]:
        return [x for x in self.nodes if isinstance(x, Loop) and x.axis]

    @cached_property
    def lanes(self) -> dict[str, int]:
        """Over how many PEs each dimension is spread."""
        return _trips(self.spatial)

    @cached_property
    def keeps(self) -> dict[Keep, dict[str, int]]:
        """From the outside in, each with the iterations of the temporal loops within it."""
        return {
            node: _trips(x for x in self.nodes[i:] if isinstance(x, Loop) and not x.axis)
            for i, node in enumerate(self.nodes)
            if isinstance(node, Keep)
        }

    def buffers(self, hardware: Hardware) -> dict[Keep, Callable[[str], int]]:
        """What the levels of a core keep, from the outside in, with the size of its tile."""
        return {
            keep: partial(lambda own, dim: own.get(dim, 1) * self.lanes.get(dim, 1), trips)
            for keep, trips in self.keeps.items()
            if hardware.level(keep.level).per == CORE
        }

    def of_instruction(self, hardware: Hardware) -> "Mapping":
        """What is left inside the last level of a core."""
        start = max((self.nodes.index(keep) + 1 for keep in self.buffers(hardware)), default=0)
        spatial = [x for x in self.nodes[:start] if x in self.spatial]
        return Mapping((*self.nodes[start:], *spatial))

    def latched(self, operand: str, used: Iterable[str]) -> dict[str, int]:
        """The innermost loops, for which a multiplier keeps one element of an operand."""
        loops, own = [], set(used)
        for node in reversed(self.nodes):
            if isinstance(node, Keep) and node.operand == operand:
                break
            if isinstance(node, Loop) and not node.axis:
                if node.dim in own:
                    break
                loops.append(node)
        return _trips(loops)


@dataclass(frozen=True)
class Product:
    """The dimensions of a product; and the axes and the bytes of an element of each operand."""

    dims: tuple[str, ...]
    axes: tuple[tuple[Terms, ...], ...]
    widths: tuple[int, ...]

    def walks(self, operand: str) -> list[Terms]:
        """A dimension counts on the first axis that it walks."""
        seen: set[str] = set()
        walks = []
        for axis in self.axes[OPERANDS.index(operand)]:
            walks.append(tuple(x for x in axis if x[0] not in seen))
            seen.update(dict(axis))
        return [axis for axis in walks if axis]

    def used(self, operand: str) -> set[str]:
        return {dim for axis in self.walks(operand) for dim, _ in axis}

    def room(
        self,
        operand: str,
        size: Callable[[str], Any],
        with_gaps: bool,
        stored: dict[Terms, int] | None = None,
    ) -> Any:
        """The bytes of a tile. A buffer is a box, so it holds the gaps between windows too. An axis
        with padding has at most its `stored` positions."""
        room: Any = self.widths[OPERANDS.index(operand)]
        for axis in self.axes[OPERANDS.index(operand)] if with_gaps else self.walks(operand):
            span = 1 + sum(abs(coefficient) * (size(dim) - 1) for dim, coefficient in axis)
            span = np.minimum(span, stored[axis]) if stored and axis in stored else span
            room = room * (span if with_gaps else np.minimum(span, prod(size(d) for d, _ in axis)))
        return room


class _Round(NamedTuple):
    """`times` over, some lanes take `sizes` positions each, from multiples of `block` on."""

    times: int
    block: int
    sizes: tuple[int, ...]


@lru_cache(1 << 14)
def _rounds(extent: int, lanes: int, block: int, tile: int) -> list[_Round]:
    """A dimension goes to the lanes in blocks, through which each steps tile by tile."""
    rounds = []
    for times, size in ((extent // (block * lanes), block * lanes), (1, extent % (block * lanes))):
        if times and size:
            own = ceil_div(size, lanes)
            full = ceil_div(size, own) - 1
            last = size - full * own
            edges = {0, last // tile, ceil_div(last, tile), own // tile, ceil_div(own, tile)}
            for start, end in pairwise(sorted(edges)):
                sizes = [min(n - start * tile, tile) for n in (*[own] * full, last)]
                rounds.append(_Round(times * (end - start), own, tuple(n for n in sizes if n > 0)))
    return rounds


def _distinct(coefficients: Sequence[int], positions: Sequence[Any]) -> int:
    steps = (np.asarray(own) * c for c, own in zip(coefficients, positions, strict=True))
    return len(reduce(lambda a, b: np.unique(np.add.outer(a, b)), steps))


@lru_cache(1 << 16)
def _delivered(
    coefficients: tuple[int, ...], cuts: tuple[tuple[int, int, int], ...], once: bool, *sizes: int
) -> int:
    """The positions of an axis that the lanes take in all rounds: each lane by itself, or `once`
    for all that need it in the same round. A dimension that an operand lacks has coefficient 0."""
    total = 0
    for rounds in product(*(_rounds(int(n), *cut) for n, cut in zip(sizes, cuts, strict=True))):
        if coefficients == (0,):
            taken = 1 if once else len(rounds[0].sizes)
        elif once:
            own = [
                [lane * x.block + i for lane, n in enumerate(x.sizes) for i in range(n)]
                for x in rounds
            ]
            taken = _distinct(coefficients, own)
        else:
            taken = sum(
                prod(x.sizes.count(n) for x, n in zip(rounds, shape, strict=True))
                * _distinct(coefficients, [range(n) for n in shape])
                for shape in product(*({*x.sizes} for x in rounds))
            )
        total += prod(x.times for x in rounds) * taken
    return total


def _tiles(
    own: Product, mapping: Mapping, operand: str, latches: bool
) -> Iterator[tuple[str | None, dict[str, int]]]:
    """The levels in a PE that keep an operand, and then the multiplier, with their tiles."""
    yield from ((x.level, tile) for x, tile in mapping.keeps.items() if x.operand == operand)
    yield None, mapping.latched(operand, own.used(operand)) if latches else {}


def array_cycles(own: Product, mapping: Mapping, shapes: Shapes) -> Any:
    lanes = mapping.lanes
    return prod(
        1.0 * sum(n * ceil_div(sizes[dim], lanes.get(dim, 1)) for n, sizes in shapes([dim]))
        for dim in own.dims
    )


def array_accesses(
    own: Product,
    mapping: Mapping,
    hardware: Hardware,
    shapes: Shapes,
    homes: Sequence[str],
    fresh: Any,
) -> Accesses:
    """What the array's instructions read and write, in each PE and in their operands' `homes`.

    `fresh` sums start from a constant, and so are not read.
    """
    tiles = {x: list(_tiles(own, mapping, x, x in hardware.latched)) for x in OPERANDS}
    every = [tile for chain in tiles.values() for _, tile in chain]
    blocks = {dim: max(tile.get(dim, 1) for tile in every) for dim in own.dims}

    def delivered(operand: str | None, tile: dict[str, int], once: bool) -> Any:
        """The bytes of an operand; without one, the number of deliveries."""
        total: Any = float(own.widths[OPERANDS.index(operand)] if operand else 1)
        walks, used = (own.walks(operand), own.used(operand)) if operand else ([], set())
        for axis in walks + [((dim, 0),) for dim in own.dims if dim not in used]:
            dims, coefficients = zip(*axis, strict=True)
            cuts = tuple((mapping.lanes.get(d, 1), blocks[d], tile.get(d, 1)) for d in dims)
            count: Any = np.frompyfunc(partial(_delivered, coefficients, cuts, once), len(dims), 1)
            count = np.asarray if len(dims) == 1 and coefficients[0] else count
            parts = (n * np.asarray(count(*x.values()), float) for n, x in shapes(dims))
            total = total * sum(parts)
        return total

    accesses = Accesses()
    for (operand, chain), home in zip(tiles.items(), homes, strict=True):
        each = [delivered(operand, tile, False) for _, tile in chain]
        once = operand in hardware.multicast
        first = delivered(operand, chain[0][1], True) if once else each[0]
        resumed = first - fresh * own.widths[-1]
        ways = (resumed, first) if operand == OUTPUTS else (first, 0)
        if (memory := hardware.level(home)).word > 1:
            words = memory.in_words(first, delivered(None, chain[0][1], once))
            ways = np.rint(ways[0] * words / first), np.rint(ways[1] * words / first)
        accesses.add(home, operand, *ways)
        for (level, _), filled, taken in zip(chain, each, each[1:], strict=False):
            assert level is not None
            if operand == OUTPUTS:  # only one PE of a spatial sum resumes it; the others start anew
                touched = taken + filled - (each[0] - resumed)
                accesses.add(level, operand, touched, touched)
            else:
                accesses.add(level, operand, taken, filled)
    return accesses
