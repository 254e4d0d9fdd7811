"""Seeded networks of the layers that `chip` runs, with awkward sizes."""

import networks
from models import conv

# A chip that builds quickly, and whose memories force tiles, halos and spills.
SMALL = {"array": "3x4", "lanes": 2, "burst": 4, "buffer": "4KiB", "accumulator_buffer": "1KiB"}
KINDS = "conv", "depthwise", "grouped", "pool", "residual", "concat", "gate"


def _layer(draw, g, kind, x, c, size):
    if kind in ("residual", "concat"):
        k = c if kind == "residual" else draw.randint(2, 9)
        y = conv(g, x, c, k, [3, 3], pads=[1] * 4)
        if kind == "concat":
            return g.op("Concat", y, x, axis=1), c + k, size
        return g.op("Relu", g.op("Add", y, x)), c, size
    if kind == "gate":
        gate = g.op("Sigmoid", conv(g, g.op("GlobalAveragePool", x), c, c, [1, 1]))
        return g.op("Mul", x, gate), c, size
    window = draw.choice([n for n in (1, 2, 3, 3, 5) if n <= size])
    stride, pads = draw.choice([1, 1, 2]) if size > 8 else 1, draw.choices(range(window), k=2)
    shape = {"strides": [stride] * 2, "pads": [pads[0], pads[0], pads[1], pads[1]]}
    size = (size + sum(pads) - window) // stride + 1
    if kind == "pool":
        op, more = draw.choice([("MaxPool", {}), ("AveragePool", {"count_include_pad": 1})])
        return g.op(op, x, kernel_shape=[window] * 2, **shape, **more), c, size
    groups = {"depthwise": c, "grouped": 2 - c % 2}.get(kind, 1)
    k = c if kind == "depthwise" else groups * draw.randint(2, 40 // groups)
    y = conv(g, x, c, k, [window] * 2, group=groups, **shape)
    clipped = g.op("Clip", y, g.number(0), g.number(2)) if draw.random() < 0.3 else y
    return g.op("Relu", clipped) if draw.random() < 0.5 else clipped, k, size


def random_layers(draw, count=5, sizes=(7, 16)):
    g, c, size = networks.Graph(), draw.randint(1, 20), draw.randint(*sizes)
    x = g.input("x", [draw.choice([1, 1, 2]), c, size, size])
    for kind in draw.choices(KINDS, k=count):
        x, c, size = _layer(draw, g, kind, x, c, size)
    if draw.random() < 0.5:
        x = g.op("MatMul", g.op("Flatten", x), g.parameter([c * size * size, draw.randint(1, 11)]))
    return g.model(x)
