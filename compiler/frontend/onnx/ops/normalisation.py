"""Normalisations and softmax."""

from math import prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import call, select
from accc.frontend.indexing import positions
from accc.frontend.onnx.ops.node import Node, Results, axis_of, imports, per_channel
from accc.frontend.ordering import best_position
from accc.runtime.errors import Error
from accc.runtime.formats import working_format


def _moments(b: NnBuilder, x: Value, axes: range | list[int]) -> tuple[Value, Value]:
    x, count = b.cast(x, working_format(format(x))), prod(shape(x)[axis] for axis in axes)
    mean = b.apply("div", b.reduce("add", x, axes), count)
    squares = b.compute(lambda x, mean: (x - mean) * (x - mean), x, mean)
    return mean, b.apply("div", b.reduce("add", squares, axes), count)


@imports("BatchNormalization")
def _batch_norm(b: NnBuilder, node: Node) -> Value:
    if node.flag("training_mode"):
        raise Error("training_mode=1 is not supported; export the model for inference")
    node.ignore("momentum")  # it concerns training alone
    x, parameters = node[0], [node[position] for position in range(1, 5)]
    folds = all(isinstance(parameter, np.ndarray) for parameter in parameters)
    wide = "float64" if folds else working_format(format(x))
    gamma, beta, mean, variance = (b.cast(parameter, wide) for parameter in parameters)
    deviation = b.apply("sqrt", b.apply("add", variance, node.attribute("epsilon", 1e-5)))
    scale = b.apply("div", gamma, deviation)
    shift = b.apply("sub", beta, b.apply("mul", mean, scale))
    scale, shift = (b.cast(v, format(x)) for v in (scale, shift))
    if node.flag("spatial", True):
        scale, shift = per_channel(b, scale, x), per_channel(b, shift, x)
    return b.apply("add", b.apply("mul", x, scale), shift)


def _stash(node: Node) -> float:
    """The epsilon of an op whose statistics are taken in float32, or wider."""
    node.choice("stash_type", 1)
    return float(node.attribute("epsilon", 1e-5))


@imports("LayerNormalization")
def _layer_norm(b: NnBuilder, node: Node) -> Results:
    x, sizes, epsilon = node[0], node.shape(0), _stash(node)
    axis = axis_of(node.attribute("axis", -1), len(sizes))

    def rows(value: Value) -> Value:
        outer = shape(value := b.to_rank(value, len(sizes)))[:axis]
        return b.reshape(b.expand(value, (*outer, *sizes[axis:])), (*outer, prod(sizes[axis:])))

    extras = [rows(node[position]) for position in ((1, 2) if node.has(2) else (1,))]
    y = b.reshape(b.layer_norm(rows(x), extras, epsilon), sizes)
    if not (node.wants(1) or node.wants(2)):
        return [y]
    mean, variance = _moments(b, x, range(axis, len(sizes)))
    factor = b.compute(lambda variance: 1 / call("sqrt", variance + epsilon), variance)
    return y, b.cast(mean, "float32"), b.cast(factor, "float32")


@imports("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(b: NnBuilder, node: Node) -> Results:
    x = b.apply("add", node[0], node[1])
    x = b.apply("add", x, node[3]) if node.has(3) else x
    y = rms_normalised(b, x, node[2], len(shape(x)) - 1, node.attribute("epsilon", 1e-12))
    return y, None, None, x


@imports("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(b: NnBuilder, node: Node) -> Results:
    x = b.apply("add", node[0], node[1])
    x = b.apply("add", x, node[4]) if node.has(4) else x
    extras = [node[2], node[3]] if node.has(3) else [node[2]]
    return b.layer_norm(x, extras, node.attribute("epsilon", 1e-12)), None, None, x


@imports("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(b: NnBuilder, node: Node) -> Value:
    axis = axis_of(node.attribute("axis", -1), len(node.shape(0)))
    return rms_normalised(b, node[0], node[1], axis, _stash(node))


def rms_normalised(b: NnBuilder, x: Value, scale: Value, axis: int, epsilon: float) -> Value:
    sizes, wide = shape(x), working_format(format(x))
    total = b.reduce("add", b.compute(lambda x: x * x, x, to=wide), range(axis, len(sizes)))
    factor = b.compute(lambda total: 1 / call("sqrt", total / prod(sizes[axis:]) + epsilon), total)
    return b.compute(
        lambda x, factor, scale: (x * factor).to(scale.format) * scale,
        x,
        factor,
        scale,
        to=format(scale),
    )


@imports("InstanceNormalization", "GroupNormalization")
def _group_norm(b: NnBuilder, node: Node) -> Value:
    x, (n, channels, *space), epsilon = node[0], node.shape(0), _stash(node)
    groups = node.attribute("num_groups") if node.op_type[0] == "G" else channels
    if groups < 1 or channels % groups:
        raise Error(f"{channels} channels do not make {groups} groups")
    rows = b.reshape(x, (n, groups, channels // groups * prod(space)))
    if node.shape(1) == (groups,):  # as opset 18 has it for groups, too
        extras = [b.reshape(node[position], (groups, 1)) for position in (1, 2)]
        return b.reshape(b.layer_norm(rows, extras, epsilon), shape(x))
    y = b.reshape(b.layer_norm(rows, [], epsilon), shape(x))
    return b.apply("add", b.apply("mul", y, per_channel(b, node[1], x)), per_channel(b, node[2], x))


@imports("MeanVarianceNormalization")
def _mean_variance_norm(b: NnBuilder, node: Node) -> Value:
    x, rank, epsilon = node[0], len(node.shape(0)), node.attribute("epsilon", 1e-9)
    axes = sorted({axis_of(a, rank) for a in node.attribute("axes", [0, 2, 3]) or range(rank)})
    mean, variance = _moments(b, x, axes)
    return b.compute(lambda x, m, v: (x - m) / (call("sqrt", v) + epsilon), x, mean, variance)


@imports("LpNormalization")
def _lp_norm(b: NnBuilder, node: Node) -> Value:
    x, squares = node[0], node.choice("p", 2, 1) == 2
    axis = axis_of(node.attribute("axis", -1), len(shape(x)))
    sizes = b.compute(lambda x: x * x if squares else abs(x), x, to=working_format(format(x)))
    total = b.reduce("add", sizes, [axis])
    norm = b.apply("sqrt", total) if squares else total
    return b.compute(lambda x, norm: select(norm.equals(0), 0, x / norm), x, norm)


@imports("LRN")
def _lrn(b: NnBuilder, node: Node) -> Value:
    x, size = b.cast(node[0], working_format(format(node[0]))), node.attribute("size")
    if len(shape(x)) < 3:
        raise Error("its input needs a batch, a channel and a spatial axis")
    n, channels, *space = shape(x)
    squares = b.reshape(b.apply("mul", x, x), (n, 1, channels, prod(space)))
    sums = b.pool("add", squares, (size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0, size // 2, 0))
    scaled = b.apply("mul", sums, node.attribute("alpha", 1e-4) / size)
    base = b.apply("add", scaled, node.attribute("bias", 1.0))
    factor = b.reshape(b.apply("pow", base, -node.attribute("beta", 0.75)), shape(x))
    return b.cast(b.apply("mul", x, factor), format(node[0]))


def _log_softmax(b: NnBuilder, x: Value, axis: int) -> Value:
    """The largest terms are counted apart: beside their 1, the small ones would be rounded away."""
    largest, wide = b.reduce("max", x, [axis]), working_format(format(x))
    small = b.compute(lambda x, m: select(x.equals(m), 0, call("exp", x - m)), x, largest, to=wide)
    ties = b.reduce(
        "add", b.compute(lambda x, m: x.equals(m), x, largest, to="uint8"), [axis], "int32"
    )
    total = b.reduce("add", small, [axis])
    rest = b.compute(lambda total, ties: call("log1p", total + (ties - 1).to(wide)), total, ties)
    return b.compute(lambda x, largest, rest: x - largest - rest, x, largest, rest)


@imports("Softmax", "LogSoftmax", "Hardmax")
def _softmax(b: NnBuilder, node: Node) -> Value:
    x, sizes = node[0], shape(node[0])
    axis = axis_of(node.attribute("axis", -1 if node.opset >= 13 else 1), len(sizes))
    if node.opset < 13:  # all axes from `axis` on count as one
        x = b.reshape(x, (*sizes[:axis], prod(sizes[axis:])))
    if node.op_type == "Softmax":
        y = b.softmax(x, axis)
    elif node.op_type == "LogSoftmax":
        y = _log_softmax(b, x, axis)
    else:
        hot = b.apply("eq", best_position(b, x, axis, "max"), positions(shape(x), axis))
        y = b.cast(hot, format(x))
    return b.reshape(y, sizes)
