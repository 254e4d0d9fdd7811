"""Inputs for a session: from users' files, or seeded at random."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from accc.runtime.artifact import TensorSpec
from accc.runtime.data import LABELS, refuse_overrides
from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import Array

_KINDS = "--input takes a .npy, .npz or .pb file, or an ONNX test_data_set folder"
# NumPy's header is Python text, and an archive may be compressed or encrypted in many ways.
_DAMAGED = (
    *(OSError, ValueError, EOFError, RuntimeError, SyntaxError, TypeError, OverflowError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


def read_inputs(
    arguments: Sequence[str], specs: Sequence[TensorSpec], defaults: Mapping[str, str] | None
) -> dict[str, Array]:
    """The inputs that `NAME=FILE` arguments give. A file alone may name its arrays itself.

    `defaults` are as for `refuse_overrides`. Where they are unknown, any other array may be one.
    """
    names = [spec.name for spec in specs]
    inputs: dict[str, Array] = {}
    for argument in arguments:
        # Names and paths may both hold "=", so the names that exist decide where one ends.
        name = max((n for n in names if argument.startswith(n + "=")), key=len, default=None)
        path = Path(argument if name is None else argument[len(name) + 1 :])
        if name is None and "=" in argument and not path.exists():
            wanted = argument.partition("=")[0]
            raise Error(f"the program has no input {wanted!r}; {suggestion(wanted, names)}")
        arrays, wanted_names = _read_arrays(path), names if name is None else [name]
        found = {n: arrays[n] for n in wanted_names if n in arrays}
        if name is None:
            refuse_overrides(arrays, defaults or {}, path)
            arrays = {key: x for key, x in arrays.items() if key not in (defaults or ())}
            if found and defaults is None and (others := arrays.keys() - {*names, LABELS}):
                raise Error(
                    f"{path} has {min(others)!r}, which is no input of the program; remove it"
                )
        # The tensors of a test_data_set folder, which exporters often leave unnamed, are in order.
        if not found and len(arrays) == len(wanted_names) and (path.is_dir() or len(arrays) == 1):
            found = dict(zip(wanted_names, arrays.values(), strict=True))
        if not found:
            raise Error(
                f"{path} holds no array that is named {' or '.join(map(repr, wanted_names))}; "
                "name its arrays after the inputs, or give each input as --input NAME=FILE"
            )
        inputs |= found
    return inputs


def read_one(name: str, path: Path) -> Array:
    """For --fix: the array of that name, or a file's only one."""
    if not path.exists():
        raise Error(f"--fix: the value of {name!r} is neither numbers nor a file: {str(path)!r}")
    arrays = _read_arrays(path)
    if name not in arrays and len(arrays) != 1:
        raise Error(f"--fix: {path} holds no array that is named {name!r}")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def _read_arrays(path: Path) -> dict[str, Array]:
    """By their names. A file's content says what it is, whatever its suffix."""
    try:
        if path.is_dir():
            return _read_data_set(path)
        with path.open("rb") as file:
            start = file.read(6)
        if not start.startswith((b"\x93NUMPY", b"PK")):
            return dict([_read_tensor(path)])
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except _DAMAGED as error:
        raise Error(f"cannot read {path} ({error}); {_KINDS}") from error


def _read_data_set(folder: Path) -> dict[str, Array]:
    if (folder / "test_data_set_0").is_dir():
        folder /= "test_data_set_0"
    paths = sorted(folder.glob("input_*.pb"), key=lambda path: (len(path.name), path.name))
    if not paths:
        raise Error(f"the folder {folder} has no input_0.pb; {_KINDS}")
    return dict(map(_read_tensor, paths))


def _read_tensor(path: Path) -> tuple[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    from accc.frontend.onnx.file import read_tensor

    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        return tensor.name or path.name, read_tensor(tensor, path.parent)
    except (DecodeError, Error) as error:
        raise Error(f"{path} is not a tensor of numbers ({error}); {_KINDS}") from error
