"""Runs the plan of an offloaded program: the host's steps, and each accelerator's routines."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.host import HostOp
from accc.runtime.ila import language as ila
from accc.runtime.ila.machine import Machine, Tape
from accc.runtime.ila.traces import SUFFIXES, Case, to_text
from accc.runtime.integers import ceil_div
from accc.runtime.offload.operations import OffloadOp
from accc.runtime.offload.routine import Routine
from accc.runtime.session import Watcher

ACCELERATORS = "accelerators.json"
ROUTINES = "routines.json"

# Samples run side by side while a layer's tensors and memories stay this small.
_LANE_ELEMENTS = 1 << 19
_LANE_BYTES = 256 << 20
_MOST_LANES = 128


def _in_lanes(op: HostOp, operands: Sequence[Array]) -> Array:
    """Operands lead with a lane axis, which has size 1 for weights."""
    lanes = max(map(len, operands), default=1)
    whole = replace(op, shape=(lanes, *op.shape))
    if op.name in ("elementwise", "reshape", "encode", "decode"):
        return whole(*operands)
    if op.name == "windows":
        return whole(operands[0].reshape(-1, *operands[0].shape[2:]))
    if op.name == "transpose":
        return operands[0].transpose(0, *(axis + 1 for axis in op.attributes["permutation"]))
    return np.stack([op(*(x[i % len(x), ...] for x in operands)) for i in range(lanes)])


def _host_op(data: Mapping[str, Any]) -> HostOp:
    op = HostOp.from_json(data)
    return OffloadOp(**vars(op)) if op.name in OffloadOp.NAMES else op


class Executor:
    """The accelerators keep their state from one layer, and one batch of samples, to the next."""

    def __init__(
        self,
        plan: Mapping[str, Any],
        models: Mapping[str, ila.Ila],
        routines: Sequence[Routine],
        weights: Mapping[str, Array],
    ) -> None:
        self._plan, self._models, self._routines = plan, models, routines
        self._steps: list[dict[str, Any]] = plan["steps"]
        self._weights = {number: weights[handle][None] for handle, number in plan["weights"]}
        self._hosts = {i: _host_op(s["host"]) for i, s in enumerate(self._steps) if "host" in s}
        self._last_use = {x: i for i, step in enumerate(self._steps) for x in step["operands"]}
        self._last_use.update(dict.fromkeys(plan["outputs"], len(self._steps)))
        self._machines: dict[str, Machine] = {}
        self._tapes: dict[int, Tape] = {}
        self._lanes = 0
        self._transfers: Counter[str] = Counter()
        for step in self._steps:
            if "routine" in step:
                self._transfers += routines[step["routine"]].transfers(models[step["accelerator"]])

    @property
    def counters(self) -> Counter[str]:
        """Of one sample, once any has run."""
        return sum((machine.counters for machine in self._machines.values()), self._transfers)

    def run(self, inputs: Sequence[Array], runs: int, watch: Watcher | None = None) -> list[Array]:
        """`watch` gets the number of each call's layer, and each sample's result."""
        largest = max(
            (prod(op.shape) for op in self._hosts.values() if op.name != "windows"), default=1
        )
        memory = sum(m.size for model in self._models.values() for m in model.memories)
        most = max(min(_LANE_ELEMENTS // largest, _LANE_BYTES // (memory + 1), _MOST_LANES), 1)
        lanes = ceil_div(runs, ceil_div(runs, most))
        if not lanes <= self._lanes < 2 * lanes:
            self._reset(lanes)
        parts = []
        try:
            for start in range(0, runs, self._lanes):
                chosen = np.minimum(np.arange(start, start + self._lanes), runs - 1)
                parts.append(self._batch([x[chosen] for x in inputs], None, watch))
        except BaseException:
            self._lanes = 0  # the tapes and the control state are half made
            raise
        return [np.concatenate(outputs)[:runs] for outputs in zip(*parts, strict=True)]

    def traces(self, inputs: Sequence[Array], json_too: bool = True) -> dict[str, str]:
        """The text of each accelerator's trace for one sample, by the name of its file."""
        cases: dict[str, list[Case]] = {name: [] for name in self._models}
        try:
            self._reset(1)
            self._batch([x[None] for x in inputs], cases)
        finally:
            self._lanes = 0
        return {
            name + SUFFIXES[format]: to_text(format, cases[name])
            for name, model in self._models.items()
            for format in (model.trace, *["commands"] * (json_too and model.trace == "axi"))
        }

    def _reset(self, lanes: int) -> None:
        self._lanes, self._tapes = lanes, {}
        self._machines = {name: Machine(model, lanes) for name, model in self._models.items()}

    def _batch(
        self,
        inputs: Sequence[Array],
        cases: dict[str, list[Case]] | None,
        watch: Watcher | None = None,
    ) -> list[Array]:
        values: dict[int, Any] = self._weights | dict(
            zip(self._plan["inputs"], inputs, strict=True)
        )
        for i, step in enumerate(self._steps):
            operands = [values[x] for x in step["operands"]]
            try:
                if i in self._hosts:
                    values[step["result"]] = _in_lanes(self._hosts[i], operands)
                else:
                    values[step["result"]] = self._call(i, operands, cases)
            except Error as error:
                raise type(error)(f"in {step['name']!r}: {error}") from None
            if watch and "layer" in step and values[step["result"]] is not None:
                for lane in values[step["result"]]:
                    watch(step["layer"], lane)
            for x in set(step["operands"]):
                if self._last_use[x] == i:
                    del values[x]
        outputs = (values[x] for x in self._plan["outputs"])
        return [np.broadcast_to(x, (self._lanes, *x.shape[1:])) for x in outputs]

    def _call(
        self, i: int, operands: Sequence[Array | None], cases: dict[str, list[Case]] | None
    ) -> Array | None:
        step = self._steps[i]
        machine, routine = self._machines[step["accelerator"]], self._routines[step["routine"]]
        routine.put(machine, operands)
        if cases is not None:
            cases[step["accelerator"]].append(routine.record(machine, step["name"]))
        elif i in self._tapes:
            for action in self._tapes[i]:
                action()
        else:
            machine.tape = self._tapes[i] = []
            routine.run(machine)
        return None if routine.result is None else machine.view(routine.result).copy()
