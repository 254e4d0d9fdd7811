"""Runs a program for VTA, FlexASR, HLSCNN or any other accelerator that is given as an ILA."""

from collections.abc import Mapping
from typing import Any

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.formats import numpy_type
from accc.runtime.ila.language import from_json
from accc.runtime.ila.plan import IlaSession
from accc.runtime.offload.executor import ACCELERATORS, ROUTINES, Executor
from accc.runtime.offload.routine import Routine


class OffloadSession(IlaSession):
    def __init__(self, artifact: Artifact) -> None:
        models = {name: from_json(data) for name, data in artifact.json(ACCELERATORS).items()}
        routines = [Routine.from_json(data) for data in artifact.json(ROUTINES)]
        self._executor = Executor(artifact.json(PLAN), models, routines, artifact.weights())
        super().__init__(artifact, self._executor)

    def traces(self, input_feed: Mapping[str, Any]) -> dict[str, str]:
        """Each accelerator's trace for the first batch of inputs that `run` has accepted."""
        arrays = (input_feed[spec.name].astype(numpy_type(spec.dtype)) for spec in self._inputs)
        first = (
            x.reshape(-1, *spec.shape)[0] for spec, x in zip(self._inputs, arrays, strict=True)
        )
        return self._executor.traces(list(first))


SESSION = OffloadSession
