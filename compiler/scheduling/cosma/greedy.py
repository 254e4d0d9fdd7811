"""A given order over a first-fit allocator, with Belady's or greedy eviction.

These are COSMA's baselines, and its first plans.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from accc.scheduling.arena import first_fit
from accc.scheduling.cosma.options import Option
from accc.scheduling.cosma.pareto_sets import ParetoSets
from accc.scheduling.cosma.plans import WORKSPACE, settled, using_free_space
from accc.scheduling.cosma.problem import Plan, Problem, Step

# Belady evicts what is needed last. Greedy evicts whatever frees the room at the least cost.
Eviction: TypeAlias = Literal["belady", "greedy"]
EVICTIONS: tuple[Eviction, ...] = ("belady", "greedy")


def baseline(
    problem: Problem, pareto_sets: ParetoSets, order: Iterable[int], eviction: Eviction
) -> Plan:
    """Give each operator in turn the option that costs least now. Nothing is fused."""
    agenda = [
        (i, [o for kind, x in pareto_sets[i].items() if not kind.fuses for o in x.spread(3)])
        for i in order
    ]
    return follow(problem, pareto_sets, agenda, eviction)


def follow(
    problem: Problem,
    pareto_sets: ParetoSets,
    agenda: Sequence[tuple[int, Sequence[Option]]],
    eviction: Eviction,
    wishes: Sequence[Mapping[int, int]] = (),
) -> Plan:
    """Run the operators of an agenda in order, each with one of the options that it lists.

    `wishes` has, for each of them, addresses to use where that is possible.
    """
    uses: dict[int, list[int]] = {tensor: [] for tensor in range(len(problem.sizes))}
    for time, (i, options) in enumerate(agenda):
        for tensor in problem.reads(i, options[0]):
            uses[tensor].append(time)
    chip, steps = _Chip(problem, eviction, uses, {}, set()), []
    for time, (i, options) in enumerate(agenda):
        wish = wishes[time] if wishes else {}
        attempts = (chip.attempt(time, i, option, wish) for option in options)
        _, step, chip = min(attempts, key=lambda attempt: attempt[0])
        steps.append(step)
    return using_free_space(problem, pareto_sets, settled(problem, steps))


@dataclass(frozen=True)
class _Chip:
    """`addresses` has the tensors that a later step reads. `unsaved` ones are nowhere else."""

    problem: Problem
    eviction: Eviction
    uses: Mapping[int, Sequence[int]]
    addresses: Mapping[int, int]
    unsaved: set[int]

    def attempt(
        self, time: int, i: int, option: Option, wish: Mapping[int, int]
    ) -> tuple[int, Step, "_Chip"]:
        """What an option costs now, with the return of what it evicts; its step; the chip after."""
        problem, writes = self.problem, set(self.problem.operators[i].writes)
        # Operands that lie badly leave no gap for the rest, and then everything has to go.
        kept = {t: at for t, at in self.addresses.items() if wish.get(t, at) == at}
        none: Mapping[int, int] = {}
        tries = (kept, wish), (self.addresses, none), (none, wish), (none, none)
        placed = next(filter(None, (self._place(time, option, *how) for how in tries)))
        workspace = placed.pop(WORKSPACE)
        addresses = {t: placed[t] for t in option.resident}
        fetched = {t for t in option.resident - writes if self.addresses.get(t) != placed[t]}
        if option.overwrites:
            del placed[option.overwrites[1]]
        wanted = {t for t in {*self.addresses, *addresses} if self._next_use(t, time)}
        evicted = wanted - placed.keys()
        streamed = problem.reads(i, option) - option.resident
        saved = (evicted | fetched | streamed) & self.unsaved
        saved |= writes & option.resident & problem.results
        cost = option.cost + sum(problem.prices[t] for t in (*fetched, *saved, *evicted))
        unsaved = (self.unsaved | (writes & option.resident)) - saved
        staying = {t: at for t, at in placed.items() if t in wanted}
        after = _Chip(problem, self.eviction, self.uses, staying, unsaved & wanted)
        return cost, Step(i, option, addresses, frozenset(fetched), workspace), after

    def _next_use(self, tensor: int, time: int) -> int | None:
        later = bisect_right(self.uses[tensor], time)
        return self.uses[tensor][later] if later < len(self.uses[tensor]) else None

    def _place(
        self, time: int, option: Option, start: Mapping[int, int], wish: Mapping[int, int]
    ) -> dict[int, int] | None:
        """Where everything lies once the option's tensors and buffers are in."""
        placed, capacity = dict(start), self.problem.capacity
        rooms = {t: self.problem.rooms[t] for t in (*start, *option.resident)}
        rooms[WORKSPACE] = self.problem.aligned(option.space)
        own, (new, old) = {*option.resident, WORKSPACE}, option.overwrites or (None, None)

        def fit(size: int, tensors: Iterable[int]) -> int | None:
            return first_fit([(placed[t], rooms[t]) for t in tensors], size, capacity)

        def under(at: int, size: int) -> set[int]:
            return {t for t, x in placed.items() if max(at, x) < min(at + size, x + rooms[t])}

        arriving = sorted(own - placed.keys(), key=lambda t: (t == WORKSPACE, -rooms[t], t))
        for block in sorted(arriving, key=lambda t: t not in wish):
            if block == new:
                continue
            size = rooms[block]
            at = wish.get(block)
            if at is None or at + size > capacity or under(at, size) & own:
                at = fit(size, placed)
            if at is None and self.eviction == "belady":
                victims = sorted(
                    placed.keys() - own, key=lambda t: (self._next_use(t, time) or 0, t)
                )
                while at is None and victims:
                    victims.pop()
                    at = fit(size, [*victims, *(own & placed.keys())])
            elif at is None:
                edges = {0, *(x + rooms[t] for t, x in placed.items())}
                windows = [(x, under(x, size)) for x in edges if x + size <= capacity]
                costs = [
                    (sum(self.problem.prices[t] * (1 + (t in self.unsaved)) for t in victims), x)
                    for x, victims in windows
                    if not victims & own
                ]
                at = min(costs)[1] if costs else None
            if at is None:
                return None
            for victim in under(at, size):
                del placed[victim]
            placed[block] = at
        if new is not None and old is not None:
            placed[new] = placed[old]
        return placed
