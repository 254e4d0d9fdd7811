"""Runs an ILA program: the accelerator's steps in the simulator, and the rest on the host."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.errors import Error
from accc.runtime.formats import Array, numpy_type
from accc.runtime.host import HostOp
from accc.runtime.ila import language
from accc.runtime.npu import program
from accc.runtime.npu.memory import Pattern
from accc.runtime.npu.simulator import Simulator
from accc.runtime.session import Session

# Runs are simulated side by side, in lanes, as long as their memories total no more than this.
_LANE_BUDGET_BYTES = 256 << 20


class IlaSession(Session):
    WATCHES = True

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self._model: language.Ila = language.from_json(artifact.json(program.ILA))
        self._descriptors = [program.Descriptor(**d) for d in artifact.json(program.DESCRIPTORS)]
        self._stream = np.load(artifact.path(program.STREAM), allow_pickle=False)
        self._plan = artifact.json(PLAN)
        self._weights = artifact.weights()

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        lanes = max(1, _LANE_BUDGET_BYTES // sum(memory.size for memory in self._model.memories))
        counters: Counter[str] = Counter()
        parts = []
        for start in range(0, runs, lanes):
            simulator = Simulator(self._model, self._descriptors, min(lanes, runs - start))
            parts.append(self._simulate(simulator, [x[start : start + lanes] for x in inputs]))
            counters.update(simulator.take_counters())
        self.counters = dict(counters)
        return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]

    def _simulate(self, simulator: Simulator, inputs: Sequence[Array]) -> list[Array]:
        plan, watch = self._plan, self._watcher
        dram = simulator.memories[plan["memory"]]

        def put(tensor: dict[str, Any], value: Array) -> None:
            dram.dense(tensor["format"], tensor["shape"]).poke(tensor["address"], value)

        def get(tensor: dict[str, Any]) -> Array:
            memory = simulator.memories[tensor.get("memory", plan["memory"])]
            return memory.dense(tensor["format"], tensor["shape"]).peek(tensor["address"])

        for handle, tensor in plan["weights"].items():
            put(tensor, self._weights[handle])
        for tensor, value in zip(plan["inputs"], inputs, strict=True):
            put(tensor, value)
        for step in plan["steps"]:
            try:
                if "host" in step:
                    op, operands = (
                        HostOp.from_json(step["host"]),
                        [get(t) for t in step["operands"]],
                    )
                    results = [op(*(x[i, ...] for x in operands)) for i in range(simulator.lanes)]
                    put(step["result"], np.stack(results))
                    banded = {}
                else:
                    banded = self._execute(simulator, step, step.get("bands", []) if watch else [])
            except Error as error:
                raise type(error)(f"in {step['name']!r}: {error}") from None
            if watch:
                stored = {step["layer"]: get(step["stored"])} if "stored" in step else {}
                for layer, lanes in (banded | stored).items():
                    for lane in range(len(lanes)):
                        watch(layer, lanes[lane, ...])
        return [get(tensor).copy() for tensor in plan["outputs"]]

    def _execute(
        self, simulator: Simulator, step: dict[str, Any], bands: Sequence[Any]
    ) -> dict[int, Array]:
        """The results of the fused layers in `bands`, for which the commands pause now and then."""
        commands, done = self._stream[step["start"] : step["end"]], 0
        results = [np.zeros((simulator.lanes, *x["shape"]), numpy_type(x["format"])) for x in bands]
        pauses = [(end, b, i) for b, band in enumerate(bands) for i, end in enumerate(band["ends"])]
        for end, b, i in sorted(pauses):
            simulator.execute(commands[done:end])
            band, done = bands[b], end
            rows = results[b][:, :, i * band["step"] :][:, :, : band["step"]]
            size, inner = rows.itemsize, rows.shape[3] * rows.itemsize
            memory, strides = (
                simulator.memories[band["memory"]],
                [band["height"] * inner, inner, size],
            )
            piece = Pattern(memory, band["format"], rows.shape[1:], strides)
            rows[...] = piece.peek(band["address"] + band["places"][i] * inner)
        simulator.execute(commands[done:])
        return {band["layer"]: result for band, result in zip(bands, results, strict=True)}


SESSION = IlaSession
