"""Seeded graphs of quantised nodes side by side, each with bytes for its inputs and its result."""

import numpy as np
from networks import Graph

BYTES = ("int8", "uint8")


class Branches:
    """`outputs` has, for each result, how many nodes lead to it."""

    def __init__(self, seed):
        self.g, self.random = Graph(), np.random.default_rng(seed)
        self.feed, self.outputs = {}, {}
        self.format = self.pick(*BYTES)
        for kind in self.random.permutation(KINDS)[:4]:
            nodes, y = getattr(self, kind)()
            self.outputs[y] = nodes
        self.model = self.g.model(*self.outputs, opset=19)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def codes(self, shape, format):
        limits = np.iinfo(format)
        return self.random.integers(limits.min, limits.max, shape, format, endpoint=True)

    def scale(self, typical, shape=()):
        scale = typical * self.random.uniform(0.7, 1.4, shape)
        return np.float32(self.pick(scale, scale, 2 ** np.round(np.log2(scale))))

    def parameters(self, typical):
        zero = self.codes((), self.format) * self.pick(0, 1, 1)
        return self.g.constant(self.scale(typical)), self.g.constant(zero.astype(self.format))

    def input(self, *shape):
        name = f"x{len(self.feed)}"
        self.feed[name] = self.codes(shape, self.format)
        return self.g.input(name, shape, self.format), *self.parameters(0.02)

    def real(self, *shape):
        return self.g.op("DequantizeLinear", *self.input(*shape))

    def quantised(self, x, typical):
        return self.g.op("QuantizeLinear", x, *(last := self.parameters(typical))), *last

    def weights(self, shape, axis):
        """Their sums of products with an input are about 2."""
        format = "int8" if self.format == "int8" else self.pick(*BYTES)
        each = self.pick((), (shape[axis],))
        scale = self.scale(0.03 / np.sqrt(np.prod(shape) / shape[axis]), each)
        zero = np.full(each, self.pick(128, 119) * (format == "uint8"), format)
        # Seven bits, since onnxruntime's sums of pairs saturate on processors without VNNI.
        codes = self.codes(shape, "int8") // 2 + np.int16(zero.flat[0])
        return tuple(map(self.g.constant, (codes.astype(format), scale, zero)))

    def activated(self, x):
        kind = self.pick("", "Relu", "Clip", "LeakyRelu", "HardSwish", "Sigmoid")
        limits = map(self.g.number, (-0.5, 3)) if kind == "Clip" else ()
        return self.g.op(kind, x, *limits) if kind else x

    def filter(self):
        channels, size = self.pick(3, 16, 24), self.pick(1, 3)
        groups = self.pick(1, 1, channels)
        filters = channels if groups > 1 else self.pick(10, 32)
        w = self.weights((filters, channels // groups, size, size), 0)
        return channels, filters, w, {"group": groups, "pads": [size // 2] * 4}

    def convolved(self, stride=1):
        channels, filters, w, options = self.filter()
        w, bias = self.g.op("DequantizeLinear", *w, axis=0), self.g.parameter([filters])
        x = self.real(2, channels, 6, 7)
        return self.g.op("Conv", x, w, bias, strides=[stride] * 2, **options), filters

    def conv(self):
        return 1, self.quantised(self.activated(self.convolved(self.pick(1, 2))[0]), 0.04)[0]

    def residual(self):
        y, filters = self.convolved()
        y = self.g.op("DequantizeLinear", *self.quantised(y, 0.03))
        total = self.g.op("Add", y, self.real(2, filters, 6, 7))
        return 2, self.quantised(self.activated(total), 0.12)[0]

    def qlinear_conv(self):
        channels, filters, w, options = self.filter()
        x, bias = self.input(2, channels, 6, 7), self.random.integers(-9999, 9999, filters, "int32")
        operands = *x, *w, *self.parameters(0.04), self.g.constant(bias)
        return 1, self.g.op("QLinearConv", *operands, **options)

    def matmul(self):
        depth, columns = self.pick(20, 64), self.pick(7, 48)
        w = self.g.op("DequantizeLinear", *self.weights((depth, columns), 1), axis=1)
        y = self.g.op("MatMul", self.real(2, self.pick(1, 9), depth), w)
        y = self.activated(self.g.op("Add", y, self.g.parameter([columns])))
        return 1, self.quantised(y, 0.04)[0]

    def two_inputs(self):
        kind = self.pick("Add", "Sub", "Mul", "MatMul")
        y = self.g.op(kind, self.real(2, 16, 16), self.real(self.pick(1, 2), 16, 16))
        return 1, self.quantised(y, 0.3 if kind == "MatMul" else 0.04)[0]

    def pool(self):
        kind, x = self.pick("MaxPool", "AveragePool", "GlobalAveragePool"), self.real(2, 16, 6, 6)
        window = {} if "Global" in kind else {"kernel_shape": [self.pick(2, 3)] * 2}
        return 1, self.quantised(self.g.op(kind, x, **window), 0.02)[0]


KINDS = ("conv", "residual", "qlinear_conv", "matmul", "two_inputs", "pool")
