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
        g = Graph()

        def given(name: str, channels: int, size: int) -> str:
            if not channels_last:
                return g.input(name, [self.batch, channels, size, size], dtype)
            x = g.input(name, [self.batch, size, size, channels], dtype)
            return g.op("Transpose", x, perm=[0, 3, 1, 2])

        operands = [given("x", self.channels, self.size), g.constant(self.weights().astype(dtype))]
        if epilogue:
            operands.append(g.constant(np.linspace(-1, 1, self.filters, dtype=dtype)))
        y = g.op(
            "Conv",
            *operands,
            name="conv",
            strides=[self.stride] * 2,
            dilations=[self.dilation] * 2,
            pads=[self.pad] * 4,
            group=self.groups,
        )
        if epilogue:
            reach = self.size + 2 * self.pad - self.dilation * (self.kernel - 1) - 1
            skipped = given("residual", self.filters, reach // self.stride + 1)
            y = g.op("Relu", g.op("Add", y, skipped))
        return g.model(g.op("Transpose", y, perm=[0, 2, 3, 1]) if channels_last else y)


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
