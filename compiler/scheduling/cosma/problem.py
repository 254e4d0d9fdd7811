"""What COSMA is asked, and what it answers. Tensors and operators are known by their numbers."""

from collections.abc import Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property

from accc.scheduling.cosma.options import Kind, Option, Options, Table
from accc.scheduling.errors import expect
from accc.scheduling.objective import Cost, total


def bits(mask: int) -> Iterator[int]:
    """The members of a set that is kept as a bit mask."""
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


@dataclass(frozen=True)
class Operator:
    """Tensors that an option does not make resident are read from and written to DRAM."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    options: Collection[Option]

    @cached_property
    def kinds(self) -> Mapping[Kind, Table]:
        return Options.of(self.options).kinds


@dataclass(frozen=True)
class Problem:
    """`operators` are in a valid default order. Tensors that none writes start in DRAM.

    `results` must end there. Addresses on chip are multiples of `alignment`, such as a bank's size.
    `transfers` has what it takes to fetch or spill each tensor, by default just its bytes. With
    `weights`, costs are those parts' weighted sums, and not traffic.
    """

    sizes: tuple[int, ...]
    operators: tuple[Operator, ...]
    results: frozenset[int]
    capacity: int
    alignment: int = 1
    transfers: tuple[Cost, ...] = ()
    weights: Cost = Cost(traffic=1)  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        expect(len(self.transfers) in (0, len(self.sizes)), "each tensor has one transfer, or none")
        expect(min((self.capacity, *self.sizes)) >= 0, "sizes and the capacity cannot be negative")
        expect(self.alignment > 0, f"the alignment cannot be {self.alignment}")
        tensors = set(range(len(self.sizes)))
        expect(
            self.results <= tensors, f"the results {sorted(self.results - tensors)} have no size"
        )
        for i, op in enumerate(self.operators):
            used = {*op.reads, *op.writes}
            expect(used <= tensors, f"operator {i} uses {sorted(used - tensors)}, with no size")
            expect(
                all(self.writer[t] == i for t in op.writes), f"operator {i} is not a sole writer"
            )
            early = [t for t in op.reads if self.writer.get(t, -1) >= i]
            expect(not early, f"operator {i} reads {early} before they are written")
        for i, op in enumerate(self.operators):
            expect(any(not x.fuses for x in op.kinds), f"operator {i} needs an option of its own")
            for fuses in dict.fromkeys(kind.fuses for kind in op.kinds):
                self._check_fusion(i, fuses)
            for kind in op.kinds:
                self._check(i, kind)

    def _check_fusion(self, i: int, fuses: tuple[int, ...]) -> None:
        members = {*fuses, i}
        for member in fuses:
            expect(0 <= member < i, f"operator {i} can only fuse earlier ones, and not {member}")
            made = self.operators[member].writes
            users = {consumer for t in made for consumer in self.consumers[t]}
            private = users and users <= members and self.results.isdisjoint(made)
            expect(private, f"operator {i} fuses {member}, whose results are not for it alone")

    def _check(self, i: int, kind: Kind) -> None:
        op, reads = self.operators[i], self.reads(i, kind)
        expect(kind.resident <= {*reads, *op.writes}, f"operator {i} holds another's tensor")
        if kind.overwrites:
            new, old = kind.overwrites
            valid = new in op.writes and old in reads and {new, old} <= kind.resident
            expect(
                valid and self.sizes[new] == self.sizes[old],
                f"operator {i} can overwrite only a resident operand as large as the result",
            )

    def weighted(self, weights: Cost) -> "Problem":
        """The same with other costs. It needs no second check, and shares what is known of it."""
        other = copy(self)
        vars(other).update(weights=weights)
        vars(other).pop("prices", None)
        return other

    def reads(self, i: int, option: Option | Kind) -> frozenset[int]:
        """What an operator takes from outside, with those that the option fuses."""
        if (key := (i, option.fuses)) not in self._reads:
            members = [self.operators[member] for member in (*option.fuses, i)]
            inner = {t for op in members for t in op.writes}
            self._reads[key] = frozenset(t for op in members for t in op.reads) - inner
        return self._reads[key]

    @cached_property
    def _reads(self) -> dict[tuple[int, tuple[int, ...]], frozenset[int]]:
        return {}

    def transfer(self, tensor: int) -> Cost:
        return self.transfers[tensor] if self.transfers else Cost(self.sizes[tensor])

    @cached_property
    def prices(self) -> list[int]:
        """What it costs to fetch or spill each tensor."""
        return [self.transfer(t).weighed(self.weights) for t in range(len(self.sizes))]

    def aligned(self, size: int) -> int:
        return size + -size % self.alignment

    @cached_property
    def rooms(self) -> list[int]:
        """The bytes that each tensor takes on chip."""
        return [self.aligned(size) for size in self.sizes]

    def held(self, option: Option | Kind) -> int:
        """The bytes that an option's resident tensors take."""
        shared = self.rooms[option.overwrites[0]] if option.overwrites else 0
        return sum(self.rooms[t] for t in option.resident) - shared

    def need(self, i: int, kind: Kind) -> int:
        """The bytes that an operator takes with its smallest option of a kind."""
        return self.held(kind) + self.aligned(self.operators[i].kinds[kind].least_space)

    def least_need(self, i: int) -> int:
        """The bytes without which an operator cannot run by itself."""
        return min(self.need(i, kind) for kind in self.operators[i].kinds if not kind.fuses)

    @cached_property
    def writer(self) -> dict[int, int]:
        return {tensor: i for i, op in enumerate(self.operators) for tensor in op.writes}

    @cached_property
    def consumers(self) -> dict[int, list[int]]:
        consumers: dict[int, list[int]] = {tensor: [] for tensor in range(len(self.sizes))}
        for i, op in enumerate(self.operators):
            for tensor in dict.fromkeys(op.reads):
                consumers[tensor].append(i)
        return consumers

    @cached_property
    def relatives(self) -> tuple[list[int], list[int]]:
        """For each operator, bit masks of those that must run before it, and after it."""
        before, after = [0] * len(self.operators), [0] * len(self.operators)
        edges = [(self.writer[t], i) for t in self.writer for i in self.consumers[t]]
        for first, second in sorted(edges, key=lambda edge: edge[1]):
            before[second] |= before[first] | 1 << first
        for first, second in sorted(edges, reverse=True):
            after[first] |= after[second] | 1 << second
        return before, after

    @cached_property
    def segments(self) -> list[range]:
        """Runs of operators such that every valid order finishes one before it starts the next.

        All but the last end in an operator that needs all before it.
        """
        segments: list[range] = []
        end = reach = len(self.operators)
        for i in reversed(range(end)):
            unrelated = ~self.relatives[0][i] & ((1 << i) - 1)
            fused = (m for kind in self.operators[i].kinds for m in kind.fuses)
            reach = min(reach, next(bits(unrelated), i), *fused)
            if reach == i and (i == 0 or self.relatives[0][i - 1].bit_count() == i - 1):
                segments.append(range(i, end))
                end = i
        return segments[::-1]


@dataclass(frozen=True)
class Step:
    """An operator runs with its resident tensors at `addresses`, and its buffers at `workspace`.

    `fetched` tensors are loaded just before. Other resident inputs have stayed where their last
    resident use left them. An operator that another one fuses has no step.
    """

    operator: int
    option: Option
    addresses: Mapping[int, int]
    fetched: frozenset[int]
    workspace: int


@dataclass(frozen=True)
class Plan:
    """`spilled` tensors are made on chip, and copied to DRAM at once."""

    steps: tuple[Step, ...]
    spilled: frozenset[int]

    def _crossing(self, problem: Problem, step: Step) -> frozenset[int]:
        return step.fetched | self.spilled.intersection(problem.operators[step.operator].writes)

    def costs(self, problem: Problem) -> list[int]:
        """The cost of each step, with its fetches and the spills of its results."""
        return [
            step.option.cost + sum(problem.prices[t] for t in self._crossing(problem, step))
            for step in self.steps
        ]

    def cost(self, problem: Problem) -> int:
        return sum(self.costs(problem))

    def parts(self, problem: Problem) -> Cost:
        moved = (problem.transfer(t) for step in self.steps for t in self._crossing(problem, step))
        return total([Cost(), *(step.option.parts for step in self.steps), *moved])

    def traffic(self, problem: Problem) -> int:
        traffic: int = self.parts(problem).traffic
        return traffic

    def on_chip(self, problem: Problem) -> list[dict[int, int]]:
        """For each step, the address of every tensor that is on chip and still needed there."""
        staying: dict[int, int] = {}
        places = []
        for step in reversed(self.steps):
            staying.update(step.addresses)
            places.append(dict(staying))
            for tensor in (*step.fetched, *problem.operators[step.operator].writes):
                staying.pop(tensor, None)
        return places[::-1]

    def occupied(self, problem: Problem) -> list[list[tuple[int, int]]]:
        """For each step, the (address, size) of those tensors."""
        return [[(at, problem.rooms[t]) for t, at in x.items()] for x in self.on_chip(problem)]


@dataclass(frozen=True)
class Solution:
    """`value` is the plan's, by the objective, and `lower_bound` holds for that of every order,
    residency and option. `reason` says why the search ended. For energy times delay, the plan
    minimises energy when a cycle has the `price`."""

    plan: Plan
    traffic: int
    lower_bound: int
    reason: str
    value: int
    price: float | None = None
