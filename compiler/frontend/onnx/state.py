"""Outputs that are the next run's inputs, and a decoder's growing past as a cache.

The program of a decoder takes its cache at a fixed capacity, with the number of tokens in it, and
returns only the new entries. The session stores those.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects import nn
from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.frontend.binding import Binding
from accc.frontend.onnx.ops.entries import Entry, carrier, tensor_of
from accc.frontend.onnx.ops.lengths import Count, Ragged
from accc.frontend.onnx.signature import Declared, open_axes
from accc.runtime.errors import Error, suggestion
from accc.runtime.scalar import Body

_PAST = re.compile("past(_key_values)?")


def _by_name(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """As exporters pair them: past_key_values.0.key and present.0.key."""
    pairs = {}
    for name in inputs:
        guesses = (_PAST.sub("present", name), name.replace("past", "present"))
        if found := [x for x in guesses if x in outputs and x != name]:
            pairs[name] = found[0]
    return pairs


@dataclass
class State:
    """`pairs` gives each kept input its output. `axes` has the axis along which an input grows.

    A cache has as many entries as there are past tokens. Any other input that grows, such as a
    mask, has the new `tokens` too.
    """

    pairs: Mapping[str, str]
    capacity: int = 0
    axes: dict[str, int] = field(default_factory=dict)
    tokens: int = 1
    _entries: dict[str, Ragged] = field(default_factory=dict)

    @staticmethod
    def of(
        declared: Declared,
        unshaped: Declared,
        outputs: Sequence[str],
        binding: Binding,
        bound: dict[str, int],
    ) -> "State":
        """Axis 1 of the first input counts the new tokens. Only `unshaped` inputs can grow."""
        pairs = dict(binding.state)
        for role, names, known in (("input", pairs, declared), ("output", pairs.values(), outputs)):
            for name in (x for x in names if x not in known):
                raise Error(f"--state: the model has no {role} {name!r}; {suggestion(name, known)}")
        if len(set(pairs.values())) < len(pairs) or pairs.keys() & binding.fixed.keys():
            raise Error("--state: each input needs an output of its own, and cannot be fixed too")
        if not binding.capacity:
            return State(pairs)
        guessed = _by_name(list(unshaped), outputs)
        grown = [x for x in guessed if open_axes(declared[x], bound) and x not in binding.fixed]
        state = State({name: guessed[name] for name in grown} | pairs, binding.capacity)
        first: Any = next(
            (x.shape.dim for name, x in declared.items() if name not in state.pairs), []
        )
        if len(first) > 1:
            state.tokens = (
                first[1].dim_value
                if first[1].dim_value > 0
                else bound.setdefault(first[1].dim_param, 1)
            )
        bound.pop("", None)
        for name, tensor in unshaped.items():
            if len(axes := open_axes(tensor, bound)) > 1:
                raise Error(
                    f"--cache: the input {name!r} has {len(axes)} open dimensions, and only one "
                    "can grow; fix the others with --dim or --shape"
                )
            state.axes |= {name: axes[0]} if axes else {}
        if not state.axes.keys() & state.pairs.keys():
            raise Error(
                "--cache: no input named past... has an open length and an output named "
                "present...; pair them with --state INPUT=OUTPUT, and leave that length open"
            )
        if state.tokens > state.capacity:
            raise Error(
                f"--cache: {state.tokens} new tokens do not fit a cache of {state.capacity}"
            )
        return state

    def extra(self, name: str) -> int:
        return 0 if name in self.pairs else self.tokens

    def sizes(self) -> dict[tuple[str, int], int]:
        return {(name, axis): self.capacity + self.extra(name) for name, axis in self.axes.items()}

    def entry(self, name: str, value: Value, count: Count) -> Ragged:
        lengths = count.values + self.extra(name)
        padded = isinstance(value, SSAValue)  # by the session
        self._entries[name] = Ragged(value, self.axes[name], count, lengths, zeros=padded)
        return self._entries[name]

    def result(self, b: NnBuilder, name: str, entry: Entry, inputs: Mapping[str, Entry]) -> Entry:
        """What the program returns for the output `name`."""
        past = next((x for x, output in self.pairs.items() if output == name), None)
        if past is None:
            return _own_copy(b, entry) if self.pairs and isinstance(entry, SSAValue) else entry
        if past in self.axes:
            new = self._appended(past, entry)
        else:
            new, before = tensor_of(b, entry), tensor_of(b, inputs[past])
            if (shape(new), format(new)) != (shape(before), format(before)):
                raise Error(
                    f"it is {format(new)}{list(shape(new))}, so it cannot be the next {past!r}, "
                    f"which is {format(before)}{list(shape(before))}; if it grows, add --cache"
                )
        return _own_copy(b, new)

    def _appended(self, past: str, present: Entry) -> Value:
        if isinstance(present, Ragged) and present.joins:
            old, new = present.joins
            if old.value is self._entries[past].value and shape(new)[old.axis] == self.tokens:
                return new
        raise Error(f"it is not {past!r} followed by {self.tokens} new tokens, as a cache is")

    def described(self, inputs: Mapping[str, Entry]) -> dict[str, Any]:
        """For the manifest. A target may keep the state in other formats than the model's."""
        formats = {name: format(carrier(inputs[name])) for name in self.pairs}
        cache = {"capacity": self.capacity, "tokens": self.tokens, "axes": self.axes}
        return {"pairs": self.pairs, "formats": formats, **(cache if self.capacity else {})}


def _own_copy(b: NnBuilder, x: Value) -> Value:
    """No result may lie in an input, which storing the state may overwrite."""
    source = x
    while isinstance(source, SSAValue) and isinstance(source.owner, nn.ReshapeOp):
        source = source.owner.input
    computed = isinstance(source, np.ndarray) or isinstance(source.owner, nn.TensorOp)
    return x if computed else b.elementwise(Body((format(x),)), [x])
