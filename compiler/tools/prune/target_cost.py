"""The compiler's own cost of a pruned network, and a fit of it that episodes can afford."""

import logging
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from accc.backends.backend import Options, backend_of, pipeline_for
from accc.driver.compile import compile
from accc.report.totals import seconds_of, traffic_of
from accc.runtime.data import Data
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.targets import load_target
from accc.tools.prune.budget import Budget, unreachable
from accc.tools.prune.channels import ChannelSpace
from accc.tools.prune.layers import node_macs
from accc.tools.prune.network import Network, edited
from accc.tools.prune.space import Cost

_READERS = {"dram_bytes": traffic_of, "latency": seconds_of}

_SCALE_SAMPLES = 8
_RANDOM_PROBES = 3
_SETTLING_STEPS, _CLOSE_ENOUGH = 6, 0.985
_NO_NODE = -1


@dataclass(frozen=True)
class Measurement:
    """`layers` gives the cost by the position of each layer's main node."""

    total: float
    layers: Mapping[int, float]


class Compiler:
    """Compiles cuts of one network for one target."""

    def __init__(
        self, target: str, settings: Mapping[str, str], shapes: Mapping[str, Sequence[int]]
    ) -> None:
        self._arguments = target, settings, shapes
        self.target = load_target(target, settings)

    def multiple(self, measure: str) -> int:
        """The step of channel counts."""
        backend = backend_of(self.target.backend)
        return backend.channel_step(self.target.settings, measure == "latency")

    def measure(self, network: Network, samples: Data, measure: str) -> Measurement:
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
                    calibrate = _saved(samples[:_SCALE_SAMPLES], Path(scratch, "data.npz"))
                model, folder = numbered.to_model(), Path(scratch, "out")
                program = compile(
                    model, folder, target, settings, {**shapes, **given}, calibrate=calibrate
                )
        finally:
            logger.setLevel(level)
        read, report = _READERS[measure], program.report
        if all(read(layer) is None for layer in report["layers"]):
            raise Error(
                f"the target {self.target.name!r} does not report its {measure.replace('_', ' ')}; "
                "choose another target or budget"
            )
        layers: dict[int, float] = defaultdict(float)
        for layer in report["layers"]:
            found = [positions[name] for name in layer["nodes"] if name in positions]
            main = max(found, key=lambda i: node_macs(network, network.nodes[i]), default=_NO_NODE)
            layers[main] += read(layer) or 0
        return Measurement(read(report) or sum(layers.values()), layers)


def _saved(samples: Data, path: Path) -> Path:
    """`numpy.savez` would take an input called `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in samples.inputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return path


def _is_open(network: Network, name: str) -> bool:
    value = network.shell.graph.input[network.inputs.index(name)]
    dims = value.type.tensor_type.shape.dim
    return not (dims and all(dim.dim_value for dim in dims))


class TargetCost:
    """One measure of one space. Each cut is compiled once."""

    def __init__(
        self,
        compiler: Compiler,
        space: ChannelSpace,
        samples: Data,
        measure: str,
        step: Callable[[str], None],
    ) -> None:
        self._compiler, self._space, self._samples = compiler, space, samples
        self._measure, self._step = measure, step
        self._known: dict[tuple[int, ...], Measurement] = {}

    def __call__(self, counts: Array) -> float:
        if (key := tuple(counts.tolist())) not in self._known:
            self._step(f"compile for {self._compiler.target.name} ({len(self._known) + 1})")
            network = self._space.cut(counts)
            self._known[key] = self._compiler.measure(network, self._samples, self._measure)
        return self._known[key].total

    def budget(self, share: float) -> Budget:
        """Compile a few cuts around the budget, and fit each layer's cost to them."""
        space, random = self._space, np.random.default_rng(0)
        sizes, steps = space.sizes, np.array([part.step for part in space.parts])
        limit = share * self(sizes)
        if not limit:
            raise Error(f"the dense model has no {self._measure.replace('_', ' ')} to save")
        spreads = random.uniform(share * 0.6, 1, (_RANDOM_PROBES, len(sizes)))
        for ratios in (share**0.5, share * 0.7, *spreads):
            self(np.clip(np.rint(ratios * sizes / steps).astype(np.int64) * steps, steps, sizes))
        if min(x.total for x in self._known.values()) > limit and self(steps) > limit:
            raise unreachable(self._measure, share, self(steps) / self(sizes), space.obstacles())
        return Budget(space.parts, self._fit(), limit)

    def _fit(self) -> Cost:
        space, known = self._space, self._known
        rows = sorted({row for x in known.values() for row in x.layers} - {_NO_NODE})
        nodes = space.cut(space.sizes).nodes
        # The last row takes whatever belongs to no node, by the mean share of all the others.
        inputs, outputs = (
            np.vstack([x, x.mean(axis=0)]) for x in space.shares([nodes[row] for row in rows])
        )
        cost = Cost(np.zeros((len(rows) + 1, 4)), inputs, outputs)
        bases = np.array([cost.basis(np.array(counts) / space.sizes) for counts in known])
        costs = np.array([[x.layers.get(row, 0) for row in rows] for x in known.values()], float)
        rest = np.array([x.total for x in known.values()]) - costs.sum(axis=1)
        scale = self(space.sizes)
        for i, column in enumerate([*costs.T, rest]):
            cost.terms[i] = nnls(bases[:, i], column / scale)[0] * scale
        return cost

    def settle(self, budget: Budget, counts: Array) -> Array:
        """Scale a choice until the compiler itself puts it within the budget, and near it."""
        ratios, tried = counts / budget.sizes, [counts]
        for attempt in range(_SETTLING_STEPS):
            used = self(counts) / budget.limit
            if _CLOSE_ENOUGH <= used <= 1:
                break
            limit = budget.cost(counts / budget.sizes) / used * (1 - 0.004 * 2**attempt)
            tried.append(counts := Budget(budget.parts, budget.cost, limit).fit(ratios))
        if not any(self(x) <= budget.limit for x in tried):
            tried = [np.array(counts) for counts in self._known]  # `budget` has seen one that fits
        fitting = [x for x in tried if self(x) <= budget.limit]
        return max(fitting, key=lambda x: budget.cost(x / budget.sizes))
