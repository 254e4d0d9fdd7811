"""Flexible matching finds what it should, and never changes what the program computes."""

import numpy as np
import pytest
from models import SMALL, conv, ints
from networks import Graph

from accc.dialects import nn, program
from accc.dialects.accel.calls import CallOp
from accc.dialects.interpreter import interpret
from accc.dialects.nn.evaluation import input_specs
from accc.dialects.text import new_context
from accc.dialects.weights import attach_weights
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.simplify import SimplifyPass
from accc.passes.offload.match import MatchPass
from accc.runtime.data import random_inputs
from accc.runtime.deviation import relative_error
from accc.scheduling import extraction
from accc.targets import load_target


def matched(model, target, **settings):
    """The calls, and the products that are left to the host."""
    module, weights = import_onnx(model, None, None)
    attach_weights(ctx := new_context(), weights)
    SimplifyPass().apply(ctx, module)
    inputs = list(random_inputs(input_specs(module)).values())
    expected = interpret(module, weights, inputs)
    module.attributes[program.TARGET] = program.to_attribute(
        load_target(target, settings).describe()
    )
    program.extend_note(module, program.CALIBRATION, wrong_calls={})
    MatchPass().apply(ctx, module)
    module.verify()
    assert max(map(relative_error, interpret(module, weights, inputs), expected)) < 1e-5
    ops = [op for op in program.main_block(module).ops if isinstance(op, nn.TensorOp)]
    calls = [op for op in ops if isinstance(op, CallOp)]
    return calls, sum(op.macs for op in ops if not isinstance(op, CallOp))


def names(calls):
    return [call.operation.data for call in calls]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["vta", "flexasr,hlscnn"])
@pytest.mark.parametrize("name", SMALL)
def test_rewrites_keep_the_meaning(name, target):
    matched(SMALL[name](), target)


SPELLINGS = {
    "gemm": lambda g, x: g.op("Gemm", x, g.parameter([10, 20]), g.parameter([10]), transB=1),
    "bias_first": lambda g, x: g.op(
        "Add", g.parameter([10]), g.op("MatMul", x, g.parameter([20, 10]))
    ),
    "batched": lambda g, x: g.linear(g.op("Reshape", x, ints(g, 2, 3, 20)), "fc", 20, 10),
    "on_the_left": lambda g, x: g.op(
        "Add", g.op("MatMul", g.parameter([10, 6]), x), g.parameter([10, 1])
    ),
    "pointwise": lambda g, x: conv(g, g.op("Reshape", x, ints(g, 6, 20, 1, 1)), 20, 10, [1, 1]),
    "summed": lambda g, x: g.op(
        "ReduceSum",
        g.op("Mul", g.op("Unsqueeze", x, ints(g, 1)), g.parameter([10, 20])),
        ints(g, 2),
        keepdims=0,
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_linear_layer_is_one_call_however_it_is_spelled(spelling):
    g = Graph()
    model = g.model(g.op("Relu", SPELLINGS[spelling](g, g.input("x", [6, 20]))))
    (call,), left = matched(model, "vta")
    assert (call.plain_options, left) == ({"relu": True}, 0)
    assert matched(model, "vta", matching="exact")[0] == []


def test_exact_matching_takes_what_fits_as_it_is():
    g = Graph()
    model = g.model(g.linear(g.linear(g.input("x", [2, 16]), "a", 16, 64), "b", 64, 16))
    assert len(matched(model, "vta", matching="exact")[0]) == 2
    assert len(matched(model, "flexasr", matching="exact")[0]) == 1


def test_a_long_sum_is_cut_and_rectified_last():
    g = Graph()
    calls, left = matched(
        g.model(g.op("Relu", g.linear(g.input("x", [2, 7000]), "fc", 7000, 3))), "flexasr"
    )
    assert ([call.plain_options["relu"] for call in calls], left) == ([False] * 3, 0)
    assert sum(call.macs for call in calls) == 2 * 7000 * 3


@pytest.mark.parametrize("target", ["flexasr,hlscnn", "hlscnn,vta", "vta,hlscnn"])
def test_a_convolution_goes_where_it_is_native(target):
    g = Graph()
    y = conv(g, conv(g, g.input("x", [1, 4, 9]), 4, 8, [3], dilations=[2]), 8, 8, [1], group=2)
    calls, left = matched(g.model(g.linear(g.op("Flatten", y), "fc", 40, 5)), target)
    assert (names(calls), left) == (["conv2d"] * 3 + ["linear"], 0)


@pytest.mark.parametrize(
    ("kind", "attributes", "exact"),
    [
        ("MaxPool", {"kernel_shape": [2, 1], "strides": [2, 1]}, 1),
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}, 0),
        ("AveragePool", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0]}, 0),
        ("GlobalAveragePool", {}, 0),
    ],
)
def test_pooling_becomes_steps_over_rows(kind, attributes, exact):
    g = Graph()
    model = g.model(g.op(kind, g.input("x", [2, 3, 6, 16]), **attributes))
    assert names(matched(model, "flexasr")[0]) == ["pool_rows"]
    assert len(matched(model, "flexasr", matching="exact")[0]) == exact


def test_a_maximum_whose_index_is_wanted_stays_exact():
    g = Graph()
    g.op("MaxPool", g.input("x", [1, 2, 4, 16]), name="y", kernel_shape=[2, 2])
    g.nodes[-1].output.append("where")
    assert matched(g.model("y", "where"), "flexasr")[0] == []


def test_attention_needs_one_matrix_for_keys_and_values():
    for same in (True, False):
        g = Graph()
        q, memory, other = (g.input(name, [n, 16]) for name, n in (("q", 2), ("m", 16), ("v", 16)))
        scores = g.op("Div", g.op("MatMul", q, g.op("Transpose", memory)), g.number(4))
        y = g.op("MatMul", g.op("Softmax", scores), memory if same else other)
        assert names(matched(g.model(y), "flexasr")[0]) == (
            ["attention"] if same else ["linear"] * 2
        )


def unrolled(style, steps=4, size=8, width=5, batch=2, feedback=False):
    """As PyTorch's LSTMCell exports, with gates i, f, g, o; or with one product, as Keras's."""
    g = Graph()
    xs = g.input("x", [steps, batch, width])
    h = c = g.constant(np.zeros((batch, size), np.float32))
    if style != "zeros":
        h, c = g.input("h", [batch, size]), g.input("c", [batch, size])
    w, r, both = (g.parameter([4 * size, n]) for n in (width, size, width + size))
    bias, states = g.parameter([4 * size]), []
    for step in range(steps):
        x = g.op("Gather", xs, g.constant(np.int64(step)))
        if feedback and step:
            x = g.op("Neg", g.part(h, 1, 0, width))
        if style == "joined":
            sums = g.op("Gemm", g.op("Concat", x, h, axis=1), both, bias, transB=1)
        else:
            sums = g.op("Add", g.op("Gemm", h, r, transB=1), g.op("Gemm", x, w, bias, transB=1))
        i, f, candidate, o = (g.part(sums, 1, n * size, (n + 1) * size) for n in range(4))
        fresh = g.op("Mul", g.op("Tanh", candidate), g.op("Sigmoid", i))
        c = g.op("Add", g.op("Mul", g.op("Sigmoid", f), c), fresh)
        states.append(h := g.op("Mul", g.op("Sigmoid", o), g.op("Tanh", c)))
    return g.model(g.op("Concat", *states, axis=0), c)


@pytest.mark.parametrize("style", ["zeros", "state", "joined"])
def test_an_unrolled_lstm_is_rolled_up(style):
    calls, left = matched(unrolled(style), "flexasr")
    assert (names(calls), left) == (["lstm"], 0)
    assert "lstm" not in names(matched(unrolled(style), "flexasr", matching="exact")[0])


def test_an_lstm_that_feeds_itself_stays_unrolled():
    calls, left = matched(unrolled("state", feedback=True), "flexasr")
    assert (set(names(calls)), left) == ({"linear"}, 0)


@pytest.mark.parametrize("outputs", [["y"], ["y", "last_h", "last_c"]])
def test_the_lstm_op_is_one_call_or_a_product_for_each_step(outputs):
    g = Graph()
    parameters = g.parameter([1, 24, 5]), g.parameter([1, 24, 6]), g.parameter([1, 48])
    g.op("LSTM", g.input("x", [3, 2, 5]), *parameters, name="y", hidden_size=6)
    g.nodes[-1].output.extend(outputs[1:])
    assert names(matched(g.model(*outputs), "flexasr")[0]) == ["lstm"]
    calls, left = matched(g.model(*outputs), "vta")
    assert (len(calls) >= 3, left) == (True, 0)


def test_extraction_pays_once_for_a_shared_node():
    """As trees, 0 costs 2 * 6 through the shared class 3, and 10 without it."""
    edges = [(0, (1, 2), 0), (1, (), 5), (2, (), 5), (1, (3,), 0), (2, (3,), 0), (3, (), 6)]
    nodes = [extraction.Node(*edge) for edge in edges]
    solution = extraction.solve(nodes, [0], {0: 0, 1: 1, 2: 2}, 5)
    assert (solution.cost, solution.lower_bound, set(solution.choice.values())) == (
        6,
        6,
        {0, 3, 4, 5},
    )


def test_extraction_never_picks_a_cycle():
    nodes = [extraction.Node(*edge) for edge in [(0, (), 9), (0, (1,), 1), (1, (0,), 1)]]
    assert extraction.solve(nodes, [0], {0: 0}, 5).choice == {0: 0}
