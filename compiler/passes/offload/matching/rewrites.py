"""The rules that know no accelerator.

A rule takes an op, and gives other ways to compute its result. The exact ones only recognise an
operation as it is usually written. The flexible ones rewrite the program until one appears.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.dialects import nn
from accc.dialects.accel.calls import CallOp
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import Value, format, shape
from accc.dialects.nn.masks import MASK
from accc.passes.offload.matching.matcher import Matcher, Origin
from accc.runtime.formats import Array, numpy_type, parse_number

Rule = Callable[[Matcher, nn.TensorOp], Iterator[Value]]

# Beyond these, the host would do more to feed the calls than to compute the result itself.
_MOST_PARTS = 64
_FEWEST_GROUP_CHANNELS = 4
_LONGEST_PATH = 4


def _zeros(like: Value, *sizes: int) -> Array:
    return np.zeros(sizes, numpy_type(format(like)))


def _plain(op: nn.TensorOp) -> bool:
    return op.scalar_body is None and format_of(op.operands[0]) == format_of(op.result)


def _linear(m: Matcher, x: Value, w: Value, origin: Origin) -> SSAValue:
    """x @ w.T"""
    return m.call("linear", [x, w, _zeros(x, shape(w)[0])], origin, relu=False)


def _matrix(m: Matcher, x: Value) -> Value:
    return m.b.reshape(x, (prod(shape(x)[:-1]), shape(x)[-1]))


def _channels_first(m: Matcher, rows: Value, result: Sequence[int]) -> Value:
    y = m.b.reshape(rows, (result[0], *result[2:], result[1]))
    return m.b.transpose(y, (0, len(result) - 1, *range(1, len(result) - 1)))


def matmul(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    """Rows times one matrix are a linear layer. So is a product with its weights on the left, once
    it is transposed, and each entry of a batched one."""
    if not (isinstance(op, nn.MatmulOp) and _plain(op) and m.wants("linear")):
        return
    b, origin, result = m.b, Origin.of(op), shape_of(op.result)
    left, right = b.known(op.left), b.known(op.right)
    swap = (*range(len(result) - 2), len(result) - 1, len(result) - 2)
    constant = isinstance(left, np.ndarray) or prod(shape(right)[:-2]) > 1
    if m.flexible and prod(shape(left)[:-2]) == 1 and constant:
        y = _linear(m, _matrix(m, b.transpose(right, swap)), _matrix(m, left), origin)
        yield b.transpose(b.reshape(y, [result[axis] for axis in swap]), swap)
    elif prod(shape(right)[:-2]) == 1:
        weights = _matrix(m, b.transpose(right, swap))
        yield b.reshape(_linear(m, _matrix(m, left), weights, origin), result)
    elif m.flexible and (count := prod(result[:-2])) <= _MOST_PARTS:
        pair = left, b.transpose(right, swap)

        def entry(x: Value, index: Sequence[int]) -> Value:
            at = [range(i % n, i % n + 1) for i, n in zip(index, shape(x), strict=False)]
            return _matrix(m, b.slice(x, [*at, *map(range, shape(x)[-2:])]))

        parts = [
            _linear(m, entry(pair[0], index), entry(pair[1], index), share)
            for index, share in zip(np.ndindex(result[:-2]), origin.split([1] * count), strict=True)
        ]
        yield b.reshape(b.concat(parts, 0), result)


def _binary(m: Matcher, op: Operation, function: str) -> Iterator[tuple[SSAValue, Value]]:
    """The operands of `function`, either way round, if that is all that an op computes."""
    if not isinstance(op, nn.ElementwiseOp) or not (body := op.full_body).steps:
        return
    *literals, last = body.steps
    if last.function != function or any(step.function != "literal" for step in literals):
        return
    numbers = (np.asarray(parse_number(x.literal), numpy_type(x.format)) for x in literals)
    values: list[Value] = [*map(m.b.known, op.inputs), *numbers]
    a, b = (values[i] for i in last.operands)
    for x, other in ((a, b), (b, a)):
        if isinstance(x, SSAValue):
            yield x, other


def sum_of_products(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    """A linear layer that is written as a broadcast product and a sum."""
    if not (isinstance(op, nn.ReduceOp) and _plain(op) and m.wants("linear")):
        return
    if (
        op.function.data != "add"
        or len(op.axes.data) != 1
        or not isinstance(op.input.owner, Operation)
    ):
        return
    (axis,), full = op.axes.data, shape_of(op.input)
    for x, w in _binary(m, op.input.owner, "mul"):
        if not isinstance(w, np.ndarray) or w.shape[axis : axis + 1] != (full[axis],):
            continue
        others = [i for i in range(len(full)) if i != axis]
        columns, rows = (
            [i for i in others if w.shape[i] > 1],
            [i for i in others if w.shape[i] == 1],
        )
        if shape(x)[axis] != full[axis] or any(shape(x)[i] > 1 for i in columns) or not columns:
            continue
        order = [*rows, *columns, axis]
        origin = replace(Origin.of(op).joined(op.input.owner), kind="matmul", macs=prod(full))
        left, right = (_matrix(m, m.b.transpose(v, order)) for v in (x, w))
        y = _linear(m, left, right, origin)
        y_shape = [shape_of(op.result)[i] for i in order]
        yield m.b.transpose(m.b.reshape(y, y_shape), np.argsort(order).tolist())


def _linear_behind(
    m: Matcher, x: SSAValue, path: tuple[nn.TensorOp, ...] = ()
) -> Iterator[tuple[CallOp, tuple[nn.TensorOp, ...]]]:
    """Each linear layer whose result is `x`, once it has been through the ops of a path."""
    for op in m.graph.producers(x):
        if isinstance(op, CallOp):
            if op.operation.data == "linear" and op.accelerator is None:
                yield op, path
        elif isinstance(op, nn.ReshapeOp | nn.TransposeOp) and len(path) < _LONGEST_PATH:
            yield from _linear_behind(m, op.input, (op, *path))


def epilogue(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    """A bias for each output, or a ReLU, joins the linear layer that it follows."""
    for function in ("add", "max"):
        for x, constant in _binary(m, op, function):
            if not isinstance(constant, np.ndarray) or shape_of(x) != shape_of(op.result):
                continue
            for call, path in _linear_behind(m, x):
                if call.plain_options["relu"] or not m.graph.first(op, call, *path):
                    continue
                source, w, bias = call.inputs
                added = _by_output(call, path, constant) if function == "add" else None
                if added is None and (function == "add" or constant.any()):
                    continue
                if added is not None and _dwarfs(added, m.b.known(w)):
                    continue
                biased = bias if added is None else m.b.apply("add", m.b.known(bias), added)
                origin = Origin.of(call).joined(*path, op)
                y: Value = m.call("linear", [source, w, biased], origin, relu=added is None)
                for step in path:
                    if isinstance(step, nn.TransposeOp):
                        y = m.b.transpose(y, step.permutation.data)
                    else:
                        y = m.b.reshape(y, shape_of(step.result))
                yield y


def _dwarfs(bias: Array, w: Value) -> bool:
    """Whether a constant is a mask, or rounds on purpose. Its format would lose the products."""
    size = np.linalg.norm(w.astype(np.float32)) / len(w) ** 0.5 if isinstance(w, np.ndarray) else 1
    return bool(np.abs(bias).max() >= MASK * max(size, 1))


def _by_output(call: CallOp, path: Sequence[nn.TensorOp], constant: Array) -> Array | None:
    """The constant as one value for each output of the call, if it is the same in all rows."""
    spread = np.broadcast_to(constant, shape_of((path[-1] if path else call).result))
    for step in reversed(path):
        if isinstance(step, nn.TransposeOp):
            spread = spread.transpose(np.argsort(step.permutation.data))
        else:
            spread = spread.reshape(shape_of(step.operands[0]))
    return np.array(spread[0]) if (spread == spread[0]).all() else None


def conv2d(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    """A plain 2-D convolution. A 1-D one is one row of it, and a dilated one has zeros in it."""
    if not (isinstance(op, nn.ConvOp) and _plain(op) and op.groups.data == 1 and m.wants("conv2d")):
        return
    x, w, result = op.input, m.b.known(op.filter), shape_of(op.result)
    strides, pads, dilations = op.strides.data, op.pads.data, op.dilations.data
    if len(strides) == 2 and set(dilations) == {1}:
        yield m.call("conv2d", [x, op.filter], Origin.of(op), strides=strides, pads=pads)
    elif m.flexible and len(strides) <= 2 and (isinstance(w, np.ndarray) or set(dilations) == {1}):
        if isinstance(w, np.ndarray):
            spans = [(n - 1) * d + 1 for n, d in zip(w.shape[2:], dilations, strict=True)]
            spread = np.zeros((*w.shape[:2], *spans), w.dtype)
            spread[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = w
            w = spread
        pair: list[Value] = [x, w]
        if len(strides) == 1:
            pair = [m.b.reshape(v, (*shape(v)[:2], 1, shape(v)[2])) for v in pair]
            strides, pads = (1, *strides), (0, pads[0], 0, pads[1])
        yield m.b.reshape(m.call("conv2d", pair, Origin.of(op), strides=strides, pads=pads), result)


def im2col(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    """A convolution is a linear layer on its windows."""
    if isinstance(op, nn.ConvOp) and _plain(op) and op.groups.data == 1 and m.wants("linear"):
        w, rank = m.b.known(op.filter), len(shape_of(op.filter))
        weights = m.b.reshape(
            m.b.transpose(w, (0, *range(2, rank), 1)), (shape(w)[0], prod(shape(w)[1:]))
        )
        rows = m.windows(op.input, op, shape(w)[2:], "zero")
        yield _channels_first(m, _linear(m, rows, weights, Origin.of(op)), shape_of(op.result))


def groups(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    """A grouped convolution is one convolution for each group."""
    if not (
        isinstance(op, nn.ConvOp) and _plain(op) and 1 < (count := op.groups.data) <= _MOST_PARTS
    ):
        return
    w, (filters, channels) = m.b.known(op.filter), shape_of(op.filter)[:2]
    if channels < _FEWEST_GROUP_CHANNELS:
        return
    parts, size = [], filters // count
    for i in range(count):
        x = m.b.along(op.input, 1, range(i * channels, (i + 1) * channels))
        own = m.b.materialise(m.b.along(w, 0, range(i * size, (i + 1) * size)))
        with m.named(Origin.of(op)):
            parts.append(m.b.conv(x, own, op.strides.data, op.dilations.data, op.pads.data))
    yield m.b.concat(parts, 1)


def _pool_rows(m: Matcher, windows: Value, function: str, origin: Origin) -> Value:
    """The max or the sum over the middle axis of [positions, window, channels], in pairs."""
    positions, size, channels = shape(windows)
    rounds = (size - 1).bit_length()
    spare = (1 << rounds) - size
    if function == "max":
        windows = m.b.concat([windows, m.b.along(windows, 1, range(spare))], 1)
    else:
        windows = m.b.pad(windows, (0, 0, 0, 0, spare, 0), 0)
    rows = m.b.reshape(windows, (positions << rounds, channels))
    kind = "max" if function == "max" else "mean"
    y = m.call("pool_rows", [rows], origin, function=kind, rounds=rounds)
    return y if function == "max" else m.b.apply("mul", y, 1 << rounds)


def _searched_for(x: SSAValue) -> bool:
    """Whether a tensor is tested for equality, as a maximum is to find its index. Rounded, it
    would equal nothing."""
    for user in (use.operation for use in x.uses):
        if isinstance(user, nn.ElementwiseOp):
            if any(step.function == "eq" for step in user.full_body.steps):
                return True
        elif isinstance(user, nn.ReshapeOp | nn.TransposeOp) and _searched_for(user.result):
            return True
    return False


def pooling(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    """Pooling over pairs of rows. Any other window is laid out as rows, and halved in steps."""
    if not (isinstance(op, nn.PoolOp | nn.ReduceOp) and _plain(op) and m.wants("pool_rows")):
        return
    function, sizes, result = op.function.data, shape_of(op.input), shape_of(op.result)
    if function not in ("max", "add") or len(sizes) < 3 or _searched_for(op.result):
        return
    if isinstance(op, nn.ReduceOp):
        if m.flexible and op.axes.data == tuple(range(2, len(sizes))) and prod(sizes[2:]) > 1:
            planes = m.b.transpose(m.b.reshape(op.input, (*sizes[:2], prod(sizes[2:]))), (0, 2, 1))
            yield m.b.reshape(_pool_rows(m, planes, function, Origin.of(op)), result)
        return
    window, padded, dense = op.window.data, any(op.pads.data), set(op.dilations.data) == {1}
    if window == op.strides.data == (2, 1) and dense and not padded and sizes[2] % 2 == 0:
        pairs = m.b.reshape(op.input, (prod(result[:3]), 2, sizes[3]))
        yield m.b.reshape(_pool_rows(m, pairs, function, Origin.of(op)), result)
    elif m.flexible and prod(window) > 1:
        # The edge stands in for the padding of a max only where every window reaches it.
        reaches = dense and all(pad < n for pad, n in zip(op.pads.data, window * 2, strict=True))
        if function == "add" or not padded or reaches:
            rows = m.windows(op.input, op, window, "edge" if function == "max" else "zero")
            laid_out = m.b.reshape(rows, (shape(rows)[0], prod(window), sizes[1]))
            yield _channels_first(m, _pool_rows(m, laid_out, function, Origin.of(op)), result)


def layer_norm(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    if not (isinstance(op, nn.LayerNormOp) and m.wants("layer_norm")):
        return
    sizes, epilogue_operands = shape_of(op.input), [m.b.known(x) for x in op.affine]
    if any(prod(shape(x)[:-1]) > 1 for x in epilogue_operands):
        return
    zeros = _zeros(op.input, sizes[-1])
    given = [m.b.expand(m.b.reshape(x, shape(x)[-1:]), sizes[-1:]) for x in epilogue_operands]
    operands = [_matrix(m, op.input), *given, *(zeros + 1, zeros)[len(given) :]]
    yield m.b.reshape(m.call("layer_norm", operands, Origin.of(op), epsilon=op.epsilon.data), sizes)


def lstm(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    if isinstance(op, nn.LstmOp) and m.wants("lstm"):
        steps, _, hidden = shape_of(op.result)
        parameters = (m.b.known(x) for x in (op.weights, op.recurrence, op.bias))
        gates = [m.b.reshape(x, (4, hidden, *shape(x)[1:])) for x in parameters]
        states = m.call("lstm", [op.input, *gates, op.hidden, op.cell], Origin.of(op))
        yield m.b.along(states, 0, range(steps))


def _through_reshapes(x: SSAValue) -> SSAValue:
    while isinstance(x.owner, nn.ReshapeOp) and shape_of(x.owner.input)[-1:] == shape_of(x)[-1:]:
        x = x.owner.input
    return x


def _scaled(m: Matcher, x: SSAValue) -> tuple[object, float, list[Operation]]:
    """The op that `x` is a constant multiple of, that constant, and the op that applies it."""
    if m.flexible and isinstance(op := x.owner, nn.ElementwiseOp):
        for function in ("mul", "div"):
            for y, constant in _binary(m, op, function):
                if isinstance(constant, np.ndarray) and constant.size == 1 and constant.item():
                    if function == "mul":
                        return _through_reshapes(y).owner, constant.item(), [op]
                    if op.full_body.steps[-1].operands[0] == list(op.inputs).index(y):
                        return _through_reshapes(y).owner, 1 / constant.item(), [op]
    return x.owner, 1.0, []


def attention(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    """softmax(q @ memory.T) @ memory, with one matrix as both the keys and the values."""
    if not (isinstance(op, nn.MatmulOp) and _plain(op) and m.wants("attention")):
        return
    softmax = _through_reshapes(op.left).owner
    if (
        not isinstance(softmax, nn.SoftmaxOp)
        or softmax.axis.data != len(shape_of(softmax.input)) - 1
    ):
        return
    scores, factor, scaling = _scaled(m, _through_reshapes(softmax.input))
    if not (isinstance(scores, nn.MatmulOp) and _plain(scores)):
        return
    covered, batches = [*scaling, softmax], (prod(shape_of(x.right)[:-2]) for x in (scores, op))
    if max(batches) > 1 or not all(map(m.free, (*covered, scores))):
        return
    if _transposes(m, scores.right, op.right):
        queries = _matrix(m, scores.left if factor == 1 else m.b.apply("mul", scores.left, factor))
        origin = replace(Origin.of(scores).joined(*covered, op), kind="attention", macs=2 * op.macs)
        y = m.call("attention", [queries, _matrix(m, m.b.known(op.right))], origin)
        yield m.b.reshape(y, shape_of(op.result))


def _transposes(m: Matcher, keys: SSAValue, values: SSAValue) -> bool:
    """Whether one matrix is the other's transpose."""
    a, b = m.b.known(keys), m.b.known(values)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a.reshape(a.shape[-2:]).T, b.reshape(b.shape[-2:]))
    flipped = _through_reshapes(keys).owner
    return (
        isinstance(flipped, nn.TransposeOp)
        and shape_of(keys)[-2:] == shape_of(values)[-2:][::-1]
        and flipped.permutation.data[-1] != len(flipped.permutation.data) - 1
        and sum(n > 1 for n in shape_of(flipped.input)) == 2
        and shape_of(flipped.input)[-2:] == shape_of(values)[-2:]
        and m.graph.find(_through_reshapes(flipped.input))
        is m.graph.find(_through_reshapes(values))
    )


EXACT: tuple[Rule, ...] = (matmul, conv2d, pooling, layer_norm, lstm, attention)
FLEXIBLE: tuple[Rule, ...] = (im2col, groups, sum_of_products)
# These look at the classes of an op's operands, which grow, so they run in every round.
REPEATED: tuple[Rule, ...] = (epilogue,)
