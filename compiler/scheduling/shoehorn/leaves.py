"""What the products or folds of an operator cost, for a grid of tile sizes in the scratchpad.

A tile is split among the cores. In each, it passes through the levels that the mapping names.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div, round_up
from accc.runtime.npu import mapping as mappings
from accc.runtime.npu.hardware import CORE, OPERANDS, OUTPUTS, Accesses, Hardware
from accc.scheduling.shoehorn.cost import untiled_dims
from accc.scheduling.shoehorn.problem import Axis, Operand, Problem

# The steps of the loops over one dimension, from the outside in. Of a loop with a negative step,
# only the first iteration counts.
Chain = tuple[int, ...]
# The shapes of tiles, each after its number.
Shapes = Sequence[tuple[Any, Mapping[str, Any]]]
Steps = tuple[tuple[str, tuple[int, ...]], ...]


def last_dim(operand: Operand) -> str | None:
    """The dimension along which neighbouring elements lie, if one alone does."""
    terms = next((axis.terms for axis in reversed(operand.axes) if axis.terms), ())
    return terms[0][0] if len(terms) == 1 else None


def _blocks(
    hardware: Hardware, blocks: Callable[[Any], Any], shapes: Shapes, last: str | None
) -> Any:
    """How many blocks some tiles are cut into. With `rtl`, each lies along `last`."""
    if not hardware.rtl:
        return sum(count * blocks(prod(sizes.values())) for count, sizes in shapes)
    return sum(
        count * blocks(sizes.get(last or "", 1)) * prod(n for d, n in sizes.items() if d != last)
        for count, sizes in shapes
    )


def vector_cycles(hardware: Hardware, shapes: Shapes, last: str | None, reads: int = 1) -> Any:
    """With `rtl`, each of the operands that it `reads` anew for every vector takes a cycle."""
    cycles = _blocks(hardware, hardware.lane_cycles, shapes, last)
    cycles = cycles * (max(reads, 1) if hardware.rtl else 1)
    return cycles + sum(count for count, _ in shapes) * hardware.vector_latency


@dataclass(frozen=True)
class Leaf:
    """A product of two `factors`, or a fold of one, into sums in the memory `sum_memory`."""

    dims: tuple[tuple[str, int], ...]
    reductions: tuple[tuple[str, int], ...]
    factors: tuple[Operand, ...]
    sum_width: int
    sum_memory: int = 0
    byte_dim: str | None = None
    last_dim: str | None = None

    @staticmethod
    def of(problem: Problem) -> "Leaf":
        work = problem.work
        assert work is not None
        sums = work.sum_width, problem.accumulator_memory
        return Leaf(
            problem.dims,
            problem.reductions,
            work.factors,
            *sums,
            work.byte_dim,
            last_dim(work.result),
        )

    @cached_property
    def extents(self) -> dict[str, int]:
        return dict(self.dims + self.reductions)

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        axes = tuple(Axis(((dim, 1),), 0, extent - 1) for dim, extent in self.dims)
        return *self.factors, Operand(axes, self.sum_width, self.sum_memory)

    @cached_property
    def product(self) -> mappings.Product:
        axes = tuple(tuple(axis.terms for axis in x.axes) for x in self.operands)
        return mappings.Product(tuple(self.extents), axes, tuple(x.width for x in self.operands))

    @cached_property
    def roles(self) -> tuple[list[str], list[str], list[str], list[str]]:
        """A product's groups, which both factors use; its terms; the second factor's channels; and
        the positions."""
        first, second = (factor.dims for factor in self.factors)
        dims = dict(self.dims)
        groups, channels = (
            [d for d in dims if d in own] for own in (first & second, second - first)
        )
        terms = [dim for dim, _ in self.reductions if dim != self.byte_dim]
        return groups, terms, channels, [dim for dim in dims if dim not in second]

    def multiples(self, mapping: mappings.Mapping, hardware: Hardware) -> dict[str, int]:
        """The sizes of which a tile fills the array."""
        if len(self.factors) != 2:
            return {}
        if hardware.is_mapped:
            return {dim: n for dim, n in mapping.lanes.items() if dim in self.extents}
        groups, _, channels, positions = self.roles
        terms = [dim for dim, _ in self.reductions[:1]]
        rows, columns, _ = hardware.laid_out(terms, channels[-1:], positions[-1:])
        across = dict.fromkeys(columns or groups[-1:], hardware.columns)
        return dict.fromkeys(rows, hardware.rows) | across

    def room_in_pe(self, role: str, trips: Callable[[str], Any]) -> Any:
        """The bytes of a lane's tile. Padding takes none."""
        axes = self.operands[OPERANDS.index(role)].axes
        stored = {x.terms: max(x.high - x.low + 1, 1) for x in axes if len(x.terms) > 1}
        return self.product.room(role, trips, False, stored)

    def rooms(self, mapping: mappings.Mapping, hardware: Hardware) -> dict[mappings.Keep, int]:
        """The bytes of each tile that the mapping keeps."""
        rooms = {}
        for keep, trips in mapping.keeps.items():
            boxed = hardware.level(keep.level).per == CORE
            sizes = {
                dim: min(trips.get(dim, 1) * lanes, extent)
                if boxed
                else min(trips.get(dim, 1), ceil_div(extent, lanes))
                for dim, extent in self.extents.items()
                for lanes in [mapping.lanes.get(dim, 1)]
            }
            room = partial(self.product.room, with_gaps=True) if boxed else self.room_in_pe
            rooms[keep] = int(room(keep.operand, sizes.__getitem__))
        return rooms

    def doubled(self, mapping: mappings.Mapping, hardware: Hardware) -> set[str]:
        """The levels that have room for two copies of their tiles."""
        taken: Counter[str] = Counter()
        for keep, room in self.rooms(mapping, hardware).items():
            taken[keep.level] += room
        return {name for name, room in taken.items() if 2 * room <= hardware.level(name).size}


def core_step(size: Any, unit: int, cores: int) -> Any:
    """Each core's part of a tile, in whole `unit`s."""
    return round_up(ceil_div(size, cores), unit)


@lru_cache(1 << 14)
def _sizes(extent: int, chain: Chain) -> tuple[tuple[int, int], ...]:
    """The sizes of the innermost tiles, each with its number."""
    if not chain:
        return ((extent, 1),)
    counts: Counter[int] = Counter()
    for size, count in _sizes(extent, chain[:-1]):
        if (step := chain[-1]) < 0:
            counts[min(size, -step)] += count
        else:
            counts[step] += count * (size // step)
            counts[size % step] += count
    return tuple((size, count) for size, count in counts.items() if size and count)


def _ranges(extent: int, chain: Chain) -> tuple[Array, Array]:
    """The first and the last position of each innermost tile."""
    starts, ends = np.zeros(1, np.int64), np.full(1, extent)
    for step in chain:
        if step > 0:
            starts = np.add.outer(starts, np.arange(0, (ends - starts).max(), step))
            inside = starts < ends[:, None]
            starts, ends = starts[inside], np.repeat(ends, inside.sum(1))
        ends = np.minimum(starts + abs(step), ends)
    return starts, ends - 1


@lru_cache(1 << 16)
def _loads(axis: Axis, cuts: tuple[tuple[int, Chain], ...]) -> int:
    """The stored positions of an axis that all tiles reach."""
    if len(cuts) == 1 and axis.terms[0][1] == 1 and axis.low <= 0 and axis.high >= cuts[0][0] - 1:
        return sum(size * count for size, count in _sizes(*cuts[0]))
    first = last = np.zeros(1, np.int64)
    for (_, coefficient), cut in zip(axis.terms, cuts, strict=True):
        low, high = (x * coefficient for x in _ranges(*cut)[:: 1 if coefficient > 0 else -1])
        first, last = np.add.outer(first, low).ravel(), np.add.outer(last, high).ravel()
    return int(np.maximum(np.minimum(last, axis.high) - np.maximum(first, axis.low) + 1, 0).sum())


class _Tiles:
    """The tiles within some loops. Each dimension has a chain for each place along its own axis of
    the grid, and all results broadcast over that grid."""

    def __init__(self, extents: Mapping[str, int], chains: Mapping[str, Sequence[Chain]]) -> None:
        self._extents, self._chains = extents, chains
        self._slots: dict[str, list[tuple[Array, Array]]] = {}

    def within(self, step: Any) -> "_Tiles":
        chains = {d: [(*x, step(d)) for x in own] for d, own in self._chains.items()}
        return _Tiles(self._extents, chains)

    def _on_grid(self, values: Any, dims: Iterable[str]) -> Array:
        shape = [len(own) if dim in dims else 1 for dim, own in self._chains.items()]
        return np.reshape(values, shape)

    def _slots_of(self, dim: str) -> list[tuple[Array, Array]]:
        if dim not in self._slots:
            rows = [_sizes(self._extents[dim], chain) for chain in self._chains[dim]]
            most = max(map(len, rows))
            table = np.array([[*row, *[(1, 0)] * (most - len(row))] for row in rows]).T
            self._slots[dim] = [
                (self._on_grid(counts, [dim]), self._on_grid(sizes, [dim]))
                for sizes, counts in zip(*table, strict=True)
            ]
        return self._slots[dim]

    def full(self, dim: str) -> "_Tiles | None":
        """Those that are as large as the first along a dimension, if any other is smaller."""
        if len(slots := self._slots_of(dim)) == 1:
            return None
        some = _Tiles(self._extents, self._chains)
        some._slots = self._slots | {dim: slots[:1]}
        return some

    def shapes(self, dims: Sequence[str]) -> list[tuple[Any, dict[str, Any]]]:
        return [
            (prod(n for n, _ in slots), {d: x for d, (_, x) in zip(dims, slots, strict=True)})
            for slots in product(*map(self._slots_of, dims))
        ]

    def count(self, dims: Iterable[str]) -> Any:
        return prod((sum(n for n, _ in self._slots_of(dim)) for dim in dims), start=1.0)

    def elements(self, dims: Iterable[str]) -> Any:
        return prod((sum(n * x for n, x in self._slots_of(dim)) for dim in dims), start=1.0)

    def moved(self, operand: Operand) -> Any:
        """The bytes of an operand's tiles, over all visits."""
        moved = operand.width * self.count(d for d in self._extents if d not in operand.dims)
        for axis in operand.axes:
            dims = [dim for dim in self._extents if dim in dict(axis.terms)]
            loads = []
            for chains in product(*(self._chains[dim] for dim in dims)):
                own = dict(zip(dims, chains, strict=True))
                loads.append(_loads(axis, tuple((self._extents[d], own[d]) for d, _ in axis.terms)))
            moved = moved * self._on_grid(loads, dims)
        return moved


def _systolic_cycles(leaf: Leaf, hardware: Hardware, tiles: _Tiles) -> Any:
    groups, *others = leaf.roles
    rows, columns, streamed = hardware.laid_out(*others)
    down = _blocks(hardware, hardware.row_blocks, tiles.shapes(rows), last_dim(leaf.factors[0]))
    across = sum(
        n * hardware.column_blocks(*(prod(x[d] for d in own) for own in (groups, columns)))
        for n, x in tiles.shapes(groups + columns)
    )
    along = sum(n * hardware.block_cycles(prod(x.values())) for n, x in tiles.shapes(streamed))
    return 1.0 * down * across * along


def _mapped_work(
    leaf: Leaf,
    mapping: mappings.Mapping,
    hardware: Hardware,
    tiles: _Tiles,
    homes: Sequence[str],
    fresh: Any,
) -> tuple[Any, Accesses]:
    """The cycles of a mapped array with its waits for data, and its accesses. A short last tile may
    wait for a port where the others do not, so it counts apart, along the worst dimension."""
    inner, pes = mapping.of_instruction(hardware), prod(mapping.lanes.values())

    def work(some: _Tiles, fresh: Any) -> tuple[Any, Accesses]:
        accesses = mappings.array_accesses(leaf.product, inner, hardware, some.shapes, homes, fresh)
        return mappings.array_cycles(leaf.product, inner, some.shapes), accesses

    cycles, accesses = work(tiles, fresh)
    longest = hardware.fed(cycles, accesses, pes)
    for dim in leaf.extents if any(map(hardware.byte_cycles, hardware.levels)) else ():
        if full := tiles.full(dim):
            own = [dim] * (dim in dict(leaf.dims))
            part, theirs = work(full, fresh * full.elements(own) / tiles.elements(own))
            (rest := Accesses(accesses)).include(theirs, -1)
            apart = hardware.fed(part, theirs, pes) + hardware.fed(cycles - part, rest, pes)
            longest = np.maximum(longest, apart)
    return longest, accesses


def _work(
    leaf: Leaf, mapping: mappings.Mapping, hardware: Hardware, tiles: _Tiles
) -> tuple[Any, Accesses]:
    """The cycles that one core takes for these tiles, and its accesses."""
    roles = OPERANDS if len(leaf.factors) == 2 else OPERANDS[::2]
    operands = dict(zip(roles, leaf.operands, strict=True))
    homes = {role: hardware.memory(x.memory).name for role, x in operands.items()}
    fresh, doubled = tiles.elements(dict(leaf.dims)), leaf.doubled(mapping, hardware)
    accesses, waiting, fetching, draining = Accesses(), 0, 0, 0
    for keep, step in mapping.buffers(hardware).items():
        tiles, role = tiles.within(step), keep.operand
        moved, visits = tiles.moved(operands[role]), tiles.count(leaf.extents)
        resumed = moved - fresh * leaf.sum_width if role == OUTPUTS else moved
        inwards, outwards = Accesses(), Accesses()
        inwards.add(homes[role], role, resumed, 0)
        inwards.add(keep.level, role, 0, resumed)
        outwards.add(keep.level, role, moved * (role == OUTPUTS), 0)
        outwards.add(homes[role], role, 0, moved * (role == OUTPUTS))
        issues, share = visits * hardware.issue_cycles, resumed / np.maximum(moved, 1)
        # A transfer takes a cycle, however small it is.
        fetch = np.maximum(hardware.port_cycles(inwards) + issues * share, visits * share)
        drain = np.maximum(hardware.port_cycles(outwards) + issues, visits) * (role == OUTPUTS)
        fetching, draining, homes[role] = fetching + fetch, draining + drain, keep.level
        if keep.level not in doubled:
            waiting = waiting + fetch + drain
        elif role == OUTPUTS:  # sums come back only when the last ones have left
            waiting = waiting + fetch + drain * share
        accesses.include(inwards)
        accesses.include(outwards)

    own, instructions = Accesses(), tiles.count(leaf.extents)
    if len(leaf.factors) == 2 and hardware.is_mapped:
        cycles, own = _mapped_work(leaf, mapping, hardware, tiles, [*homes.values()], fresh)
    else:
        for role, operand in operands.items():
            moved, sums = tiles.moved(operand), role == OUTPUTS
            own.add(homes[role], role, moved - fresh * leaf.sum_width * sums, moved * sums)
        if len(leaf.factors) == 2:
            cycles = hardware.fed(_systolic_cycles(leaf, hardware, tiles), own, 1)
        else:
            cycles = vector_cycles(hardware, tiles.shapes(list(leaf.extents)), leaf.last_dim)
            cycles = np.maximum(cycles, hardware.port_cycles(own))
    accesses.include(own)
    each = hardware.issue_cycles + hardware.fill_and_drain * (len(leaf.factors) == 2)
    cycles = cycles + instructions * each + waiting
    return np.maximum(cycles, np.maximum(fetching, draining)), accesses


class LeafCosts(NamedTuple):
    """Arrays with an axis for each of the leaf's dimensions. `split` is the position of the one
    along which the cores split a tile, or -1. `accesses` has those of each such choice."""

    cycles: Array
    energy: Array
    split: Array
    accesses: Mapping[int, Accesses]


@lru_cache(512)
def leaf_costs(
    leaf: Leaf, mapping: mappings.Mapping, hardware: Hardware, steps: Steps
) -> LeafCosts:
    """For all combinations of these tile sizes. The cores take the split that is fastest."""
    extents, units = leaf.extents, leaf.multiples(mapping, hardware)
    sizes = {dim: dict(steps).get(dim, (extent,)) for dim, extent in extents.items()}
    grid, fixed = [len(own) for own in sizes.values()], untiled_dims(extents, leaf.factors)
    splits = [i for i, (dim, _) in enumerate(leaf.dims) if dim not in fixed and hardware.cores > 1]
    macs = prod(extents.values()) // extents.get(leaf.byte_dim or "", 1) * (len(leaf.factors) == 2)

    def tiles(split: int, sign: int) -> _Tiles:
        chains: dict[str, Sequence[Chain]] = {d: [(n,) for n in own] for d, own in sizes.items()}
        for dim, _ in leaf.dims[split:][: split >= 0]:
            step = partial(core_step, unit=units.get(dim, 1), cores=hardware.cores)
            chains[dim] = [(n, sign * step(n)) for n in sizes[dim]]
        return _Tiles(extents, chains)

    best, accesses = np.full((3, *grid), np.inf), {}
    for split in splits or [-1]:
        cycles, accesses[split] = _work(leaf, mapping, hardware, tiles(split, 1))
        if split >= 0:
            cycles, _ = _work(leaf, mapping, hardware, tiles(split, -1))
        energy = hardware.access_energy(accesses[split]) + macs * hardware.mac_energy
        better = (cycles < best[0]) | ((cycles == best[0]) & (energy < best[1]))
        for row, value in enumerate((cycles, energy, split)):
            best[row] = np.where(better, value, best[row])
    return LeafCosts(best[0], best[1], best[2], accesses)
