"""Runs a program for VTA, FlexASR, HLSCNN or any other accelerator that is given as an ILA."""

from collections.abc import Mapping, Sequence
from typing import Any

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.formats import Array, numpy_type
from accc.runtime.ila.language import from_json
from accc.runtime.offload.executor import ACCELERATORS, ROUTINES, Executor
from accc.runtime.offload.routine import Routine
from accc.runtime.session import Session


class OffloadSession(Session):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        models = {name: from_json(data) for name, data in artifact.json(ACCELERATORS).items()}
        routines = [Routine.from_json(data) for data in artifact.json(ROUTINES)]
        self._executor = Executor(artifact.json(PLAN), models, routines, artifact.weights())

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        outputs, counted = self._executor.run(inputs, runs, self._watcher), self._executor.counters
        names = ("dram_read_bytes", "dram_write_bytes", "instructions")
        read, written, instructions = (counted[name] * runs for name in names)
        self.counters = {"dram_bytes": read + written}
        self.counters |= dict(zip(names, (read, written, instructions), strict=True))
        return outputs

    def traces(self, input_feed: Mapping[str, Any]) -> dict[str, str]:
        """Each accelerator's trace for the first batch of inputs that `run` has accepted."""
        arrays = (input_feed[spec.name].astype(numpy_type(spec.dtype)) for spec in self._inputs)
        first = (
            x.reshape(-1, *spec.shape)[0] for spec, x in zip(self._inputs, arrays, strict=True)
        )
        return self._executor.traces(list(first))


SESSION = OffloadSession
