"""The plan and the session of every program that runs on a simulated accelerator.

A plan has `weights`, `inputs`, `outputs` and `steps`. A step with `host` is an op of the host, from
its `operands` to its `result`; any other is the accelerator's. Tensors are named by places, which
only the back end understands. Several samples run side by side, along a first axis of lanes.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from accc.runtime.artifact import Artifact
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.host import HostOp
from accc.runtime.session import Session, Watcher

# Samples run side by side as long as their memories total no more than this.
LANE_BYTES = 256 << 20

Place = Any


def _in_lanes(op: HostOp, operands: Sequence[Array]) -> Array:
    """An operand's lane axis may have size 1."""
    lanes = max(map(len, operands), default=1)
    whole = replace(op, shape=(lanes, *op.shape))
    if op.name in ("elementwise", "reshape", "encode", "decode"):
        return whole(*operands)
    if op.name == "windows":
        return whole(operands[0].reshape(-1, *operands[0].shape[2:]))
    if op.name == "transpose":
        return operands[0].transpose(0, *(axis + 1 for axis in op.attributes["permutation"]))
    return np.stack([op(*(x[i % len(x), ...] for x in operands)) for i in range(lanes)])


class PlanRunner(ABC):
    """`counters` are those of the last `run`."""

    def __init__(self, plan: Mapping[str, Any], weights: Mapping[str, Array]) -> None:
        self.plan, self.steps, self.counters = plan, plan["steps"], Counter[str]()
        self._weights = [(place, weights[name]) for name, place in dict(plan["weights"]).items()]
        self.hosts = {i: self.host_op(x["host"]) for i, x in enumerate(self.steps) if "host" in x}

    def host_op(self, data: Mapping[str, Any]) -> HostOp:
        return HostOp.from_json(data)

    @abstractmethod
    def open(self, runs: int) -> int:
        """Get ready for the next of so many runs, and say how many lanes there are."""

    @abstractmethod
    def get(self, place: Place) -> Array: ...

    @abstractmethod
    def put(self, place: Place, value: Array) -> None: ...

    @abstractmethod
    def accelerate(self, number: int, watched: bool) -> Mapping[int, Array]:
        """Do the accelerator's step. If `watched`, give its results by their layers' numbers."""

    def after(self, number: int, watched: bool) -> Mapping[int, Array]:
        """Called after any step. It may give more results."""
        return {}

    @abstractmethod
    def counted(self, runs: int) -> Counter[str]:
        """What so many of the lanes have just counted."""

    def run(self, inputs: Sequence[Array], runs: int, watch: Watcher | None = None) -> list[Array]:
        self.counters, parts, done = Counter(), [], 0
        while done < runs:
            lanes = self.open(runs - done)
            used = min(lanes, runs - done)
            chosen = np.minimum(np.arange(done, done + lanes), runs - 1)  # the last fills the rest
            outputs = self.batch([x[chosen] for x in inputs], watch, used)
            parts.append([np.broadcast_to(x, (lanes, *x.shape[1:]))[:used].copy() for x in outputs])
            self.counters.update(self.counted(used))
            done += used
        return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]

    def batch(self, inputs: Sequence[Array], watch: Watcher | None, used: int) -> list[Array]:
        for place, weight in self._weights:
            self.put(place, weight[None])
        for place, value in zip(self.plan["inputs"], inputs, strict=True):
            self.put(place, value)
        for number, step in enumerate(self.steps):
            results: Mapping[int, Array] = {}
            try:
                if number in self.hosts:
                    operands = [self.get(place) for place in step["operands"]]
                    self.put(step["result"], _in_lanes(self.hosts[number], operands))
                else:
                    results = self.accelerate(number, watch is not None)
            except Error as error:
                raise type(error)(f"in {step['name']!r}: {error}") from None
            for layer, lanes in {**results, **self.after(number, watch is not None)}.items():
                for lane in range(used):
                    if watch:
                        watch(layer, lanes[lane, ...])
        return [self.get(place) for place in self.plan["outputs"]]


class IlaSession(Session, ABC):
    SIMULATED = True

    def __init__(self, artifact: Artifact, runner: PlanRunner) -> None:
        super().__init__(artifact)
        self._runner = runner

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        outputs = self._runner.run(inputs, runs, self._watcher)
        self.counters = dict(self._runner.counters)
        return outputs
