"""Single layers as ONNX models, for tests and benchmarks."""

from dataclasses import dataclass

import numpy as np
import onnx
from networks import Array, Graph


@dataclass(frozen=True)
class Conv:
    """A square convolution. `zeros` is the share of its weights that is pruned, or "2:4"."""

    channels: int
    filters: int
    size: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    pad: int = 0
    batch: int = 1
    zeros: float | str = 0.0

    def weights(self) -> Array:
        random = np.random.default_rng(0)
        shape = (self.filters, self.channels // self.groups, self.kernel, self.kernel)
        weights = random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        return pruned(weights, self.zeros)

    def model(
        self, dtype: str = "float32", channels_last: bool = False, epilogue: bool = False
    ) -> onnx.ModelProto:
        """With `channels_last`, transposes surround it, as TensorFlow's exporter writes them.

        The `epilogue` is a bias, a residual input and a ReLU.
        """
        g = _Layers(dtype, channels_last)
        x = g.given("x", [self.batch, self.channels, self.size, self.size])
        y = g.conv(x, self, "conv", bias=epilogue)
        if epilogue:
            reach = self.size + 2 * self.pad - self.dilation * (self.kernel - 1) - 1
            side = reach // self.stride + 1
            skipped = g.given("residual", [self.batch, self.filters, side, side])
            y = g.op("Relu", g.op("Add", g.rounded(y), skipped))
        return g.returning(y)


@dataclass(frozen=True)
class Separable:
    """A depthwise convolution, a ReLU and a pointwise one, on channels that are last.

    With `pool`, the first is a maximum. With `residual`, the result is added to a second input.
    """

    channels: int
    filters: int
    size: int
    kernel: int = 3
    stride: int = 1
    batch: int = 1
    pool: bool = False
    residual: bool = False

    def model(self, dtype: str = "float32") -> onnx.ModelProto:
        g, (c, k), side = _Layers(dtype), (self.channels, self.filters), self.size
        x, pad = g.given("x", [self.batch, c, side, side]), self.kernel // 2
        if self.pool:
            window = {"strides": [self.stride] * 2, "pads": [pad] * 4}
            x = g.op("MaxPool", x, name="pool", kernel_shape=[self.kernel] * 2, **window)
        else:
            depthwise = Conv(c, c, side, self.kernel, self.stride, groups=c, pad=pad)
            x = g.op("Relu", g.conv(x, depthwise, "depthwise", bias=True))
        side = (side - 1) // self.stride + 1
        y = g.conv(g.rounded(x), Conv(c, k, side, 1), "pointwise", bias=True)
        if self.residual:
            y = g.op("Add", y, g.given("residual", [self.batch, k, side, side]))
        return g.returning(y)


class _Layers(Graph):
    """In int8 it is a QDQ model, whose inputs and result are codes."""

    def __init__(self, dtype: str, channels_last: bool = True) -> None:
        super().__init__()
        self._dtype, self._last = dtype, channels_last

    def _coded(self, op: str, x: str, step: float = 1 / 32, zero: int = -5) -> str:
        if self._dtype != "int8":
            return x
        return self.op(f"{op}Linear", x, self.number(step), self.constant(np.int8(zero)))

    def given(self, name: str, shape: list[int]) -> str:
        x = self.input(name, [shape[0], *shape[2:], shape[1]] if self._last else shape, self._dtype)
        x = self.op("Transpose", x, perm=[0, 3, 1, 2]) if self._last else x
        return self._coded("Dequantize", x)

    def rounded(self, x: str) -> str:
        return self._coded("Dequantize", self._coded("Quantize", x))

    def conv(self, x: str, layer: Conv, name: str, bias: bool) -> str:
        w, quantised = layer.weights(), self._dtype == "int8"
        step = float(abs(w).max()) / 127
        stored = self.constant(((w / step).round() if quantised else w).astype(self._dtype))
        operands = [x, self._coded("Dequantize", stored, step, 0)]
        if bias:
            real = "float32" if quantised else self._dtype
            operands.append(self.constant(np.linspace(-1, 1, layer.filters, dtype=real)))
        window = {"strides": [layer.stride] * 2, "dilations": [layer.dilation] * 2}
        return self.op(
            "Conv", *operands, name=name, pads=[layer.pad] * 4, group=layer.groups, **window
        )

    def returning(self, y: str) -> onnx.ModelProto:
        y = self._coded("Quantize", y, 1 / 8)
        return self.model(self.op("Transpose", y, perm=[0, 2, 3, 1]) if self._last else y)


@dataclass(frozen=True)
class Attention:
    """Attention as PyTorch's eager code spells it. `shared` query heads have one key head.

    A query sees the last `window` keys up to its own, if that is set. A `mask` is an input:
    "padding" holds a boolean for each key, and "bias" a number for each head, query and key.
    """

    batch: int
    heads: int
    queries: int
    width: int
    causal: bool = False
    keys: int = 0
    value_width: int = 0
    shared: int = 1
    window: int = 0
    mask: str = ""

    def model(
        self, dtype: str = "float32", heads_last: bool = False, step: float = 0
    ) -> onnx.ModelProto:
        """With `heads_last`, tensors are [batch, tokens, heads, width], as products leave them.

        With a `step`, the result is quantised to int8.
        """
        g, count, groups = Graph(), self.keys or self.queries, self.heads // self.shared

        def given(name: str, heads: int, tokens: int, width: int) -> str:
            middle = (tokens, heads) if heads_last else (heads, tokens)
            x = g.input(name, [self.batch, *middle, width], dtype)
            x = g.op("Transpose", x, perm=[0, 2, 1, 3]) if heads_last else x
            if heads < self.heads:
                x = g.op("Unsqueeze", x, g.constant([2]))
                x = g.op("Expand", x, g.constant([self.batch, heads, self.shared, tokens, width]))
                x = g.op("Reshape", x, g.constant([self.batch, self.heads, tokens, width]))
            return x

        def number(value: float) -> str:
            return g.constant(np.asarray(value, dtype))

        q, k = (
            given("q", self.heads, self.queries, self.width),
            given("k", groups, count, self.width),
        )
        v = given("v", groups, count, self.value_width or self.width)
        scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = g.op("Mul", scores, number(self.width**-0.5))
        if self.mask == "bias":
            bias = g.input("bias", [1, self.heads, self.queries, count], dtype)
            scores = g.op("Add", scores, bias)
        elif self.mask == "padding":
            kept = g.input("kept", [self.batch, 1, 1, count], "bool")
            scores = g.op("Where", kept, scores, number(np.finfo(dtype).min))
        if self.causal or self.window:
            own, key = np.arange(count - self.queries, count)[:, None], np.arange(count)
            seen = g.op("LessOrEqual", g.constant(key), g.constant(own))
            if self.window:
                near = g.op("Greater", g.constant(key), g.constant(own - self.window))
                seen = g.op("And", seen, near)
            scores = g.op("Where", seen, scores, number(-np.inf))
        y = g.op("MatMul", g.op("Softmax", scores), v)
        y = g.op("Transpose", y, perm=[0, 2, 1, 3]) if heads_last else y
        return g.model(
            g.op("QuantizeLinear", y, number(step), g.constant(np.int8(0))) if step else y
        )


def pruned(weights: Array, zeros: float | str) -> Array:
    """Without a random share of the weights, or without two of every four input channels."""
    draws = np.random.default_rng(1).random(weights.shape, np.float32)
    if not isinstance(zeros, str):
        return np.where(draws < zeros, 0, weights)
    fours = draws.reshape(len(weights), -1, 4, *weights.shape[2:])
    return np.where(fours.argsort(axis=2).reshape(weights.shape) < 2, 0, weights)
