"""The ops that onnxruntime's optimiser writes, against onnxruntime."""

import numpy as np
import pytest
from support import assert_close, expected_of, normal
from transformer_graphs import LOWEST, Recognised, fused

import accc


def i32(*values):
    return np.array(values, np.int32)


X, W, BIAS = (2, 5, 16), normal(16, 48) / 4, normal(48)
PADDED = i32([0, 0, 1, 1, 1], [1, 1, 1, 0, 0])
Q, KV, PAST = (2, 5, 64), (2, 5, 32), (2, 2, 7, 16)
STEP = [(2, 1, 64), (2, 1, 32), (2, 1, 32)]
TABLES = [np.cos(normal(20, 8)), np.sin(normal(20, 8))]
GQA = {"num_heads": 4, "kv_num_heads": 2}
PROMPT = [Q, KV, KV, None, None, [i32(4, 4)], np.int32(5)]
IDS = [[i32([3, 1, 4], [1, 5, 9])], [i32([0, 0, 1], [1, 0, 1])]]
EMBEDDINGS = [normal(10, 8), normal(6, 8), normal(2, 8), normal(8), normal(8, seed=1)]
BYTES = [np.uint8(x * 30 + 128) for x in EMBEDDINGS]
SCALES, ZEROS = np.linspace(0.02, 0.06, 5, dtype="f"), np.arange(125, 130, dtype=np.uint8)

ATTENTION = {
    "plain": ([X, W, BIAS], 1, {"scale": 0.3}),
    "padded": ([X, W, BIAS, [PADDED]], 1, {}),
    "all padded": ([X, W, BIAS, [PADDED * 0]], 1, {"mask_filter_value": LOWEST}),
    "lengths": ([X, W, BIAS, [i32(3, 5)]], 1, {}),
    "ends and starts": ([X, W, BIAS, [i32(4, 5, 1, 2)]], 1, {}),
    "mask by query": ([X, W, BIAS, [(normal(2, 5, 5) > -1).astype(np.int32)]], 1, {}),
    "causal": ([X, W, BIAS, [PADDED[1:].repeat(2, 0)]], 2, {"unidirectional": 1}),
    "causal, padded": (
        [X, W, BIAS, [PADDED]],
        1,
        {"unidirectional": 1, "mask_filter_value": LOWEST},
    ),
    "past": ([X, W, BIAS, None, (2, 2, 4, 3, 4)], 2, {"unidirectional": 1}),
    "bias": ([X, W, BIAS, None, None, (1, 4, 5, 5)], 1, {"qkv_hidden_sizes": [8, 8, 32]}),
}
MULTI_HEAD = {
    "cross": ([X, (2, 7, 16), (2, 7, 8), normal(40)], 1, {}),
    "by head": ([X, (2, 4, 7, 4), (2, 4, 7, 4), BIAS], 1, {}),
    "masked": ([X, X, X, None, [PADDED], (2, 1, 5, 5)], 1, {}),
    "past": ([X, X, X, BIAS, None, None, (2, 4, 3, 4), (2, 4, 3, 4)], 3, {"unidirectional": 1}),
}
GROUPED = {
    "prompt": (PROMPT, 3, {}),
    "padded prompt": ([Q, KV, KV, None, None, [i32(4, 2)], np.int32(5)], 3, {}),
    "packed": ([(2, 5, 128), None, None, *PROMPT[3:]], 3, {"softcap": 2.0}),
    "window": (PROMPT, 3, {"local_window_size": 2}),
    "both ways": (PROMPT, 3, {"causal": 0}),
    "rotary": ([*PROMPT, *TABLES], 3, {"do_rotary": 1}),
    "step": ([*STEP, PAST, PAST, [i32(7, 7)], np.int32(8), *TABLES], 3, {"do_rotary": 1}),
    "ragged step": (
        [*STEP, PAST, PAST, [i32(3, 5)], np.int32(6), *TABLES],
        3,
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
    ),
    "second prompt": (
        [(1, 3, 64), (1, 3, 32), (1, 3, 32), *[(1, 2, 7, 16)] * 2, [i32(9)], np.int32(10)],
        3,
        {},
    ),
    "prompt in a buffer": ([Q, KV, KV, PAST, PAST, *PROMPT[5:]], 3, {}),
    "positions and bias": (
        [
            *STEP,
            PAST,
            PAST,
            [i32(7, 7)],
            np.int32(8),
            *TABLES,
            [np.array([[3], [9]])],
            (2, 1, 1, 8),
        ],
        3,
        {"do_rotary": 1},
    ),
}


def agrees(kind, inputs, outputs, **attributes):
    model, feed = fused(kind, inputs, outputs, **attributes)
    recognised = Recognised(model)
    assert_close(recognised.run(feed), expected_of(model, feed), 2e-4)
    return recognised


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        pytest.param(kind, case, id=f"{kind}, {name}")
        for kind, cases in (("Attention", ATTENTION), ("MultiHeadAttention", MULTI_HEAD))
        for name, case in cases.items()
    ],
)
def test_attention(kind, case):
    inputs, outputs, attributes = case
    assert len(agrees(kind, inputs, outputs, num_heads=4, **attributes).found) == 1


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_queries(name):
    inputs, outputs, attributes = GROUPED[name]
    (op,) = agrees("GroupQueryAttention", inputs, outputs, **GQA, **attributes).found
    assert op.keys.type.get_shape()[1] == 2
    if name in ("prompt", "window"):
        assert op.band.data == ((-1, 0) if name == "window" else (-4, 0))


def test_a_sink_takes_a_share():
    agrees("GroupQueryAttention", [*PROMPT, *[None] * 4, normal(4)], 3, **GQA)
    agrees("GroupQueryAttention", PROMPT, 3, smooth_softmax=1, **GQA)


def test_packed_heads_are_those_given_apart():
    model, feed = fused("MultiHeadAttention", [(2, 5, 4, 3, 4)], num_heads=4)
    parts = [[np.ascontiguousarray(feed["x0"][:, :, :, i]).reshape(X)] for i in range(3)]
    expected = expected_of(*fused("MultiHeadAttention", parts, num_heads=4))
    assert_close(Recognised(model).run(feed), expected)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "attributes"),
    [
        ("RotaryEmbedding", [Q, [np.arange(10).reshape(2, 5)], *TABLES], 1, {}),
        ("RotaryEmbedding", [PAST, [np.array([3])], *TABLES], 1, {"interleaved": 1}),
        (
            "RotaryEmbedding",
            [Q, np.array([2]), *TABLES],
            1,
            {"num_heads": 2, "rotary_embedding_dim": 16},
        ),
        ("EmbedLayerNormalization", [*IDS, *EMBEDDINGS, [i32([1, 1, 0], [1, 0, 0])]], 3, {}),
        ("EmbedLayerNormalization", [*IDS, *EMBEDDINGS, None, [i32([5, 2, 0])]], 2, {}),
        ("QEmbedLayerNormalization", [*IDS, *BYTES, None, *SCALES, *ZEROS], 2, {}),
        ("SkipSimplifiedLayerNormalization", [X, X, normal(16), BIAS[:16]], ["y", "", "", "z"], {}),
    ],
)
def test_embeddings_and_norms(kind, inputs, outputs, attributes):
    agrees(kind, inputs, outputs, **attributes)


IMAGE, FILTER = (2, 3, 5, 5), normal(4, 3, 3, 3)
CODES = [[np.uint8(normal(*X) * 30 + 128)], np.int8(W * 50), BIAS, np.float32(0.03)]


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("FusedConv", [IMAGE, FILTER, BIAS[:4], (2, 4, 3, 3)], {"activation": "Relu"}),
        ("FusedConv", [IMAGE, FILTER], {"activation": "Clip", "activation_params": [-1.0, 2.0]}),
        (
            "FusedConv",
            [IMAGE, FILTER],
            {"activation": "HardSigmoid", "activation_params": [0.1, 0.4], "pads": [1] * 4},
        ),
        ("FusedGemm", [(3, 16), W, BIAS], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        ("FusedGemm", [(3, 48), W], {"activation": "Tanh", "transB": 1, "alpha": 0.5}),
        (
            "FusedMatMul",
            [(5, 2, 3, 4), (6, 2, 3, 4)],
            {"transBatchA": 1, "transBatchB": 1, "transB": 1},
        ),
        ("QAttention", [*CODES, np.float32(0.02), [PADDED], np.uint8(120)], {"num_heads": 4}),
        ("QAttention", [*CODES, abs(BIAS) / 50], {"num_heads": 2, "unidirectional": 1}),
    ],
)
def test_products_with_more_joined_to_them(kind, inputs, attributes):
    agrees(kind, inputs, 1, **attributes)


def test_what_is_not_implemented_is_named():
    model, _ = fused("GroupQueryAttention", [*PROMPT, *[None] * 5, normal(1)], **GQA)
    with pytest.raises(accc.Error, match="'k_scale' is not supported"):
        Recognised(model)
