"""Recurrent layers, step by step. One matrix product takes the inputs of all steps at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from accc.dialects.nn.builder import NnBuilder, Value, shape
from accc.dialects.nn.expression import Scalar, call, sigmoid

Activation: TypeAlias = Callable[[Scalar], Scalar]
# What a layer carries from one step to the next. The hidden state comes first.
State: TypeAlias = Sequence[Value]
# The next state, from a step's projected input and the present state.
Cell: TypeAlias = Callable[[Value, State], State]

tanh: Activation = partial(call, "tanh")


def project(b: NnBuilder, x: Value, weights: Value, bias: Value) -> Value:
    """[steps, batch, features] times the transpose of `weights`, plus `bias`."""
    steps, batch, features = shape(x)
    product = b.matmul(b.reshape(x, (steps * batch, features)), b.transpose(weights, (1, 0)))
    return b.reshape(b.apply("add", product, bias), (steps, batch, shape(weights)[0]))


def step_of(b: NnBuilder, sequence: Value, step: int) -> Value:
    return b.reshape(b.along(sequence, 0, range(step, step + 1)), shape(sequence)[1:])


def stacked(b: NnBuilder, steps: Sequence[Value]) -> Value:
    return b.reshape(b.concat(steps, 0), (len(steps), *shape(steps[0])))


def gates(b: NnBuilder, joined: Value, count: int) -> list[Value]:
    """The equal parts of the last axis."""
    axis, size = len(shape(joined)) - 1, shape(joined)[-1] // count
    return [b.along(joined, axis, range(i * size, (i + 1) * size)) for i in range(count)]


@dataclass(frozen=True)
class LstmCell:
    """`recurrence` is [h, 4h]. With `coupled`, the forget gate is one less the input gate."""

    b: NnBuilder
    recurrence: Value
    activations: Sequence[Activation] = (sigmoid, tanh, tanh)
    peepholes: Sequence[Value] = ()
    coupled: bool = False

    def __call__(self, x: Value, state: State) -> State:
        b, (hidden, cell), (gate, squash, emit) = self.b, state, self.activations
        i, o, f, candidate = gates(b, b.apply("add", b.matmul(hidden, self.recurrence), x), 4)

        def peeping(sum: Value, which: int, cell: Value) -> Value:
            if not self.peepholes:
                return sum
            return b.compute(lambda s, p, c: s + p * c, sum, self.peepholes[which], cell)

        def update(i: Scalar, f: Scalar, candidate: Scalar, cell: Scalar) -> Scalar:
            return (1 - gate(i) if self.coupled else gate(f)) * cell + gate(i) * squash(candidate)

        cell = b.compute(update, peeping(i, 0, cell), peeping(f, 2, cell), candidate, cell)
        return b.compute(lambda o, c: gate(o) * emit(c), peeping(o, 1, cell), cell), cell
