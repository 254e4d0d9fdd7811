"""The search for time and energy against a brute force that walks every tile of every tiling.

It restates the model of docs/scheduling.md, for bursts of one byte.
"""

import random
from functools import cache
from itertools import combinations, pairwise, permutations, product
from math import ceil, prod

import pytest

from accc.runtime.npu.hardware import Hardware
from accc.scheduling.objective import Cost, measures, priced
from accc.scheduling.shoehorn import Axis, Memory, Operand, Problem, Work
from accc.scheduling.shoehorn.timed import TimedShoehorn

X, W, OUT = range(3)
USES = {X: "cp", W: "kc", OUT: "kp"}


def random_case(seed):
    """A padded convolution along one axis, with a bias, on a machine with a 2x2 array."""
    draw = random.Random(seed)
    extents = {"k": draw.randint(3, 6), "p": draw.randint(3, 7), "c": draw.randint(2, 4), "r": 3}
    figures = {"bandwidth": draw.choice([0.5, 1, 4]), "dram_energy": draw.choice([4, 30])}
    figures |= {"transfer_cycles": draw.randint(0, 5), "issue_cycles": draw.randint(1, 2)}
    return extents, Hardware(2, 2, burst=1, **figures), draw.randint(40, 160)


def posed(extents):
    def whole(dims, width=1):
        return Operand(tuple(Axis(((d, 1),), 0, extents[d] - 1) for d in dims), width)

    x = Operand((*whole("c").axes, Axis((("p", 1), ("r", 1)), 1, extents["p"])), 1)
    inputs, bias = (x, whole("kcr")), (whole("k", 4),)
    dims, reductions = (tuple((d, extents[d]) for d in own) for own in ("kp", "cr"))
    return Problem(
        dims, reductions, inputs, bias, 4, 1, 1, work=Work(inputs, bias, whole("kp"), 4, True)
    )


def brute_force(extents, machine):
    """(space, traffic, cycles, energy) of every tiling."""
    issue, start = machine.issue_cycles, machine.issue_cycles + machine.transfer_cycles

    @cache
    def tiles(loops):
        cuts = {d: [range(extents[d])] for d in "kpc"}
        for d, step in loops:
            cuts[d] = [cuts[d][0][i : i + step] for i in range(0, extents[d], step)]
        order = [*(d for d in "kpc" if d not in dict(loops)), *dict(loops)]
        return [dict(zip(order, x, strict=True)) for x in product(*map(cuts.get, order))]

    def rows(tile):
        return {p + r - 1 for p in tile["p"] for r in range(3)} & set(range(extents["p"]))

    def size(stage, tile):
        own = len(rows(tile)) if stage == X else 3 if stage == W else 1
        return own * prod(len(tile[d]) for d in USES[stage] if (stage, d) != (X, "p"))

    def transfers(count, moved):
        return count * start + moved / machine.bandwidth

    @cache
    def staged(stage, loops, slides):
        """Its room, its visits, their traffic and cycles, and the bytes of halos that move."""
        own = tiles(loops)
        halos = [
            len(rows(a) & rows(b)) * len(b["c"])
            for a, b in pairwise(own)
            if slides and b["p"].start
        ]
        moved = sum(size(stage, tile) for tile in own) - sum(halos)
        room = size(stage, own[0])
        if stage == X:
            room = len(own[0]["c"]) * min(len(own[0]["p"]) + 2, extents["p"])
        cycles = transfers(len(own), moved) + len(halos) * issue + sum(halos)
        return room, len(own), moved, cycles, sum(halos)

    @cache
    def computed(loops):
        leaves, cycles, touched = tiles(loops), 0, 0
        for t in leaves:
            blocks = ceil(3 * len(t["c"]) / 2) * ceil(len(t["k"]) / 2)
            cycles += issue + blocks * max(len(t["p"]), 2) + 4
            touched += size(X, t) + size(W, t) + 4 * size(OUT, t) * (2 if t["c"].start else 1)
        return len(leaves), cycles, touched

    def costs(nodes, steps, slides, hoisted):
        def around(stage):
            return tuple((d, steps[d]) for d in nodes[: nodes.index(stage)] if d in steps)

        leaves, compute, touched = computed(tuple(steps.items()))
        inputs = staged(X, around(X), slides), staged(W, around(W), False)
        done = tiles(tuple(loop for loop in around(OUT) if loop[0] != "c"))
        count, results = len(done), extents["k"] * extents["p"]
        spills = 2 * (len(tiles(around(OUT))) // count - 1)
        biases = sum(4 * len(t["k"]) for t in done)
        vector = sum(issue + ceil(size(OUT, t) / 2) for t in done)
        whole, loading = (
            (transfers(1, 4 * extents["k"]), 0) if hoisted else (0, transfers(count, biases))
        )
        storing, spilling = transfers(count, results), spills * transfers(count, 4 * results)
        traffic = sum(x[2] for x in inputs) + results * (1 + 4 * spills)
        traffic += 4 * extents["k"] if hoisted else biases
        touched += traffic + 2 * inputs[0][4] + 5 * results + biases
        energy = traffic * machine.dram_energy + 2 * touched + prod(extents.values()) / 2

        def blocking(cycles, visits):
            streams = [(x[1], x[3]) for x in inputs] + [(count, storing)]
            lates = [
                cycles - 2 * max(compute - t, 0) * visits / n for n, t in streams if n > visits
            ]
            return max([0, *lates]) * (1 - 1 / visits)

        def exposed(stage, cycles, visits):
            """Each short tile but the very last is followed by a whole tile's load."""
            cut = [d for d in "kpc" if d in dict(around(stage)) and d in USES[stage]]
            if not cut or not (short := extents[dim := cut[-1]] % steps[dim]):
                return 0
            rounds = visits / ceil(extents[dim] / steps[dim])
            load, products = (x / rounds / extents[dim] for x in (cycles, compute))
            return max(load * steps[dim] - products * short, 0) * (rounds - 1)

        for double in product(
            *({False, n > 1} for n in (inputs[0][1], inputs[1][1], count * (not spills)))
        ):
            first = whole + sum(x[3] / x[1] for x in inputs)
            array = whole + compute + spilling
            for stage, (_, visits, _, cycles, _) in enumerate(inputs):
                waits = cycles / visits + blocking(cycles, visits) + exposed(stage, cycles, visits)
                array += min(waits, cycles) if double[stage] else cycles
            share = 1 / count if double[OUT] else 1
            leaving = vector * share + storing / count + blocking(loading + storing, count)
            array += min(leaving, vector + loading + storing)
            lanes = first + compute / count + vector + (loading + storing) * share - loading / count
            dram = whole + sum(x[3] for x in inputs) + loading + storing + spilling
            alone = 0 if double[OUT] else count - max(x[1] for x in inputs)
            dram += compute / leaves + vector / count * max(alone, 1)
            output = 5 * size(OUT, done[0]) + (0 if hoisted else 4 * len(done[0]["k"]))
            rooms = zip((inputs[0][0], inputs[1][0], output), double, strict=True)
            space = sum(room * (1 + twice) for room, twice in rooms) + 4 * extents["k"] * hoisted
            yield space, traffic, ceil(max(array, lanes, dram) - 1e-6), round(energy)

    def sizes(dim):
        unit, extent = 1 if dim == "p" else 2, extents[dim]
        evenly = {unit * ceil(ceil(extent / unit) / count) for count in range(1, extent + 1)}
        return sorted(x for x in evenly | {1} if x < extent)

    for dims in (dims for count in range(4) for dims in combinations("kpc", count)):
        for nodes in permutations([*dims, X, W, OUT]):
            nexts = [next((x for x in nodes[nodes.index(d) :] if x in USES), None) for d in dims]
            if all(
                stage is not None and d in USES[stage] for d, stage in zip(dims, nexts, strict=True)
            ):
                outside = [x for x in nodes[: nodes.index(X)] if x in dims]
                may_slide = outside[-1:] == ["p"]
                for steps, slides, hoisted in product(
                    product(*map(sizes, dims)), {False, may_slide}, (False, True)
                ):
                    yield from costs(nodes, dict(zip(dims, steps, strict=True)), slides, hoisted)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 16))]
)
def test_each_objective_is_that_of_brute_force(seed, monkeypatch):
    monkeypatch.setattr("accc.scheduling.shoehorn.timed._PAIRS", 2000)  # so that it prunes
    monkeypatch.setattr("accc.scheduling.shoehorn.timed._SAMPLE", 4)
    monkeypatch.setattr("accc.scheduling.shoehorn.timed._LIKELY", 10)
    extents, machine, capacity = random_case(seed)
    every = [x for x in set(brute_force(extents, machine)) if x[0] <= capacity]

    def search(objective):
        return TimedShoehorn(
            posed(extents),
            [Memory(capacity)],
            machine,
            measures(objective, machine),
            Cost(1e9, 1e9, 1e9),
        )

    for objective, first, second in (("time", 2, 3), ("energy", 3, 2)):
        best = search(objective).best(measures(objective, machine)[0])
        found = best.space, best.traffic, best.cycles, best.energy
        assert (found[first], found[second]) == min((x[first], x[second]) for x in every)
        assert found in every
    listed = search("edp")
    for space in sorted({x[0] for x in every})[::7]:
        own, theirs = listed.cost.take(listed.space <= space), [x for x in every if x[0] <= space]
        assert min(own.cycles * own.energy) == min(x[2] * x[3] for x in theirs)
        price = machine.peak_power / 7
        assert min(priced(price).rank(own)) == min(price * x[2] + x[3] for x in theirs)
