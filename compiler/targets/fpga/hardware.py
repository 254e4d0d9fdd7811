"""One circuit for all nests of a program: what it takes, and how long each nest runs on it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.utils.exceptions import PassFailedException

from accc.runtime.formats import width
from accc.runtime.integers import ceil_div
from accc.scheduling.fpga import resources
from accc.scheduling.fpga.board import Board
from accc.scheduling.fpga.engine import Design, circuit_tree
from accc.scheduling.fpga.model import Model
from accc.scheduling.fpga.tree import Count, Memory, Step, Transfer, Tree
from accc.targets.fpga import arithmetic
from accc.targets.fpga.engine_nest import EngineLayer
from accc.targets.fpga.layer_table import LayerTable, is_lifted

# On the module: the chosen design, the size of the space, and the Pareto front.
EXPLORATION = "accc.exploration"

# The products by which the four tasks count their words and steps.
_COUNTING_MULTIPLIERS = 8


def engine_for(layers: Sequence[EngineLayer]) -> Design:
    """The smallest engine that runs all these layers."""
    shapes = {(x.rows, x.columns, x.lanes, width(x.product.inputs[0].format)) for x in layers}
    if len(shapes) > 1:
        raise PassFailedException(
            "one engine serves all layers, so they must agree on its rows, columns, lanes and "
            f"operands' bytes; found {' and '.join(map(str, sorted(shapes)))}"
        )
    rows, columns, lanes, _ = shapes.pop()
    if lanes & lanes - 1:
        raise PassFailedException(f"the lanes of a word must be a power of two, not {lanes}")
    needs = []
    for layer in layers:
        tiling, extents = layer.tiling, layer.product.extents
        down = ceil_div(min(tiling.m, extents["m"]), rows)
        across = ceil_div(min(tiling.n, extents["n"]), columns)
        words = min(tiling.k, extents["k"] // lanes)
        needs.append((down * words, across * words, down * across))
    return Design(rows, columns, lanes, *map(max, zip(*needs, strict=True)))


def epilogue_parts(table: LayerTable, columns: Count, board: Board) -> resources.Inventory:
    """What the layers add to the bare engine: each epilogue once, and the address arithmetic."""
    operations: Counter[str] = Counter()
    for epilogue in table.epilogues:
        steps = enumerate(epilogue.body.steps)
        varying = any(is_lifted(x) and table.literal(epilogue, i) is None for i, x in steps)
        own = arithmetic.of_body(epilogue.body)[0]
        if varying:
            own["wide_multiply"] += own.pop("constant_multiply", 0)
        # They are not chained as a product and its sum are, so they cannot share a DSP.
        own["float_add"] += own.pop("float_multiply", 0) if board.hard_float else 0
        operations += own
    counts = {kind: count * columns for kind, count in operations.items()}
    addresses = table.multipliers + _COUNTING_MULTIPLIERS
    counts["wide_multiply"] = counts.get("wide_multiply", 0) + addresses
    bare = next(port for port in table.ports if port.kind == "out")
    transfers = tuple(
        Transfer(port.kind == "out", 1, 1, 1, width(port.format) * columns)
        for port in table.ports
        if port != bare
    )
    held = [port for port in table.ports if port.kind == "column"]
    memories = tuple(Memory(False, 8 * width(port.format) * columns, 1) for port in held)
    parts = resources.inventory(Tree((Step(counts, {}, transfers),), memories), board.hard_float)
    return parts | {"kernel": 0}


@dataclass(frozen=True)
class Estimate:
    used: dict[str, Count]
    clock_mhz: Count
    seconds: Count


@dataclass(frozen=True)
class Hardware:
    """The `parts` of a circuit, and the tree of each nest that runs on it, with how often."""

    parts: resources.Inventory
    runs: Sequence[tuple[Tree, int]]

    @staticmethod
    def parts_of(
        layers: Sequence[EngineLayer],
        table: LayerTable | None,
        kernels: Sequence[Tree],
        board: Board,
    ) -> resources.Inventory:
        """`kernels` are the distinct ones beside the engine."""
        parts: list[resources.Inventory] = [
            resources.inventory(x, board.hard_float) for x in kernels
        ]
        if table is not None:
            design = engine_for(layers)
            engine = circuit_tree(design, width(layers[0].product.inputs[0].format))
            parts.append(resources.inventory(engine, board.hard_float))
            parts.append(epilogue_parts(table, design.columns, board))
        return resources.combined(parts)

    def estimate(self, board: Board, model: Model, clock_mhz: Count = None) -> Estimate:
        """By the fine model, at the modelled clock unless one is given."""
        used, modelled = model.assembly(self.parts, board)
        clock = modelled if clock_mhz is None else clock_mhz
        seconds = sum(count * seconds_of(tree, board, model, clock) for tree, count in self.runs)
        return Estimate({name: np.ceil(x) for name, x in used.items()}, clock, seconds)


def seconds_of(tree: Tree, board: Board, model: Model, clock_mhz: Count) -> Count:
    cycles = model.fine_timing(tree, board, clock_mhz).cycles
    return (cycles / clock_mhz + model.constants["launch_us"]) * 1e-6
