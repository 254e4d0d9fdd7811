"""A multiple of the compiled batch runs in pieces only where samples are proved independent."""

import numpy as np
import onnx
import pytest
from models import conv, ints
from networks import Graph
from support import assert_close, command, expected_of, normal, session_of

import accc

QUICK = {"effort": 0}


def lstm_over_the_first_axis(g, x):
    steps = g.op("Unsqueeze", g.op("MatMul", x, g.parameter([4, 4])), ints(g, 1))
    return g.op("LSTM", steps, g.parameter([1, 12, 4]), g.parameter([1, 12, 3]), hidden_size=3)


def attention_over_tokens(g, x):
    return g.op("MatMul", g.op("Softmax", g.op("MatMul", x, g.op("Transpose", x))), x)


def dynamic_quantisation(g, x):
    g.op("DynamicQuantizeLinear", x, name="q")
    g.nodes[-1].output.extend(["scale", "zero"])
    return g.op("DequantizeLinear", "q", "scale", "zero")


def scaled_by_the_batch(g, x):
    count = g.op("Gather", g.op("Shape", x), g.constant(np.int64(0)))
    return g.op("Div", x, g.op("Cast", count, to=1))


MIXING = {
    "lstm": lstm_over_the_first_axis,
    "attention": attention_over_tokens,
    "dynamic": dynamic_quantisation,
    "count": scaled_by_the_batch,
    "softmax": lambda g, x: g.op("Softmax", x, axis=0),
    "mean": lambda g, x: g.op("Sub", x, g.op("ReduceMean", x, axes=[0])),
    "cumulative": lambda g, x: g.op("CumSum", x, g.constant(np.int64(0))),
    "reversed": lambda g, x: g.op("Slice", x, *(ints(g, n) for n in (-1, -(2**62), 0, -1))),
    "first": lambda g, x: g.op("Add", x, g.part(x, 0, 0, 1)),
    "joined": lambda g, x: g.op("Concat", x, g.op("Neg", x), axis=0),
}
INDEPENDENT = {
    "softmax": lambda g, x: g.op("Softmax", g.linear(x, "fc", 4, 5)),
    "norm": lambda g, x: g.layer_norm(x, "norm", 4),
    "transposed": lambda g, x: g.op(
        "Transpose", g.op("MatMul", g.parameter([3, 4]), g.op("Transpose", x))
    ),
    "image": lambda g, x: conv(g, g.op("Reshape", x, ints(g, -1, 1, 2, 2)), 1, 3, [2, 2]),
    "heads": lambda g, x: g.op(
        "Reshape", g.op("Softmax", g.op("Reshape", x, ints(g, -1, 2))), ints(g, -1, 4)
    ),
}


def model_of(body):
    g = Graph()
    return g.model(body(g, g.input("x", ["n", 4])))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", MIXING)
def test_mixed_samples_are_refused(kind, batch, tmp_path):
    model = model_of(MIXING[kind])
    session = session_of(model, tmp_path, "npu", QUICK, shapes={"x": [batch, 4]})
    inputs = {"x": normal(batch, 4)}
    assert_close(session.run(None, inputs), expected_of(model, inputs), 0.02)
    with pytest.raises(accc.Error, match="--shape"):
        session.run(None, {"x": normal(3 * batch, 4)})


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_samples_run_in_pieces(kind, batch, tmp_path):
    model, inputs = model_of(INDEPENDENT[kind]), {"x": normal(3 * batch, 4)}
    session = session_of(model, tmp_path, "npu", QUICK, shapes={"x": [batch, 4]})
    assert_close(session.run(None, inputs), expected_of(model, inputs))


@pytest.mark.parametrize("value", [[1, 2, 3, 4], [4, 3, 2, 1]], ids=["same", "other"])
def test_an_array_for_an_initializer_is_never_ignored(value, tmp_path):
    g = Graph()
    g.constant(np.float32([1, 2, 3, 4]), g.input("w", [4]))
    onnx.save(g.model(g.op("Mul", g.input("x", [1, 4]), "w")), tmp_path / "m.onnx")
    accc.compile(tmp_path / "m.onnx", tmp_path / "out", settings=QUICK)
    np.savez(tmp_path / "in.npz", x=normal(1, 4), w=np.float32(value))
    for words in (["run", "out"], ["check", "out", "--model", "m.onnx"]):
        done = command(*words, "--input", "in.npz", cwd=tmp_path)
        refused = value != [1, 2, 3, 4]
        assert (done.returncode, "initializer" in done.stderr) == (2 * refused, refused)
