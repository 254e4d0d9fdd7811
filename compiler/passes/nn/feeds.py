"""Turns the samples of a data file into the inputs of a function's runs.

One file serves all the programs of a folder, so samples may be longer than a program's inputs, and
hold no state: the function computes that from run to run.
"""

import os
from collections.abc import Iterator, Mapping

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from accc.dialects import program
from accc.dialects.nn.evaluation import Evaluator, input_specs
from accc.dialects.weights import Weights
from accc.runtime.artifact import CACHE_LENGTH, TensorSpec
from accc.runtime.data import Choice, Data, conformed, drawn, first, read_data, samples_per_run
from accc.runtime.formats import Array, numpy_type
from accc.runtime.integers import ceil_div

Feed = dict[str, Array]

# A decoder's steps are spread over at least this many sequences.
_LEAST_SEQUENCES = 4


class Feeds:
    """At most `most` samples, which `choice` may pick. For a decoder, a sample is one step.

    `specs` are the inputs that come from the file, and `data` their values in first runs. A run
    takes a `batch` of samples.
    """

    def __init__(
        self,
        module: ModuleOp,
        weights: Weights,
        path: str | os.PathLike[str],
        most: int,
        choice: Choice | None = None,
    ) -> None:
        function = program.main_function(module)
        self._module, self._weights, self._path = module, weights, path
        self._state = state = program.note(function, program.STATE) or {}
        self._symbols = program.note(function, program.SYMBOLS) or {}
        self._tokens: int = state.get("tokens", 0)
        kept = (CACHE_LENGTH, *state.get("pairs", ()))
        self.specs = [x for x in input_specs(module) if x.name not in kept]
        choice = first(most) if state and not self._tokens else choice or drawn(most)
        names, defaults = [x.name for x in self.specs], program.note(function, program.DEFAULTS)
        self._whole = read_data(path, names, choice, defaults)
        self.sequence_length, self._steps = 0, 1
        if self._tokens:
            self.sequence_length = max(self._whole.inputs[names[0]].shape[1:2], default=1)
            steps = min(self.sequence_length, state["capacity"]) // self._tokens
            self._steps = max(min(steps, most // _LEAST_SEQUENCES), 1)
        used = slice(ceil_div(most, self._steps))
        self.data, self._whole = self._at(self._whole, 0)[used], self._whole[used]
        shapes = {name: x.shape[1:] for name, x in self.data.inputs.items()}
        self.batch = samples_per_run(self.specs, shapes)

    def __len__(self) -> int:
        return ceil_div(len(self.data), self.batch) * self._steps

    def __iter__(self) -> Iterator[Feed]:
        if not self._state:
            return self.data.feeds(self.specs)
        if not self._tokens:
            return self._carried(self.data.feeds(self.specs))
        return (x for part in self._whole.batches(self.batch) for x in self._decoded(part))

    def _at(self, data: Data, start: int) -> Data:
        parts = {x.name: self._part(x, data.inputs[x.name], start) for x in self.specs}
        return conformed(Data(parts), self.specs, self._path)

    def _part(self, spec: TensorSpec, x: Array, start: int) -> Array:
        """What a run takes of one input's samples, with `start` tokens in the cache."""
        grows, end = self._state.get("axes", {}).get(spec.name), start + self._tokens
        symbols = dict(enumerate(self._symbols.get(spec.name, ())))
        offset = x.ndim - len(spec.shape)  # 1 where a sample is a whole input
        for axis, size in enumerate(spec.shape if offset in (0, 1) else ()):
            if not (at := axis + offset):
                continue
            before = (slice(None),) * at
            if axis == grows:
                x = x[*before, :end]
                x = np.pad(x, [(0, (size - x.shape[at]) * (i == at)) for i in range(x.ndim)])
            elif (x.shape[at], size) == (self.sequence_length, self._tokens):
                x = x[*before, start:end]
            elif symbols.get(axis):
                x = x[*before, :size]
        return x

    def _decoded(self, sequences: Data) -> Iterator[Feed]:
        parts = (self._at(sequences, step * self._tokens) for step in range(self._steps))
        return self._carried(next(x.feeds(self.specs)) for x in parts)

    def _carried(self, feeds: Iterator[Feed]) -> Iterator[Feed]:
        """With the state that the runs before have left, from zeros on."""
        specs, evaluator = input_specs(self._module), Evaluator(self._module, self._weights)
        state = {x.name: np.zeros(x.shape, numpy_type(x.dtype)) for x in specs}
        whole: Feed = {}
        for feed in feeds:
            state = self._after(whole, evaluator) if whole else state
            yield (whole := state | feed)

    def _after(self, feed: Mapping[str, Array], evaluator: Evaluator) -> Feed:
        outputs, after = evaluator.outputs(list(feed.values())), dict(feed)
        for argument, position, axis in program.state_of(self._module):
            name, new = list(feed)[argument.index], outputs[position]
            if axis is None:
                after[name] = new
            else:
                start, after[name] = int(feed[CACHE_LENGTH]), feed[name].copy()
                after[name][*(slice(None),) * axis, start : start + self._tokens] = new
        if self._tokens:
            after[CACHE_LENGTH] = np.asarray(feed[CACHE_LENGTH] + np.int32(self._tokens))
        return after
