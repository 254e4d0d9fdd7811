"""What every back end's session shares: names, input checks and batches."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accc.runtime.artifact import Artifact, TensorSpec
from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import FLOATS, Array, numpy_type
from accc.runtime.guards import GuessedScales

Watcher = Callable[[int, Array], None]
# From the inputs that are not held, and the tokens in the cache, to the outputs that are returned.
Step = Callable[[Sequence[Array], int], list[Array]]

_UNPROVEN = "the folder carries no proof of that, so compile the model again"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


@dataclass(frozen=True)
class Store:
    """After a run, the last `width` bytes of the `rows` of an output go into an input that is held.

    Rows are `length` bytes long in the output, and `pitch` in the input. There the bytes start
    `step` further on for each token in the cache.
    """

    output: int
    input: int
    rows: int
    width: int
    length: int
    pitch: int
    step: int


class Session(ABC):
    """A loaded program. `counters` describes the last run.

    Where `watch` is set, a session calls it for each run with the number of a layer of the report
    and its result, in its stored format and layout. One that `WATCHES` does so for every layer, in
    the model's layout or with the channels last.
    """

    WATCHES = False
    # Whether a run takes a simulator's time, and not the target's.
    SIMULATED = False
    watch: Watcher | None = None

    def __init__(self, artifact: Artifact) -> None:
        self._inputs = [TensorSpec.from_json(spec) for spec in artifact.manifest["inputs"]]
        self._outputs = [TensorSpec.from_json(spec) for spec in artifact.manifest["outputs"]]
        self._batched: list[str] = artifact.manifest.get("independent_inputs", [])
        self._mixing: str | None = artifact.manifest.get("mixing", _UNPROVEN)
        if artifact.manifest.get("seeded_weights"):
            logging.getLogger("accc").warning("this program's weights are made up")
        guessed = artifact.manifest.get("guessed")
        self._guessed = GuessedScales(guessed) if guessed else None
        # The program neither takes nor computes tensors without elements.
        specs = map(TensorSpec.from_json, artifact.manifest.get("empty", ()))
        self._empty = {spec.name: spec for spec in specs}
        self.counters: dict[str, int] = {}

    def get_inputs(self) -> list[TensorSpec]:
        return list(self._inputs)

    def get_outputs(self) -> list[TensorSpec]:
        return [self._empty.get(spec.name, spec) for spec in self._outputs]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Compute the named outputs, or all of them, as onnxruntime's `InferenceSession.run`.

        Where the samples are proven independent, inputs may hold any multiple of the compiled batch
        along their first axis.
        """
        if not isinstance(input_feed, Mapping) or isinstance(output_names, str):
            raise Error("run takes a list of outputs' names, or None, and a dictionary of inputs")
        known = [spec.name for spec in self._outputs]
        for name in output_names or ():
            if name not in known:
                raise Error(f"the program has no output {name!r}; {suggestion(name, known)}")
        expected = [spec.name for spec in self._inputs]
        for name in input_feed:
            if name not in expected and (name not in self._empty or np.size(input_feed[name])):
                raise Error(f"the program has no input {name!r}; {suggestion(name, expected)}")
        for spec in self._inputs:
            if spec.name not in input_feed:
                raise Error(
                    f"the input {spec.name!r} ({shape_text(spec.shape)}, {spec.dtype}) is missing"
                )
        results = self._run([input_feed[name] for name in expected])
        for i, name in enumerate(known):
            if empty := self._empty.get(name):
                results[i] = np.empty(empty.shape, numpy_type(empty.dtype))
        return [results[known.index(name)] for name in output_names] if output_names else results

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        arrays = [converted(spec, x) for spec, x in zip(self._inputs, inputs, strict=True)]
        runs = self._count_runs([x.shape for x in arrays])
        stacks = [
            np.broadcast_to(x, (runs, *spec.shape))
            if x.shape == spec.shape
            else x.reshape(runs, *spec.shape)
            for spec, x in zip(self._inputs, arrays, strict=True)
        ]
        return [
            stack.reshape(self._output_shape(spec, runs))
            for spec, stack in zip(self._outputs, self.run_each(stacks, runs), strict=True)
        ]

    def run_each(self, stacks: Sequence[Array], runs: int) -> list[Array]:
        """Separate runs, on inputs of the compiled shapes that are stacked along a new axis."""
        if self._guessed:
            for spec, stack in zip(self._inputs, stacks, strict=True):
                self._guessed.check_input(spec, stack)
        return self._run_stacks(stacks, runs)

    @property
    def programs(self) -> Sequence["Session"]:
        """A session for each compiled size. State is among their inputs and outputs."""
        return [self]

    def device_seconds(self) -> tuple[float, list[float]] | None:
        """The time of the last run's kernels and of each layer, where the device has a clock."""
        return None

    def bound_seconds(self) -> list[float] | None:
        """The least time of each layer, where it takes measuring the device to know that."""
        return None

    def hold(self, x: Array) -> Any:
        """A copy that stays where the program runs. A simulator's main memory is the host's."""
        return np.array(x, order="C")

    def fetch(self, held: Any, spec: TensorSpec) -> Array:
        return np.asarray(held)

    def bind(self, held: Mapping[int, Any], stores: Sequence[Store]) -> Step:
        """Runs on these `held` inputs, by their positions, into which the `stores` then write."""
        stored = {each.output for each in stores}

        def step(fed: Sequence[Array], cached: int) -> list[Array]:
            others = iter(fed)
            inputs = [held[i] if i in held else next(others) for i in range(len(self._inputs))]
            outputs = [x[0, ...] for x in self.run_each([x[None] for x in inputs], 1)]
            for each in stores:
                new = np.ascontiguousarray(outputs[each.output]).reshape(each.rows, -1)
                rows = held[each.input].reshape(each.rows, -1).view(np.uint8)
                rows[:, cached * each.step :][:, : each.width] = new.view(np.uint8)[
                    :, -each.width :
                ]
            return [x for i, x in enumerate(outputs) if i not in stored]

        return step

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the runs that have not finished, and raise any error that they met."""

    @property
    def _watcher(self) -> Watcher | None:
        """What a back end calls with its layers' results, if anything wants them."""
        watchers = [x for x in (self._guessed and self._guessed.check_layer, self.watch) if x]

        def tell(layer: int, result: Array) -> None:
            for watcher in watchers:
                watcher(layer, result)

        return tell if watchers else None

    @abstractmethod
    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        """Run the program `runs` times. Inputs and outputs have one leading entry for each."""

    def _count_runs(self, shapes: Sequence[tuple[int, ...]]) -> int:
        """How many compiled batches the inputs hold."""
        multiples: dict[str, int] = {}
        for spec, shape in zip(self._inputs, shapes, strict=True):
            batched = spec.name in self._batched
            alike = batched and len(shape) == len(spec.shape) and shape[1:] == spec.shape[1:]
            if alike and shape[0] > 0 and shape[0] % spec.shape[0] == 0:
                multiples[spec.name] = shape[0] // spec.shape[0]
            elif shape != spec.shape:
                longer = len(shape) == len(spec.shape) > 0 and shape[1:] == spec.shape[1:]
                why = f". Samples run in pieces only if they are independent, and {self._mixing}"
                raise Error(
                    f"the input {spec.name!r} has shape {shape_text(shape)}, but the program takes "
                    f"{shape_text(spec.shape)}"
                    + (" or a multiple of it along the first axis" if batched else "")
                    + "; compile with --shape for another"
                    + (why if longer and self._mixing else "")
                )
        if len(set(multiples.values())) > 1:
            counts = ", ".join(f"{name!r} holds {count}" for name, count in multiples.items())
            raise Error(f"the inputs hold different numbers of batches: {counts}")
        return max(multiples.values(), default=1)

    @staticmethod
    def _output_shape(spec: TensorSpec, runs: int) -> tuple[int, ...]:
        return spec.shape if runs == 1 else (runs * spec.shape[0], *spec.shape[1:])


def converted(spec: TensorSpec, value: Any) -> Array:
    """`value` in the input's format. Floats may be rounded; integers must survive exactly."""
    if type(value) is np.ndarray and value.dtype == numpy_type(spec.dtype):
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"the input {spec.name!r} is not an array in host memory: {error}") from error
    if array.dtype.kind not in "biuf" and array.dtype.name not in FLOATS:
        raise Error(f"the input {spec.name!r} holds {array.dtype}, not numbers")
    with np.errstate(all="ignore"):
        result = array.astype(numpy_type(spec.dtype), copy=False)
    if spec.dtype not in FLOATS and not np.array_equal(result, array):
        raise Error(
            f"the input {spec.name!r} takes {spec.dtype}, which cannot hold these "
            f"{array.dtype} values; convert them first"
        )
    return result
