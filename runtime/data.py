"""Data files: an NPZ with arrays named after a model's inputs, and optionally `labels`."""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.lib import format as npy

from accc.runtime.artifact import TensorSpec
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, Array, numpy_type

LABELS = "labels"
_CHUNK_BYTES = 16 << 20

# From the number of samples in a file to the positions of those that are wanted, in rising order.
Choice: TypeAlias = Callable[[int], Array]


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
        return self[drawn(count)(len(self))]

    def save(self, path: str | os.PathLike[str]) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            add_arrays(archive, self.inputs)

    def batches(self, size: int) -> Iterator["Data"]:
        """Runs of `size` samples; the last may be shorter."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def feeds(self, specs: Sequence[TensorSpec]) -> Iterator[dict[str, Array]]:
        """Inputs of exactly the shapes of `specs`. The last sample fills up the last of them."""
        size = samples_per_run(specs, {name: x.shape[1:] for name, x in self.inputs.items()})
        for start in range(0, len(self), size):
            run = self[np.minimum(np.arange(start, start + size), len(self) - 1)]
            yield {spec.name: run.inputs[spec.name].reshape(spec.shape) for spec in specs}


def add_arrays(archive: zipfile.ZipFile, arrays: Mapping[str, Array]) -> None:
    """As `numpy.savez` would write them, if it took every name and bfloat16."""
    for name, x in arrays.items():
        if "\0" in name:
            raise Error(f"an NPZ file cannot hold the name {name!r}; rename that tensor")
        with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
            np.save(file, x.astype(np.float32) if x.dtype.name == "bfloat16" else x, False)


def first(limit: int | None) -> Choice:
    if limit is not None and limit < 1:
        raise Error(f"--limit takes a positive number of samples, not {limit}")
    return lambda count: np.arange(min(count, limit or count))


def drawn(most: int) -> Choice:
    """At most so many samples, drawn with a seed, since a file may be sorted by class."""
    return lambda count: np.sort(np.random.default_rng(0).permutation(count)[:most])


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
    choice: Choice | None = None,
    defaults: Mapping[str, str] | None = None,
) -> Data:
    """The chosen samples, or all. Specs have their shapes and formats checked; names do not.

    A sample is an input without its first axis or, for a model with no batch axis, a whole input.
    `defaults` are the model's inputs that have become constants, as for `refuse_overrides`.
    """
    specs = [each for each in inputs if isinstance(each, TensorSpec)]
    names = [each.name if isinstance(each, TensorSpec) else each for each in inputs]
    if not names:
        raise Error(f"the model has no inputs, so there is nothing to take from {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            given = {x: np.load(archive.open(members[x])) for x in defaults or () if x in members}
            refuse_overrides(given, defaults or {}, path)
            arrays = _read(archive, members, names, choice or first(None))
    except zipfile.BadZipFile as error:
        raise Error(f"{path} is not an NPZ file ({error}); write one with numpy.savez") from error
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise Error(f"cannot read the data file {path}: {error}") from error
    data = Data({name: arrays[name] for name in names}, arrays.get(LABELS))
    return conformed(data, specs, path) if specs else data


def conformed(data: Data, specs: Sequence[TensorSpec], path: str | os.PathLike[str]) -> Data:
    """In the formats of `specs`, and checked against their shapes."""
    data = Data({s.name: _conformed(s, data.inputs[s.name], path) for s in specs}, data.labels)
    samples_per_run(specs, {name: x.shape[1:] for name, x in data.inputs.items()})
    return data


def value_digest(x: Array) -> str:
    """The same for arrays whose values are equal as float32, or as integers.

    An array that one number fills has that number's, whatever its size.
    """
    common = np.ascontiguousarray(x, np.int64 if x.dtype.kind in "biu" else np.float32).ravel()
    common = common[:1] if (common == common[:1]).all() else common
    return hashlib.sha256(common.data).hexdigest()[:16]


def refuse_overrides(
    arrays: Mapping[str, Array], defaults: Mapping[str, str], path: str | os.PathLike[str]
) -> None:
    """An input with an initializer is compiled as that constant. `defaults` has their digests.

    An array may hold that value once, or for each sample.
    """

    def holds(x: Array, digest: str) -> bool:
        samples = x if x.ndim and len(x) else [x]
        return value_digest(x) == digest or all(value_digest(y) == digest for y in samples)

    for name, x in arrays.items():
        if name in defaults and (x.dtype.kind in "SUO" or not holds(x, defaults[name])):
            raise Error(
                f"{path} gives {name!r} another value than the model's initializer or --fix, which "
                "the program holds as a constant; remove the array, or compile again without the "
                "constant"
            )


def _read(
    archive: zipfile.ZipFile, members: Mapping[str, str], names: Sequence[str], choice: Choice
) -> dict[str, Array]:
    path = archive.filename
    if missing := [name for name in names if name not in members]:
        held = ", ".join(map(repr, list(members)[:20])) or "nothing"
        raise Error(
            f"{path} has no array for the input {missing[0]!r}; it holds {held}. "
            "Name the arrays after the model's inputs"
        )
    with ExitStack() as stack:
        wanted = (name for name in (*names, LABELS) if name in members)
        files = {name: stack.enter_context(archive.open(members[name])) for name in wanted}
        headers = {name: _header(file) for name, file in files.items()}
        for name, (shape, _, dtype) in headers.items():
            if not shape or not shape[0]:
                raise Error(f"{name!r} in {path} has no samples; they go along its first axis")
            if dtype.hasobject or (name in names and dtype.kind not in "biuf"):
                raise Error(f"{name!r} in {path} holds {dtype}, not numbers")
            if prod(shape) * dtype.itemsize > archive.getinfo(members[name]).file_size:
                raise EOFError(f"{name!r} is cut short")
        counts = {name: shape[0] for name, (shape, _, _) in headers.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
            raise Error(f"the arrays of {path} have different numbers of samples: {listed}")
        chosen = choice(counts[names[0]])
        return {name: _samples(file, *headers[name], chosen) for name, file in files.items()}


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    short = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file)


def _samples(
    file: IO[bytes], shape: tuple[int, ...], fortran: bool, dtype: np.dtype[Any], chosen: Array
) -> Array:
    """Streams an array, which may be far larger than memory, and keeps the chosen samples."""
    size = prod(shape[1:])
    kept = np.empty((size, len(chosen)) if fortran else (len(chosen), size), dtype)
    rows, length = (size, shape[0]) if fortran else (int(chosen[-1]) + 1, size)
    step = max(_CHUNK_BYTES // max(length * dtype.itemsize, 1), 1)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        chunk = np.frombuffer(file.read(count * length * dtype.itemsize), dtype)
        chunk = chunk.reshape(count, length)
        if fortran:
            kept[start : start + count] = chunk[:, chosen]
        else:
            low, high = np.searchsorted(chosen, [start, start + count])
            kept[low:high] = chunk[chosen[low:high] - start]
    sizes = (len(chosen), *shape[1:])
    return kept.reshape(sizes[::-1]).T if fortran else kept.reshape(sizes)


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
