"""Finds the layer in which finite inputs first overflow float16."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from accc.runtime import Session
from accc.runtime.artifact import PLAN, REPORT, STATE, Artifact
from accc.runtime.formats import Array


def first_overflow(folder: Path, session: Session, inputs: Mapping[str, Array]) -> str | None:
    """Runs a program that stores float16 once more, and looks at each layer's result.

    Later layers may hide an infinity, so finite outputs prove nothing.
    """
    artifact = Artifact(folder)
    if (
        PLAN not in artifact.manifest["files"]
        or STATE in artifact.manifest
        or b'"float16"' not in artifact.path(PLAN).read_bytes()
    ):
        return None
    if not all(np.isfinite(np.asarray(x, np.float64)).all() for x in inputs.values()):
        return None
    overflowing: set[int] = set()

    def watch(number: int, result: Array) -> None:
        if result.dtype == np.float16 and np.isinf(result).any():
            overflowing.add(number)

    session.watch = watch
    try:
        session.run(None, inputs)
    finally:
        session.watch = None
    if not overflowing:
        return None
    layer = artifact.json(REPORT)["layers"][min(overflowing)]
    return str(layer["name"]) if layer["nodes"] else "the conversion of the inputs"
