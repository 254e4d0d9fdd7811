"""Graphs of data movement around products, in sizes that let views replace the copies."""

from math import prod

import numpy as np
from networks import Graph


def conv(g, x, c, k, size=1, **attributes):
    w = g.parameter([k, c // attributes.get("group", 1), size, size])
    return g.op("Conv", x, w, g.parameter([k]), **{"pads": [size // 2] * 4} | attributes)


def image(g, channels=16, size=6, batch=2):
    """With its channels last, so that it needs no packing."""
    return g.op("Transpose", g.input("x", [batch, size, size, channels]), perm=[0, 3, 1, 2])


def channels_last(g, x):
    return g.op("Transpose", x, perm=[0, 2, 3, 1])


class _Moving(Graph):
    """Each step takes a tensor and its shape, and gives new ones."""

    def __init__(self, seed):
        super().__init__(seed=seed)
        self.made = []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def axis(self, shape):
        return int(self.random.integers(len(shape)))

    def transpose(self, x, shape):
        order = self.random.permutation(len(shape) - self.pick(0, 1)).tolist()
        order += range(len(order), len(shape))
        return self.op("Transpose", x, perm=order), [shape[i] for i in order]

    def reshape(self, x, shape):
        axis = self.axis(shape)
        if len(shape) > 4 or (axis and len(shape) > 2 and self.pick(0, 1)):
            axis = max(axis, 1)
            new = [*shape[: axis - 1], shape[axis - 1] * shape[axis], *shape[axis + 1 :]]
        else:
            factor = self.pick(*(n for n in range(1, 9) if shape[axis] % n == 0))
            new = [*shape[:axis], shape[axis] // factor, factor, *shape[axis + 1 :]]
        return self.op("Reshape", x, self.constant(new)), new

    def slice(self, x, shape):
        axis = self.axis(shape)
        size = shape[axis]
        start, step = self.pick(0, size // 2, size - 1), self.pick(1, 1, 1, 2, -1)
        end = self.pick(size, (size + start + 1) // 2) if step > 0 else -size - 1
        y = self.op("Slice", x, *(self.constant([n]) for n in (start, end, axis, step)))
        return y, _with(shape, axis, len(range(size)[start:end:step]))

    def roll(self, x, shape):
        axis = self.axis(shape)
        if (size := shape[axis]) == 1:
            return x, shape
        cut = self.pick(1, size // 2, size - 1)
        parts = self.part(x, axis, cut, size), self.part(x, axis, 0, cut)
        parts = [self.op("Neg", y) if self.pick(0, 0, 1) else y for y in parts]
        return self.op("Concat", *parts[:: self.pick(1, 1, 1, -1)], axis=axis), shape

    def pad(self, x, shape):
        axis, pads = self.axis(shape), [0] * (2 * len(shape))
        pads[axis], pads[axis + len(shape)] = before, after = self.pick((1, 1), (0, 4), (4, 0))
        y = self.op("Pad", x, self.constant(pads), self.number(self.pick(0, 1.5)))
        return y, _with(shape, axis, shape[axis] + before + after)

    def expand(self, x, shape):
        new = [self.pick(1, 2, 3) if n == 1 else n for n in shape]
        return self.op("Expand", x, self.constant(new)), new

    def concat(self, x, shape):
        axis = self.pick(len(shape) - 1, 1, self.axis(shape))
        alike = [(y, s) for y, s in self.made if _with(s, axis, 0) == _with(shape, axis, 0)]
        parts = [(x, shape), self.combine(x, shape)]
        parts += [self.pick(*alike) for _ in range(self.pick(0, 1, 2))] if alike else []
        parts = [parts[i] for i in self.random.permutation(len(parts))]
        total = sum(s[axis] for _, s in parts)
        return self.op("Concat", *(y for y, _ in parts), axis=axis), _with(shape, axis, total)

    def combine(self, x, shape):
        others = [y for y, other in self.made if other == shape]
        y = self.pick(self.parameter([self.pick(1, n) for n in shape]), *others)
        return self.op("Tanh", self.op(self.pick("Add", "Mul"), x, y)), shape

    def product(self, x, shape):
        columns = self.pick(4, 8, 16)

        def one():
            y = self.op("MatMul", x, self.parameter([shape[-1], columns]))
            return self.op("Add", y, self.parameter([columns])) if self.pick(0, 1) else y

        new = _with(shape, len(shape) - 1, columns)
        self.made += [(one(), new) for _ in range(self.pick(0, 1, 2))]
        return one(), new

    def window(self, x, shape):
        if len(shape) != 4:
            return self.op("Softmax", x, axis=self.axis(shape)), shape
        size, filters = self.pick(1, 3), self.pick(8, shape[1])
        pads = [size // 2] * 4
        if self.pick(0, 0, 1):
            return self.op("MaxPool", x, kernel_shape=[size] * 2, pads=pads), shape
        groups = self.pick(1, filters) if filters == shape[1] else 1
        w = self.parameter([filters, shape[1] // groups, size, size])
        return self.op("Conv", x, w, pads=pads, group=groups), _with(shape, 1, filters)

    def total(self, x, shape):
        axis = self.axis(shape)
        return self.op("ReduceSum", x, self.constant([axis])), _with(shape, axis, 1)


def _with(shape, axis, size):
    return [size if i == axis else n for i, n in enumerate(shape)]


def moving_graph(seed):
    g = _Moving(seed)
    shape = g.pick([2, 8, 4, 4], [1, 8, 3, 8], [2, 6, 16], [1, 2, 4, 16], [4, 32])
    steps = [g.transpose, g.reshape, g.combine, g.product, g.window, g.concat] * 2
    steps += [g.slice, g.slice, g.roll, g.pad, g.expand, g.total]
    x, shape = g.pick(g.product, g.window, g.combine)(g.input("x", shape), shape)
    for _ in range(g.pick(3, 5, 8)):
        g.made.append((x, shape))
        if prod(shape) < 4000:
            x, shape = g.pick(*steps)(x, shape)
    extra = [g.op("Abs", g.pick(*g.made)[0]) for _ in range(g.pick(0, 1, 2))]
    return g.model(g.op("Add", x, g.constant(np.float32(1))), *extra)
