"""Random ONNX graphs. onnxruntime gives each new node its shape, and rejects what is not valid."""

from math import prod

import numpy as np
import onnx
from hypothesis import strategies as st
from networks import Graph
from onnx import helper

import accc
from accc.tools.reference import reference

LAYERS = {}


def layer(function):
    LAYERS[function.__name__] = function
    return function


class RandomGraph(Graph):
    """`values` has onnxruntime's value of each float tensor so far."""

    def __init__(self, seed):
        super().__init__(seed=seed)
        self.opset = self.pick(7, 9, 10, 11, 12, 13, 14, 17, 18, 19, 21, 22, 23)
        self.feed, self.values, self.results = {}, {}, []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high, count=None):
        return self.random.integers(low, high + 1, count).tolist()

    def axis(self, rank):
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def fed(self, value):
        name = f"input{len(self.inputs)}"
        self.feed[name] = value
        return self.input(name, value.shape, value.dtype.name)

    def either(self, value):
        """As a constant, or as an input."""
        return self.pick(self.constant, self.constant, self.fed)(np.asarray(value))

    def floats(self, *shape):
        return self.either(self.random.normal(0, 0.7, shape).astype(np.float32))

    def ints(self, values):
        return self.constant(np.array(values, np.int64))

    def listed(self, since, name, values):
        """Inputs and attributes for a list that is an attribute before the opset `since`."""
        return ([self.ints(values)], {}) if self.opset >= since else ([], {name: values})

    def some(self, **attributes):
        """Each attribute, or else its default."""
        return {name: value for name, value in attributes.items() if self.pick(0, 1, 1)}

    def since(self, opset, **attributes):
        return self.some(**attributes) if self.opset >= opset else {}

    def several(self, kind, count, *inputs, **attributes):
        names = [f"{kind.lower()}{len(self.nodes)}.{i}" for i in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names

    def as_float(self, x):
        return self.op("Cast", x, to=1)

    def ranked(self, x, low, high):
        """`x`, or else a new input, of a rank in this range. Then its shape."""
        if low <= self.values[x].ndim <= high:
            return x, list(self.values[x].shape)
        shape = self.between(1, 7, self.between(low, high))
        return self.fed(self.random.normal(size=shape).astype(np.float32)), shape

    def finished(self, outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", self.inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def grow(self, name):
        """Add a layer to the newest tensor, unless onnxruntime refuses the result."""
        before = len(self.nodes), len(self.inputs), len(self.initializers), dict(self.feed)
        made = LAYERS[name](self, list(self.values)[-1])
        made = [made] if isinstance(made, str) else made
        try:
            values = reference(self.finished(made), self.feed, made)
        except accc.Error:
            values = []
        if values and all(0 < x.size < 20_000 and (abs(x) < 1e6).all() for x in values):
            self.values.update(zip(made, values, strict=True))
            self.results += made
        else:
            del self.nodes[before[0] :], self.inputs[before[1] :], self.initializers[before[2] :]
            self.feed = before[3]


def build(seed, names):
    """The model, its inputs, and onnxruntime's outputs, which are those of every layer."""
    g = RandomGraph(seed)
    start = g.random.normal(size=g.between(1, 7, g.between(1, 4))).astype(np.float32)
    g.values[g.fed(start)] = start
    for name in names:
        g.grow(name)
    outputs = g.results or list(g.values)
    return g.finished(outputs), g.feed, [g.values[name] for name in outputs]


def graphs(most=6):
    layers = st.lists(st.sampled_from(sorted(LAYERS)), min_size=2, max_size=most)
    return st.tuples(st.integers(0, 2**32), layers)


def _window(g, sizes):
    rank = len(sizes)
    window = [g.between(1, min(size, 4)) for size in sizes]
    pads = [g.between(0, size - 1) for size in window * 2]
    padding = g.pick({}, {"pads": pads}, {"pads": pads}, {"auto_pad": "VALID"}, None)
    strides = g.some(strides=g.between(1, 3, rank))
    if padding is None:  # onnxruntime takes no dilations with these, and pools pad negatively
        strides = {"strides": [g.between(1, size) for size in window]}
        return window, strides | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}, {}
    return window, padding | strides, g.some(dilations=g.between(1, 2, rank))


@layer
def conv(g, x):
    x, (_, c, *sizes) = g.ranked(x, 3, 5)
    groups, (window, steps, dilations) = (
        g.pick(*(n for n in (1, 2, 3, c) if c % n == 0)),
        _window(g, sizes),
    )
    k = groups * g.between(1, 3)
    bias = [g.floats(k)] * g.pick(0, 1)
    return g.op(
        "Conv", x, g.floats(k, c // groups, *window), *bias, group=groups, **steps, **dilations
    )


@layer
def conv_transpose(g, x):
    x, (_, c, *sizes) = g.ranked(x, 3, 5)
    groups, k = g.pick(*(n for n in (1, 2, 3, c) if c % n == 0)), g.between(1, 3)
    window, steps, dilations = _window(g, [4] * len(sizes))
    strides = steps.get("strides", [1] * len(sizes))
    extra = g.pick({}, {"output_padding": [g.between(0, stride - 1) for stride in strides]})
    if steps.keys() <= {"strides"} and g.pick(0, 1):
        extra["output_shape"] = [
            n * s + g.between(-1, 0) for n, s in zip(sizes, strides, strict=True)
        ]
    inputs = x, g.floats(c, k, *window), *[g.floats(k * groups)] * g.pick(0, 1)
    return g.op("ConvTranspose", *inputs, group=groups, **steps, **dilations, **extra)


@layer
def pool(g, x):
    x, (_, _, *sizes) = g.ranked(x, 3, 5)
    kind, (window, steps, dilations) = (
        g.pick("Max", "Max", "Average", "Average", "Lp"),
        _window(g, sizes),
    )
    options = {"kernel_shape": window, **steps}
    if "auto_pad" not in steps:
        options |= g.since(18 if kind == "Lp" else 10, ceil_mode=1)
    # A dilated window might miss the input altogether, or not fit it.
    fits = all(2 * w - 1 <= n for w, n in zip(window, sizes, strict=True))
    if g.opset >= {"Max": 10, "Average": 19, "Lp": 18}[kind] and fits:
        options |= dilations
    if kind == "Average" and not {"ceil_mode", "dilations"} <= options.keys():
        options |= g.some(count_include_pad=1)
    if kind == "Max" and g.opset >= 8 and g.pick(0, 1):
        # Rounding would turn the ties of a computed tensor either way.
        ties = g.fed(np.float32(g.between(-3, 3, [2, 2, *sizes])))
        y, where = g.several("MaxPool", 2, ties, **options, **g.some(storage_order=1))
        return [g.as_float(where), y]
    return g.op(f"{kind}Pool", x, **options, **(g.some(p=g.between(1, 3)) if kind == "Lp" else {}))


@layer
def resize(g, x):
    x, sizes = g.ranked(x, 4, 4)
    scales = [1, 1, *(g.pick(0.5, 0.6, 1, 1.5, 1.7, 2, 2, 3) for _ in range(2))]
    given, mode = g.constant(np.float32(scales)), g.pick("nearest", "linear")
    if g.opset < 9:
        return g.op("Upsample", x, mode=mode, scales=list(map(float, scales)))
    if g.opset < 11:
        return g.op("Upsample" if g.opset == 9 else "Resize", x, given, mode=mode)
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    transforms += ["half_pixel_symmetric"] * (g.opset >= 19)
    mode = g.pick(mode, mode, "cubic")
    options = g.some(coordinate_transformation_mode=g.pick(*transforms))
    if mode == "nearest":
        options |= g.some(nearest_mode=g.pick("floor", "ceil", "round_prefer_ceil"))
    if mode == "cubic":
        options |= g.some(cubic_coeff_a=-0.5, exclude_outside=1)
    nothing = "" if g.opset >= 13 else g.constant(np.float32([]))
    counts = g.ints([*sizes[:2], *g.between(1, 13, 2)])
    return g.op("Resize", x, nothing, *g.pick([given], [nothing, counts]), mode=mode, **options)


@layer
def recurrent(g, x):
    x, (steps, batch, features) = g.ranked(x, 3, 3)
    kind, way, h = (
        g.pick("LSTM", "GRU", "RNN"),
        g.pick("forward", "reverse", "bidirectional"),
        g.between(1, 4),
    )
    ways, rows = 1 + (way == "bidirectional"), h * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    lengths = g.either(np.int32(g.between(1, steps, batch)))
    optional = [g.floats(ways, 2 * rows), g.pick("", lengths), g.floats(ways, batch, h)]
    options = {"hidden_size": h, "direction": way, **g.pick({}, {}, {"clip": 0.8})}
    if kind == "LSTM":
        optional += [g.floats(ways, batch, h), g.pick("", g.floats(ways, 3 * h))]
        options |= g.pick({}, {}, {"input_forget": 1})
    options |= g.some(linear_before_reset=1) if kind == "GRU" else {}
    if not g.pick(0, 1, 2, 3):
        names = {"LSTM": ["HardSigmoid", "Softsign", "Tanh"], "GRU": ["HardSigmoid", "Softsign"]}
        options["activations"] = names.get(kind, ["HardSigmoid"]) * ways
        options |= {"activation_alpha": [0.3] * ways, "activation_beta": [0.4] * ways}
    inputs = x, g.floats(ways, rows, features), g.floats(ways, rows, h)
    count = g.between(1, 2 + (kind == "LSTM"))
    return g.several(
        kind, count, *inputs, *(g.pick("", each, each) for each in optional), **options
    )


@layer
def product(g, x):
    x, sizes = g.ranked(x, 1, 4)
    if len(sizes) == 2 and g.pick(0, 1):
        turned, n = g.pick(0, 1), g.between(1, 5)
        options = {"transA": turned, "transB": 1, **g.some(alpha=0.5, beta=-2.0)}
        bias = g.floats(*g.pick([], [n], [1, n], [sizes[turned], 1], [sizes[turned], n]))
        return g.op("Gemm", x, g.floats(n, sizes[1 - turned]), bias, **options)
    batch = [g.pick(1, n) if n > 1 else g.between(1, 3) for n in sizes[g.between(0, 2) : -2]]
    return g.op("MatMul", x, g.floats(*g.pick([*batch, sizes[-1], g.between(1, 5)], sizes[-1:])))


@layer
def einsum(g, x):
    x, shape = g.ranked(x, 1, 4)
    sizes = dict(zip("abcdef", [*shape, *g.between(1, 4, 6)], strict=False))
    terms = ["abcd"[: len(shape)]]
    terms += [
        "".join(g.random.permutation(list(sizes))[: g.between(1, 3)])
        for _ in range(g.pick(0, 1, 1, 2))
    ]
    used = sorted(set("".join(terms)))
    result = g.pick("", "->" + "".join(g.random.permutation(used)[: g.between(0, len(used))]))
    others = [g.floats(*(sizes[label] for label in term)) for term in terms[1:]]
    return g.op("Einsum", x, *others, equation=",".join(terms) + result)


@layer
def activation(g, x):
    plain = "Relu Sigmoid Tanh Softplus Softsign HardSwish Mish Gelu Erf Sin Cos Atan Asinh Abs Neg"
    if g.pick(0, 1):
        return g.op(g.pick(*plain.split()), x)
    return g.op(g.pick("LeakyRelu", "Elu", "Celu", "Selu", "HardSigmoid"), x, **g.some(alpha=0.3))


@layer
def broadcasting(g, x):
    sizes = g.values[x].shape
    own = [g.pick(1, n) if n > 1 else g.between(1, 3) for n in sizes[g.between(0, len(sizes)) :]]
    other = g.pick(g.floats(*own), g.floats(*own), g.pick(*g.values))
    pair, kind = g.pick((x, other), (other, x)), g.pick("Add", "Sub", "Mul", "Max", "Mean", "Where")
    if kind == "Where":
        return g.op("Where", g.either(g.random.random(own) < 0.5), *pair)
    return g.op(kind, *pair)


@layer
def reduction(g, x):
    x, sizes = g.ranked(x, 1, 5)
    kind = g.pick("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    axes = g.random.permutation(len(sizes))[: g.between(1, len(sizes))].tolist()
    inputs, options = g.pick(g.listed(13 if kind == "Sum" else 18, "axes", axes), ([], {}))
    return g.op(f"Reduce{kind}", x, *inputs, **options, **g.some(keepdims=0))


@layer
def normalisation(g, x):
    x, sizes = g.ranked(x, 3, 4)
    axis, c = g.axis(len(sizes)), sizes[1]
    match g.pick("Softmax", "LogSoftmax", "Batch", "Instance", "Layer", "RMS", "Lp", "Group"):
        case "Batch":
            variance = g.either(g.random.uniform(0.5, 2, c).astype(np.float32))
            return g.op("BatchNormalization", x, *(g.floats(c) for _ in range(3)), variance)
        case "Instance":
            return g.op("InstanceNormalization", x, g.floats(c), g.floats(c), epsilon=0.1)
        case "Group":
            options = {"num_groups": g.pick(*(n for n in (1, 2, 3) if c % n == 0)), "epsilon": 0.1}
            return g.op("GroupNormalization", x, g.floats(c), g.floats(c), **options)
        case "Layer" | "RMS" as kind:
            extras = [
                g.floats(*sizes[axis:]) for _ in range(g.pick(1, 2) if kind == "Layer" else 1)
            ]
            return g.op(f"{kind}Normalization", x, *extras, axis=axis, epsilon=0.1)
        case "Lp":
            return g.op("LpNormalization", x, axis=axis, p=g.pick(1, 2))
        case kind:
            return g.op(kind, x, **g.some(axis=axis))


@layer
def slicing(g, x):
    x, sizes = g.ranked(x, 1, 5)
    axes = g.random.permutation(len(sizes))[: g.between(1, 2)].tolist()
    ends = [
        [g.pick(g.between(-8, 8), far) for _ in axes] for far in (0, g.pick(2**63 - 1, -(2**63)))
    ]
    if g.opset < 10:
        return g.op("Slice", x, starts=ends[0], ends=ends[1], axes=axes)
    steps = [g.pick(1, 1, 2, 3, -1, -2) for _ in axes]
    return g.op("Slice", x, *map(g.ints, (*ends, axes, steps)))


@layer
def padding(g, x):
    x, sizes = g.ranked(x, 1, 4)
    mode = g.pick("constant", "reflect", "edge", *["wrap"] * (g.opset >= 19))
    low = -1 if mode == "constant" else 0
    pads = [g.between(low, min(size - 1, 3) if mode == "reflect" else 3) for size in sizes * 2]
    inputs, options = g.listed(11, "pads", pads)
    if mode == "constant" and g.pick(0, 1):
        inputs, options = ([*inputs, g.floats()], {}) if inputs else ([], options | {"value": 1.5})
    return g.op("Pad", x, *inputs, mode=mode, **options)


@layer
def movement(g, x):
    x, sizes = g.ranked(x, 1, 4)
    rank, axis = len(sizes), g.axis(len(sizes))
    match g.pick("Transpose", "Reshape", "Flatten", "Tile", "Concat", "Split", "Expand", "Depth"):
        case "Transpose":
            return g.op("Transpose", x, **g.some(perm=g.random.permutation(rank).tolist()))
        case "Reshape":
            return g.op(
                "Reshape", x, g.ints([*g.random.permutation(sizes)[1:], -1, *[1] * g.pick(0, 1)])
            )
        case "Flatten":
            return g.op("Flatten", x, axis=axis)
        case "Tile":
            return g.op("Tile", x, g.ints(g.between(1, 2, rank)))
        case "Expand":
            return g.op("Expand", x, g.ints([2, *(3 if n == 1 else g.pick(1, n) for n in sizes)]))
        case "Concat":
            sizes[axis] = g.between(1, 3)
            return g.op(
                "Concat", *(g.pick(x, g.floats(*sizes)) for _ in range(g.pick(2, 3, 10))), axis=axis
            )
        case "Split":
            inputs, options = g.listed(
                13, "split", [first := g.between(1, sizes[axis]), sizes[axis] - first]
            )
            return g.several("Split", 2, x, *inputs, axis=axis, **options)
    y = g.op("SpaceToDepth", g.op("Tile", g.ranked(x, 4, 4)[0], g.ints([1, 1, 2, 2])), blocksize=2)
    return [y, g.op("DepthToSpace", y, blocksize=2, **g.since(11, mode="CRD"))]


@layer
def indexing(g, x):
    x, sizes = g.ranked(x, 1, 4)
    axis, kind = (
        g.axis(len(sizes)),
        g.pick("Gather", "GatherElements", "GatherND", "ScatterND", "ScatterElements"),
    )
    low = -sizes[axis] if g.opset >= 11 else 0
    if kind == "Gather":
        indices = g.random.integers(low, sizes[axis], g.between(1, 3, g.between(0, 2)))
        return g.op(kind, x, g.either(indices.astype(g.pick(np.int32, np.int64))), axis=axis)
    reduction = g.since(18, reduction=g.pick("add", "mul", "max", "min"))
    if kind.endswith("Elements"):
        own = [g.between(1, size) for size in sizes]
        indices = g.random.integers(low, sizes[axis], own)
        if kind == "GatherElements":
            return g.op(kind, x, g.either(indices), axis=axis)
        return g.op(kind, x, g.either(indices), g.floats(*own), axis=axis, **reduction)
    indexed = sizes[: g.between(1, len(sizes))]
    rows = g.random.choice(prod(indexed), g.between(1, prod(indexed)), bool(reduction))
    indices = g.either(np.stack(np.unravel_index(rows, indexed), -1))
    if kind == "GatherND":
        return g.op(kind, x, indices)
    return g.op(kind, x, indices, g.floats(len(rows), *sizes[len(indexed) :]), **reduction)


@layer
def order(g, x):
    """On an input of its own, with ties, since rounding would reorder what is computed."""
    sizes = [*g.between(1, 3, g.between(0, 2)), g.pick(1, 5, 70, 300)]
    ties, axis = g.fed(np.float32(g.between(-40, 40, sizes))), g.pick(-1, g.axis(len(sizes)))
    match g.pick("TopK", "TopK", "ArgMax", "ArgMin", "CumSum"):
        case "TopK":
            k = g.between(1, min(sizes[axis], g.pick(3, 40)))
            inputs, options = ([g.ints([k])], {}) if g.opset >= 10 else ([], {"k": k})
            y, where = g.several(
                "TopK", 2, ties, *inputs, axis=axis, **options, **g.since(11, largest=0)
            )
            return [g.as_float(where), g.op("Tanh", y)]
        case "CumSum":
            return g.op("CumSum", x, g.ints(0), **g.some(exclusive=1, reverse=1))
        case kind:
            return g.as_float(g.op(kind, ties, axis=axis, **g.since(12, select_last_index=1)))


@layer
def sampling(g, x):
    x, sizes = g.ranked(x, 4, 4)
    prefix = "bi" * (g.opset < 20)
    options = g.some(align_corners=1, mode=g.pick("nearest", f"{prefix}cubic"))
    options |= g.some(padding_mode=g.pick("border", "reflection"))
    return g.op("GridSample", x, g.floats(sizes[0], *g.between(1, 4, 2), 2), **options)
