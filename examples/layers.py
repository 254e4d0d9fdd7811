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


def pruned(weights: Array, zeros: float | str) -> Array:
    """Without a random share of the weights, or without two of every four input channels."""
    draws = np.random.default_rng(1).random(weights.shape, np.float32)
    if not isinstance(zeros, str):
        return np.where(draws < zeros, 0, weights)
    fours = draws.reshape(len(weights), -1, 4, *weights.shape[2:])
    return np.where(fours.argsort(axis=2).reshape(weights.shape) < 2, 0, weights)
