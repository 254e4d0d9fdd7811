"""A function's untiled nests, as the exploration sees them, and their nests in any one design."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.operator import Operator, read_operator
from accc.passes.fpga import stream_nest
from accc.runtime.errors import Error
from accc.scheduling.fpga import explore, resources
from accc.scheduling.fpga.board import Board
from accc.scheduling.fpga.engine import Design, Layer, Tiling
from accc.scheduling.fpga.model import Model
from accc.scheduling.fpga.tree import Tree
from accc.targets.fpga import engine_nest, products
from accc.targets.fpga.engine_nest import EngineLayer
from accc.targets.fpga.hardware import Estimate, Hardware, epilogue_parts
from accc.targets.fpga.layer_table import LayerTable
from accc.targets.fpga.read_tree import read_tree


@dataclass(frozen=True)
class Candidate:
    """A design of the short list, with its layers' tilings and the fine model's verdict."""

    design: Design
    tilings: Mapping[Layer, Tiling]
    hardware: Hardware
    estimate: Estimate


def _tree(nest: lt.NestOp) -> Tree:
    """The tree of a nest that was built only to be read."""
    tree = read_tree(nest)
    nest.erase()
    return tree


class Network:
    def __init__(self, module: ModuleOp, board: Board, model: Model) -> None:
        self._board, self._model = board, model
        block = program.main_block(module)
        operators = {nest: found for nest in block.ops if (found := read_operator(nest))}
        format = products.main_format(operators.values())
        self._products: dict[Operation, tuple[Operator, products.Roles, Layer]] = {}
        self._streams: dict[Operation, Operator] = {}
        for nest, operator in operators.items():
            ours = format is not None and products.engine_format(operator) == format
            roles = products.roles_of(operator) if ours else None
            if roles and products.is_laid_out(operator, roles):
                layer = products.as_layer(products.as_product(operator, roles, 1), 1)
                self._products[nest] = operator, roles, layer
            else:
                self._streams[nest] = operator
        self._outlines: dict[Operation, object] = {
            nest: engine_nest.outline(nest) for nest in operators if isinstance(nest, lt.NestOp)
        }
        self._kernels: dict[int, list[tuple[Tree, int]]] = {}
        self._padded: dict[int, tuple[list[Operator], LayerTable]] = {}
        layers = Counter(layer for _, _, layer in self._products.values())
        self.workload = explore.Workload(list(layers.items()), self._kernels_at, self._beside)

    def _distinct(self, nests: Mapping[Operation, object]) -> dict[Operation, int]:
        """One nest of each kind, and how many there are of it."""
        first: dict[object, Operation] = {}
        return Counter(first.setdefault(self._outlines[nest], nest) for nest in nests)

    def _kernels_at(self, vector: int) -> list[tuple[Tree, int]]:
        if vector not in self._kernels:
            self._kernels[vector] = [
                (_tree(stream_nest.build(self._streams[nest], vector)), count)
                for nest, count in self._distinct(self._streams).items()
            ]
        return self._kernels[vector]

    def _at(self, lanes: int) -> tuple[list[Operator], LayerTable]:
        if lanes not in self._padded:
            padded = [
                products.as_product(x, roles, lanes) for x, roles, _ in self._products.values()
            ]
            self._padded[lanes] = padded, LayerTable(padded, lanes)
        return self._padded[lanes]

    def _beside(self, design: Design) -> resources.Inventory:
        board, kernels = self._board, self._kernels_at(design.vector)
        parts: list[resources.Inventory] = [
            resources.inventory(x, board.hard_float) for x, _ in kernels
        ]
        for lanes in np.unique(design.lanes) if self._products else ():
            own = epilogue_parts(self._at(int(lanes))[1], design.columns, board)
            parts.append({part: count * (design.lanes == lanes) for part, count in own.items()})
        return resources.combined(parts)

    def _layers(
        self, design: Design, tilings: Mapping[Layer, Tiling]
    ) -> dict[Operation, EngineLayer]:
        padded = self._at(design.lanes)[0] if self._products else []
        return {
            nest: EngineLayer(product, design.rows, design.columns, design.lanes, tilings[layer])
            for (nest, (_, _, layer)), product in zip(self._products.items(), padded, strict=True)
        }

    def judge(self, design: Design) -> Candidate:
        """Tile every layer for a design, build its nests, and ask the fine model."""
        board, model = self._board, self._model
        parts = [self._beside(design), explore.engine_parts(self.workload, design, board)]
        clock = model.assembly(resources.combined(parts), board)[1]
        tilings = {
            x: explore.best_tiling(x, design, board, model, clock) for x, _ in self.workload.layers
        }
        layers, kernels = self._layers(design, tilings), self._kernels_at(design.vector)
        runs = [(_tree(engine_nest.build(layers[x])), n) for x, n in self._distinct(layers).items()]
        table = self._at(design.lanes)[1] if layers else None
        circuit = Hardware.parts_of(list(layers.values()), table, [x for x, _ in kernels], board)
        hardware = Hardware(circuit, [*runs, *kernels])
        return Candidate(design, tilings, hardware, hardware.estimate(board, model))

    def survey(self, id: str) -> explore.Survey:
        """The coarse model's view of all designs that `id` allows."""
        fixed = Design.knobs_of(id)
        if any(fixed.get(knob, 1) & fixed.get(knob, 1) - 1 for knob in ("lanes", "vector")):
            raise Error(f"in the design {id}, the lanes and the vector width must be powers of two")
        return explore.survey(self.workload, self._board, self._model, fixed)

    def short_list(self, survey: explore.Survey) -> list[Candidate]:
        """The most promising designs, by the fine model and the fastest first."""
        judged = map(self.judge, explore.short_list(survey, self._board))
        return sorted(judged, key=lambda each: each.estimate.seconds)

    def build(self, candidate: Candidate) -> dict[Operation, lt.NestOp]:
        """The new nest for each untiled one."""
        layers = self._layers(candidate.design, candidate.tilings)
        return {
            nest: engine_nest.build(layers[nest])
            if nest in layers
            else stream_nest.build(self._streams[nest], candidate.design.vector)
            for nest in self._outlines
        }
