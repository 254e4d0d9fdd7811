"""State that stays on the device from one run to the next, such as a decoder's cache."""

import copy
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from accc.runtime.artifact import CACHE_LENGTH, Artifact, TensorSpec
from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import Array, numpy_type
from accc.runtime.session import Session, Step, Store, converted, shape_text
from accc.runtime.sizes import Shapes, no_such_size, shapes_of


class _Program:
    """A program that takes the state as inputs, and whose outputs end in what is new of it.

    A decoder's first input is the length of its cache. The cache may have room beyond its
    capacity, in which the program computes the new entries.
    """

    def __init__(self, session: Session, description: Mapping[str, Any]) -> None:
        self.session, self.pairs = session, description["pairs"]
        self.axes: Mapping[str, int] = description.get("axes", {})
        self.capacity: int = description.get("capacity", 0)
        self.tokens: int = description.get("tokens", 0)
        inputs, outputs = session.get_inputs(), session.get_outputs()
        self.kept = {x.name: x for x in inputs if x.name in self.pairs}
        self.fed = [x for x in inputs if x.name not in (*self.pairs, CACHE_LENGTH)]
        self.returned = [i for i, x in enumerate(outputs) if x.name not in self.pairs.values()]
        self.stores = []
        for name, spec in self.kept.items():
            output = [x.name for x in outputs].index(self.pairs[name])
            rows = prod(spec.shape[: self.axes.get(name, 0)])
            pitch, length = spec.nbytes // rows, outputs[output].nbytes // rows
            step = pitch // spec.shape[self.axes[name]] if name in self.axes else 0
            width = step * self.tokens or length
            self.stores.append(Store(output, inputs.index(spec), rows, width, length, pitch, step))

        # Programs of one `layout` can share held state, and those of one `kind` its content.
        self.layout = repr(self.kept)
        self.kind = repr(self.kept_shapes(0))

    def shape(self, spec: TensorSpec, length: int) -> tuple[int, ...]:
        """That of an input, with `length` tokens in the cache."""
        axis, size = self.axes.get(spec.name), length + self.tokens * (spec.name not in self.pairs)
        return tuple(size if i == axis else n for i, n in enumerate(spec.shape))

    def fed_shapes(self, length: int) -> Shapes:
        return [self.shape(spec, length) for spec in self.fed]

    def kept_shapes(self, length: int) -> dict[str, tuple[int, ...]]:
        return {name: self.shape(spec, length) for name, spec in self.kept.items()}


@dataclass(frozen=True)
class _Held:
    """The state on the device, laid out for `program` and for all that keep the same tensors."""

    program: _Program
    tensors: Mapping[str, Any]
    steps: dict[_Program, Step] = field(default_factory=dict)

    def step(self, program: _Program) -> Step:
        if program not in self.steps:
            names = [spec.name for spec in program.session.get_inputs()]
            held = {names.index(name): x for name, x in self.tensors.items()}
            self.steps[program] = program.session.bind(held, program.stores)
        return self.steps[program]


class StatefulSession(Session):
    """Takes the inputs, and gives the outputs, that are not state. State starts as zeros, or empty.

    `length` is the number of tokens in the cache.
    """

    def __init__(self, artifacts: Sequence[Artifact], programs: Sequence[Session]) -> None:
        super().__init__(artifacts[0])
        pairs = zip(programs, artifacts, strict=True)
        described = (_Program(session, artifact.manifest["state"]) for session, artifact in pairs)
        self._programs = sorted(described, key=lambda x: x.capacity)
        first = self._programs[0]
        self._inputs, self._outputs = first.fed, [self._outputs[i] for i in first.returned]
        self._turn = threading.Lock()
        self._held: _Held | None = None
        self.length = 0

    @property
    def programs(self) -> Sequence[Session]:
        return [x.session for x in self._programs]

    @property
    def capacity(self) -> int:
        """How many tokens the cache can hold."""
        return self._programs[-1].capacity

    def get_inputs(self) -> list[TensorSpec]:
        """An input that grows has the shape that the next run needs."""
        first = self._programs[0]
        return [replace(spec, shape=first.shape(spec, self.length)) for spec in first.fed]

    def fork(self) -> "StatefulSession":
        """A session with a copy of the state, which shares the weights and the code."""
        twin = copy.copy(self)
        twin._turn = threading.Lock()
        twin.reset(self.get_state())
        return twin

    def get_state(self) -> dict[str, Array]:
        """By the names of the model's inputs; nothing before the first run."""
        with self._turn:
            return self._fetched()

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Start again, or go on from what `get_state` gave."""
        with self._turn:
            self._held, self.length = self._uploaded(state) if state else (None, 0)

    def _fetched(self) -> dict[str, Array]:
        if self._held is None:
            return {}
        program = self._held.program
        fetched = {}
        for name, shape in program.kept_shapes(self.length).items():
            whole = program.session.fetch(self._held.tensors[name], program.kept[name])
            fetched[name] = np.array(whole[tuple(map(slice, shape))])
        return fetched

    def _uploaded(self, state: Mapping[str, Any]) -> tuple[_Held, int]:
        first = self._programs[0]
        for name in (x for x in state if x not in first.kept):
            raise Error(f"the program has no state {name!r}; {suggestion(name, first.kept)}")
        for name in (x for x in first.kept if x not in state):
            raise Error(f"the state {name!r} is missing")
        arrays = {name: converted(spec, state[name]) for name, spec in first.kept.items()}
        shapes = {name: x.shape for name, x in arrays.items()}
        lengths = [n for x in shapes.keys() & first.axes for n in shapes[x][first.axes[x] :][:1]]
        length = max(lengths, default=0)
        for program in self._programs:
            if length <= program.capacity and program.kept_shapes(length) == shapes:
                return _hold(program, arrays), length
        listed = ", ".join(f"{name!r} {shape_text(x)}" for name, x in list(shapes.items())[:3])
        raise Error(f"no program keeps a state of these shapes: {listed}")

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        raise Error("the runs of a program with state depend on each other; use run")

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        with self._turn:
            program = self._chosen(shapes_of(self._inputs, inputs))
            pairs = zip(program.fed, inputs, strict=True)
            fed = [np.array(self.length, np.int32)] * bool(program.capacity)
            fed += [_padded(converted(spec, x), spec) for spec, x in pairs]
            held = self._held
            if held is None or held.program.layout != program.layout:
                held = _hold(program, self._fetched())
            results = held.step(program)(fed, self.length)
            self._held, self.counters = held, program.session.counters
            self.length += program.tokens
            return results

    def _chosen(self, shapes: Shapes) -> _Program:
        """The program with the smallest cache that takes these inputs, and has room for them."""
        able = [x for x in self._programs if x.fed_shapes(self.length) == shapes]
        if not able:
            known = [x.fed_shapes(self.length) for x in self._programs]
            cached = f", with {self.length:,} tokens in the cache" * bool(self.capacity)
            raise Error(no_such_size(self._inputs, shapes, known) + cached)
        if self._held and able[0].kind != self._held.program.kind:
            raise Error(
                "the state is that of inputs with another batch or size; call reset() first"
            )
        least = self._held.program.capacity if self._held else 0
        for program in able:
            if program.capacity >= max(self.length + program.tokens, least):
                return program
        raise Error(
            f"the cache is full: it holds {self.length:,} of {self.capacity:,} tokens, and the run "
            f"adds {able[0].tokens:,}; call reset(), or compile with a larger --cache"
        )


def _padded(x: Array, spec: TensorSpec) -> Array:
    if x.shape == spec.shape:
        return x
    whole = np.zeros(spec.shape, x.dtype)
    whole[tuple(map(slice, x.shape))] = x
    return whole


def _hold(program: _Program, state: Mapping[str, Array]) -> _Held:
    """The program relies on zeros beyond the tokens of its cache."""
    tensors = {}
    for name, spec in program.kept.items():
        x = state[name] if state else np.zeros(spec.shape, numpy_type(spec.dtype))
        tensors[name] = program.session.hold(_padded(x, spec))
    return _Held(program, tensors)
