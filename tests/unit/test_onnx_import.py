"""What ONNX's own cases do not reach: functions, control flow, and onnxruntime's own ops."""

import numpy as np
import pytest
from networks import lstm
from onnx import parser
from support import assert_close

from accc.dialects import nn, program
from accc.dialects.interpreter import interpret
from accc.dialects.text import new_context
from accc.dialects.weights import attach_weights
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.simplify import SimplifyPass
from accc.tools.reference import reference

X = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32)
OPSETS = '["": 18, "local": 1, "com.microsoft": 1]'


def parse(body, functions=""):
    head = f"<ir_version: 9, opset_import: {OPSETS}> g (float[2,3,8] x) => (float y)"
    return parser.parse_model(f"{head} {{ {body} }} {functions}")


def function(text):
    return f'<domain: "local", opset_import: {OPSETS}> {text}\n'


def simplified(model):
    """The ops that are left, once the model is known to match onnxruntime."""
    (module, weights), ctx = import_onnx(model), new_context()
    attach_weights(ctx, weights)
    SimplifyPass().apply(ctx, module)
    module.verify()
    assert_close(interpret(module, weights, [X]), reference(model, {"x": X}, ["y"]), 1e-5)
    return [op for op in module.walk() if isinstance(op, nn.TensorOp)]


def test_functions_pass_attributes_and_omit_inputs():
    inner = "Leak <slope: float = 0.5> (a, top) => (b) {"
    inner += "c = LeakyRelu <alpha: float = @slope> (a) b = Clip(c, , top) }"
    outer = "Twice <s> (a) => (b) { c = local.Leak <slope: float = @s> (a) b = local.Leak(c) }"
    ops = simplified(
        parse("[call] y = local.Twice <s = 0.1> (x)", function(inner) + function(outer))
    )
    assert program.node_names(*ops) == ["call/c/c", "call/b/c"]


@pytest.mark.parametrize(
    "body",
    [
        # Only the branch that is taken has to be supported.
        """s = Size(x) n = Constant <value_int = 48> () c = Equal(s, n)
        y = If (c) <then_branch = a () => (t) { t = Relu(x) },
                    else_branch = b () => (e) { e = Unique(x) }>""",
        """n = Constant <value_int = 3> () go = Constant <value = bool {1}> ()
        last, y = Loop (n, go, x) <body = b (int64 i, bool c, float[2,3,8] s)
            => (bool d, t, u) { d = Identity(c) f = Cast <to = 1> (i)
            m = Mul(x, f) t = Add(s, m) u = Neg(t) }>""",
        """go = Constant <value = bool {1}> () two = Constant <value_int = 2> ()
        y = Loop (, go, x) <body = b (int64 i, bool c, float[2,3,8] s) => (bool d, t)
            { d = Less(i, two) t = Tanh(s) }>""",
        """z = Constant <value = float[2,8] {0,0,0,0,0,0,0,0,1,1,1,1,1,1,1,1}> ()
        last, y = Scan (z, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2,8] s, float[2,8] v) => (float[2,8] t, float[2,8] u)
            { t = Add(s, v) u = Abs(t) }>""",
        """parts = SplitToSequence <axis = 1, keepdims = 0> (x) i = Constant <value_int = -2> ()
        one = SequenceAt(parts, i) fewer = SequenceErase(parts)
        more = SequenceInsert(fewer, one, i)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (more)""",
        """on = Constant <value_ints = [0, 1, 1]> () at = NonZero(on)
        y = Gather <axis = 1> (x, at)""",
        """k = Constant <value_floats = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]> ()
        a = com.microsoft.BiasGelu(x, k) b = com.microsoft.FastGelu(a)
        c = com.microsoft.QuickGelu(b)
        d = com.microsoft.Gelu(c) e = com.microsoft.SkipLayerNormalization(d, x, k, k, k)
        f = SimplifiedLayerNormalization(e, k)
        y = com.microsoft.FusedMatMul <transB = 1, alpha = 0.5> (f, x)""",
        """w = Constant <value = int8[8,2] {1,2,3,4,5,6,7,8,9,-8,-7,-6,-5,-4,-3,-2}> ()
        s = Constant <value_floats = [0.1, 0.2]> () z = Constant <value = int8[2] {1, -2}> ()
        a = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, s) q, sx, zx = DynamicQuantizeLinear(x)
        b = com.microsoft.MatMulIntegerToFloat(q, w, sx, s, zx, z) y = Add(a, b)""",
    ],
    ids=["if", "loop", "while", "scan", "sequences", "nonzero", "extensions", "dynamic"],
)
def test_what_folds_matches_onnxruntime(body):
    assert simplified(parse(body))


_CENTRED = """last = Constant <value_ints = [-1]> () eps = Constant <value_float = 0.01> ()
    two = Constant <value_float = 2.0> () k = Constant <value = float[8] {1,2,3,4,5,6,7,8}> ()
    r = Relu(x) m = ReduceMean(r, last) d = Sub(r, m) """
_ROOT = " v = ReduceMean(p, last) e = Add(v, eps) s = Sqrt(e) "


@pytest.mark.parametrize(
    ("rest", "kinds"),
    [
        (f"p = Pow(d, two) {_ROOT} n = Div(d, s) g = Mul(n, k) y = Add(k, g)", ["layer_norm"]),
        (f"c = Sub(r, m) p = Mul(c, c) {_ROOT} i = Reciprocal(s) y = Mul(i, d)", ["layer_norm"]),
        (f"p = Mul(d, r) {_ROOT} y = Div(d, s)", None),
        (f"p = Mul(d, d) {_ROOT} y = Div(r, s)", None),
    ],
)
def test_layer_norms_are_recognised_and_nothing_else(rest, kinds):
    found = [op.kind for op in simplified(parse(_CENTRED + rest))]
    assert found == ["elementwise", *kinds] if kinds else "layer_norm" not in found


def test_a_weight_is_stored_once_however_often_it_is_turned():
    body = "w = Constant <value = float[2,8] {1,2,3,4,5,6,7,8,1,2,3,4,5,6,7,8}> () "
    body += "f = Flatten <axis = 2> (x) a = Gemm <transB = 1> (f, w) n = Neg(f) "
    module, weights = import_onnx(parse(body + "b = Gemm <transB = 1> (n, w) y = Sub(a, b)"))
    assert len(weights.used_by(module)) == 1


def test_ops_that_early_exporters_wrote():
    body = """s = Constant <value = int64[4] {1, 2, 6, 4}> () r = Reshape(x, s)
        a = ImageScaler <scale = 0.5, bias = [1.0, 2.0]> (r)
        b = Affine <alpha = 2.0, beta = 1.0> (a)
        c = Crop <border = [1, 0, 0, 1]> (b) y = Crop <border = [1, 2, 0, 0], scale = [3, 2]> (c)"""
    model = parse(body)
    model.opset_import[0].version = 9
    simplified(model)


def test_an_ordinary_lstm_stays_one_op():
    module, _ = import_onnx(lstm(steps=500, size=8, words=10))
    kinds = [op.kind for op in module.walk() if isinstance(op, nn.TensorOp)]
    assert kinds.count("lstm") == 2 and len(kinds) < 20


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("stride", [3, 4, 8])
def test_windows_that_leave_input_over_start_where_onnxruntime_does(mode, stride):
    steps = f'strides = [{stride}], auto_pad = "{mode}"'
    simplified(parse(f"w = Constant <value = float[1,3,1] {{1,2,3}}> () y = Conv <{steps}> (x, w)"))
    model = parse(f"y = AveragePool <kernel_shape = [1], {steps}> (x)")
    model.opset_import[0].version = 19
    simplified(model)
