"""Quantising and dequantising, and the ops that take quantised tensors with their scales."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import Scalar, call, clamp, select
from accc.frontend.element_types import ElementType
from accc.frontend.onnx.ops import integers
from accc.frontend.onnx.ops.entries import Dequantised, Entry, tensor_of, type_of, typed
from accc.frontend.onnx.ops.integers import Integers
from accc.frontend.onnx.ops.node import IMPORTERS, Node, axis_of, imports, on_axis
from accc.frontend.onnx.ops.windows import conv_geometry
from accc.runtime.errors import Error
from accc.runtime.formats import numpy_type
from accc.runtime.integers import ceil_div

_CONTRIB = "com.microsoft."
_FEW_BITS = {"int2": 2, "int4": 4}


def _parameter(b: NnBuilder, value: Value | None, like: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast over `like`. One left out is 0."""
    if value is None:
        return np.zeros((), numpy_type(format(like)))
    sizes, own = shape(like), shape(value)
    if prod(own) == 1:
        return b.reshape(value, ())
    axis = axis_of(axis, len(sizes))
    if block > 0 and len(own) == len(sizes) and own[axis] == ceil_div(sizes[axis], block):
        return b.gather(value, np.arange(sizes[axis]) // block, axis)
    if own == (sizes[axis],) and not block:
        return on_axis(b, value, axis, len(sizes))
    raise Error(f"a scale or zero point of shape {list(own)} does not suit {list(sizes)}")


def _to_steps(
    b: NnBuilder, steps: Value, zero: Value, to: ElementType, saturate: bool = True
) -> Entry:
    """Round, shift by the zero point, and saturate."""

    def quantised(x: Scalar, zero: Scalar) -> Scalar:
        if "int" not in to.name:
            return to.convert(x + zero.to(x.format), saturate)
        return clamp(call("round", x) + zero.to(x.format), *to.limits)

    return typed(b.compute(quantised, steps, zero, to=to.format), to)


def _quantised(b: NnBuilder, x: Entry, scale: Value, zero: Value, to: ElementType) -> Entry:
    if isinstance(x, Dequantised) and format(x.value) == to.name and x.has_scale(scale, zero):
        return x.value
    steps = b.compute(lambda x, s: x.to(s.format) / s, tensor_of(b, x), scale, to="float32")
    return _to_steps(b, steps, zero, to)


@imports("QuantizeLinear", _CONTRIB + "QuantizeLinear")
def _quantize(b: NnBuilder, node: Node) -> Entry:
    axis, block = node.attribute("axis", 1), node.attribute("block_size", 0)
    declared, precision = node.attribute("output_dtype", 0), node.attribute("precision", 0)
    to = type_of(node.entry(2)) if node.has(2) else ElementType.of(declared or 2)
    if declared and ElementType.of(declared) != to:
        raise Error("output_dtype is not the type of the zero point; export the model again")
    like, saturate = np.broadcast_to(np.uint8(0), node.shape(0)), node.flag("saturate", True)
    scale, zero = (_parameter(b, x, like, axis, block) for x in (node[1], node.optional(2)))
    if "int" in to.name and not precision and format(scale) == "float32":
        return _quantised(b, node.entry(0), scale, zero, to)
    # onnxruntime divides 16-bit floats in float32, unless it is told otherwise.
    divided = ElementType.of(precision).format if precision else "float32"
    steps = b.apply("div", b.cast(node[0], divided), b.cast(scale, divided))
    return _to_steps(b, steps, zero, to, saturate)


def _dequantised(
    b: NnBuilder, node: Node, first: int, axis: int = 1, block: int = 0
) -> Dequantised:
    """Inputs `first` and the next two are a tensor, its scale and its zero point."""
    x = node[first]
    scale = _parameter(b, node[first + 1], x, axis, block)
    zero = _parameter(b, node.optional(first + 2), x, axis, block)
    if format(zero) != format(x):
        raise Error(f"a zero point of {format(zero)} does not suit {format(x)}")
    bits = _FEW_BITS.get(type_of(node.entry(first)).name.removeprefix("u"), 8)
    return Dequantised(x, scale, zero, format(scale), (node.place.name,), bits)


@imports("DequantizeLinear", _CONTRIB + "DequantizeLinear")
def _dequantize(b: NnBuilder, node: Node) -> Entry:
    axis, block = node.attribute("axis", 1), node.attribute("block_size", 0)
    declared = node.attribute("output_dtype", 0)
    to = ElementType.of(declared).format if declared else format(node[1])
    if block > 0 and (narrow := _blocked_weights(b, node, axis, block, to)) is not None:
        return narrow
    return replace(_dequantised(b, node, 0, axis, block), format=to)


def _blocked_weights(b: NnBuilder, node: Node, axis: int, block: int, to: str) -> Value | None:
    """Constants in blocks stay narrow, and their scales are not repeated for each element."""
    x, scale, sizes = node[0], node[1], node.shape(0)
    zero = node[2] if node.has(2) else np.zeros((), numpy_type(format(x)))
    blocks = [block if i == axis_of(axis, len(sizes)) else 1 for i in range(len(sizes))]
    suits = shape(scale) == tuple(map(ceil_div, sizes, blocks)) and format(zero) == format(x)
    if not suits or shape(zero) not in ((), shape(scale)):
        return None
    return Dequantised(x, scale, zero, to, ()).kept_narrow(b, blocks)


@imports("DynamicQuantizeLinear")
def _dynamic_quantize(b: NnBuilder, node: Node) -> Sequence[Entry]:
    return _dynamic(b, node[0])


def _dynamic(b: NnBuilder, x: Value) -> tuple[Entry, Value, Value]:
    axes = range(len(shape(x)))
    low = b.reshape(b.apply("min", b.reduce("min", x, axes), 0), ())
    high = b.reshape(b.apply("max", b.reduce("max", x, axes), 0), ())
    scale = b.compute(lambda low, high: select(low.equals(high), 1, (high - low) / 255), low, high)
    zero = b.compute(lambda low, s: call("round", clamp(-low / s, 0, 255)), low, scale, to="uint8")
    return _quantised(b, x, scale, zero, ElementType("uint8")), scale, zero


def _by_matrix(b: NnBuilder, value: Value | None, like: Value, axis: int) -> Value:
    """A parameter of a matrix: one, one for each row or column, or shaped to broadcast."""
    if value is not None and len(shape(value)) > 1 and prod(shape(value)) > 1:
        if shape(value)[-3 - axis] != 1:
            raise Error("a scale or zero point varies along the axis that is summed")
        return b.to_rank(value, len(shape(like)))
    return _parameter(b, value, like, axis)


def _integer_matmul(
    b: NnBuilder, x: Value, zx: Value | None, w: Value, zw: Value | None, bias: Value | None = None
) -> Value:
    rows, columns = Integers(x, _by_matrix(b, zx, x, -2)), Integers(w, _by_matrix(b, zw, w, -1))
    return integers.matmul(b, rows, columns, bias)


def _integer_conv(
    b: NnBuilder, node: Node, places: Sequence[int], bias: Value | None = None
) -> Value:
    """`places` are those of the input, its zero point, the filter and its zero point."""
    geometry = conv_geometry(b, node, node.shape(places[2]))
    x, w = node[places[0]], node[places[2]]
    zx, zw = node.optional(places[1]), node.optional(places[3])
    return integers.conv(
        b,
        Integers(x, _parameter(b, None if zx is None else b.reshape(zx, ()), x, 1)),
        Integers(w, _parameter(b, zw, w, 0)),
        geometry,
        node.attribute("group", 1),
        None if bias is None else on_axis(b, bias, 1, len(shape(x))),
    )


def _requantised(b: NnBuilder, node: Node, total: Value, scale: Value, first: int) -> Entry:
    """`total * scale` at the scale and zero point in inputs `first` and the next."""
    to = type_of(node.entry(first + 1))
    factor = b.compute(lambda s, out: s / out, scale, b.reshape(node[first], ()), to="float32")
    steps = b.compute(lambda total, factor: total.to("float32") * factor, total, factor)
    return _to_steps(b, steps, b.reshape(node[first + 1], ()), to)


def _product(b: NnBuilder, first: Value, second: Value) -> Value:
    return b.compute(lambda first, second: first * second, first, second, to="float32")


@imports("MatMulInteger")
def _matmul_integer(b: NnBuilder, node: Node) -> Value:
    return _integer_matmul(b, node[0], node.optional(2), node[1], node.optional(3))


@imports("ConvInteger")
def _conv_integer(b: NnBuilder, node: Node) -> Value:
    return _integer_conv(b, node, (0, 2, 1, 3))


@imports("QLinearMatMul")
def _qlinear_matmul(b: NnBuilder, node: Node) -> Entry:
    total = _integer_matmul(b, node[0], node[2], node[3], node[5])
    scale = _product(b, _by_matrix(b, node[1], node[0], -2), _by_matrix(b, node[4], node[3], -1))
    return _requantised(b, node, total, scale, 6)


@imports("QLinearConv")
def _qlinear_conv(b: NnBuilder, node: Node) -> Entry:
    total = _integer_conv(b, node, (0, 2, 3, 5), node.optional(8))
    scale = _product(b, b.reshape(node[1], ()), _parameter(b, node[4], total, 1))
    return _requantised(b, node, total, scale, 6)


@imports(_CONTRIB + "QGemm")
def _qgemm(b: NnBuilder, node: Node) -> Entry:
    x = b.transpose(node[0], (1, 0) if node.flag("transA") else (0, 1))
    w = b.transpose(node[3], (1, 0) if node.flag("transB") else (0, 1))
    total = _integer_matmul(b, x, node[2], w, node[5], node.optional(6))
    alpha = np.asarray(node.attribute("alpha", 1.0), np.float32)
    scale = _product(b, _product(b, alpha, b.reshape(node[1], ())), _by_matrix(b, node[4], w, -1))
    if node.has(7):
        return _requantised(b, node, total, scale, 7)
    return b.apply("mul", b.cast(total, "float32"), scale)


def float_product(
    b: NnBuilder, left: tuple[Value, Value, Value | None], right: tuple[Value, Value, Value | None]
) -> Value:
    """Of two matrices of bytes, each with its scale and its zero point."""
    (x, sx, zx), (w, sw, zw) = left, right
    scale = _product(b, _by_matrix(b, sx, x, -2), _by_matrix(b, sw, w, -1))
    total = _integer_matmul(b, x, zx, w, zw)
    return b.cast(b.apply("mul", b.cast(total, "float32"), scale), format(sx))


@imports(_CONTRIB + "DynamicQuantizeMatMul", _CONTRIB + "MatMulIntegerToFloat")
def _matmul_to_float(b: NnBuilder, node: Node) -> Value:
    zx: Value | None
    if node.op_type.endswith("ToFloat"):
        x, sx, zx, (sw, zw, bias) = node[0], node[2], node.optional(4), (3, 5, 6)
    else:
        quantised, sx, zx = _dynamic(b, node[0])
        x, (sw, zw, bias) = tensor_of(b, quantised), (2, 3, 4)
    y = float_product(b, (x, sx, zx), (node[1], node[sw], node.optional(zw)))
    return b.apply("add", y, node[bias]) if node.has(bias) else y


# onnxruntime's quantiser writes these. Each is the standard op between dequantising and quantising.
_WRAPPED = (
    *("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "Where", "Concat"),
    *("AveragePool", "GlobalAveragePool"),
)


@imports(*(f"{_CONTRIB}QLinear{name}" for name in _WRAPPED))
def _wrapped(b: NnBuilder, node: Node) -> Entry:
    kind = node.op_type.removeprefix(_CONTRIB + "QLinear")
    firsts, result = {
        **dict.fromkeys(("Add", "Mul"), ([0, 3], 6)),
        "Where": ([1, 4], 7),
        "Concat": (list(range(2, len(node.operands), 3)), 0),
    }.get(kind, ([0], 3))
    operands = [_dequantised(b, node, first) for first in firsts]
    scale, zero = b.reshape(node[result], ()), node.optional(result + 1)
    to = ElementType(format(operands[0].value))
    zero = _parameter(b, zero, operands[0].value, 1)
    channels_last = "Pool" in kind and node.flag("channels_last")
    rank = len(shape(operands[0].value))
    if channels_last:
        turned = b.transpose(operands[0].value, [0, rank - 1, *range(1, rank - 1)])
        operands = [replace(operands[0], value=turned)]
    inner: list[Entry] = [node[0], *operands] if kind == "Where" else [*operands]
    if kind == "Concat":  # each part changes its scale, and the bytes are joined
        inner = [_quantised(b, each, scale, zero, to) for each in inner]
    attributes = {k: v for k, v in node.attributes.items() if k not in ("opset", "channels_last")}
    node.ignore(*attributes)
    opset = node.attribute("opset") if kind == "Softmax" else 19
    (y,) = Node(b, node.place, kind, opset, inner, attributes, [True]).imported(IMPORTERS[kind])
    assert y is not None
    y = tensor_of(b, y if kind == "Concat" else _quantised(b, y, scale, zero, to))
    return b.transpose(y, [0, *range(2, rank), 1]) if channels_last else y
