"""The format of a compiled folder: its manifest and its weights."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.numpy import save_file

from accc.runtime.errors import Error
from accc.runtime.formats import FLOAT8, Array, numpy_type, width
from accc.runtime.reordered import restored

FORMAT_VERSION = 2
# Keys of a manifest: the folders of its programs; for one of those, its weights' names in the
# folder above; and the state. A folder with none of them has version 1.
PROGRAMS, SHARED, STATE = "programs", "shared_weights", "state"
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
PLAN = "plan.json"
REPORT = "report.json"
# The input of a decoder's program that says how many tokens its cache holds.
CACHE_LENGTH = "accc.cache_length"
_SIGNED = ("independent_inputs", "guessed", PROGRAMS, SHARED, STATE)
_F8 = "F8_E4M3"  # safetensors' name for float8_e4m3fn

# Text that users may change by hand. Every other file must keep its recorded digest.
EDITABLE_SUFFIXES = (".mlir", ".cu", ".cuh", ".cl")
# What release 0.1.0 wrote for a back end's name, in manifests, target files and IR.
RELEASED_NAMES = {"npu": "ila"}


def backend_named(stored: str) -> str:
    return next((name for name, old in RELEASED_NAMES.items() if old == stored), stored)


@dataclass(frozen=True)
class TensorSpec:
    """The name, shape and number format of an input or output."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * width(self.dtype)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "TensorSpec":
        return TensorSpec(data["name"], tuple(data["shape"]), data["dtype"])


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def signature_digest(manifest: Mapping[str, Any]) -> str:
    """Of the manifest's inputs and outputs, which must go on agreeing with the program."""
    parts = [manifest.get(key) for key in ("inputs", "outputs", "batched_inputs", "empty")]
    parts += [manifest[key] for key in _SIGNED if key in manifest]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def version_of(manifest: Mapping[str, Any]) -> int:
    return 1 if manifest.keys().isdisjoint((PROGRAMS, SHARED, STATE)) else FORMAT_VERSION


def damaged(folder: Path, cause: object) -> Error:
    return Error(f"the compiled folder {folder} is damaged ({cause}); compile into a new folder")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, checked to be of a known version and to name only files in the folder."""
    if not (folder / MANIFEST).is_file():
        raise Error(
            f"{folder} is not a compiled folder: it has no {MANIFEST}. "
            "Make one with `accc MODEL -o DIR`"
        )
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
        if "backend" in manifest:
            manifest["backend"] = backend_named(manifest["backend"])
        if version > FORMAT_VERSION:
            raise Error(
                f"{folder} has format version {version}, and this accc reads up to "
                f"{FORMAT_VERSION}; upgrade accc, or compile the model again"
            )
        for name in (*manifest["files"].keys(), *manifest.get(PROGRAMS, ())):
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"{name!r} lies outside it")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST}: {error}") from error
    return manifest


class Artifact:
    """A compiled folder, opened for running.

    The sessions of the programs of one folder keep in `shared` what they have in common.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shared: dict[str, Any] = {}
        self.manifest = read_manifest(folder)
        if self.manifest.get("signature") != signature_digest(self.manifest):
            raise damaged(folder, f"the inputs or outputs in {MANIFEST} have changed")

    def path(self, name: str) -> Path:
        """Where a file of the folder is, once it is known to be whole."""
        path = self.folder / name
        if name not in self.manifest["files"] or not path.is_file():
            raise damaged(self.folder, f"{name} is missing")
        if path.suffix not in EDITABLE_SUFFIXES and digest(path) != self.manifest["files"][name]:
            raise damaged(self.folder, f"{name} has changed since it was compiled")
        return path

    def json(self, name: str) -> Any:
        return json.loads(self.path(name).read_bytes())

    def programs(self) -> list["Artifact"]:
        """Those of a folder with several, or else the folder itself."""
        found = [Artifact(self.folder / name) for name in self.manifest.get(PROGRAMS, ())]
        for each in found:
            each.shared = self.shared
        return found or [self]

    def stored_name(self, handle: str) -> str:
        """Equal weights of the programs of a folder have one name."""
        return str(self.manifest[SHARED][handle]) if SHARED in self.manifest else handle

    def weights(self) -> dict[str, Array]:
        if SHARED not in self.manifest:
            stored = read_weights(self.path(WEIGHTS))
            return restored(stored) if version_of(self.manifest) > 1 else stored
        if WEIGHTS not in self.shared:
            self.shared[WEIGHTS] = Artifact(self.folder.resolve().parent).weights()
        return {
            handle: self.shared[WEIGHTS][name] for handle, name in self.manifest[SHARED].items()
        }


def read_weights(path: Path) -> dict[str, Array]:
    try:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            types = {name: file.get_slice(name).get_dtype() for name in names}
            if "BF16" in types.values():
                numpy_type("bfloat16")  # teaches NumPy the format
            arrays = _float8_weights(path) if _F8 in types.values() else {}
            return {
                name: arrays[name] if name in arrays else file.get_tensor(name) for name in names
            }
    except (OSError, SafetensorError, TypeError) as error:
        raise Error(f"cannot read the weights file {path}: {error}") from error


def _float8_weights(path: Path) -> dict[str, Array]:
    """safetensors writes these from NumPy, but gives them back only as bytes."""
    return {
        name: np.frombuffer(tensor["data"], numpy_type(FLOAT8)).reshape(tensor["shape"])
        for name, tensor in deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
        if tensor["dtype"] == _F8
    }


def write_weights(path: Path, weights: Mapping[str, Array]) -> None:
    try:
        save_file({name: np.asarray(x, order="C") for name, x in weights.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors writes it for its owner alone
