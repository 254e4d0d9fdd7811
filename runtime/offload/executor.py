"""Runs the plan of an offloaded program: the host's steps, and each accelerator's routines."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from accc.runtime.formats import Array
from accc.runtime.host import HostOp
from accc.runtime.ila import language as ila
from accc.runtime.ila.machine import Machine, Tape
from accc.runtime.ila.plan import LANE_BYTES, PlanRunner
from accc.runtime.ila.traces import SUFFIXES, Case, to_text
from accc.runtime.integers import ceil_div
from accc.runtime.offload.operations import OffloadOp
from accc.runtime.offload.routine import Routine
from accc.runtime.session import Watcher

ACCELERATORS = "accelerators.json"
ROUTINES = "routines.json"

# Samples run side by side while a layer's tensors and memories stay this small.
_LANE_ELEMENTS = 1 << 19
_MOST_LANES = 128


class Executor(PlanRunner):
    """The accelerators keep their state from one layer, and one batch of samples, to the next."""

    def __init__(
        self,
        plan: Mapping[str, Any],
        models: Mapping[str, ila.Ila],
        routines: Sequence[Routine],
        weights: Mapping[str, Array],
    ) -> None:
        super().__init__(plan, weights)
        self._models, self._routines = models, routines
        self._values: dict[int, Any] = {}
        self._cases: dict[str, list[Case]] | None = None
        self._last_use = {x: i for i, step in enumerate(self.steps) for x in step["operands"]}
        self._last_use.update(dict.fromkeys(plan["outputs"], len(self.steps)))
        self._machines: dict[str, Machine] = {}
        self._tapes: dict[int, Tape] = {}
        self._lanes = 0
        self._transfers: Counter[str] = Counter()
        for step in self.steps:
            if "routine" in step:
                self._transfers += routines[step["routine"]].transfers(models[step["accelerator"]])

    def host_op(self, data: Mapping[str, Any]) -> HostOp:
        op = HostOp.from_json(data)
        return OffloadOp(**vars(op)) if op.name in OffloadOp.NAMES else op

    def run(self, inputs: Sequence[Array], runs: int, watch: Watcher | None = None) -> list[Array]:
        largest = max(
            (prod(op.shape) for op in self.hosts.values() if op.name != "windows"), default=1
        )
        memory = sum(m.size for model in self._models.values() for m in model.memories)
        most = max(min(_LANE_ELEMENTS // largest, LANE_BYTES // (memory + 1), _MOST_LANES), 1)
        lanes = ceil_div(runs, ceil_div(runs, most))
        if not lanes <= self._lanes < 2 * lanes:
            self._reset(lanes)
        try:
            return super().run(inputs, runs, watch)
        except BaseException:
            self._lanes = 0  # the tapes and the control state are half made
            raise

    def open(self, runs: int) -> int:
        return self._lanes

    def get(self, place: int) -> Any:
        return self._values[place]

    def put(self, place: int, value: Array | None) -> None:
        self._values[place] = value

    def after(self, number: int, watched: bool) -> dict[int, Array]:
        for place in set(self.steps[number]["operands"]):
            if self._last_use[place] == number:
                del self._values[place]
        return {}

    def counted(self, runs: int) -> Counter[str]:
        """The machines count one sample, on their first batch."""
        one = sum((machine.counters for machine in self._machines.values()), self._transfers)
        one["dram_bytes"] = one["dram_read_bytes"] + one["dram_write_bytes"]
        names = ("dram_bytes", "dram_read_bytes", "dram_write_bytes", "instructions")
        return Counter({name: one[name] * runs for name in names})

    def traces(self, inputs: Sequence[Array], json_too: bool = True) -> dict[str, str]:
        """The text of each accelerator's trace for one sample, by the name of its file."""
        cases: dict[str, list[Case]] = {name: [] for name in self._models}
        try:
            self._reset(1)
            self._cases = cases
            self.batch([x[None] for x in inputs], None, 1)
        finally:
            self._lanes, self._cases = 0, None
        return {
            name + SUFFIXES[format]: to_text(format, cases[name])
            for name, model in self._models.items()
            for format in (model.trace, *["commands"] * (json_too and model.trace == "axi"))
        }

    def _reset(self, lanes: int) -> None:
        self._lanes, self._tapes = lanes, {}
        self._machines = {name: Machine(model, lanes) for name, model in self._models.items()}

    def accelerate(self, number: int, watched: bool) -> dict[int, Array]:
        step = self.steps[number]
        machine, routine = self._machines[step["accelerator"]], self._routines[step["routine"]]
        routine.put(machine, [self.get(place) for place in step["operands"]])
        if self._cases is not None:
            self._cases[step["accelerator"]].append(routine.record(machine, step["name"]))
        elif number in self._tapes:
            for action in self._tapes[number]:
                action()
        else:
            machine.tape = self._tapes[number] = []
            routine.run(machine)
        result = None if routine.result is None else machine.view(routine.result).copy()
        self.put(step["result"], result)
        return {step["layer"]: result} if watched and "layer" in step and result is not None else {}
