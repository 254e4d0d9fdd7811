"""The default order with greedy eviction: COSMA's first plan, and its baseline."""

from collections.abc import Mapping
from collections.abc import Set as AbstractSet

from accc.scheduling.arena import first_fit
from accc.scheduling.cosma.problem import Option, Plan, Problem, Step


def greedy(problem: Problem) -> Plan:
    """Give each operator the option that costs least now, evicting the cheapest tensors for it."""
    on_chip: dict[int, int] = {}
    unsaved: set[int] = set()
    spilled: set[int] = set()
    steps = []
    for i, op in enumerate(problem.operators):
        attempts = (_attempt(problem, i, option, on_chip, unsaved) for option in op.options)
        _, step, evicted, saved = min(filter(None, attempts), key=lambda attempt: attempt[0])
        steps.append(step)
        made = step.option.resident & set(op.writes)
        spilled |= saved | (made & problem.results)
        unsaved = (unsaved | made) - spilled
        on_chip = {
            tensor: address
            for tensor, address in {**on_chip, **step.addresses}.items()
            if tensor not in evicted and max(problem.readers[tensor], default=i) > i
        }
    return Plan(tuple(steps), frozenset(spilled))


def _attempt(
    problem: Problem, i: int, option: Option, on_chip: Mapping[int, int], unsaved: AbstractSet[int]
) -> tuple[int, Step, set[int], set[int]] | None:
    """The cost of an option, its step, what it evicts and what it saves; None if it cannot fit."""
    op, sizes = problem.operators[i], problem.sizes
    victims = sorted(
        on_chip.keys() - option.resident, key=lambda t: (sizes[t] * (1 + (t in unsaved)), t)
    )
    arriving = sorted(option.resident - on_chip.keys(), key=lambda t: (-sizes[t], t))
    for count in range(len(victims) + 1):
        evicted = set(victims[:count])
        taken = [(at, sizes[t]) for t, at in on_chip.items() if t not in evicted]
        places = []
        for size in [*(sizes[t] for t in arriving), option.space]:
            if (at := first_fit(taken, size, problem.capacity)) is None:
                break
            places.append(at)
            taken.append((at, size))
        else:
            placed = {**on_chip, **dict(zip(arriving, places, strict=False))}
            fetched = frozenset(arriving) - set(op.writes)
            saved = (evicted | (set(op.reads) - option.resident)) & unsaved
            # An evicted tensor that a later operator reads will have to come back.
            returning = [t for t in evicted if max(problem.readers[t]) > i]
            results = option.resident & set(op.writes) & problem.results
            cost = option.traffic + sum(sizes[t] for t in (*fetched, *saved, *returning, *results))
            addresses = {t: placed[t] for t in option.resident}
            return cost, Step(i, option, addresses, fetched, places[-1]), evicted, saved
    return None
