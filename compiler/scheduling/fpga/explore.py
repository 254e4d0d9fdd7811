"""Judges every engine for a network with the coarse model, and draws up a short list."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.scheduling.fpga import resources
from accc.scheduling.fpga.board import RESOURCE_NAMES, RESOURCES, Board
from accc.scheduling.fpga.candidates import candidates
from accc.scheduling.fpga.engine import (
    Candidate,
    Design,
    Layer,
    Tiling,
    circuit_tree,
    fit_candidate,
    layer_tree,
)
from accc.scheduling.fpga.model import Model
from accc.scheduling.fpga.tree import LINE_BYTES, Count, Tree

VECTORS = (1, 4, 16)
_LONGEST_SIDE = 64
_NARROW, _SMALL_ARRAY = 4, 64
_DEPTHS = (256, 512, 1024, 2048)
_SUMS = (256, 512, 1024)
# Designs judged at a time, so that the arrays stay in the cache.
_CHUNK = 8192
# The short list: points of the front, and the fastest designs with different arrays.
_FRONT, _FASTEST = 8, 6


@dataclass(frozen=True)
class Workload:
    """A network. Layers and trees come with how often each runs.

    `kernels` gives the nests beside the engine, at a vector width, and `beside` the parts that
    they and the engine's epilogues take in a design.
    """

    layers: Sequence[tuple[Layer, int]]
    kernels: Callable[[int], Sequence[tuple[Tree, int]]]
    beside: Callable[[Design], resources.Inventory]


@dataclass(frozen=True)
class Survey:
    """The `designs` that fit, as arrays, of all that were `considered`."""

    considered: int
    designs: Design
    seconds: Array
    used: Mapping[str, Array]

    def design(self, position: int) -> Design:
        return Design(*map(int, self.designs.take(position).knobs))


def fullness(used: Mapping[str, Count], board: Board) -> Count:
    """The share that a design takes of the resource that it is shortest of."""
    shares = [
        (used[name] - board.reserved(name)) / max(board.limit(name) - board.reserved(name), 1)
        for name in RESOURCES
    ]
    return np.maximum(np.maximum(shares[0], shares[1]), shares[2])


def shortage(used: Mapping[str, Count], board: Board) -> str | None:
    """What a design needs more of than the board has."""
    short = [
        f"{int(np.ceil(used[name])):,} {RESOURCE_NAMES[name]}, and {board.name} has "
        f"{board.limit(name):,} that can be used"
        for name in RESOURCES
        if used[name] > board.limit(name)
    ]
    return "; it needs ".join(short) or None


def _space(layers: Sequence[Layer], fixed: Mapping[str, int]) -> Design:
    """Every engine that is no larger than some layer can use, smallest first."""
    if not layers:
        return Design(*np.ones((6, 1)))

    def enough(sizes: Sequence[int], needed: float) -> list[int]:
        return [size for size, before in zip(sizes, (0, *sizes), strict=False) if before < needed]

    m, n, depth = (max(getattr(x, key) for x in layers) for key in ("m", "n", "depth"))
    widest = LINE_BYTES // layers[0].width
    knobs: dict[str, Sequence[int]] = {
        "rows": range(1, min(m, _LONGEST_SIDE) + 1),
        "columns": range(1, min(n, _LONGEST_SIDE) + 1),
        "lanes": enough([1 << i for i in range(widest.bit_length())], depth),
        "a_depth": enough(_DEPTHS, max(x.m * x.taps * x.depth for x in layers) / widest),
        "b_depth": enough(_DEPTHS, max(x.n * x.taps * x.depth for x in layers) / widest),
        "sums": enough(_SUMS, max(x.m * x.n for x in layers) / widest),
    }
    values = [[fixed[key]] if key in fixed else choices for key, choices in knobs.items()]
    space = Design(*(x.ravel().astype(float) for x in np.meshgrid(*values, indexing="ij")))
    if "lanes" in fixed:
        return space
    # Narrow words cannot feed a large array, so they come with small ones only.
    wide = space.lanes * _NARROW >= space.lanes.max()
    return space.take(wide | (space.rows * space.columns <= _SMALL_ARRAY))


def best_tiling(
    layer: Layer, design: Design, board: Board, model: Model, clock_mhz: Count
) -> Tiling:
    """For one design, the fastest of Shoehorn's candidates."""
    tilings = [fit_candidate(x, layer, design) for x in _candidates(layer)]
    best = min(
        tilings, key=lambda x: model.coarse_cycles(layer_tree(layer, design, x), board, clock_mhz)
    )
    return Tiling(int(best.m), int(best.n), int(best.k), best.n_outer)


def _candidates(layer: Layer) -> tuple[Candidate, ...]:
    return candidates(layer.m, layer.n, layer.taps * layer.depth, layer.width)


def _engine_cycles(
    workload: Workload, designs: Design, board: Board, model: Model, clock_mhz: Array
) -> Array:
    total = np.zeros(len(clock_mhz))
    for start, (layer, count) in product(range(0, len(total), _CHUNK), workload.layers):
        part = slice(start, start + _CHUNK)
        some, best = designs.take(part), np.inf
        for candidate in _candidates(layer):
            tree = layer_tree(layer, some, fit_candidate(candidate, layer, some))
            best = np.minimum(best, model.coarse_cycles(tree, board, clock_mhz[part]))
        total[part] += count * best
    return total


def engine_parts(workload: Workload, design: Design, board: Board) -> resources.Inventory:
    if not workload.layers:
        return {}
    return resources.inventory(circuit_tree(design, workload.layers[0][0].width), board.hard_float)


def survey(workload: Workload, board: Board, model: Model, fixed: Mapping[str, int]) -> Survey:
    """Time and resources of all designs that have the `fixed` knobs, and fit."""
    engines = _space([layer for layer, _ in workload.layers], fixed)
    vectors = [fixed["vector"]] if "vector" in fixed else VECTORS if workload.kernels(1) else [1]
    size, circuits, bare = len(engines.rows), [], engine_parts(workload, engines, board)
    for vector in vectors:
        beside = workload.beside(replace(engines, vector=vector))
        used, clock = model.assembly(resources.combined([bare, beside]), board)
        used = {name: np.broadcast_to(used[name], size) for name in RESOURCES}
        fits = np.all([used[name] <= board.limit(name) for name in RESOURCES], axis=0)
        circuits.append((vector, used, np.broadcast_to(clock, size), fits))
    possible = np.any([fits for *_, fits in circuits], axis=0)
    if not possible.any():
        smallest = Design(*map(int, replace(engines.take(0), vector=vectors[0]).knobs))
        problem = shortage({name: x[0] for name, x in circuits[0][1].items()}, board)
        which = (
            f"the design {smallest.id}" if fixed else f"even the smallest design, {smallest.id},"
        )
        raise Error(
            f"the network does not fit the FPGA: {which} needs {problem}. Choose "
            + ("another design or " if fixed else "")
            + "a larger board, or cut the network with --outputs"
        )

    # The engine's cycles hardly depend on what lies beside it, so they are worked out once.
    cycles = np.zeros(size)
    cycles[possible] = _engine_cycles(
        workload, engines.take(possible), board, model, circuits[0][2][possible]
    )
    designs, seconds = [], []
    for vector, _, clock, fits in circuits:
        kernels = workload.kernels(vector)
        others = sum(n * model.coarse_cycles(tree, board, clock[fits]) for tree, n in kernels)
        launches = sum(count for _, count in (*workload.layers, *kernels))
        microseconds = (cycles[fits] + others) / clock[fits]
        seconds.append((microseconds + launches * model.constants["launch_us"]) * 1e-6)
        designs.append(replace(engines, vector=np.full(size, vector)).take(fits).knobs)
    return Survey(
        size * len(vectors),
        Design(*map(np.concatenate, zip(*designs, strict=True))),
        np.concatenate(seconds),
        {name: np.concatenate([x[name][fits] for _, x, _, fits in circuits]) for name in RESOURCES},
    )


def front(seconds: Array, cost: Array) -> Array:
    """The positions that nothing beats in both, by rising cost."""
    order = np.lexsort((seconds, cost))
    best_before = np.minimum.accumulate(np.append(np.inf, seconds[order]))[:-1]
    return np.asarray(order[seconds[order] < best_before])


def short_list(found: Survey, board: Board) -> list[Design]:
    """Points spread along the front of time against fullness, and the fastest few."""
    full = fullness(found.used, board)
    points = front(found.seconds, full)
    marks = np.linspace(full[points[0]], full[points[-1]], _FRONT + 1)[1:]
    chosen = [int(points[np.searchsorted(full[points], mark, "right") - 1]) for mark in marks]
    arrays: dict[tuple[float, ...], int] = {}
    for position in np.lexsort((full, found.seconds)):
        arrays.setdefault(found.designs.take(position).knobs[:3], int(position))
        if len(arrays) == _FASTEST:
            break
    return [found.design(position) for position in dict.fromkeys([*arrays.values(), *chosen])]
