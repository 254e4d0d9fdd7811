"""Data files: an NPZ with arrays named after a model's inputs, and optionally `labels`."""

import os
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from accc.runtime.artifact import TensorSpec
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, Array, numpy_type

LABELS = "labels"


@dataclass(frozen=True)
class Data:
    """Samples along the first axis of each of `inputs`, and of `labels`."""

    inputs: Mapping[str, Array]
    labels: Array | None = None

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def __getitem__(self, which: slice | Array) -> "Data":
        labels = None if self.labels is None else self.labels[which]
        return Data({name: x[which] for name, x in self.inputs.items()}, labels)

    def drawn(self, count: int) -> "Data":
        """At most `count` samples, drawn with a seed, since a file may be sorted by class."""
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:count])]

    def save(self, path: str | os.PathLike[str]) -> None:
        """The inputs, as `numpy.savez` would write them if it took every name."""
        with zipfile.ZipFile(path, "w") as archive:
            for name, x in self.inputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, x.astype(np.float32) if x.dtype.name == "bfloat16" else x)

    def batches(self, size: int) -> Iterator["Data"]:
        """Runs of `size` samples; the last may be shorter."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def feeds(self, specs: Sequence[TensorSpec]) -> Iterator[dict[str, Array]]:
        """Inputs of exactly the shapes of `specs`. The last sample fills up the last of them."""
        size = samples_per_run(specs, {name: x.shape[1:] for name, x in self.inputs.items()})
        for start in range(0, len(self), size):
            run = self[np.minimum(np.arange(start, start + size), len(self) - 1)]
            yield {spec.name: run.inputs[spec.name].reshape(spec.shape) for spec in specs}


def samples_per_run(specs: Sequence[TensorSpec], sample_shapes: Mapping[str, Sequence[int]]) -> int:
    """How many samples one set of inputs holds: the batch, or 1 where a sample is a whole input."""
    counts = {s.name: prod(s.shape) // max(prod(sample_shapes[s.name]), 1) for s in specs}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name!r} takes {count}" for name, count in counts.items())
        raise Error(
            f"the inputs take different numbers of samples at a time: {listed}; "
            "store one whole input for each run along the first axis"
        )
    return max(max(counts.values()), 1)


def random_inputs(specs: Sequence[TensorSpec], seed: int = 0) -> dict[str, Array]:
    """Normal floats and any bytes. Wider integers are 0 or 1, which suits indices and masks."""
    generator, inputs = np.random.default_rng(seed), {}
    for spec in specs:
        low, high = {"uint8": (0, 256), "int8": (-128, 128)}.get(spec.dtype, (0, 2))
        values = (
            generator.standard_normal(spec.shape)
            if spec.dtype in FLOATS
            else generator.integers(low, high, spec.shape)
        )
        inputs[spec.name] = np.asarray(values).astype(numpy_type(spec.dtype))
    return inputs


def read_data(
    path: str | os.PathLike[str],
    inputs: Sequence[TensorSpec] | Collection[str],
    limit: int | None = None,
) -> Data:
    """The first `limit` samples. Specs have their shapes and formats checked; names do not.

    A sample is an input without its first axis or, for a model with no batch axis, a whole input.
    """
    specs = [each for each in inputs if isinstance(each, TensorSpec)]
    names = [each.name if isinstance(each, TensorSpec) else each for each in inputs]
    if limit is not None and limit < 1:
        raise Error(f"--limit takes a positive number of samples, not {limit}")
    if not names:
        raise Error(f"the model has no inputs, so there is nothing to take from {path}")
    arrays = _read(path, names)
    for name, array in arrays.items():
        if array.ndim == 0 or len(array) == 0:
            raise Error(f"{name!r} in {path} has no samples; they go along its first axis")
        if name in names and array.dtype.kind not in "biuf":
            raise Error(f"{name!r} in {path} holds {array.dtype}, not numbers")
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"{name!r} has {len(array)}" for name, array in arrays.items())
        raise Error(f"the arrays of {path} have different numbers of samples: {counts}")
    data = Data({name: arrays[name] for name in names}, arrays.get(LABELS))[:limit]
    if not specs:
        return data
    data = Data({s.name: _conformed(s, data.inputs[s.name], path) for s in specs}, data.labels)
    samples_per_run(specs, {name: x.shape[1:] for name, x in data.inputs.items()})
    return data


def _read(path: str | os.PathLike[str], names: Sequence[str]) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise Error(f"{path} is not an NPZ file; write one with numpy.savez")
        with np.load(path, allow_pickle=False) as archive:
            if missing := [name for name in names if name not in archive.files]:
                held = ", ".join(map(repr, archive.files[:20])) or "nothing"
                raise Error(
                    f"{path} has no array for the input {missing[0]!r}; it holds {held}. "
                    "Name the arrays after the model's inputs"
                )
            return {n: np.asarray(archive[n]) for n in (*names, LABELS) if n in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"cannot read the data file {path}: {error}") from error


def _conformed(spec: TensorSpec, array: Array, path: str | os.PathLike[str]) -> Array:
    """`array` in the input's format. Floats may be rounded; integers must survive exactly."""
    if array.shape[1:] not in (spec.shape[1:], spec.shape):
        wanted = "x".join(map(str, ("N", *spec.shape[1:])))
        raise Error(
            f"{spec.name!r} in {path} has shape {'x'.join(map(str, array.shape))}, "
            f"but the model takes {wanted}, for N samples"
        )
    with np.errstate(all="ignore"):
        converted = array.astype(numpy_type(spec.dtype), copy=False)
    if spec.dtype not in FLOATS and not np.array_equal(converted, array):
        raise Error(
            f"the input {spec.name!r} takes {spec.dtype}, which cannot hold the "
            f"{array.dtype} values in {path}"
        )
    return converted
