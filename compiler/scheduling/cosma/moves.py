"""The steps of the relaxation, which limits the total on chip and gives nothing an address.

Sets of tensors and of operators are bit masks. Costs are reduced, so that none is negative and
their sum along a plan is its cost less a constant: an operator pays only what it costs beyond
its best option, and a tensor that leaves the chip pays for its return at once. Each unit counts
`scale` and a fused operator counts 1, so that fusion, with its many small tiles, loses ties.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from accc.scheduling.cosma.options import Option
from accc.scheduling.cosma.pareto_sets import Front, ParetoSets
from accc.scheduling.cosma.problem import Problem, bits

# The work after which the sets of tensors to evict for one step count as too many.
_MAX_EVICTIONS = 2000

Eviction = tuple[int, int, Option]  # the tensors, their return and the option's cost, the option


def mask_of(members: Iterable[int]) -> int:
    return sum(1 << member for member in set(members))


class Totals(dict[int, int]):
    """The sum of some values over any bit mask."""

    def __init__(self, values: Sequence[int]) -> None:
        super().__init__()
        self.each = values

    def __missing__(self, mask: int) -> int:
        total, rest = 0, mask
        while rest:
            highest = rest.bit_length() - 1
            total, rest = total + self.each[highest], rest ^ 1 << highest
        self[mask] = total
        return total


@dataclass
class Move:
    """One kind of option of one operator. `costs` are the reduced ones of its front."""

    operator: int
    front: Front
    members: int
    needs: int  # the operators that must be done
    taken: int  # resident operands
    streamed: int  # the other operands
    made: int  # resident results
    unsaved: int  # those of them that need not reach DRAM
    overwritten: int
    free: int  # what is left of the chip beside the resident tensors
    costs: list[int]
    sole: bool  # all options of the operator are alike, but for writing in place
    evictions: dict[int, list[Eviction] | None] = field(default_factory=dict)


class Moves:
    """`constant` is what reduced costs leave out. `work` counts the eviction sets tried."""

    def __init__(self, problem: Problem, pareto_sets: ParetoSets) -> None:
        self.problem, self.work = problem, 0
        self.consumers = [mask_of(consumers) for consumers in problem.consumers.values()]
        returns = [size if problem.consumers[t] else 0 for t, size in enumerate(problem.prices)]
        for i, fronts in enumerate(pareto_sets):
            for kind, front in fronts.items():
                for tensor in problem.reads(i, kind) - kind.resident:
                    returns[tensor] = min(returns[tensor], front.costs[-1])
        self.scale = len(pareto_sets) + 1
        self.size = Totals([size * self.scale for size in problem.prices])
        self.back = Totals([size * self.scale for size in returns])
        self.room = Totals(problem.rooms)
        fused = {m for fronts in pareto_sets for _, _, fuses in fronts for m in fuses}
        self.of: list[list[Move]] = []
        bases: list[int] = []
        for i, fronts in enumerate(pareto_sets):
            alike = {(kind.resident, len(x.costs), kind.fuses) for kind, x in fronts.items()}
            sole = i not in fused and [count for _, count, _ in alike] == [1]
            moves = [self._move(i, front, bases, sole) for front in fronts.values()]
            bases.append(min(move.costs[-1] for move in moves))
            for move in moves:
                move.costs = [cost - bases[i] for cost in move.costs]
            self.of.append(moves)
        inputs = (t for t in range(len(problem.sizes)) if t not in problem.writer)
        self.constant = sum(bases) + self.back[mask_of(inputs)]

    def _move(self, i: int, front: Front, bases: Sequence[int], sole: bool) -> Move:
        problem, kind = self.problem, front.kind
        reads, writes = mask_of(problem.reads(i, kind)), mask_of(problem.operators[i].writes)
        resident, members = mask_of(kind.resident), mask_of((*kind.fuses, i))
        results = mask_of(problem.results.intersection(problem.operators[i].writes)) & resident
        shift = self.back[writes & ~resident] + self.size[results] - self.back[reads & ~resident]
        shift += sum(1 - bases[member] for member in kind.fuses)
        return Move(
            operator=i,
            front=front,
            members=members,
            needs=problem.relatives[0][i] & ~members,
            taken=reads & resident,
            streamed=reads & ~resident,
            made=writes & resident,
            unsaved=writes & resident & ~results,
            overwritten=1 << kind.overwrites[1] if kind.overwrites else 0,
            free=problem.capacity - problem.held(kind),
            costs=[cost * self.scale + shift for cost in front.costs],
            sole=sole,
        )

    def dying(self, move: Move, done: int) -> int:
        """The operands and results of a move that nothing reads after it."""
        left = ~(done | move.members)
        used = (*bits(move.taken | move.streamed), *self.problem.operators[move.operator].writes)
        return sum(1 << t for t in used if not self.consumers[t] & left)

    def evictions(self, move: Move, bystanders: int) -> list[Eviction] | None:
        """The sets of bystanders whose leaving lets a better option fit; None if they are many."""
        if bystanders not in move.evictions:
            front, found = move.front, list[Eviction]()
            tensors = sorted(bits(bystanders), key=lambda t: -self.room.each[t])
            rooms = [self.room.each[t] for t in tensors]
            rest = [*accumulate(reversed(rooms))][::-1]
            stack, stop = [(0, 0, 0, move.free - sum(rooms), -1)], self.work + _MAX_EVICTIONS
            while stack and self.work < stop:
                self.work += 2
                start, evicted, price, free, before = stack.pop()
                if (level := front.level(free)) > before:  # or its smallest tensor leaves in vain
                    found.append((evicted, price + move.costs[level], front.option(level)))
                for i in range(start, len(tensors) if level < len(front.spaces) - 1 else 0):
                    if free + rest[i] >= front.spaces[level + 1]:
                        more = evicted | 1 << tensors[i], price + self.back.each[tensors[i]]
                        stack.append((i + 1, *more, free + rooms[i], level))
            self.work += 4
            move.evictions[bystanders] = None if stack else found
        return move.evictions[bystanders]

    def likely_evictions(
        self, move: Move, bystanders: int, unsaved: int, waiting: Sequence[int]
    ) -> list[Eviction]:
        """A few good ones. `waiting` lists tensors from the one that is needed last."""
        rooms, front = self.room.each, move.front
        latest = [t for t in waiting if bystanders >> t & 1]
        free, found = move.free - self.room[bystanders], dict[int, Eviction]()
        lacking = front.spaces[-1] - free
        orders = [latest, sorted(latest, key=lambda t: unsaved >> t & 1)]
        orders.append(sorted(latest, key=lambda t: abs(rooms[t] - lacking) << (rooms[t] < lacking)))
        self.work += 6 + len(latest) // 2 + max(len(latest) - 48, 0)
        for order in orders:
            freed, before = free, -1
            for count in range(len(order) + 1):
                freed += rooms[order[count - 1]] if count else 0
                if (level := front.level(freed)) > before:
                    spare, before, evicted = freed - front.spaces[level], level, 0
                    for t in reversed(order[:count]):
                        if rooms[t] <= spare:
                            spare -= rooms[t]
                        else:
                            evicted |= 1 << t
                    price = self.back[evicted] + move.costs[level]
                    found[evicted] = evicted, price, front.option(level)
                    if level == len(front.spaces) - 1:
                        break
        return list(found.values())
