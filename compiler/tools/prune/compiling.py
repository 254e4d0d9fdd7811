"""Compiles cuts of a network for a target, to read their costs from the report."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from accc.backends.backend import Options, backend_of, pipeline_for
from accc.driver.compile import Observer, compile_observed
from accc.report.totals import seconds_of, traffic_of
from accc.runtime.data import Data
from accc.targets import load_target
from accc.tools.prune.layers import node_macs
from accc.tools.prune.network import Network, edited

_READERS = {"dram_bytes": traffic_of, "latency": seconds_of}
MEASURES = tuple(_READERS)

_SCALE_SAMPLES = 8


@dataclass(frozen=True)
class Measurement:
    """`layers` gives the cost by the position of each layer's main node, where it has one."""

    total: float
    layers: Mapping[int, float]


class Compiler:
    def __init__(
        self, target: str, settings: Mapping[str, str], shapes: Mapping[str, Sequence[int]]
    ) -> None:
        self._arguments = target, settings, shapes
        self.target = load_target(target, settings)
        self.backend = backend_of(self.target.backend)

    def multiple(self, measure: str) -> int:
        """The least step of channel counts."""
        return self.backend.channel_step(self.target.settings, measure == "latency")

    def measure(self, network: Network, samples: Data) -> dict[str, Measurement]:
        """Those of `MEASURES` that the target reports."""
        numbered = network.copy()
        numbered.nodes = [edited(node) for node in network.nodes]
        for position, node in enumerate(numbered.nodes):
            node.name = node.name or f"node.{position}"
        positions = {node.name: i for i, node in enumerate(numbered.nodes)}
        target, settings, given = self._arguments
        shapes = {k: (1, *x.shape[1:]) for k, x in samples.inputs.items() if _is_open(network, k)}
        logger = logging.getLogger("accc")
        level = logger.level
        logger.setLevel(logging.ERROR)  # every compile would repeat the same notes
        try:
            with tempfile.TemporaryDirectory(prefix="accc-") as scratch:
                calibrate = None
                if pipeline_for(self.target, Options()).rounding is not None:
                    samples[:_SCALE_SAMPLES].save(calibrate := Path(scratch, "data.npz"))
                job = numbered.to_model(), Path(scratch, "out"), target, settings
                report = compile_observed(
                    Observer(), *job, {**shapes, **given}, calibrate=calibrate, build=False
                ).report
        finally:
            logger.setLevel(level)
        measurements = {}
        for measure, read in _READERS.items():
            if all(read(layer) is None for layer in report["layers"]):
                continue
            layers: dict[int, float] = defaultdict(float)
            for layer in report["layers"]:
                if found := [positions[name] for name in layer["nodes"] if name in positions]:
                    main = max(found, key=lambda i: node_macs(network, network.nodes[i]))
                    layers[main] += read(layer) or 0
            total = read(report) or sum(read(layer) or 0 for layer in report["layers"])
            measurements[measure] = Measurement(total, layers)
        return measurements


def _is_open(network: Network, name: str) -> bool:
    value = network.shell.graph.input[network.inputs.index(name)]
    dims = value.type.tensor_type.shape.dim
    return not (dims and all(dim.dim_value for dim in dims))
