"""Runs a scratchpad accelerator's program, whose tensors lie at addresses in its memories."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.formats import Array, numpy_type
from accc.runtime.ila import language
from accc.runtime.ila.plan import LANE_BYTES, IlaSession, Place, PlanRunner
from accc.runtime.npu import program
from accc.runtime.npu.memory import Pattern
from accc.runtime.npu.simulator import Simulator


class _Runner(PlanRunner):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact.json(PLAN), artifact.weights())
        self._model: language.Ila = language.from_json(artifact.json(program.ILA))
        self._descriptors = [program.Descriptor(**d) for d in artifact.json(program.DESCRIPTORS)]
        self._stream = np.load(artifact.path(program.STREAM), allow_pickle=False)

    def open(self, runs: int) -> int:
        most = LANE_BYTES // sum(memory.size for memory in self._model.memories)
        self._simulator = Simulator(self._model, self._descriptors, min(max(most, 1), runs))
        return self._simulator.lanes

    def _tensor(self, place: Place) -> Pattern:
        memory = self._simulator.memories[place.get("memory", self.plan["memory"])]
        return memory.dense(place["format"], place["shape"])

    def get(self, place: Place) -> Array:
        return self._tensor(place).peek(place["address"])

    def put(self, place: Place, value: Array) -> None:
        self._tensor(place).poke(place["address"], value)

    def accelerate(self, number: int, watched: bool) -> dict[int, Array]:
        step = self.steps[number]
        return self._execute(self._simulator, step, step.get("bands", []) if watched else [])

    def after(self, number: int, watched: bool) -> dict[int, Array]:
        step = self.steps[number]
        return {step["layer"]: self.get(step["stored"])} if watched and "stored" in step else {}

    def counted(self, runs: int) -> Counter[str]:
        counters = Counter(self._simulator.take_counters())
        del self._simulator  # its memories are large
        return counters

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


class NpuSession(IlaSession):
    WATCHES = True

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact, _Runner(artifact))


SESSION = NpuSession
