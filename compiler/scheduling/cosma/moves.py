"""The steps of the relaxation, which limits the total on chip and gives nothing an address.

Sets of tensors and of operators are bit masks. Costs are reduced, so that none is negative and
their sum along a plan is its traffic less a constant: an operator pays only what it moves beyond
its best option, and a tensor that leaves the chip pays for its return at once. A byte costs `scale`
and a fused operator costs 1, so that fusion, with its many small tiles, loses ties.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from accc.scheduling.cosma.menus import Front, Menus
from accc.scheduling.cosma.problem import Option, Problem, bits

# Beyond this many sets of tensors to evict for one step, a few likely ones stand for all.
_MAX_EVICTIONS = 400

Eviction = tuple[int, int, Option]  # the tensors, their return and the option's cost, the option


def mask_of(members: Iterable[int]) -> int:
    return sum(1 << member for member in set(members))


class Totals(dict[int, int]):
    """The sum of some values over any bit mask."""

    def __init__(self, values: Sequence[int]) -> None:
        super().__init__()
        self.each = values

    def __missing__(self, mask: int) -> int:
        self[mask] = total = sum(self.each[i] for i in bits(mask))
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
    evictions: dict[int, tuple[list[Eviction], bool]] = field(default_factory=dict)


class Moves:
    """`constant` is what reduced costs leave out. `work` counts the eviction sets tried."""

    def __init__(self, problem: Problem, menus: Menus) -> None:
        self.problem, self.work = problem, 0
        self.readers = [mask_of(readers) for readers in problem.readers.values()]
        returns = [size if problem.readers[t] else 0 for t, size in enumerate(problem.sizes)]
        for i, menu in enumerate(menus):
            for front in menu.values():
                best = front.options[-1]
                for tensor in problem.reads(i, best) - best.resident:
                    returns[tensor] = min(returns[tensor], best.traffic)
        self.scale = len(menus) + 1
        self.size = Totals([size * self.scale for size in problem.sizes])
        self.back = Totals([size * self.scale for size in returns])
        self.room = Totals(problem.rooms)
        fused = {m for menu in menus for _, _, fuses in menu for m in fuses}
        self.of: list[list[Move]] = []
        bases: list[int] = []
        for i, menu in enumerate(menus):
            alike = {
                (f.options[0].resident, len(f.options), f.options[0].fuses) for f in menu.values()
            }
            sole = i not in fused and [count for _, count, _ in alike] == [1]
            moves = [self._move(i, front, bases, sole) for front in menu.values()]
            bases.append(min(move.costs[-1] for move in moves))
            for move in moves:
                move.costs = [cost - bases[i] for cost in move.costs]
            self.of.append(moves)
        inputs = (t for t in range(len(problem.sizes)) if t not in problem.writer)
        self.constant = sum(bases) + self.back[mask_of(inputs)]

    def _move(self, i: int, front: Front, bases: Sequence[int], sole: bool) -> Move:
        problem, option = self.problem, front.options[0]
        reads, writes = mask_of(problem.reads(i, option)), mask_of(problem.operators[i].writes)
        resident, members = mask_of(option.resident), mask_of((*option.fuses, i))
        results = mask_of(problem.results.intersection(problem.operators[i].writes)) & resident
        shift = self.back[writes & ~resident] + self.size[results] - self.back[reads & ~resident]
        shift += sum(1 - bases[member] for member in option.fuses)
        return Move(
            operator=i,
            front=front,
            members=members,
            needs=problem.relatives[0][i] & ~members,
            taken=reads & resident,
            streamed=reads & ~resident,
            made=writes & resident,
            unsaved=writes & resident & ~results,
            overwritten=1 << option.overwrites[1] if option.overwrites else 0,
            free=problem.capacity - problem.held(option),
            costs=[option.traffic * self.scale + shift for option in front.options],
            sole=sole,
        )

    def dying(self, move: Move, done: int) -> int:
        """The tensors of a move that nothing reads after it."""
        left = ~(done | move.members)
        used = bits(move.taken | move.streamed | move.made)
        return sum(1 << t for t in used if not self.readers[t] & left)

    def evictions(self, move: Move, bystanders: int) -> tuple[list[Eviction], bool]:
        """The sets of bystanders whose leaving lets a better option fit, and if those are all."""
        if bystanders not in move.evictions:
            free, found = move.free - self.room[bystanders], list[Eviction]()
            tensors = sorted(bits(bystanders), key=lambda t: -self.room.each[t])
            complete = True
            for count, (evicted, level) in enumerate(self._subsets(move, tensors, free)):
                self.work += 1
                if count == _MAX_EVICTIONS:
                    found, complete = list(self._likely(move, tensors, free)), False
                    break
                if level >= 0:
                    found.append(self._eviction(move, evicted, level))
            move.evictions[bystanders] = found, complete
        return move.evictions[bystanders]

    def _eviction(self, move: Move, evicted: int, level: int) -> Eviction:
        return evicted, self.back[evicted] + move.costs[level], move.front.options[level]

    def _subsets(self, move: Move, tensors: Sequence[int], free: int) -> Iterator[tuple[int, int]]:
        """Subsets, each with the level that it reaches; -1 if its smallest tensor gains nothing."""
        rooms, front = [self.room.each[t] for t in tensors], move.front
        stack = [(0, 0, free, -1)]
        while stack:
            start, evicted, free, before = stack.pop()
            level = front.level(free)
            yield evicted, level if level > before else -1
            if level < len(front.spaces) - 1:
                lacking = front.spaces[level + 1] - free
                for i in range(start, len(tensors)):
                    if sum(rooms[i:]) >= lacking:
                        stack.append((i + 1, evicted | 1 << tensors[i], free + rooms[i], level))

    def _likely(self, move: Move, tensors: Sequence[int], free: int) -> Iterator[Eviction]:
        """Evict the largest first, the oldest first, or those that the default order needs last."""

        def next_use(tensor: int) -> int:
            return next(bits(self.readers[tensor] >> move.operator), 0)

        for order in (tensors, sorted(tensors), sorted(tensors, key=next_use, reverse=True)):
            before = -1
            for count in range(len(order) + 1):
                evicted = mask_of(order[:count])
                if (level := move.front.level(free + self.room[evicted])) > before:
                    yield self._eviction(move, evicted, before := level)
