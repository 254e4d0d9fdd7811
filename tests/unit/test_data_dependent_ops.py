"""Branches, slices and selections that depend on the data; transforms; noise; fixed inputs."""

import numpy as np
import onnx
import pytest
from support import assert_close, expected_of, normal
from transformer_graphs import fused

import accc
from accc.dialects.nn.evaluation import Evaluator, input_specs
from accc.frontend.binding import Binding
from accc.frontend.onnx.importer import import_onnx

X = normal(4, 6)


def parse(body, inputs="float[4,6] x", outputs="y"):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )


def run(model, feed, **options):
    module, weights = import_onnx(model, **options)
    return Evaluator(module, weights).outputs([feed[x.name] for x in input_specs(module)])


def agrees(model, tolerance=1e-5, **feed):
    assert_close(run(model, feed), expected_of(model, feed), tolerance)


def ints(**values):
    return " ".join(f"{name} = Constant <value_ints = {x}> ()" for name, x in values.items())


BRANCHES = parse(
    """y = If (c) <then_branch = a () => (t) { t = Gather(x, i) },
                   else_branch = b () => (e) { e = ReduceMax <keepdims = 0> (x, zero) }>"""
    + ints(zero=[0]),
    "float[4,6] x, bool c, int64 i",
)


@pytest.mark.parametrize(("taken", "index"), [(True, 2), (False, 2), (False, 99)])
def test_a_branch_on_data_checks_indices_only_if_it_is_taken(taken, index):
    agrees(BRANCHES, x=X, c=np.array(taken), i=np.array(index))


def test_a_taken_branch_refuses_its_bad_index():
    with pytest.raises(accc.Error, match="index"):
        run(BRANCHES, {"x": X, "c": np.array(True), "i": np.array(99)})


def test_branches_of_two_shapes_need_their_input_fixed():
    model = parse(
        """y = If (c) <then_branch = a () => (t) { t = Relu(x) },
                       else_branch = b () => (e) { e = Transpose(x) }>""",
        "float[4,6] x, bool c",
    )
    with pytest.raises(accc.Error, match="--fix c=VALUE"):
        import_onnx(model)
    (y,) = run(model, {"x": X}, binding=Binding(fixed={"c": 0}))
    assert np.array_equal(y, X.T)


@pytest.mark.parametrize(
    ("value", "message"),
    [(0.5, "cannot hold"), ("yes", "takes numbers"), ([1, 0], "does not suit")],
)
def test_a_fixed_value_must_suit_its_input(value, message):
    with pytest.raises(accc.Error, match=message):
        import_onnx(BRANCHES, binding=Binding(fixed={"c": value}))


WINDOW = parse(
    ints(one=[1], three=[3], axes=[0, 1])
    + """end = Add(three, at) starts = Concat <axis = 0> (one, at)
    ends = Concat <axis = 0> (three, end) y = Slice(x, starts, ends, axes)""",
    "float[4,6] x, int64[1] at",
)


@pytest.mark.parametrize("at", [0, 3, -4, -6])
def test_a_slice_of_one_size_at_a_position(at):
    agrees(WINDOW, x=X, at=np.array([at]))


@pytest.mark.parametrize("at", [4, -3, -7])
def test_a_slice_that_would_be_cut_short_is_an_error(at):
    with pytest.raises(accc.Error, match="index"):
        run(WINDOW, {"x": X, "at": np.array([at])})


SELECT = """zero = Constant <value_float = 0.0> () m = Greater(x, zero) nz = NonZero(m)
    at = Transpose(nz) v = GatherND(x, at) """ + ints(flat=[-1], first=[0], second=[1], six=[6])
ROWS = """column = Gather <axis = 1> (x, first) kept = Greater(column, zero)
    line = Reshape(kept, flat) nz2 = NonZero(line) rows = Transpose(nz2) r = GatherND(x, rows) """
SELECTIONS = {
    "elements": "u = Log(v) y = ScatterND(x, at, u)",
    "as TorchScript": """u = Sqrt(v) again = NonZero(m) to = Transpose(again) s = Shape(to)
        n = Gather(s, first) line = Reshape(u, flat) w = Slice(line, first, n, first)
        y = ScatterND(x, to, w)""",
    "rows, as torch.export": ROWS
    + """u = Softmax(r) flags = Cast <to = 7> (line) n = ReduceSum(flags)
        size = Concat <axis = 0> (n, six) w = Expand(u, size) all = Reshape(w, flat)
        wide = Expand(kept, six) nz3 = NonZero(wide) to = Transpose(nz3)
        y = ScatterND(x, to, all)""",
    "into other places": """where = Gather <axis = 1> (at, first)
        table = ReduceMin <keepdims = 0> (x, second)
        y = ScatterND <reduction = "add"> (table, where, v)""",
    "a sum": "u = Log(v) y = ReduceSum(u)",
    "a softmax among them": "u = Softmax(v) y = ScatterND(x, at, u)",
    "indices that only they keep in range": """i = Cast <to = 7> (v) far = Mul(i, i)
        lo = Min(i, first) bad = Mul(lo, six) j = Mul(bad, six) table = Reshape(x, flat)
        u = Gather(table, j) y = ScatterND(x, at, u)""",
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_what_a_mask_selects(name):
    model = parse(SELECT + SELECTIONS[name])
    for x in (X, abs(X), X - 1):
        agrees(model, x=x)


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(v)",
        "u = ReduceMean(v) y = Add(x, u)",
        "u = Slice(v, first, second) y = Add(x, u)",
        "n = Size(v) step = Constant <value_int = 1> () r = Range(step, n, step) y = ReduceSum(r)",
    ],
)
def test_a_selection_that_decides_a_shape_is_refused(body):
    with pytest.raises(accc.Error, match=r"'nz' \(NonZero\).*data-dependent shape"):
        import_onnx(parse(SELECT + body))


def transformed(kind, inputs, **attributes):
    model, feed = fused(kind, inputs, domain="", opset=20, **attributes)
    (y,) = run(model, feed)
    x = feed["x0"].astype(np.float64)
    return x[..., 0] + 1j * x[..., 1:].sum(-1), y[..., 0] + 1j * y[..., 1:].sum(-1)


@pytest.mark.parametrize(("samples", "n"), [(10, 10), (10, 7), (7, 12), (1500, 1536), (9, 1031)])
@pytest.mark.parametrize(
    ("function", "parts", "flags"),
    [
        (np.fft.fft, 2, {}),
        (np.fft.ifft, 2, {"inverse": 1}),
        (lambda x, *rest: np.fft.rfft(x.real, *rest), 1, {"onesided": 1}),
        (np.fft.irfft, 2, {"inverse": 1, "onesided": 1}),
    ],
)
def test_fourier_transforms(samples, n, function, parts, flags):
    x, y = transformed("DFT", [(2, samples, 3, parts), np.array(n), np.array(1)], **flags)
    expected = function(x, n, 1)
    assert np.allclose(y, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(("parts", "window"), [(1, np.hanning(12).astype("f")), (2, (12,))])
def test_short_time_transforms(parts, window):
    model, feed = fused(
        "STFT", [(2, 50, parts), np.array(5), window], domain="", onesided=2 - parts
    )
    x = feed["x0"][..., 0] + 1j * feed["x0"][..., 1:].sum(-1)
    frames = np.lib.stride_tricks.sliding_window_view(x, 12, 1)[:, ::5] * feed.get("x2", window)
    expected = np.fft.fft(frames)[..., : 7 if parts == 1 else 12]
    assert np.allclose(run(model, feed)[0] @ [1, 1j], expected, atol=1e-5)


def test_noise_has_its_distribution_and_follows_its_seed():
    model = parse(
        """a = RandomNormalLike <mean = 3.0, scale = 2.0, seed = 1.0> (x)
        b = RandomNormalLike <mean = 3.0, scale = 2.0, seed = 1.0> (x)
        c = RandomUniform <shape = [200, 200], low = -1.0, high = 3.0> ()
        d = RandomUniform <shape = [200, 200], low = -1.0, high = 3.0> () e = Bernoulli(x)""",
        "float[200,200] x",
        "a, b, c, d, e",
    )
    agrees(model, x=(x := np.full((200, 200), 0.2, np.float32)))
    a, b, c, d, e = (y.ravel() for y in run(model, {"x": x}))
    assert np.array_equal(a, b) and -1 < c.min() < c.max() < 3
    moments = [a.mean(), a.std(), (abs(a - 3) < 2).mean(), c.mean(), c.var(), e.mean()]
    assert np.allclose(moments, [3, 2, 0.683, 1, 4 / 3, 0.2], atol=0.03)
    pairs = [(c, d), (c[1:], c[:-1]), (a[200:], a[:-200])]
    assert max(abs(np.corrcoef(*pair)[0, 1]) for pair in pairs) < 0.02


def test_noise_in_a_loop_is_refused():
    body = """n = Constant <value = int64 {2}> ()
        y = Loop <body = round (int64 i, bool go, float[3] a) => (bool on, float[3] b) {
            on = Identity(go) r = RandomNormalLike(a) b = Add(a, r) }> (n, , x)"""
    with pytest.raises(accc.Error, match="the same numbers in each round"):
        run(parse(body, "float[3] x", "y"), {"x": np.zeros(3, np.float32)})


def test_a_refusal_stays_short():
    names = [f"layer_{i}" for i in range(300)]
    body = " ".join(f"r{x} = Relu(x) {x} = Unknown{i % 40}(r{x})" for i, x in enumerate(names))
    with pytest.raises(accc.Error, match="and 20 more ops") as caught:
        import_onnx(parse(body, outputs=", ".join(names)))
    assert len(str(caught.value)) < 2000
