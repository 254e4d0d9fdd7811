"""Runs a scratchpad accelerator's program, whose tensors lie at addresses in its memories."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.errors import Error, SimulationError
from accc.runtime.formats import Array, numpy_type
from accc.runtime.ila import language
from accc.runtime.ila.plan import LANE_BYTES, IlaSession, Place, PlanRunner
from accc.runtime.integers import ceil_div
from accc.runtime.npu import program
from accc.runtime.npu.contention import timeline_of
from accc.runtime.npu.footprints import Footprints
from accc.runtime.npu.hardware import FLASH, Hardware
from accc.runtime.npu.hazards import first_hazard
from accc.runtime.npu.memory import MemoryState, Pattern
from accc.runtime.npu.simulator import Simulator
from accc.runtime.npu.timeline import Timeline


def tile_by_tile(lanes: Array, tiles: Sequence[int]) -> Array:
    """Each lane's array with an axis of tiles for each of its own, and then the axes of a tile."""
    padded = np.pad(
        lanes, [(0, 0), *((0, -n % t) for n, t in zip(lanes.shape[1:], tiles, strict=True))]
    )
    split = [x for n, t in zip(padded.shape[1:], tiles, strict=True) for x in (n // t, t)]
    order = [0, *range(1, len(split), 2), *range(2, len(split) + 1, 2)]
    return padded.reshape(len(lanes), *split).transpose(order)


def _read_rows(memory: MemoryState, band: Mapping[str, Any], turn: int, result: Array) -> None:
    rows = result[:, :, turn * band["step"] :][:, :, : band["step"]]
    size, inner = rows.itemsize, rows.shape[3] * rows.itemsize
    piece = Pattern(memory, band["format"], rows.shape[1:], [band["height"] * inner, inner, size])
    rows[...] = piece.peek(band["address"] + band["places"][turn] * inner)


def _read_tile(memory: MemoryState, band: Mapping[str, Any], turn: int, result: Array) -> None:
    room, box = list(band["shape"]), [slice(None)] * len(band["shape"])
    for axis, step in zip(band["axes"][::-1], band["steps"][::-1], strict=True):
        turn, at = divmod(turn, ceil_div(room[axis], step))
        room[axis], box[axis] = step, slice(at * step, (at + 1) * step)
    tile = result[(slice(None), *box)]
    strides = [tile.itemsize * prod(room[axis + 1 :]) for axis in range(len(room))]
    tile[...] = Pattern(memory, band["format"], tile.shape[1:], strides).peek(band["address"])


class NpuRunner(PlanRunner):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact.json(PLAN), artifact.weights())
        self._model: language.Ila = language.from_json(artifact.json(program.ILA))
        self._descriptors = [program.Descriptor(**d) for d in artifact.json(program.DESCRIPTORS)]
        self._stream = np.load(artifact.path(program.STREAM), allow_pickle=False)
        self.is_timed = "hardware" in self.plan
        if self.is_timed:
            self._hardware = Hardware.from_json(self.plan["hardware"])
            table = np.load(artifact.path(program.WAITS), allow_pickle=False)
            self._waits, self._ops = table[:, :-1], table[:, -1]

    @cached_property
    def timeline(self) -> Timeline:
        """It does not depend on the data, so all runs share it."""
        commands = Footprints(self._descriptors, self._stream, self._hardware)
        timeline = timeline_of(commands, self._waits)
        if hazard := first_hazard(commands, self._waits):
            earlier, later = (
                self.plan["ops"][self._ops[i]] for i in (hazard.earlier, hazard.later)
            )
            raise SimulationError(
                f"in {later['name']!r}: a dependence is missing: {later['label']} and "
                f"{earlier['label']} touch the same bytes of {hazard.memory}, and nothing orders "
                f"them; add {earlier['label']} to what {later['label']} comes `after`"
            )
        return timeline

    def trace_events(self) -> Iterator[dict[str, Any]]:
        names = [op["name"] for op in self.plan["ops"]]
        return self.timeline.trace_events(self._hardware, self._ops, names)

    def open(self, runs: int) -> int:
        most = LANE_BYTES // sum(memory.size for memory in self._model.memories)
        ranges = self._hardware.addresses if self.is_timed else {}
        levels = {name: copies[0].start for name, copies in ranges.items()}
        lanes, gates = min(max(most, 1), runs), self.is_timed and self._hardware.gated > 0
        self._simulator = Simulator(self._model, self._descriptors, lanes, levels, gates)
        return self._simulator.lanes

    def _tensor(self, place: Place) -> Pattern:
        memory = self._simulator.memories[place.get("memory", self.plan["memory"])]
        if "strides" in place:
            return Pattern(memory, place["format"], place["shape"], place["strides"])
        return memory.dense(place["format"], place["shape"])

    def get(self, place: Place) -> Array:
        return self._tensor(place).peek(place["address"])

    def put(self, place: Place, value: Array) -> None:
        if "tiles" in place:
            value = tile_by_tile(value.reshape(len(value), *place["whole"]), place["tiles"])
        self._tensor(place).poke(place["address"], value)

    def accelerate(self, number: int, watched: bool) -> dict[int, Array]:
        step = self.steps[number]
        return self._execute(self._simulator, step, step.get("bands", []) if watched else [])

    def after(self, number: int, watched: bool) -> dict[int, Array]:
        step = self.steps[number]
        return {step["layer"]: self.get(step["stored"])} if watched and "stored" in step else {}

    def counted(self, runs: int) -> Counter[str]:
        counters, zeros = Counter(self._simulator.take_counters()), self._simulator.zeros
        del self._simulator  # its memories are large
        counters = Counter({name: count * runs for name, count in counters.items()})
        if zeros is not None:
            counters["zero_macs"] = int(zeros[:runs].sum())
        if self.is_timed:
            counters["dram_bursts"] = int(self.timeline.commands.bursts.sum()) * runs
            counters["cycles"] = self.timeline.cycles * runs
            names = [x.name for x in self._hardware.levels] + [FLASH] * bool(self._hardware.flash)
            by_formula = dict.fromkeys(names, (0, 0)) | self.timeline.commands.by_formula.by_level()
            for level, counts in by_formula.items():
                for way, count in zip(("read", "write"), counts, strict=True):
                    counters[f"{level}_{way}_bytes"] += int(count) * runs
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
            read = _read_tile if "steps" in band else _read_rows
            read(simulator.memories[band["memory"]], band, i, results[b])
        simulator.execute(commands[done:])
        return {band["layer"]: result for band, result in zip(bands, results, strict=True)}


class NpuSession(IlaSession):
    WATCHES = True

    def __init__(self, artifact: Artifact, runner: NpuRunner | None = None) -> None:
        self._npu = runner or NpuRunner(artifact)
        super().__init__(artifact, self._npu)

    def trace_events(self) -> Iterator[dict[str, Any]]:
        """The timeline of one run, in Chrome's trace format."""
        if not self._npu.is_timed:
            raise Error("this folder has no dependences, and so no timeline; compile it again")
        return self._npu.trace_events()


SESSION = NpuSession
