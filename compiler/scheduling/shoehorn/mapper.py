"""The mapping of a product onto the array and the levels below the scratchpad.

For a given spatial mapping, what a level's tile costs depends on that tile alone, and the tiles of
all levels and operands must nest. So dynamic programming over a grid of tile sizes finds the best
loops, with each operand at its own place among them. The most promising spatial mappings each get
such a search, and the exact model of `leaves.py` picks among the results.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from itertools import permutations, product
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.runtime.npu.hardware import AXES, CHIP, CORE, OPERANDS, OUTPUTS, PE, Hardware, Level
from accc.runtime.npu.mapping import Keep, Loop, Mapping, MappingError
from accc.scheduling.objective import EDP, ENERGY, front
from accc.scheduling.shoehorn.dataflows import Choice, choices
from accc.scheduling.shoehorn.leaves import Leaf, leaf_costs
from accc.scheduling.shoehorn.mappings import check_mapping

# How many spatial mappings are searched, and how many times slower than the fastest they may be.
_SPATIAL, _TOO_SLOW = 12, 2
# So many come from the Pareto front, and so many of the best are searched again at other prices.
_FINALISTS = 3
# So many spatial mappings of some axes are combined with those of the next.
_BEAM = 2000
_MOST_POINTS = 4000
# The register in front of a multiplier, which holds one element of an operand at no cost.
_LATCH = ""

Rooms = dict[Keep, float]


def _even(extent: int, most: int) -> int:
    """The fewest lanes that take as few rounds as `most` do."""
    return int(ceil_div(extent, ceil_div(extent, most)))


def _along(extents: dict[str, int], choice: Choice, axis: str, size: int) -> list[tuple[Loop, ...]]:
    """The ways to fill an axis: with what is forced, and then with up to two dimensions."""
    forced = []
    for dim in choice.forced:
        forced.append(Loop(dim, _even(extents[dim], size), axis))
        size //= forced[-1].trips
    ways: list[tuple[Loop, ...]] = [()]
    free = [dim for dim in choice.allowed if dim not in choice.forced]
    for dim in free:
        counts = {_even(extents[dim], max(size // n, 1)) for n in range(1, min(size, 16) + 1)}
        ways += [(Loop(dim, n, axis),) for n in sorted(counts, reverse=True)]
    for a, b in permutations(free, 2):
        for n in sorted({_even(extents[a], n) for n in range(2, min(size // 2, 16) + 1)}):
            ways.append((Loop(a, n, axis), Loop(b, _even(extents[b], size // n), axis)))
    return list(dict.fromkeys(tuple(x for x in (*forced, *way) if x.trips > 1) for way in ways))


def _fits(leaf: Leaf, hardware: Hardware, size: Callable[[str], Any]) -> Any:
    """Whether the levels of a core hold one tile of these sizes."""
    fits: Any = True
    for level in hardware.levels_per(CORE):
        fits = fits & (sum(leaf.product.room(x, size, True) for x in level.holds) <= level.size)
    return fits


def _spatial(leaf: Leaf, hardware: Hardware) -> list[tuple[Loop, ...]]:
    """Some of the Pareto front of cycles against the bytes that enter the array in all of them;
    and the fastest for each set of spread dimensions, since those are lost to reuse in time.

    A systolic array has its own layout, so it gets the least tile that fills it, as plain loops.
    """
    extents, own = leaf.extents, leaf.product
    if not hardware.is_mapped:
        tile = {d: min(n, extents[d]) for d, n in leaf.multiples(Mapping(), hardware).items()}
        while not _fits(leaf, hardware, lambda dim: tile.get(dim, 1)):
            largest = max(tile, key=tile.__getitem__)
            tile[largest] = ceil_div(tile[largest], 2)
        return [tuple(Loop(dim, n) for dim, n in tile.items() if n > 1)]
    whole = np.array([*extents.values()], np.int64)
    found: list[tuple[Loop, ...]] = [()]
    lanes = np.ones((1, len(whole)), np.int64)
    cycles = entering = np.ones(1)
    allowed = choices(own, hardware.dataflow, OUTPUTS in hardware.multicast)
    for choice, axis, size in zip(allowed, AXES, hardware.shape, strict=False):
        if size == 1:
            continue
        ways = [*_along(extents, choice, axis, size), ()]
        added = np.array([[Mapping(way).lanes.get(dim, 1) for dim in extents] for way in ways])
        lanes = (lanes[:, None] * added.astype(np.int64)).reshape(len(lanes) * len(ways), -1)
        sizes = dict(zip(extents, np.minimum(lanes, whole).T, strict=True))
        cycles = ceil_div(whole, lanes).prod(1, dtype=float)
        entering = cycles * sum(
            own.room(x, sizes.__getitem__, False) * (1 + (x == OUTPUTS))
            if x in hardware.multicast
            else width * lanes.prod(1)
            for x, width in zip(OPERANDS, own.widths, strict=True)
        )
        order = np.lexsort((entering, cycles))
        order = order[np.broadcast_to(_fits(leaf, hardware, sizes.__getitem__), len(order))[order]]
        codes = lanes[order] @ np.cumprod([1, *lanes.max(0)[:-1] + 1], dtype=float)
        order = order[np.sort(np.unique(codes, return_index=True)[1])]  # one of each that are alike
        order = np.unique(np.append(order[:_BEAM], np.flatnonzero((lanes == 1).all(1))[:1]))
        found = [found[i // len(ways)] + ways[i % len(ways)] for i in order]
        lanes, cycles, entering = lanes[order], cycles[order], entering[order]
    best = front(cycles, entering)
    best = best[cycles[best] <= _TOO_SLOW * cycles.min()]
    best = best[np.linspace(0, len(best) - 1, _FINALISTS).round().astype(int)]
    order = np.lexsort((entering, cycles))
    order = order[cycles[order] <= _TOO_SLOW * cycles.min()]
    others = order[np.sort(np.unique(lanes[order] > 1, return_index=True, axis=0)[1])]
    return [found[i] for i in dict.fromkeys([*best, *others])][:_SPATIAL]


def _trip_counts(whole: dict[str, int]) -> dict[str, Array]:
    """For each dimension: its divisors, and round numbers. The longest lists are thinned."""
    counts = {}
    for dim, n in whole.items():
        divisors = {x for i in range(1, min(n, 64) + 1) if n % i == 0 for x in (i, n // i)}
        round_ones = {x << i for x in (1, 3) for i in range(n.bit_length())}
        far = {x for x in round_ones if x < n and all(not 0.8 < x / y < 1.25 for y in divisors)}
        counts[dim] = sorted(divisors | far)
    while prod(map(len, counts.values())) > _MOST_POINTS:
        dim = max(counts, key=lambda d: len(counts[d]))
        if len(own := counts[dim]) < 3:
            break
        # What goes is close to its neighbours, large, and best no divisor.
        worth = [
            np.log(c / a) * (1 + (whole[dim] % b == 0)) / np.log(b + 2)
            for a, b, c in zip(own, own[1:], own[2:], strict=False)
        ]
        del own[1 + int(np.argmin(worth))]
    return {dim: np.array(own) for dim, own in counts.items()}


@dataclass(frozen=True)
class _Found:
    """`outer` is a tile for the scratchpad, and `moved` about what DRAM moves with that."""

    mapping: Mapping
    outer: dict[str, int]
    moved: float


class _Temporal:
    """The search around one spatial mapping. A point of its grid is a tile, in iterations."""

    def __init__(self, leaf: Leaf, hardware: Hardware, base: tuple[Loop, ...]) -> None:
        self._leaf, self._hardware, self._base = leaf, hardware, base
        extents = leaf.extents
        self._unit = {d: prod(x.trips for x in base if x.dim == d) for d in extents}
        whole = {dim: ceil_div(n, self._unit[dim]) for dim, n in extents.items()}
        self._counts = _trip_counts(whole)
        self._shape = tuple(map(len, self._counts.values()))
        self._trips = dict(zip(extents, np.ix_(*self._counts.values()), strict=True))
        self._rounds = {dim: ceil_div(whole[dim], n) for dim, n in self._trips.items()}
        self._visits = prod(self._rounds.values(), start=1.0)
        self._sizes = {d: np.minimum(n * self._unit[d], extents[d]) for d, n in self._trips.items()}
        # The sizes of an average tile, of all lanes and of one.
        self._mean = {dim: extents[dim] / n for dim, n in self._rounds.items()}
        self._in_lane = {dim: whole[dim] / n for dim, n in self._rounds.items()}
        self._lanes = prod(extents[dim] / whole[dim] for dim in extents)
        # A tile nests in its multiples, and in the whole.
        self._nests = [(x[:, None] % x == 0) | (x == x[-1])[:, None] for x in self._counts.values()]
        self._covers = [
            np.argwhere(strict & ~(strict @ strict)).tolist()
            for strict in (x & ~np.eye(len(x), dtype=bool) for x in self._nests)
        ]
        self._moved, self._fills = self._from_dram()

    def _from_dram(self) -> tuple[Any, Any]:
        """The traffic if one operand is stationary, and so is any that is small beside its memory;
        and the share that the tiles take of the fullest memory."""
        leaf, own, moved = self._leaf, self._leaf.product, []
        rooms: dict[Level, Any] = dict.fromkeys(self._hardware.levels_per(CHIP), 0)
        for role, operand in zip(OPERANDS, leaf.operands, strict=True):
            level = self._hardware.memory(operand.memory)
            rooms[level] = rooms[level] + own.room(role, self._sizes.__getitem__, True)
            always = own.room(role, self._mean.__getitem__, True) * self._visits
            once = always / prod(n for d, n in self._rounds.items() if d not in own.used(role))
            if role == OUTPUTS:  # results leave as narrow as the inputs came
                narrow = once * own.widths[0] / own.widths[-1]
                always, once = 2 * (always - once) + narrow, narrow
            stays = 3 * own.room(role, leaf.extents.__getitem__, True) <= level.size
            moved.append((once if stays else always, once))
        least = sum(x for x, _ in moved) - reduce(np.maximum, (a - b for a, b in moved))
        return least, reduce(np.maximum, (room / level.size for level, room in rooms.items()))

    def _closed(self, cost: Array) -> Array:
        """For each tile, the least cost of those that nest in it."""
        cost = np.array(np.broadcast_to(cost, self._shape))
        for axis, covers in enumerate(self._covers):
            rows = np.moveaxis(cost, axis, 0)[:, None]
            for outer, inner in covers:
                np.minimum(rows[outer], rows[inner], out=rows[outer])
        return cost

    def _chains(self, place: str) -> list[list[Keep]]:
        """For each operand, what keeps it, from the inside out."""
        levels = self._hardware.levels_per(place)[::-1]
        latched = self._hardware.latched if place == PE and self._hardware.is_mapped else ()
        return [
            [
                *[Keep(_LATCH, role)] * (role in latched),
                *(Keep(x.name, role) for x in levels if role in x.holds),
            ]
            for role in OPERANDS
        ]

    def _above(self, keep: Keep) -> Level:
        levels = self._hardware.levels
        before = next((i for i, x in enumerate(levels) if x.name == keep.level), len(levels))
        own = [x for x in levels[:before] if x.per != CHIP and keep.operand in x.holds]
        memory = self._leaf.operands[OPERANDS.index(keep.operand)].memory
        return own[-1] if own else self._hardware.memory(memory)

    def _cost(self, keep: Keep, limits: Rooms, port_price: float) -> Any:
        """Of filling and emptying what keeps a tile. It is infinite where that does not fit."""
        hardware, own, role = self._hardware, self._leaf.product, keep.operand
        level, above = hardware.level(keep.level) if keep.level else None, self._above(keep)
        if level and level.per == CORE:
            fits = own.room(role, self._sizes.__getitem__, True) <= limits[keep]
            filled = taken = own.room(role, self._mean.__getitem__, True) * self._visits
        else:
            room = own.room(role, self._trips.__getitem__, False)
            room = self._leaf.room_in_pe(role, self._trips.__getitem__) if level else room
            fits = room <= limits.get(keep, own.widths[OPERANDS.index(role)])
            filled = own.room(role, self._in_lane.__getitem__, False) * self._visits * self._lanes
            taken, count = filled, self._visits * self._lanes
            if above.per != PE and role in hardware.multicast:
                count = self._visits
                taken = own.room(role, self._mean.__getitem__, False) * count
            taken = above.in_words(taken, count) if above.word > 1 else taken
        cost = taken * self._price(above, True, role == OUTPUTS, port_price)
        if level:
            cost = cost + filled * self._price(level, role == OUTPUTS, True, port_price)
        return np.where(fits, cost, np.inf)

    def _price(self, level: Level, reads: bool, writes: bool, port_price: float) -> float:
        cycles = self._hardware.byte_cycles(level) / (self._lanes if level.per == PE else 1)
        return float(level.energy(reads, writes) + (reads + writes) * cycles * port_price)

    def _instruction(self, price: float, port_price: float) -> Any:
        """What depends on the size of the array's instructions."""
        hardware, leaf = self._hardware, self._leaf
        if hardware.is_mapped:
            return (hardware.issue_cycles + hardware.fill_and_drain) * price * self._visits
        cycles = hardware.product_cycles(*(prod(self._sizes[d] for d in x) for x in leaf.roles))
        touched = sum(
            leaf.product.room(x, self._mean.__getitem__, True)
            * self._price(self._above(Keep(_LATCH, x)), True, x == OUTPUTS, port_price)
            for x in OPERANDS
        )
        return ((cycles + hardware.issue_cycles) * price + touched) * self._visits

    def _orders(
        self, chains: Sequence[Sequence[Keep]], start: Array, costs: dict[Keep, Any]
    ) -> tuple[Array, Callable[[tuple[int, ...]], Iterator[tuple[Keep, tuple[int, ...]]]]]:
        """For each tile, the least cost of all that the chains keep within it, in any order; and a
        function that lists those from the outside in, each with its own tile."""

        def steps(state: tuple[int, ...]) -> Iterator[tuple[Keep, tuple[int, ...]]]:
            for i, count in enumerate(state):
                if count:
                    yield chains[i][count - 1], (*state[:i], count - 1, *state[i + 1 :])

        first, *states = product(*(range(len(chain) + 1) for chain in chains))
        best = {first: start}
        for state in states:
            options = (best[before] + costs[keep] for keep, before in steps(state))
            best[state] = self._closed(reduce(np.minimum, options))

        def trace(point: tuple[int, ...]) -> Iterator[tuple[Keep, tuple[int, ...]]]:
            state = [first, *states][-1]
            while state != first:
                options = [
                    (*self._least(best[before] + costs[keep], point), keep, before)
                    for keep, before in steps(state)
                ]
                _, point, keep, state = min(options, key=lambda option: option[0])
                yield keep, point

        return best[[first, *states][-1]], trace

    def _least(self, cost: Array, within: tuple[int, ...]) -> tuple[float, tuple[int, ...]]:
        """The best tile that nests in another. Ties go to the larger."""
        inside = [np.flatnonzero(x[at])[::-1] for x, at in zip(self._nests, within, strict=True)]
        part = np.broadcast_to(cost, self._shape)[np.ix_(*inside)]
        at = np.unravel_index(part.argmin(), part.shape)
        return float(part.min()), tuple(int(x[i]) for x, i in zip(inside, at, strict=True))

    def limits(
        self, used: Rooms | None = None, favoured: str | None = None, halves: bool = True
    ) -> Rooms:
        """Each tile's room: what it has `used`, or the least, and a share of the rest. With
        `halves`, a level of a core keeps half its room for second copies, if it can."""
        limits, own = {}, self._leaf.product
        for level in (x for x in self._hardware.levels if x.per != CHIP):
            unit = self._unit if level.per == CORE else {}
            sizes = {dim: min(unit.get(dim, 1), n) for dim, n in self._leaf.extents.items()}
            keeps = [Keep(level.name, role) for role in level.holds]
            rooms = used or {x: own.room(x.operand, sizes.__getitem__, True) for x in keeps}
            taken = sum(rooms[keep] for keep in keeps)
            spare = (
                level.size / (1 + (halves and level.per == CORE and 2 * taken <= level.size))
                - taken
            )
            for keep in keeps:
                share = keep.operand == favoured if favoured in level.holds else 1 / len(keeps)
                limits[keep] = rooms[keep] + spare * share
        return limits

    def best(self, limits: Rooms, price: float, port_price: float, halves: bool) -> _Found:
        """A cycle costs `price` pJ, and one of a port `port_price`. With `halves`, the tiles in the
        scratchpad leave room for second copies."""
        hardware, inner, outer = self._hardware, self._chains(PE), self._chains(CORE)
        costs = {x: self._cost(x, limits, port_price) for own in inner + outer for x in own}
        for keep in (x for own in outer for x in own):
            costs[keep] = costs[keep] + self._visits * hardware.issue_cycles * port_price
        in_pes, trace_inner = self._orders(inner, np.zeros(self._shape), costs)
        in_pes = in_pes + self._instruction(price, port_price)
        in_core, trace_outer = self._orders(outer, self._closed(in_pes), costs)
        byte = hardware.dram_energy + port_price * hardware.burst_cycles / hardware.burst
        cost = in_core + self._moved * byte
        cost = cost + np.where(self._fills > max(self._fills.min(), 1 / (1 + halves)), np.inf, 0)
        _, top = self._least(cost, tuple(n - 1 for n in self._shape))
        kept = list(trace_outer(top))
        kept += trace_inner(self._least(in_pes, kept[-1][1] if kept else top)[1])

        nodes: list[Loop | Keep] = list(self._base)
        done = dict.fromkeys(self._counts, 1)
        for keep, point in reversed(kept):
            for (dim, counts), at in zip(self._counts.items(), point, strict=True):
                if (trips := ceil_div(int(counts[at]), done[dim])) > 1:
                    nodes.insert(0, Loop(dim, trips))
                    done[dim] *= trips
            nodes[:0] = [keep] * (keep.level != _LATCH)
        sizes = {d: int(np.broadcast_to(x, self._shape)[top]) for d, x in self._sizes.items()}
        moved = np.broadcast_to(self._moved, self._shape)[top]
        return _Found(Mapping(tuple(nodes)), sizes, float(moved))


class _Trial(NamedTuple):
    rank: float
    mapping: Mapping
    search: _Temporal
    port_price: float


_RANK = attrgetter("rank")


def _check_sizes(leaf: Leaf, hardware: Hardware) -> None:
    if leaf.byte_dim:
        raise MappingError(
            "narrow weights need a decoder between the scratchpad and the array, which a machine "
            "with further levels or a mapped array lacks; store them in a format of 8 bits or more"
        )
    for level in (x for x in hardware.levels if x.per != CHIP):
        least = sum(leaf.product.widths[OPERANDS.index(x)] for x in level.holds)
        if least > level.size:
            raise MappingError(
                f"the level {level.name} has {level.size} bytes, too few for one element of its "
                f"{' and '.join(level.holds)}; use --set levels.{level.name}.size={least} or more, "
                "or a narrower format"
            )


@lru_cache(1024)
def best_mapping(leaf: Leaf, hardware: Hardware, objective: str | None) -> Mapping:
    """Raises MappingError if the machine cannot run the product."""
    _check_sizes(leaf, hardware)
    power = hardware.peak_power or 1
    price = {ENERGY: hardware.leak + power * 1e-6, EDP: power / 4}.get(objective or "", power * 100)

    def costs(found: _Found) -> tuple[float, float]:
        steps = tuple((dim, (size,)) for dim, size in found.outer.items())
        own = leaf_costs(leaf, found.mapping, hardware, steps)
        cycles = max(own.cycles.item(), found.moved * hardware.burst_cycles / hardware.burst)
        energy = own.energy.item() + hardware.least_energy(found.moved) + hardware.leak * cycles
        # Where DRAM takes longer, a faster array still shortens the start and the end.
        return cycles + own.cycles.item() / 16, energy

    @cache
    def tried(
        search: _Temporal, limits: tuple[tuple[Keep, float], ...], port_price: float, halves: bool
    ) -> _Trial:
        found = search.best(dict(limits), price, port_price, halves)
        cycles, energy = costs(found)
        rank = cycles * (energy or 1) if objective == EDP else energy + price * cycles
        return _Trial(rank, found.mapping, search, port_price)

    def trial(search: _Temporal, port_price: float, halves: bool = True, **shares: Any) -> _Trial:
        return tried(
            search, tuple(search.limits(**shares, halves=halves).items()), port_price, halves
        )

    if not leaf.extents:
        levels = (x for x in hardware.levels if x.per != CHIP)
        return Mapping(tuple(Keep(x.name, role) for x in levels for role in x.holds))
    narrow = any(map(hardware.byte_cycles, hardware.levels)) or hardware.levels_per(CORE)
    port_prices = (0, price / 2) if narrow and objective != ENERGY else (0,)
    trials = [
        trial(_Temporal(leaf, hardware, x), port_prices[-1]) for x in _spatial(leaf, hardware)
    ]
    finalists = sorted(trials, key=_RANK)[:_FINALISTS]
    variants = product(finalists, port_prices, (True, False))
    best = min((trial(x.search, y, halves=halves) for x, y, halves in variants), key=_RANK)
    if any(len(x.holds) > 1 for x in hardware.levels if x.per != CHIP):
        for role in OPERANDS:  # each in turn gets the room that the others leave
            used = leaf.rooms(best.mapping, hardware)
            best = min(
                best, trial(best.search, best.port_price, used=used, favoured=role), key=_RANK
            )
    check_mapping(leaf, best.mapping, hardware)
    return best.mapping
