"""Integer and 8-bit float products on tensor cores. Integer sums are exact."""

import numpy as np
import pytest
from cuda_support import choose, lowered
from layers import Conv
from networks import Graph
from support import expected_of, session_of

import accc
from accc.backends.cuda.saturation import before_saturation
from accc.dialects.nn.expression import call, clamp, select, trace

LAYERS = {
    "same": Conv(48, 72, 13, 3, pad=1, batch=3),
    "pointwise": Conv(272, 192, 11, 1, batch=2),
    "strided": Conv(32, 64, 18, 3, stride=2, pad=1),
    "dilated": Conv(32, 32, 14, 3, dilation=5, pad=5),
    "wide_padding": Conv(16, 16, 5, 3, pad=4),
    "grouped": Conv(96, 80, 9, 5, groups=2, pad=2),
    "stem": Conv(3, 64, 37, 7, stride=2, pad=3, batch=2),
    "odd": Conv(43, 33, 7, 3, pad=1),
    "deep": Conv(1024, 64, 3, 3, pad=1),
    "many_tiles": Conv(16, 64, 50, 3, pad=1, batch=30),
}
DEPTHWISE = [
    Conv(48, 48, 14, 3, groups=48, pad=1, batch=30),
    Conv(24, 24, 13, 5, stride=2, groups=24, pad=2, batch=40),
    Conv(32, 32, 12, 4, dilation=2, groups=32, pad=3, batch=30),
]
# The input's format and zero point, and the weights' format.
KINDS = [("int8", -128, "int8"), ("uint8", 37, "int8"), ("uint8", 0, "uint8"), ("int8", 5, "uint8")]


def random_bytes(shape, format, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(format)


def convolution(conv, kind, requantised=False):
    """The model, and an input."""
    g, (format, zero, weight_format) = Graph(), kind
    x = random_bytes((conv.batch, conv.channels, conv.size, conv.size), format)
    w = g.constant(random_bytes(conv.weights().shape, weight_format, 1))
    given, zero = g.input("x", x.shape, format), g.constant(np.array(zero, format))
    geometry = {"strides": [conv.stride] * 2, "dilations": [conv.dilation] * 2}
    geometry |= {"pads": [conv.pad] * 4, "group": conv.groups}
    if not requantised:
        return g.model(g.op("ConvInteger", given, w, zero, **geometry)), {"x": x}
    centre = g.constant(np.array(128 * (weight_format == "uint8"), weight_format))
    step = g.number(150 * conv.weights()[0].size ** 0.5)
    operands = given, g.number(1), zero, w, g.number(1), centre, step, zero
    return g.model(g.op("QLinearConv", *operands, **geometry)), {"x": x}


def exact(conv, kind, x):
    """onnxruntime lacks some signs, and saturates pairs of products on some processors."""
    w = random_bytes(conv.weights().shape, kind[2], 1).astype(np.int64)
    padded = np.pad(x.astype(np.int64) - kind[1], [(0, 0)] * 2 + [(conv.pad, conv.pad)] * 2)
    reach = (conv.kernel - 1) * conv.dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, (reach, reach), (2, 3))
    windows = windows[:, :, :: conv.stride, :: conv.stride, :: conv.dilation, :: conv.dilation]
    pairs = zip(np.split(windows, conv.groups, 1), np.split(w, conv.groups), strict=True)
    return np.concatenate([np.einsum("ncpqrs,kcrs->nkpq", *x, optimize=True) for x in pairs], 1)


@pytest.mark.parametrize(
    ("conv", "kind", "arch", "unit"),
    [
        (Conv(16, 8, 4, 3, pad=1), KINDS[0], "sm_90a", "wgmma_int8"),
        (Conv(3, 8, 7, 5, stride=2, pad=3), KINDS[1], "sm_90a", "wgmma_int8"),
        (Conv(32, 8, 4, 2, dilation=2, groups=2, pad=3), KINDS[3], "sm_80", "mma_int8"),
    ],
)
def test_padding_with_the_zero_point_is_exact_on_tensor_cores(conv, kind, arch, unit, tmp_path):
    model, inputs = convolution(conv, kind)
    layers, run = lowered(model, tmp_path / "out", {"arch": arch})
    np.testing.assert_array_equal(run(inputs)[0], exact(conv, kind, inputs["x"]))
    assert sum(unit in x["reason"] for x in layers) == 1


@pytest.mark.parametrize(
    ("expression", "steps"),
    [
        (lambda x: clamp(call("round", x * 3), -128, 127), 2),
        (lambda x: clamp(call("round", x), 0, 127), 2),
        (lambda x: clamp(call("round", x) + 7, -128, 100), 5),
        (lambda x: clamp(x, -128, 127), None),  # a cast truncates
        (lambda x: clamp(call("round", x) + 0.5, -128, 127), None),
        (lambda x: clamp(call("round", x), -200, 127), None),
    ],
)
def test_only_a_true_rounding_becomes_the_saturating_instruction(expression, steps):
    body = trace(expression, ["float32"], "int8")
    short = before_saturation(body)
    assert (short and len(short.steps)) == steps
    x = np.arange(-600, 600, dtype=np.float32) / 4
    assert short is None or (np.rint(short(x)).clip(-128, 127) == body(x)).all()


def test_a_padded_result_is_saturated_too():
    def padded(x, kept):
        return select(kept, clamp(call("round", x), -128, 127).to("int8"), 0)

    short = before_saturation(trace(padded, ["float32", "bool"], "int8"))
    assert short(np.float32([300.5, 7]), np.array([True, False])).tolist() == [300.5, 0]


def depthwise(conv, kind, folder):
    """Compiled with its channels last, as in a network. Gives an input, and the kernels' text."""
    g, w = Graph(), random_bytes(conv.weights().shape, kind[2], 1)
    x = random_bytes((conv.batch, conv.size, conv.size, conv.channels), kind[0])
    image = g.op("Transpose", g.input("x", x.shape, kind[0]), perm=[0, 3, 1, 2])
    operands = image, g.constant(w), g.constant(np.array(kind[1], kind[0]))
    geometry = {"strides": [conv.stride] * 2, "dilations": [conv.dilation] * 2}
    y = g.op("ConvInteger", *operands, pads=[conv.pad] * 4, group=conv.groups, **geometry)
    accc.compile(g.model(g.op("Transpose", y, perm=[0, 2, 3, 1])), folder, "cuda")
    return x, "".join(path.read_text() for path in folder.glob("kernels/*.cu"))


@pytest.mark.slow
@pytest.mark.parametrize(("conv", "kind"), list(zip(DEPTHWISE, KINDS[1:], strict=True)))
def test_a_depthwise_layer_multiplies_a_row_of_bytes_at_once(conv, kind, tmp_path):
    assert f"dot_bytes<{conv.kernel}>" in depthwise(conv, kind, tmp_path)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("conv", DEPTHWISE)
def test_depthwise_sums_are_exact(conv, kind, tmp_path):
    x, _ = depthwise(conv, kind, tmp_path)
    (y,) = accc.runtime.load(tmp_path).run(None, {"x": x})
    np.testing.assert_array_equal(np.moveaxis(y, 3, 1), exact(conv, kind, np.moveaxis(x, 3, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(len(KINDS)))
@pytest.mark.parametrize("name", LAYERS)
def test_integer_sums_are_exact(name, seed, tmp_path, monkeypatch):
    choose(monkeypatch, seed)
    model, inputs = convolution(LAYERS[name], KINDS[seed])
    session = session_of(model, tmp_path, "cuda", {"arch": "sm_80" if seed == 3 else "sm_90a"})
    (y,) = session.run(None, inputs)
    np.testing.assert_array_equal(y, exact(LAYERS[name], KINDS[seed], inputs["x"]))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize("name", LAYERS)
def test_requantised_results_are_within_a_step(name, seed, tmp_path, monkeypatch):
    choose(monkeypatch, seed)
    model, inputs = convolution(LAYERS[name], KINDS[seed], requantised=True)
    (y,) = session_of(model, tmp_path, "cuda").run(None, inputs)
    wrong = y.astype(int) - expected_of(model, inputs)[0]
    assert np.abs(wrong).max() <= 1 and (wrong != 0).mean() < 0.01 and len(np.unique(y)) > 20


def test_a_persistent_producer_prefetches_the_residual(tmp_path):
    model = Conv(64, 256, 28, 1, batch=64).model("int8", channels_last=True, epilogue=True)
    (layer,) = accc.compile(model, tmp_path, "cuda").report["layers"]
    assert "persistent" in layer["nest"] and "prefetch" in layer["nest"]
