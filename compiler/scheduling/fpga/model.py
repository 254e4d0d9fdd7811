"""The models with their constants: what a design takes and how fast it runs."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from accc.scheduling.fpga import coarse, features, fine, resources
from accc.scheduling.fpga.board import RESOURCES, Board
from accc.scheduling.fpga.coarse import Timing
from accc.scheduling.fpga.correction import Correction
from accc.scheduling.fpga.tree import Count, Tree

SHIPPED = Path(__file__).with_name("calibration.json")
_VERSION = 1

PRIORS = {
    **resources.RESOURCE_PRIORS,
    **resources.CLOCK_PRIORS,
    **coarse.PRIORS,
    **fine.PRIORS,
    # No measured kernel is short enough to show this: from one kernel's end to the next's start.
    "launch_us": 10.0,
    "cycles_scale": 1.0,
}


@dataclass(frozen=True)
class Prediction:
    used: Mapping[str, Count]
    clock_mhz: Count
    coarse_cycles: Count
    fine_cycles: Count


@dataclass(frozen=True)
class Model:
    """`corrections` are named after what they correct: a resource, "clock", "coarse" or "fine"."""

    constants: Mapping[str, Count] = field(default_factory=lambda: PRIORS)
    corrections: Mapping[str, Correction] = field(default_factory=dict)

    @staticmethod
    @cache
    def shipped() -> "Model":
        data = json.loads(SHIPPED.read_text("utf-8"))
        assert data["version"] == _VERSION
        corrections = {name: Correction(**each) for name, each in data["corrections"].items()}
        return Model(data["constants"], corrections)

    def to_json(self) -> str:
        corrections = ",\n".join(
            f'"{name}": {json.dumps(asdict(each), separators=(",", ":"))}'
            for name, each in self.corrections.items()
        )
        constants = json.dumps(dict(self.constants), indent=1)
        return (
            f'{{"version": {_VERSION},\n"constants": {constants},\n'
            f'"corrections": {{\n{corrections}\n}}}}\n'
        )

    def changed(self, constants: Mapping[str, Count]) -> "Model":
        return replace(self, constants={**self.constants, **constants})

    def _factor(self, name: str, tree: Tree, seen: Callable[[], Mapping[str, Count]]) -> Count:
        correction, style = self.corrections.get(name), features.style(tree)
        return correction.factor(style, seen()) if correction and style in correction.known else 1.0

    def circuit_features(self, tree: Tree, board: Board) -> dict[str, Count]:
        parts = resources.inventory(tree, board.hard_float)
        return features.of_circuit(tree, parts, resources.usage(parts, board, self.constants))

    def assembly(self, parts: resources.Inventory, board: Board) -> tuple[dict[str, Count], Count]:
        """The resources and the clock of any collection of kernels."""
        used = resources.usage(parts, board, self.constants)
        return used, resources.clock_mhz(parts, used, board, self.constants)

    def circuit(self, tree: Tree, board: Board) -> tuple[dict[str, Count], Count]:
        """The same for a design of one nest, which the corrections may know better."""
        parts = resources.inventory(tree, board.hard_float)
        used, clock = self.assembly(parts, board)
        seen = features.of_circuit(tree, parts, used)
        corrected = {
            name: used[name] * self._factor(name, tree, lambda: seen) for name in RESOURCES
        }
        return corrected, clock * self._factor("clock", tree, lambda: seen)

    def coarse_features(self, tree: Tree, timing: Timing, clock_mhz: Count) -> dict[str, Count]:
        return features.of_loops(tree) | features.of_run(
            tree, timing.limits, timing.cycles, clock_mhz
        )

    def fine_features(
        self, tree: Tree, board: Board, timing: Timing, clock_mhz: Count
    ) -> dict[str, Count]:
        run = features.of_run(tree, timing.limits, timing.cycles, clock_mhz)
        return self.circuit_features(tree, board) | run

    def coarse_cycles(self, tree: Tree, board: Board, clock_mhz: Count) -> Count:
        timing = coarse.timing(tree, board, self.constants, clock_mhz)
        factor = self._factor("coarse", tree, lambda: self.coarse_features(tree, timing, clock_mhz))
        return timing.cycles * (factor * self.constants["cycles_scale"])

    def fine_timing(self, tree: Tree, board: Board, clock_mhz: Count) -> Timing:
        timing = fine.timing(tree, board, self.constants, clock_mhz)
        factor = self._factor(
            "fine", tree, lambda: self.fine_features(tree, board, timing, clock_mhz)
        )
        cycles = timing.cycles * factor
        if np.any(factor < 1):  # but never faster than the loops' trips allow
            trips = coarse.timing(tree, board, self.constants, clock_mhz).limits["busy"]
            cycles = np.maximum(cycles, trips)
        return replace(timing, cycles=cycles * self.constants["cycles_scale"])

    def predict(self, tree: Tree, board: Board) -> Prediction:
        used, clock = self.circuit(tree, board)
        cycles = self.coarse_cycles(tree, board, clock), self.fine_timing(tree, board, clock).cycles
        return Prediction(used, clock, *cycles)
