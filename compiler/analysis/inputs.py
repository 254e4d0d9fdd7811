"""Inputs for a session: from users' files, or seeded at random."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from accc.runtime.artifact import TensorSpec
from accc.runtime.data import random_inputs as random_inputs
from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import Array


def read_inputs(arguments: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """The inputs that `NAME=FILE` arguments give. A file alone may name its arrays itself."""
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
        if not found and len(arrays) == len(wanted_names) == 1:
            found = dict(zip(wanted_names, arrays.values(), strict=True))
        if not found:
            raise Error(
                f"{path} holds no array that is named {' or '.join(map(repr, wanted_names))}"
            )
        inputs |= found
    return inputs


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Error(f"cannot read {path} as a .npy or .npz file: {error}") from error
