"""LSTM, GRU and RNN. An ordinary LSTM stays one op; the others are unrolled here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from accc.dialects.nn import recurrence
from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import Scalar, call, clamp
from accc.dialects.nn.recurrence import Activation, Cell, State, gates, stacked, step_of
from accc.frontend.onnx.ops import activations
from accc.frontend.onnx.ops.indexing import reversed_prefixes
from accc.frontend.onnx.ops.node import Node, Results, imports
from accc.runtime.errors import Error
from accc.runtime.formats import numpy_type

# The number of gates, and the usual activations.
_KINDS = {
    "RNN": (1, ["Tanh"]),
    "GRU": (3, ["Sigmoid", "Tanh"]),
    "LSTM": (4, ["Sigmoid", "Tanh", "Tanh"]),
}
_STANDARD = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu")
_ACTIVATIONS = {
    **{x.lower(): activations.ACTIVATIONS[x] for x in (*_STANDARD, "Softsign", "Softplus")},
    "affine": activations.Activation(lambda x, a, b: x * a + b, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": activations.Activation(
        lambda x, a, b: call("tanh", x * b) * a, {"alpha": 1.0, "beta": 1.0}
    ),
}
# What one step costs, towards the limit on nodes.
_NODES_PER_STEP = 4


def _activations(node: Node, directions: int) -> tuple[list[Activation], bool]:
    """Those of all directions, and whether they are the usual ones."""
    usual = [name.lower() for name in _KINDS[node.op_type][1]] * directions
    names = [name.lower() for name in node.attribute("activations", None) or usual]
    names = (
        names[:1] if node.op_type == "RNN" and directions == 1 else names
    )  # ONNX's default has 2
    if len(names) != len(usual) or not set(names) <= _ACTIVATIONS.keys():
        raise Error(f"activations={names} is not {len(usual)} of {sorted(_ACTIVATIONS)}")
    given = {key: iter(node.attribute(f"activation_{key}", [])) for key in ("alpha", "beta")}
    clip = node.attribute("clip", None)

    def activation(position: int, name: str) -> Activation:
        own = _ACTIVATIONS[name]
        values = [next(given[key], default) for key, default in own.defaults.items()]
        # An LSTM's third activation takes the cell, which is not clipped.
        limit = None if node.op_type == "LSTM" and position % 3 == 2 else clip
        return lambda x: own.function(x if limit is None else clamp(x, -limit, limit), *values)

    return [activation(*each) for each in enumerate(names)], names == usual and clip is None


@dataclass(frozen=True)
class _Direction:
    """The parameters of one direction. `r` is not transposed yet."""

    w: Value
    r: Value
    input_bias: Value
    hidden_bias: Value
    peepholes: Sequence[Value]
    activations: Sequence[Activation]


def _gru(b: NnBuilder, d: _Direction, linear_first: bool) -> tuple[Value, Cell]:
    size, (gate, squash) = shape(d.r)[1], d.activations
    r = b.transpose(d.r, (1, 0))

    def update(z: Scalar, candidate: Scalar, hidden: Scalar) -> Scalar:
        return (1 - gate(z)) * squash(candidate) + gate(z) * hidden

    def after_product(x: Value, state: State) -> State:
        sums = gates(b, b.apply("add", b.matmul(state[0], r), d.hidden_bias), 3)

        def step(xz: Scalar, xr: Scalar, xh: Scalar, *rest: Scalar) -> Scalar:
            hz, hr, hh, hidden = rest
            return update(xz + hz, xh + gate(xr + hr) * hh, hidden)

        return [b.compute(step, *gates(b, x, 3), *sums, state[0])]

    if linear_first:
        return d.input_bias, after_product
    parts = range(2 * size), range(2 * size, 3 * size)
    for_gates, for_candidate = (b.along(r, 1, part) for part in parts)

    def before_product(x: Value, state: State) -> State:
        sums = b.apply("add", b.matmul(state[0], for_gates), b.along(x, 1, parts[0]))
        z, reset = gates(b, sums, 2)
        kept = b.compute(lambda reset, hidden: gate(reset) * hidden, reset, state[0])
        candidate = b.apply("add", b.matmul(kept, for_candidate), b.along(x, 1, parts[1]))
        return [b.compute(update, z, candidate, state[0])]

    return b.apply("add", d.input_bias, d.hidden_bias), before_product


def _cell(b: NnBuilder, node: Node, d: _Direction) -> tuple[Value, Cell]:
    """The bias that goes with the inputs, and the step."""
    if node.op_type == "GRU":
        return _gru(b, d, bool(node.attribute("linear_before_reset", 0)))
    bias, r = b.apply("add", d.input_bias, d.hidden_bias), b.transpose(d.r, (1, 0))
    if node.op_type == "LSTM":
        return bias, recurrence.LstmCell(
            b, r, d.activations, d.peepholes, node.flag("input_forget")
        )
    return bias, lambda x, state: [
        b.compute(d.activations[0], b.apply("add", b.matmul(state[0], r), x))
    ]


def _unrolled(
    b: NnBuilder, cell: Cell, inputs: Value, state: State, lengths: Value | None
) -> tuple[Value, State]:
    """A sample that has ended keeps its state, and gives zeros."""
    outputs = []
    for step in range(shape(inputs)[0]):
        new = cell(step_of(b, inputs, step), state)
        if lengths is None:
            state = new
            outputs.append(new[0])
            continue
        running = b.apply("lt", step, lengths)
        state = [b.apply("select", running, *pair) for pair in zip(new, state, strict=True)]
        outputs.append(b.apply("select", running, new[0], 0))
    if lengths is not None:
        state = [b.apply("select", b.apply("lt", 0, lengths), x, 0) for x in state]
    return stacked(b, outputs), state


def _lengths(b: NnBuilder, node: Node, steps: int, batch: int) -> Value | None:
    lengths = node.optional(4)
    if lengths is None or (isinstance(lengths, np.ndarray) and (lengths == steps).all()):
        return None
    return b.reshape(lengths, (batch, 1))


@imports(*_KINDS)
def _recurrent(b: NnBuilder, node: Node) -> Results:
    way, batch_first = (
        node.choice("direction", "forward", "reverse", "bidirectional"),
        node.flag("layout"),
    )
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[way]
    swap = (1, 0, 2) if batch_first else (0, 1, 2)
    x, lstm, count = b.transpose(node[0], swap), node.op_type == "LSTM", len(backwards)
    (steps, batch, features), size = shape(x), node.choice("hidden_size", node.shape(2)[-1])
    node.place.charge(steps * count * _NODES_PER_STEP)
    rows, lengths = _KINDS[node.op_type][0] * size, _lengths(b, node, steps, batch)
    functions, usual = _activations(node, count)

    def parameter(position: int, *sizes: int) -> Value:
        if not node.has(position) and position > 2:
            return np.zeros((count, *sizes), numpy_type(format(x)))
        value = b.transpose(node[position], swap) if position in (5, 6) else node[position]
        if shape(value) != (count, *sizes):
            raise Error(f"input {position} is {list(shape(value))}, not {[count, *sizes]}")
        return value

    def turned(sequence: Value) -> Value:
        if lengths is None:
            return b.along(sequence, 0, range(steps)[::-1])
        return reversed_prefixes(b, sequence, lengths)

    w, r, bias = parameter(1, rows, features), parameter(2, rows, size), parameter(3, 2 * rows)
    starts = [parameter(position, batch, size) for position in ((5, 6) if lstm else (5,))]
    whole = lstm and usual and not (node.flag("input_forget") or node.has(7) or node.wants(2))
    sequences, finals = [], []
    for i, reverse in enumerate(backwards):
        first, second = gates(b, step_of(b, bias, i), 2)
        peepholes = gates(b, step_of(b, parameter(7, 3 * size), i), 3) if node.has(7) else ()
        own = functions[i * len(functions) // count :][: len(functions) // count]
        d = _Direction(step_of(b, w, i), step_of(b, r, i), first, second, peepholes, own)
        state: State = [step_of(b, start, i) for start in starts]
        inputs = turned(x) if reverse else x
        if whole and lengths is None:
            y = b.lstm(inputs, d.w, d.r, b.apply("add", first, second), *state)
            state = [step_of(b, y, steps - 1)]
        else:
            shift, cell = _cell(b, node, d)
            y, state = _unrolled(b, cell, recurrence.project(b, inputs, d.w, shift), state, lengths)
        sequences.append(b.reshape(turned(y) if reverse else y, (steps, 1, batch, size)))
        finals.append(state)
    y = b.transpose(b.concat(sequences, 1), (2, 0, 1, 3) if batch_first else range(4))
    return [y, *(b.transpose(stacked(b, part), swap) for part in zip(*finals, strict=True))]
