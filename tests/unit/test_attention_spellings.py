"""`nn-recognise-attention` finds each spelling, and what it makes agrees with onnxruntime."""

import tracemalloc
from math import prod

import numpy as np
import pytest
from networks import Graph
from support import assert_close, expected_of, normal
from transformer_graphs import (
    LOWEST,
    Recognised,
    attention,
    counting,
    fused,
    guarded,
    heads,
    ints,
)

from accc.dialects import nn, program
from accc.dialects.attributes import shape_of
from accc.dialects.nn.evaluation import Evaluator, input_specs
from accc.dialects.text import new_context
from accc.dialects.weights import attach_weights
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.decompose import DecomposePass
from accc.runtime.data import random_inputs

BELOW = np.tri(6, dtype=bool)
# The first sample is padded on the left, so its first queries see no key under a causal mask.
PADDING = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]], bool).reshape(2, 1, 1, 6)


def checked(model, tolerance=1e-5, **given):
    recognised = Recognised(model)
    specs = enumerate(input_specs(recognised.module))
    feed = {x.name: normal(*x.shape, seed=i).astype(x.dtype) for i, x in specs} | given
    assert_close(recognised.run(feed), expected_of(model, feed), tolerance)
    return recognised


def only(model, **options):
    (op,) = checked(model, **options).found
    return op


def adding(mask):
    return lambda g, scores: g.op("Add", scores, g.constant(np.float32(mask)))


@pytest.mark.parametrize("place", ["q", "k", "qk", "s", "qks"])
def test_scales_join(place):
    g = Graph()

    def scaled(x, name):
        return g.op("Div", x, g.number(2)) if name in place else x

    k = g.op("Transpose", heads(g, "k", 7), perm=[0, 1, 3, 2])
    scores = scaled(g.op("MatMul", scaled(heads(g, "q", 5), "q"), scaled(k, "k")), "s")
    op = only(g.model(g.op("MatMul", g.op("Softmax", scores), heads(g, "v", 7, width=3))))
    assert (float(op.scale.data), op.scalar_body) == (0.5 ** len(place), None)
    assert [x.owner.permutation.data for x in op.operands] == [(0, 2, 1, 3)] * 3


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e9])
@pytest.mark.parametrize(
    ("seen", "band"),
    [
        (BELOW, (-5, 0)),
        (BELOW & ~np.tri(6, k=-2, dtype=bool), (-1, 0)),
        (np.tri(4, 6, 2, dtype=bool), (-3, 2)),
        (BELOW.T, (0, 5)),
        (BELOW | True, None),
    ],
)
def test_a_constant_mask_becomes_a_band(seen, band, fill):
    mask = np.tile(np.where(seen, 0, fill), (2, 1, 1, 1))
    op = only(attention(adding(mask), *seen.shape))
    assert (op.band and op.band.data, op.scalar_body) == (band, None)


def test_a_mask_that_scores_could_outweigh_stays():
    model = attention(adding(np.where(BELOW, 0, -1e4)))
    assert only(model, q=normal(2, 6, 32) * 1e4).band is None


@pytest.mark.parametrize(("fill", "band"), [(LOWEST, None), (-np.inf, (-5, -1))])
def test_a_row_that_a_constant_masks_throughout(fill, band):
    op = only(attention(adding(np.where(~BELOW.T, 0, fill)), on_shares=guarded))
    assert (op.band and op.band.data) == band


def padded_causal(fill, tokens=6, window=None, dtype="float32"):
    def masked(g, scores):
        ahead = g.op("Sub", counting(g, tokens, 1), counting(g, tokens, 0))
        seen = g.op("LessOrEqual", ahead, ints(g, 0))
        if window:
            seen = g.op("And", seen, g.op("Greater", ahead, ints(g, -window)))
        seen = g.op("And", seen, g.input("mask", [2, 1, 1, tokens], "bool"))
        values = (g.constant(np.array(x, dtype)) for x in (0, fill))
        return g.op("Add", scores, g.op("Where", seen, *values))

    return masked


@pytest.mark.parametrize("guard", [None, guarded])
def test_padding_by_infinity_keeps_the_band(guard):
    op = only(attention(padded_causal(-np.inf), on_shares=guard), mask=PADDING)
    assert (op.band.data, op.empty.data) == ((-5, 0), "zero" if guard else "nan")
    assert [shape_of(x) for x in op.score_operands] == [(2, 1, 1, 6)]


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("tokens", [6, 512])
def test_a_row_that_the_lowest_float_masks_sees_all_keys(tokens, window):
    mask = np.ones((2, 1, 1, tokens), bool)
    mask[0, ..., :3] = mask[1, ..., 2:300] = False
    model = attention(padded_causal(LOWEST, tokens, window), tokens, tokens, groups=2)
    band = only(model, mask=mask).band
    assert (band and band.data) == ((1 - (window or tokens), 0) if tokens > 6 else None)


def test_a_bias_stays_inside_the_band():
    op = only(attention(adding(normal(4, 6, 6) + np.where(BELOW, 0, LOWEST))))
    assert (op.band.data, shape_of(op.score_operands[0])) == ((-5, 0), (1, 4, 6, 6))


def test_a_soft_cap_and_a_boolean_mask():
    def capped(g, x):
        x = g.op("Mul", g.op("Tanh", g.op("Div", x, g.number(4))), g.number(4))
        return g.op("Where", g.input("mask", [2, 1, 6, 6], "bool"), x, g.number(LOWEST))

    op = only(attention(capped), mask=PADDING & BELOW)
    assert (op.scale.data, op.band) == ("0.25", None)


@pytest.mark.parametrize("groups", [1, 2])
def test_repeated_key_heads_are_not_copied(groups):
    recognised = checked(attention(adding(0), 3, 7, groups=groups))
    assert [shape_of(x)[1] for x in recognised.found[0].operands] == [4, groups, groups]
    assert not any(isinstance(op, nn.ElementwiseOp) for op in recognised.ops)


def test_halves_with_a_softmax_in_float32():
    def widened(g, scores):
        return g.op("Cast", padded_causal(-np.inf, dtype="float16")(g, scores), to=1)

    def narrowed(g, shares):
        return guarded(g, g.op("Cast", shares, to=10), "float16")

    op = only(attention(widened, on_shares=narrowed, dtype="float16"), tolerance=2e-3, mask=PADDING)
    assert op.band.data == (-5, 0)


def test_heads_in_the_batch_and_tokens_first():
    """As torch.nn.MultiheadAttention has them."""
    g = Graph()

    def part(name, order):
        return g.op(
            "Transpose", g.op("Reshape", g.input(name, [6, 2, 32]), ints(g, 6, 8, 8)), perm=order
        )

    mask = g.op("Expand", g.input("mask", [2, 1, 1, 6]), ints(g, 2, 4, 1, 6))
    scores = g.op("MatMul", part("q", [1, 0, 2]), part("k", [1, 2, 0]))
    scores = g.op("Add", g.op("Reshape", mask, ints(g, 8, 1, 6)), scores)
    op = only(g.model(g.op("MatMul", g.op("Softmax", scores), part("v", [1, 0, 2]))))
    assert [shape_of(x) for x in op.operands] == [(2, 4, 6, 8)] * 3 + [(2, 1, 1, 6)]


def test_a_mask_for_each_window():
    """As in Swin, whose windows lie in the batch."""

    def masked(g, scores):
        apart = g.op("Reshape", scores, ints(g, 3, 2, 4, 6, 6))
        return g.op("Reshape", adding(normal(1, 2, 1, 6, 6))(g, apart), ints(g, 6, 4, 6, 6))

    only(attention(masked, batch=6))


def test_channels_first():
    """As in detectors, where the values stand on the left."""
    g = Graph()
    q, k, v = (g.input(name, [2, 3, 4, 9]) for name in "qkv")
    shares = g.op("Softmax", g.op("MatMul", g.op("Transpose", q, perm=[0, 1, 3, 2]), k))
    only(g.model(g.op("MatMul", v, g.op("Transpose", shares, perm=[0, 1, 3, 2]))))


@pytest.mark.parametrize("summed", [3, 2])
def test_a_softmax_that_is_spelt_out(summed):
    g = Graph()
    x = g.op("MatMul", heads(g, "q", 6), g.op("Transpose", heads(g, "k", 6), perm=[0, 1, 3, 2]))
    powers = g.op("Exp", g.op("Sub", x, g.op("ReduceMax", x, axes=[3])))
    total = g.op("Unsqueeze", g.op("ReduceSum", powers, ints(g, summed), keepdims=0), ints(g, 3))
    model = g.model(g.op("MatMul", g.op("Div", powers, total), heads(g, "v", 6)))
    assert len(checked(model).found) == (summed == 3)


def test_what_is_no_attention_stays():
    model = attention(adding(normal(6)))
    (softmax,) = (node for node in model.graph.node if node.op_type == "Softmax")
    softmax.attribute.add(name="axis", i=2, type=2)
    assert not checked(model).found
    del softmax.attribute[:]
    for wanted in (softmax.input[0], softmax.output[0]):
        model.graph.output.add(name=wanted)
        assert not checked(model).found
        del model.graph.output[1:]


@pytest.mark.parametrize("mask", [None, [PADDING.repeat(6, 2)], (6, 6), ~BELOW.T])
@pytest.mark.parametrize("causal", [0, 1])
def test_the_attention_of_onnx(mask, causal):
    inputs = [(2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 5), mask]
    model, feed = fused("Attention", inputs, domain="", opset=24, is_causal=causal)
    op = only(model, **feed)
    assert (op.band is not None) == bool(causal or isinstance(mask, np.ndarray))


def by_positions(g, scores, tokens):
    seen = g.op("LessOrEqual", counting(g, tokens + 1, 1), counting(g, tokens, 0))
    seen = g.op("Expand", g.op("Unsqueeze", seen, ints(g, 0, 1)), ints(g, 2, 1, 1, 1))
    seen = g.op("And", seen, g.constant(np.ones((2, 1, 1, tokens + 1), bool)))
    return g.op(
        "Add", scores, g.part(g.op("Where", seen, g.number(0), g.number(LOWEST)), 3, 0, tokens)
    )


def by_triangle(g, scores, tokens):
    zeros = g.op("ConstantOfShape", ints(g, tokens, tokens))
    return g.op("Add", scores, g.op("Trilu", g.op("Sub", zeros, g.number(np.inf)), ints(g, 1)))


@pytest.mark.parametrize("mask", [by_positions, by_triangle, None])
def test_memory_is_linear_in_the_tokens(mask):
    tokens = 32_768
    if mask:
        model = attention(lambda g, scores: mask(g, scores, tokens), tokens, tokens)
    else:
        model, _ = fused("Attention", [(2, 1, tokens, 8)] * 3, domain="", opset=24, is_causal=1)
    tracemalloc.start()
    recognised = Recognised(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (op,) = recognised.found
    assert (op.band.data, op.scalar_body) == ((1 - tokens, 0), None)
    assert peak < 2000 * tokens
    assert max(prod(shape_of(x)) for op in recognised.ops for x in op.results) <= 64 * tokens
    assert program.note(program.main_function(recognised.module), program.INDEPENDENT)


def test_a_large_mask_that_no_attention_takes_is_folded():
    g = Graph()
    module, weights = import_onnx(g.model(by_positions(g, g.input("x", [2, 1, 1, 2048]), 2048)))
    attach_weights(context := new_context(), weights)
    DecomposePass().apply(context, module)
    (mask,) = weights.used_by(module).values()
    assert np.array_equal(mask, np.where(np.tri(2048), 0, LOWEST)[None, None])


def random_mask(g, random, rows, columns):
    """One step on the scores: a band or a pattern, by positions or folded, with any fill."""
    lo, hi = sorted(random.integers(-rows - 1, columns + 1, 2))
    ahead = np.arange(columns) - np.arange(rows)[:, None]
    seen = (ahead >= lo * (random.random() < 0.5) - rows * (random.random() < 0.5)) & (ahead <= hi)
    sizes = [n if random.random() < 0.5 else 1 for n in (2, 4, rows, columns)]
    test = g.constant(seen & (random.random(sizes) < random.choice([0.8, 1])))
    if random.random() < 0.4:
        test = g.op("And", test, g.input(f"mask{len(g.inputs)}", sizes, "bool"))
    fill = g.number(random.choice([-np.inf, LOWEST, -1e9, -100]))
    return [
        lambda x: g.op("Where", test, x, fill),
        lambda x: g.op("Where", g.op("Not", test), fill, x),
        lambda x: g.op("Add", g.op("Where", test, g.number(0), fill), x),
        lambda x: g.op(
            "Sub", x, g.op("Mul", g.op("Cast", g.op("Not", test), to=1), g.number(1e30))
        ),
        lambda x: g.op("Max", x, g.number(LOWEST)),
        lambda x: g.op("Mul", x, g.number(random.choice([0.5, -2]))),
        lambda x: g.op("Add", x, g.input(f"bias{len(g.inputs)}", sizes)),
    ][random.integers(7)]


@pytest.mark.parametrize("seed", [*range(30), 55, 73, 139])
def test_random_masks_keep_their_meaning(seed):
    random = np.random.default_rng(seed)
    rows, columns = random.choice([1, 2, 5, 8], 2).tolist()

    def masked(g, scores):
        for _ in range(random.integers(1, 4)):
            scores = random_mask(g, random, rows, columns)(scores)
        return scores

    guard, groups = [None, guarded][seed % 2], 2 ** (seed % 3)
    module, weights = import_onnx(model := attention(masked, rows, columns, guard, groups))
    specs = input_specs(module)
    feed = random_inputs(specs, seed)
    expected = Evaluator(module, weights).outputs([feed[x.name] for x in specs])
    assert_close(Recognised(model).run(feed), expected, 1e-5)
