"""The formula for an array's PEs against a model that steps through every cycle of every PE."""

import random
from collections import Counter, defaultdict
from itertools import product
from math import ceil, prod

import pytest

from accc.runtime.npu.hardware import OPERANDS, PE, Hardware, Level
from accc.runtime.npu.mapping import Keep, Loop, Mapping, Product, array_accesses, array_cycles

WIDTHS = dict(zip(OPERANDS, (1, 2, 4), strict=True))


def random_case(seed):
    """A strided, dilated convolution, and a mapping whose loops need not divide it."""
    draw = random.Random(seed)
    extents = {"k": draw.randint(1, 5), "p": draw.randint(1, 9), "c": draw.randint(1, 4), "r": 3}
    window = ("p", draw.randint(1, 3)), ("r", draw.randint(1, 2))
    axes = {
        "inputs": ((("c", 1),), window),
        "weights": tuple(((dim, 1),) for dim in "kcr"),
        "outputs": tuple(((dim, 1),) for dim in "kp"),
    }
    nodes = [Loop(draw.choice("kpcr"), draw.randint(2, 3)) for _ in range(draw.randint(0, 5))]
    keeps = [Keep(x, role) for x in ("outer", "inner") for role in OPERANDS if draw.random() < 0.6]
    keeps = keeps or [Keep("inner", "outputs")]
    places = sorted(draw.randint(0, len(nodes)) for _ in keeps)
    for keep, place in zip(keeps[::-1], [*places[:0:-1], 0], strict=True):
        nodes.insert(place, keep)
    multicast = tuple(x for x in OPERANDS if draw.random() < 0.8)
    spread = "kpcr" if "outputs" in multicast else "kp"
    nodes += [Loop(draw.choice(spread), draw.randint(2, 3), x) for x in ("rows", "columns")]
    return extents, axes, Mapping(tuple(nodes)), multicast


def cycles_of(extents, mapping):
    """For each cycle: the array's tile, the temporal loops' counters, and each busy PE's point."""
    loops = [x for x in mapping.nodes if isinstance(x, Loop) and not x.axis]
    lanes = {d: prod(x.trips for x in mapping.spatial if x.dim == d) for d in extents}
    spans = {d: lanes[d] * prod(x.trips for x in loops if x.dim == d) for d in extents}
    for corner in product(*(range(0, n, spans[d]) for d, n in extents.items())):
        for counters in product(*(range(x.trips) for x in loops)):
            own = []
            for (dim, extent), start in zip(extents.items(), corner, strict=True):
                end, offset = min(start + spans[dim], extent), 0
                block = ceil((end - start) / lanes[dim])
                for loop, counter in zip(loops, counters, strict=True):
                    offset = offset * loop.trips + counter if loop.dim == dim else offset
                busy = range(start + offset, end, block) if offset < block else ()
                own.append(list(enumerate(busy)))
            pes = {
                tuple(lane for lane, _ in x): dict(zip(extents, (at for _, at in x), strict=True))
                for x in product(*own)
            }
            if pes:
                yield corner, counters, pes


def stepped(extents, axes, mapping, multicast, keeps_sums):
    cycles, counts = list(cycles_of(extents, mapping)), Counter()
    nodes = [x for x in mapping.nodes if x not in mapping.spatial]
    loops = [x for x in nodes if isinstance(x, Loop)]
    for role, width in WIDTHS.items():
        # Each level, and the multiplier, with the number of loops outside it.
        chain = [
            (x.level, sum(isinstance(y, Loop) for y in nodes[:i]))
            for i, x in enumerate(nodes)
            if isinstance(x, Keep) and x.operand == role
        ]
        depth, used = len(loops), {dim for axis in axes[role] for dim, _ in axis}
        while (
            (role != "outputs" or keeps_sums)
            and depth > max([0, *(n for _, n in chain)])
            and loops[depth - 1].dim not in used
        ):
            depth -= 1
        chain.append(("multiplier", depth))

        def visit(own, levels, above, held, role=role, width=width):
            """`held` has what each PE, or the home, has a value for."""
            (level, depth), tiles = levels[0], defaultdict(list)
            for cycle in own:
                tiles[cycle[0], cycle[1][:depth]].append(cycle)
            for tile in tiles.values():
                needs = {
                    (pe, tuple(sum(point[d] * c for d, c in axis) for axis in axes[role]))
                    for _, _, pes in tile
                    for pe, point in pes.items()
                }
                shares = above == "home" and (role in multicast or role == "outputs")
                sources = {(None if shares else pe, x): (pe, x) for pe, x in sorted(needs)}
                fetched = {x for key, x in sources.items() if role != "outputs" or key in held}
                counts[above, role, 0] += width * len(fetched)
                counts[level, role, 1] += width * len(fetched if role == "outputs" else needs)
                if levels[1:]:
                    visit(tile, levels[1:], level, fetched)
                if role == "outputs":
                    counts[level, role, 0] += width * len(needs)
                    counts[above, role, 1] += width * len(sources)
                    held |= sources.keys()

        visit(cycles, chain, "home", set())
    return len(cycles), {key: n for key, n in counts.items() if n and key[0] != "multiplier"}


@pytest.mark.parametrize("seed", range(150))
def test_the_formula_counts_what_stepping_does(seed):
    extents, axes, mapping, multicast = random_case(seed)
    levels = Level("home", 64, 1, 1), *(Level(name, 64, 1, 1, PE) for name in ("outer", "inner"))
    hardware = Hardware(
        3, 3, dataflow="any" if seed % 3 else "os", multicast=multicast, levels=levels
    )
    own = Product(tuple(extents), tuple(axes.values()), tuple(WIDTHS.values()))

    def shapes(dims):
        return [(1, {dim: extents[dim] for dim in dims})]

    fresh = extents["k"] * extents["p"]
    accesses = array_accesses(own, mapping, hardware, shapes, ["home"] * 3, fresh)
    counts = {(*key, i): n for key, pair in accesses.items() for i, n in enumerate(pair) if n}
    assert (array_cycles(own, mapping, shapes), counts) == stepped(
        extents, axes, mapping, multicast, hardware.dataflow == "os"
    )
    assert Mapping.parse(str(mapping)) == mapping


@pytest.mark.parametrize("text", ["a(inputs) * | k:2", "k:2 a(outputs) p:3 | b(inputs) c:2@rows"])
def test_the_scratchpad_s_part_of_a_mapping_is_printed_as_it_was_read(text):
    assert str(Mapping.parse(text)) == text
