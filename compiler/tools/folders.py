"""What the tools need of folders with several programs, with fixed inputs, or with state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from accc.frontend.binding import from_text
from accc.frontend.onnx.file import Model, Opened, read_model
from accc.frontend.onnx.seeding import seeded
from accc.runtime import Error, StatefulSession
from accc.runtime.artifact import PROGRAMS, STATE, Artifact, TensorSpec, read_manifest
from accc.runtime.formats import Array, numpy_type
from accc.tools.inputs import read_inputs


def program_folders(folder: Path) -> list[Path]:
    return [folder / name for name in read_manifest(folder).get(PROGRAMS, ())] or [folder]


def programs_taking(folder: Path, inputs: Sequence[str]) -> list[Path]:
    """All the folder's programs; with the `inputs` of --input, the one that has their shapes."""
    folders = program_folders(folder)
    if not inputs or len(folders) == 1:
        return folders
    for each in folders:
        manifest = Artifact(each).manifest
        specs = list(map(TensorSpec.from_json, manifest["inputs"]))
        given = read_inputs(inputs, specs, manifest.get("defaults"))
        if all(given[x.name].shape == x.shape for x in specs if x.name in given):
            return [each]
    raise Error(f"--input must have the shapes of one of the programs, such as {folders[-1]}")


def only_program(folder: Path, user: str) -> Path:
    """For a tool that works on one program without state."""
    folders = program_folders(folder)
    if STATE in read_manifest(folders[0]):
        raise Error(f"{user} needs a program without state; compile without --state and --cache")
    if folders != [folder]:
        raise Error(f"{user} takes one of the folder's programs, such as {folders[-1]}")
    return folder


def fixed_inputs(manifest: Mapping[str, Any]) -> dict[str, Array]:
    return {name: from_text(entry) for name, entry in manifest.get("fixed", {}).items()}


def as_compiled(model: Model, manifest: Mapping[str, Any]) -> Model:
    """The model, with what --fix held constant as initializers, and the same made-up weights."""
    if manifest.get("seeded_weights"):
        proto, folder = read_model(model)
        model = Opened(seeded(proto, folder), folder)
    if not (fixed := fixed_inputs(manifest)):
        return model
    (original, folder), proto = read_model(model), onnx.ModelProto()
    proto.CopyFrom(original)
    stored = proto.graph.initializer
    for i in reversed(range(len(stored))):
        if stored[i].name in fixed:
            del stored[i]
    stored.extend(numpy_helper.from_array(np.array(x), name) for name, x in fixed.items())
    return Opened(proto, folder)


class Steps:
    """Feeds the model what a session with state is fed, and keeps for it what the session keeps."""

    def __init__(self, manifest: Mapping[str, Any], session: StatefulSession) -> None:
        self._session, self._fixed = session, fixed_inputs(manifest)
        self._specs = [TensorSpec.from_json(x) for x in manifest["inputs"]]
        self.pairs, self.axes = manifest[STATE]["pairs"], manifest[STATE].get("axes", {})
        self._formats = manifest[STATE]["formats"]
        self.tokens = manifest[STATE].get("tokens", 0)

    def _cut(self, name: str, x: Array, length: int) -> Array:
        if name not in self.axes:
            return x
        return x.take(range(length + self.tokens * (name not in self.pairs)), self.axes[name])

    def state(self, length: int = 0) -> dict[str, Array]:
        """Zeros, for a cache of this length, in the formats of the model."""
        kept = (x for x in self._specs if x.name in self.pairs)
        return {
            x.name: self._cut(x.name, np.zeros(x.shape, numpy_type(self._formats[x.name])), length)
            for x in kept
        }

    def feed(self, drawn: Mapping[str, Array]) -> dict[str, Array]:
        """For the session's next run. A mask over the cache hides nothing."""
        return {
            x.name: np.ones(x.shape, numpy_type(x.dtype))
            if x.name in self.axes and "float" not in x.dtype
            else self._cut(x.name, drawn[x.name], self._session.length)
            for x in self._session.get_inputs()
        }

    def fixed(self) -> dict[str, Array]:
        return {name: self._cut(name, x, self._session.length) for name, x in self._fixed.items()}
