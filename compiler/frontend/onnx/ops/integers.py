"""Convolutions and matrix products of quantised tensors, as products of the codes themselves.

(x - zx)(w - zw) = xw - zw x - zx (w - zw): zero points only add terms to the epilogue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from accc.dialects import program
from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.frontend.onnx.ops.entries import Dequantised, Entry, carrier, tensor_of
from accc.frontend.onnx.ops.node import Node
from accc.runtime.errors import Error
from accc.runtime.formats import FLOAT8
from accc.runtime.narrow import NarrowWeights


@dataclass(frozen=True)
class Integers:
    """Bytes that need `bits`, and their zero point: a scalar, or broadcast at equal rank."""

    value: Value
    zero: Value
    bits: int = 8

    @property
    def is_centred(self) -> bool:
        return isinstance(self.zero, np.ndarray) and not self.zero.any()

    @property
    def accumulator(self) -> str:
        return "float32" if format(self.value) == FLOAT8 else "int32"

    def centred(self, b: NnBuilder) -> Value:
        return b.compute(lambda x, zero: x.to("int32") - zero.to("int32"), self.value, self.zero)

    def kept_narrow(self, b: NnBuilder) -> Value | None:
        """Constants of few bits, less their zero point, as weights that are widened to int8."""
        value, zero = self.value, self.zero
        if self.bits > 4 or not (isinstance(value, np.ndarray) and isinstance(zero, np.ndarray)):
            return None
        stored = NarrowWeights.of_levels(value, [1] * value.ndim, np.ones((), np.float16), zero)
        return b.narrow(stored, "int8") if stored and stored.bits <= 4 else None

    def recentred(self, b: NnBuilder, widest: str = "int8") -> "Integers":
        """Constant weights take their zero point in, where they then still fit `widest`."""
        constant = all(isinstance(x, np.ndarray) for x in (self.value, self.zero))
        if self.is_centred or not constant:
            return self
        centred = np.asarray(self.centred(b))
        for each in dict.fromkeys(("int8", widest)):
            if np.array_equal(narrow := centred.astype(each), centred):
                return Integers(narrow, np.zeros((), each))
        return self


def _corrected(
    b: NnBuilder,
    product: Value,
    x: Integers,
    w: Integers,
    input_sums: Callable[[], Value],
    weight_sums: Callable[[], Value],
    bias: Value | None,
) -> Value:
    for operand in (x, w):
        if format(operand.value) not in ("int8", "uint8", "int16", FLOAT8):
            raise Error(f"it multiplies 8-bit integers, not {format(operand.value)}")

    def less(y: Value, zero: Value, sums: Value) -> Value:
        return b.compute(lambda y, zero, sums: y - zero.to("int32") * sums, y, zero, sums)

    if not w.is_centred:
        product = less(product, w.zero, input_sums())
    if not x.is_centred:
        sums = weight_sums()
        if not (isinstance(x.zero, np.ndarray) and isinstance(sums, np.ndarray)):
            product = less(product, x.zero, sums)
        else:
            bias = less(np.zeros((), np.int32) if bias is None else bias, x.zero, sums)
    return product if bias is None else b.apply("add", product, bias)


def matmul(b: NnBuilder, x: Integers, w: Integers, bias: Value | None = None) -> Value:
    """In int32, or float32 for float8. Zero points may vary by row of `x` and column of `w`."""
    left, right = shape(x.value), shape(w.value)
    if min(len(left), len(right)) == 1:
        rows = Integers(b.to_rank(x.value, max(len(left), 2)), x.zero)
        columns = Integers(b.reshape(w.value, (*right, *[1] * (len(right) == 1))), w.zero)
        *batch, m, n = shape(y := matmul(b, rows, columns, bias))
        return b.reshape(y, [*batch, *[m] * (len(left) > 1), *[n] * (len(right) > 1)])
    narrow, w = w.kept_narrow(b), w.recentred(b)
    return _corrected(
        b,
        b.matmul(x.value, narrow or w.value, x.accumulator),
        x,
        w,
        lambda: b.reduce("add", x.value, [len(left) - 1], "int32"),
        lambda: _centred_sums(b, w, [len(right) - 2]),
        bias,
    )


def _centred_sums(b: NnBuilder, w: Integers, axes: Sequence[int]) -> Value:
    total, count = b.reduce("add", w.value, axes, "int32"), prod(shape(w.value)[a] for a in axes)
    if w.is_centred:
        return total
    return b.compute(lambda total, zero: total - zero.to("int32") * count, total, w.zero)


def conv(
    b: NnBuilder,
    x: Integers,
    w: Integers,
    geometry: Sequence[Sequence[int]],
    groups: int,
    bias: Value | None = None,
) -> Value:
    """In int32. `x` has one zero point; that of `w` may vary by filter. `bias` is [1, k, 1...]."""
    strides, dilations, pads = geometry
    rank, (filters, *window) = len(strides), shape(w.value)
    # The sums of a grouped convolution's input would be far larger than its weights in 16 bits.
    narrow, w = w.kept_narrow(b), w.recentred(b, "int8" if groups == 1 else "int16")
    value = x.value
    if isinstance(x.zero, np.ndarray) and not x.is_centred:
        value = b.pad(value, [0, 0, *pads[:rank], 0, 0, *pads[rank:]], x.zero.item())
        pads = [0] * 2 * rank
    convolve = partial(
        b.conv, strides=strides, dilations=dilations, pads=pads, accumulator=x.accumulator
    )

    def input_sums() -> Value:
        ones = np.ones((1 if groups == 1 else filters, *window), np.int8)
        return convolve(value, ones, groups=groups)

    def weight_sums() -> Value:
        if not any(pads):
            return along_channels(b, _centred_sums(b, w, range(1, rank + 2)))
        ones = np.ones((1, 1, *shape(value)[2:]), np.int32)
        return convolve(ones, _centred_sums(b, w, [1]))

    turned = Integers(w.value, along_channels(b, w.zero))
    product = convolve(value, narrow or w.value, groups=groups)
    return _corrected(b, product, x, turned, input_sums, weight_sums, bias)


def along_channels(b: NnBuilder, by_filter: Value) -> Value:
    """[k, 1, ...] as [1, k, ...]. A scalar stays one."""
    sizes = shape(by_filter)
    return b.reshape(by_filter, (1, sizes[0], *sizes[2:])) if sizes else by_filter


def quantised_pair(
    node: Node, reduced: Sequence[Sequence[int]]
) -> tuple[Dequantised, Dequantised] | None:
    """The first two inputs, if they are bytes whose scales are constant along `reduced` axes."""
    x, w = node.entry(0), node.entry(1)
    if not (isinstance(x, Dequantised) and isinstance(w, Dequantised)):
        return None
    alike = (x.is_in_bytes and w.is_in_bytes) or (x.is_in_float8 and w.is_in_float8)
    varies = x.varies_along(*reduced[0]) or w.varies_along(*reduced[1])
    return (x, w) if alike and not varies else None


def scaled_product(
    b: NnBuilder,
    pair: tuple[Dequantised, Dequantised],
    weight_scale: Value,
    multiply: Callable[[Integers, Integers, Value | None], Value],
    bias: Entry | None,
    place_bias: Callable[[Value], Value],
) -> Value:
    """The product of `pair` plus `bias`, in floats. A bias at the product's scale stays integer."""
    x, w = pair
    b.location = program.location([*program.names_in(b.location), *x.names, *w.names])
    scale = b.compute(lambda first, second: first * second, x.scale, weight_scale, to="float32")
    shared = x.is_in_bytes and isinstance(bias, Dequantised) and _shares_scale(bias, scale)
    integer = place_bias(carrier(bias)) if bias is not None and shared else None
    total = multiply(Integers(x.value, x.zero), Integers(w.value, w.zero, w.bits), integer)
    y = b.compute(lambda total, scale: total.to("float32") * scale, total, scale, to=x.format)
    if bias is None or integer is not None:
        return y
    return b.apply("add", y, place_bias(tensor_of(b, bias)))


def _shares_scale(bias: Dequantised, scale: Value) -> bool:
    if format(bias.value) != "int32":
        return False
    own, zero = bias.scale, bias.zero
    if not (isinstance(own, np.ndarray) and isinstance(scale, np.ndarray)):
        return False
    aligned = 1 in (own.size, scale.size) or own.size == scale.size == shape(bias.value)[-1]
    centred = isinstance(zero, np.ndarray) and not zero.any()
    return aligned and centred and np.allclose(own.ravel(), scale.ravel(), rtol=1e-6, atol=0)


def average(
    b: NnBuilder, x: Entry, add_up: Callable[[Value, str], Value], count: int
) -> Value | None:
    """The mean of `count` elements at a time from the sums of their bytes, if `x` is bytes."""
    if not (isinstance(x, Dequantised) and x.is_in_bytes and x.is_per_tensor and count < 1 << 23):
        return None
    return b.compute(
        lambda total, zero, scale: (total - zero.to("int32") * count).to("float32") * scale / count,
        add_up(x.value, "int32"),
        x.zero,
        x.scale,
        to=x.format,
    )
