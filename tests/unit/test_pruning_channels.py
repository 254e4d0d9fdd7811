"""Removing channels equals zeroing what reads them, whatever lies between the layers."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from networks import Graph

from accc.runtime.data import Data
from accc.runtime.deviation import relative_error
from accc.runtime.errors import Error
from accc.tools.prune import samples
from accc.tools.prune.dependences import Dependences
from accc.tools.prune.layers import find_layers
from accc.tools.prune.loading import normalise, read_network
from accc.tools.prune.problem import Problem
from accc.tools.prune.reward import Scorer
from accc.tools.reference import reference

SHAPE = [3, 6, 6]
DATA = Data({"x": np.random.default_rng(0).normal(size=[48, *SHAPE]).astype(np.float32)})


def conv(g, x, c, k, size=3, group=1, **attributes):
    attributes = attributes or {"pads": [size // 2] * 4}
    return g.op("Conv", x, g.parameter([k, c // group, size, size]), group=group, **attributes)


def ints(g, *values):
    return g.constant(np.array(values, np.int64))


def linear(g, x, c, k):
    return g.op("MatMul", x, g.parameter([c, k]))


def residual(g, x):
    y = conv(g, g.op("Relu", g.batch_norm(conv(g, x, 8, 6), 6, "bn")), 6, 8)
    return conv(g, g.op("Relu", g.op("Add", x, y)), 8, 4)


def dense_block(g, x):
    both = g.op("Concat", x, conv(g, x, 8, 6), x, axis=-3)
    return conv(g, g.op("Relu", g.batch_norm(both, 22, "bn")), 22, 4)


def with_input(g, x):
    return conv(g, g.op("Concat", "x", x, axis=1), 11, 4)


def grouped(g, x):
    return conv(g, conv(g, x, 8, 12, group=2), 12, 4)


def depthwise(g, x):
    return conv(g, g.op("Relu", conv(g, x, 8, 16, group=8)), 16, 4, 1)


def padded_shortcut(g, x):
    half = g.op("Slice", x, ints(g, 0, 0), ints(g, 9, 9), ints(g, 2, 3), ints(g, 2, 2))
    wide = g.op("Pad", half, ints(g, 0, 3, 0, 0, 0, 1, 0, 0))
    return conv(g, g.op("Add", wide, conv(g, x, 8, 12, strides=[2, 2], pads=[1] * 4)), 12, 4)


def squeeze_excite(g, x):
    mean = g.op("ReduceMean", x, axes=[2, 3], keepdims=0)
    gate = g.op("Sigmoid", linear(g, g.op("Relu", linear(g, mean, 8, 4)), 4, 8))
    return conv(g, g.op("Mul", x, g.op("Unsqueeze", gate, ints(g, 2, 3))), 8, 4)


def flattened(g, x):
    flat = g.op("Reshape", g.op("MaxPool", x, kernel_shape=[3, 3], strides=[3, 3]), ints(g, -1, 32))
    return g.op("Gemm", flat, g.parameter([32, 5]), g.parameter([1, 5]), alpha=0.5, beta=2.0)


def channels_last(g, x):
    return linear(g, g.op("Flatten", g.op("Transpose", x, perm=[0, 2, 3, 1])), 288, 5)


def computed_shape(g, x):
    batch = g.op("Gather", g.op("Shape", x), ints(g, 0))
    return linear(g, g.op("Reshape", x, g.op("Concat", batch, ints(g, -1), axis=0)), 288, 5)


def split(g, x):
    g.nodes.append(onnx.helper.make_node("Split", [x, ints(g, 5, 3)], ["a", "b"], axis=1))
    return g.op("Add", conv(g, "a", 5, 4), conv(g, "b", 3, 4))


def even_split(g, x):
    g.nodes.append(onnx.helper.make_node("Split", [x], ["a", "b"], axis=1))
    return g.op("Add", conv(g, "a", 4, 4), conv(g, "b", 4, 4))


def scaled(g, x):
    y = g.op("PRelu", g.op("Mul", g.parameter([8, 1, 1]), x), g.parameter([1, 8, 1, 1]))
    return conv(g, g.op("Mul", y, conv(g, x, 8, 1)), 8, 4)


def resized(g, x):
    return conv(g, g.op("Resize", x, "", g.constant(np.float32([1, 1, 2, 2]))), 8, 4)


def shared_weights(g, x):
    w = g.parameter([8, 8, 1, 1])
    return conv(g, g.op("Conv", g.op("Relu", g.op("Conv", x, w)), g.op("Identity", w)), 8, 4)


def odd_windows(g, x):
    y = conv(g, x, 8, 6, 2, auto_pad="SAME_LOWER")
    return conv(g, y, 6, 4, dilations=[2, 1], strides=[1, 2], pads=[2, 0, 1, 1])


def tokens(g, x):
    rows = g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 3, 1]), ints(g, 0, 36, 8))
    rows = g.op("LayerNormalization", rows, g.parameter([8], mean=1))
    hidden = g.op("Add", g.parameter([12]), linear(g, rows, 8, 12))
    return g.op("Add", rows, linear(g, g.op("Mul", hidden, g.op("Erf", hidden)), 12, 8))


def softmax(g, x):
    return conv(g, conv(g, g.op("Softmax", x, axis=1), 8, 6), 6, 4)


def shuffle(g, x):
    y = g.op("Transpose", g.op("Reshape", x, ints(g, 0, 2, 4, 6, 6)), perm=[0, 2, 1, 3, 4])
    return conv(g, conv(g, g.op("Reshape", y, ints(g, 0, 8, 6, 6)), 8, 6), 6, 4)


def size_of(g, x, axis):
    return g.op("Gather", g.op("Shape", x), ints(g, axis))


def chunk(g, x):
    half = g.op("Div", g.op("Add", size_of(g, x, 1), ints(g, 1)), ints(g, 2))
    a = g.op("Slice", x, ints(g, 0), half, ints(g, 1))
    b = g.op("Slice", x, half, g.op("Mul", half, ints(g, 2)), ints(g, 1))
    return conv(g, g.op("Mul", a, b), 4, 4)


def uneven_slices(g, x):
    return g.op("Add", conv(g, g.part(x, 1, 0, -3), 5, 4), conv(g, g.part(x, 1, -3, 99), 3, 4))


def computed_split(g, x):
    sizes = g.op("Concat", ints(g, 3), g.op("Sub", size_of(g, x, 1), ints(g, 3)), axis=0)
    g.nodes.append(onnx.helper.make_node("Split", [x, sizes], ["a", "b"], axis=1))
    return g.op("Add", conv(g, "a", 3, 4), conv(g, "b", 5, 4))


def size_as_a_number(g, x):
    return conv(g, g.op("Div", x, g.op("Cast", size_of(g, x, 1), to=1)), 8, 4)


def computed_sizes(g, x):
    small = conv(g, x, 8, 8, strides=[2, 2])
    sizes = g.part(g.op("Shape", small), 0, 0, 2), g.part(g.op("Shape", x), 0, 2, 4)
    return conv(
        g, g.op("Add", x, g.op("Resize", small, "", "", g.op("Concat", *sizes, axis=0))), 8, 4
    )


def expanded_gate(g, x):
    gate = g.op("Expand", conv(g, g.op("GlobalAveragePool", x), 8, 8, 1), g.op("Shape", x))
    return conv(g, g.op("Mul", x, gate), 8, 4)


def transposed(g, x, group=1, **attributes):
    w = g.parameter([8, 16 // group, 3, 2])
    attributes = attributes or {"pads": [1, 0, 0, 1], "output_padding": [1, 0], "dilations": [1, 2]}
    y = g.op("ConvTranspose", x, w, strides=[2, 3], group=group, **attributes)
    return conv(g, g.op("Relu", y), 16, 4)


def transposed_grouped(g, x):
    return transposed(g, x, 2, auto_pad="SAME_UPPER")


def transposed_depthwise(g, x):
    return transposed(g, x, 8, output_shape=[12, 17])


def pixel_shuffle(g, x):
    return conv(g, g.op("DepthToSpace", conv(g, x, 8, 12), blocksize=2, mode="CRD"), 3, 4)


def group_norm(g, x, groups=8):
    y, ones = conv(g, x, 8, 16), np.ones(groups, np.float32)
    rows = g.op("Reshape", y, ints(g, 0, groups, -1))
    rows = g.op("InstanceNormalization", rows, g.constant(ones), g.constant(0 * ones))
    y = g.op("Mul", g.op("Reshape", rows, g.op("Shape", y)), g.parameter([16, 1, 1], mean=1))
    return conv(g, y, 16, 4)


def group_norm_op(g, x, groups=8):
    scale, shift = g.parameter([16], mean=1), g.parameter([16])
    y = g.op("GroupNormalization", conv(g, x, 8, 16), scale, shift, num_groups=groups)
    return conv(g, y, 16, 4)


def as_tokens(g, x):
    rows = g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 3, 1]), ints(g, 0, 36, 8))
    return g.op("LayerNormalization", rows, g.parameter([8], mean=1))


def heads(g, rows, count):
    shape = g.op("Concat", size_of(g, rows, 0), ints(g, 36, count, 6), axis=0)
    return g.op(
        "Transpose", g.op("Reshape", linear(g, rows, 8, count * 6), shape), perm=[0, 2, 1, 3]
    )


def attend(g, q, k, v):
    """Of four heads, which it merges with the batch on the way."""
    merged = g.op("Concat", g.op("Mul", size_of(g, k, 0), size_of(g, k, 1)), ints(g, 36, 6), axis=0)
    k = g.op("Transpose", g.op("Reshape", k, merged), perm=[0, 2, 1])
    scores = g.op("MatMul", q, g.op("Reshape", k, ints(g, -1, 4, 6, 36)))
    y = g.op("MatMul", g.op("Softmax", g.op("Add", scores, g.parameter([4, 36, 36]))), v)
    return linear(
        g, g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), ints(g, 0, 0, 24)), 24, 8
    )


def attention(g, x):
    rows = as_tokens(g, x)
    return attend(g, *(heads(g, rows, 4) for _ in "qkv"))


def packed_attention(g, x):
    packed = g.op("Reshape", linear(g, as_tokens(g, x), 8, 72), ints(g, 0, 36, 3, 4, 6))
    packed = g.op("Transpose", packed, perm=[2, 0, 3, 1, 4])
    q, k = (g.op("Squeeze", g.part(packed, 0, i, i + 1), ints(g, 0)) for i in (0, 1))
    return attend(g, q, k, g.op("Gather", packed, g.constant(2)))


def rotary_grouped_attention(g, x):
    def rotated(y):
        turned = g.op("Concat", g.op("Neg", g.part(y, 3, 3, 99)), g.part(y, 3, 0, 3), axis=-1)
        return g.op("Add", y, g.op("Mul", turned, g.parameter([36, 6])))

    def repeated(y):
        y = g.op("Expand", g.op("Unsqueeze", y, ints(g, 2)), ints(g, 1, 2, 2, 36, 6))
        return g.op("Reshape", y, ints(g, 0, 4, 36, 6))

    q, k, v = (heads(g, rows, count) for rows in [as_tokens(g, x)] for count in (4, 2, 2))
    return attend(g, rotated(q), repeated(rotated(k)), repeated(v))


def attention_op(g, x):
    q, k, v = (linear(g, rows, 8, width) for rows in [as_tokens(g, x)] for width in (24, 12, 8))
    return linear(g, g.op("Attention", q, k, v, q_num_heads=4, kv_num_heads=2), 16, 8)


OPSETS = {group_norm_op: 21, attention_op: 23}
# The sizes of the groups that each must have.
CASES = {
    residual: [6, 8],
    dense_block: [6, 8],
    with_input: [8],
    grouped: [4, 6],
    depthwise: [8],
    padded_shortcut: [4, 8],
    squeeze_excite: [4, 8],
    flattened: [8],
    channels_last: [8],
    computed_shape: [8],
    split: [3, 5],
    even_split: [4],
    scaled: [8],
    resized: [8],
    shared_weights: [8, 8, 8],
    odd_windows: [6, 8],
    tokens: [12],
    softmax: [6],
    shuffle: [4, 6],
    chunk: [4],
    uneven_slices: [3, 5],
    computed_split: [3, 5],
    size_as_a_number: [8],
    computed_sizes: [8],
    expanded_gate: [8],
    transposed: [8, 16],
    transposed_grouped: [4, 8],
    transposed_depthwise: [8],
    pixel_shuffle: [3, 8],
    group_norm: [8, 8],
    group_norm_op: [8, 8],
    attention: [4],
    packed_attention: [4],
    rotary_grouped_attention: [2],
    attention_op: [2],
}


def build(body, batch="n"):
    g = Graph()
    return g.model(
        body(g, g.op("Relu", conv(g, g.input("x", [batch, *SHAPE]), 3, 8))),
        opset=OPSETS.get(body, 17),
    )


def run(model, feed=DATA.inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, dict(feed))


def counted_macs(model):
    """From the shapes of a run on one sample."""
    nodes = [
        n for n in model.graph.node if n.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    ]
    names = list({name for node in nodes for name in (*node.input[:2], node.output[0])})
    values = reference(model, DATA[:1].inputs, names)
    found, total = dict(zip(names, values, strict=True)), 0
    for node in nodes:
        x, w, y = (found[name] for name in (*node.input[:2], node.output[0]))
        per_element = w[0].size if node.op_type.startswith("Conv") else x.shape[-1]
        total += (x if node.op_type == "ConvTranspose" else y).size * per_element
    return total


@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_removal_equals_zeroing_the_readers(body):
    model = build(body)
    network = normalise(read_network(model), DATA)
    assert relative_error(run(network.to_model())[0], run(model)[0]) < 1e-5
    layers = find_layers(network)
    dependences = Dependences(network, layers)
    assert sorted(len(group.units) for group in dependences.groups) == CASES[body]
    keep = np.ones(dependences.count, bool)
    for group in dependences.groups:
        keep[group.units[::2]] = False
    zeroed = network.copy()
    for layer in layers:
        flags = keep[dependences.units(layer.input, layer)].repeat(layer.taps)
        weights = layer.matrices(network.constants[layer.weight])
        layer.store(
            zeroed, weights * flags.reshape(layer.groups, 1, -1), zeroed.constants[layer.bias]
        )
    pruned = dependences.remove(keep).to_model()
    onnx.checker.check_model(pruned, full_check=True)
    assert counted_macs(pruned) < counted_macs(network.to_model())
    assert relative_error(run(pruned)[0], run(zeroed.to_model())[0]) < 1e-5


@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_refit_helps_and_macs_are_exact(body, monkeypatch):
    model = build(body)
    problem = Problem(read_network(model), DATA)
    problem.calibrate()
    space, dense = problem.space, run(model)[0]
    # With nothing removed, least squares finds the old weights only if its columns are right.
    assert relative_error(run(space.finish(space.sizes).to_model())[0], dense) < 1e-3
    counts = space.sizes // 2
    cut, fitted = (make(counts).to_model() for make in (space.cut, space.finish))
    assert relative_error(run(fitted)[0], dense) < relative_error(run(cut)[0], dense)
    padded = space.sketch(counts).to_model()
    monkeypatch.setattr("accc.tools.prune.channels._FAST_MULTIPLE", 1)
    assert relative_error(run(padded)[0], run(space.sketch(counts).to_model())[0]) < 1e-5
    assert space.cost(counts / space.sizes) == pytest.approx(counted_macs(fitted))


@pytest.mark.parametrize("spelling", [group_norm, group_norm_op])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_few_normalised_groups_each_lose_the_same_positions(spelling, groups):
    g = Graph()
    model = g.model(spelling(g, conv(g, g.input("x", ["n", *SHAPE]), 3, 8), groups), opset=21)
    problem = calibrated(model, DATA)
    assert problem.space.sizes.tolist() == [8, 16 // groups]
    cut, fitted = (
        f(np.array([8, 12 // groups])) for f in (problem.space.cut, problem.space.finish)
    )
    assert fitted.constants[problem.layers[-1].weight].shape == (4, 12, 3, 3)
    assert problem.scorer(fitted).reward > problem.scorer(cut).reward > 0.5


def test_a_target_counts_its_step_in_channels_and_not_in_heads():
    problem = Problem(read_network(build(attention)), DATA, multiple=4)
    problem.calibrate()
    assert [part.step for part in problem.space.parts] == [2]


def quantised(g, x, c, k):
    w = g.constant(np.ones([k, c, 1, 1], np.int8), f"w{k}")
    return g.op("Conv", x, g.op("DequantizeLinear", w, g.number(0.1)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda g, x: conv(g, g.op("LRN", x, size=3, name="it"), 8, 4), "by LRN 'it', the output"),
        (lambda g, x: conv(g, g.op("Softmax", x, axis=1, name="it"), 8, 4), "by Softmax 'it', "),
        (lambda g, x: quantised(g, g.op("Relu", x), 8, 4), "the quantised weight 'w4' of Conv"),
        (
            lambda g, x: conv(g, g.op("Add", x, g.op("Relu", quantised(g, "x", 3, 8))), 8, 4),
            "by the quantised weight 'w8' of Conv .* prune the float model",
        ),
    ],
)
def test_a_refusal_names_what_keeps_the_channels(body, message):
    with pytest.raises(Error, match=message):
        Problem(read_network(build(body)), DATA)


@pytest.mark.parametrize("batch", ["n", 1, 5])
def test_copies_of_channels_go_first_and_cost_nothing(batch):
    g = Graph()
    first = g.random.normal(size=[4, 3, 3, 3]).astype(np.float32)
    copies = g.constant(np.concatenate([first, 3 * first])[[0, 4, 1, 5, 2, 6, 3, 7]])
    x = g.op("Relu", g.op("Conv", g.input("x", [batch, *SHAPE]), copies))
    problem = Problem(read_network(g.model(conv(g, x, 8, 5))), DATA)
    problem.calibrate()
    for make in (problem.space.sketch, problem.space.finish):
        assert problem.scorer(make(np.array([4]))).relative_error < 0.02


def calibrated(model, data):
    problem = Problem(read_network(model), data)
    problem.calibrate()
    return problem


def test_scarce_data_does_not_make_the_refit_worse_than_none():
    """36 samples, for a layer that keeps 32 independent inputs."""
    g = Graph()
    hidden = g.op("MatMul", g.input("x", ["n", 64]), g.constant(np.eye(64, dtype=np.float32)))
    model = g.model(linear(g, hidden, 64, 40))
    seen, unseen = ({"x": g.random.normal(size=[n, 64]).astype(np.float32)} for n in (48, 500))
    space, dense = calibrated(model, Data(seen)).space, run(model, unseen)[0]

    def error(make):
        return ((run(make(np.array([32])).to_model(), unseen)[0] - dense) ** 2).mean() / dense.var()

    assert error(space.finish) < 1.05 * error(space.cut)
    assert error(space.sketch) < 1.2 * error(space.cut)  # which also restores the variance
    assert space.parts[0].error(0.5) == pytest.approx(error(space.sketch), rel=0.2)


def test_the_scale_of_channels_does_not_change_the_ranking():
    def outputs(scales):
        g = Graph()
        x = g.op("Relu", conv(g, g.input("x", ["n", *SHAPE]), 3, 16))
        w, filters = g.random.normal(size=[8, 16, 1, 1]), g.random.normal(size=[8, 1, 3, 3])
        x = g.op("Relu", g.op("Conv", x, g.constant(np.float32(w * scales))))
        x = g.op("Conv", x, g.constant(np.float32(filters / scales)), group=8)
        space = calibrated(g.model(conv(g, x, 8, 4, 1)), data).space
        return run(space.cut(np.array([8, 8])).to_model())[0]

    data = Data({"x": np.random.default_rng(0).normal(size=[256, *SHAPE]).astype(np.float32)})
    scales = np.geomspace(0.3, 3, 8).reshape(8, 1, 1, 1)
    assert relative_error(outputs(scales), outputs(scales[::-1])) < 1e-5


def test_the_reward_goes_by_what_decides_the_class():
    def network(weights):
        return affine(weights, np.zeros(50), data)

    # Sample i has class i, and a level that all its logits share.
    data, random = Data({"x": np.eye(50, dtype=np.float32)}), np.random.default_rng(0)
    logits, level = 10 * np.eye(50), random.normal(0, 2, (50, 1))
    scorer = Scorer(network(logits + level), data, "data")
    assert scorer(network(logits)).reward > 0.98
    # The same squared error, in the right class or in a wrong one.
    right, wrong = (scorer(network(logits + level - 8 * np.roll(np.eye(50), k, 1))) for k in (0, 1))
    assert right.reward < wrong.reward - 0.2


def affine(weights, bias, data):
    g = Graph()
    y = g.op("MatMul", g.input("x", ["n", len(weights)]), g.constant(np.float32(weights)))
    return normalise(read_network(g.model(g.op("Add", y, g.constant(np.float32(bias))))), data)


@pytest.mark.parametrize(
    ("scale", "offsets", "classifier"),
    [(0.01, 0, None), (1, 0, None), (1000, 0, None), (20, 1, None), (8, 0, False)],
)
def test_the_reward_of_a_regression_has_no_unit(scale, offsets, classifier):
    random = np.random.default_rng(0)
    data = Data({"x": random.normal(size=(200, 16)).astype(np.float32)})
    weights, shared = random.normal(0, 0.25, (16, 4)), random.normal(0, 0.25, (16, 1))
    bias = offsets * np.array([100, 100, 220, 140])
    scorer = Scorer(affine(scale * (weights + shared), bias, data), data, "data", classifier)
    x = data.inputs["x"]
    lost = ((x @ shared) ** 2).mean() / (x @ (weights + shared)).var(axis=0).mean()
    assert scorer(affine(scale * weights, bias, data)).reward == pytest.approx(1 - lost, abs=1e-4)


@pytest.mark.parametrize(("room", "sizes"), [(1, (12, 4)), (100, (75, 25)), (999, (300, 64))])
def test_held_out_samples_count_towards_the_memory_limit(room, sizes, monkeypatch):
    monkeypatch.setattr(samples, "_CALIBRATION_BYTES", room * (8 * 16 + 1))
    data = Data({"x": np.ones((400, 16), np.float32)})
    network = affine(np.ones((16, 4)), np.ones(4), data)
    fitted, rewarded, held_out = samples.divide(data, network, find_layers(network), None)
    assert (len(fitted), len(held_out), len(rewarded)) == (*sizes, 100)


def test_half_precision_probabilities_and_an_open_image_size():
    g = Graph()
    x = g.op("Relu", conv(g, g.input("x", ["n", 3, "h", "w"], "float16"), 3, 12))
    pooled = g.op("Flatten", g.op("GlobalMaxPool", conv(g, x, 12, 6)))
    for tensor in g.initializers:
        half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
    data = Data({"x": DATA.inputs["x"].astype(np.float16)})
    problem = Problem(read_network(g.model(g.op("Softmax", pooled))), data)
    problem.calibrate()
    pruned = problem.space.finish(np.array([10]))
    onnx.checker.check_model(pruned.to_model(), full_check=True)
    assert problem.scorer(pruned).reward > 0.7
    assert run(pruned.to_model(), {"x": np.ones([1, 3, 9, 7], np.float16)})[0].shape == (1, 6)


def recorded(path, kind):
    files = sorted(path.parent.glob(f"test_data_set_0/{kind}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


# Those that a data file can describe: their inputs share a first axis.
FILES = [
    path
    for path in sorted(Path(__file__).parents[1].glob("onnx_cases/*/model.onnx"))
    if len({x.shape[:1] for x in recorded(path, "input")}) == 1
]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.parent.name)
def test_ordinary_files_keep_their_function(path):
    original = read_network(path)
    feed = dict(zip(original.inputs, recorded(path, "input"), strict=True))
    network = normalise(original, Data(feed))
    dependences = Dependences(network, find_layers(network))
    whole = dependences.remove(np.ones(dependences.count, bool)).to_model()
    onnx.checker.check_model(whole)
    found = reference(whole, feed, network.outputs)
    assert max(map(relative_error, found, recorded(path, "output"))) < 5e-3
