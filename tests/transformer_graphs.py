"""Attention as exporters spell it, built with onnx.helper."""

import numpy as np
import onnx
from networks import Graph

from accc.dialects import nn, program
from accc.dialects.nn.evaluation import Evaluator, input_specs
from accc.dialects.text import new_context
from accc.dialects.weights import attach_weights
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.attention.recognise import RecogniseAttentionPass
from accc.passes.nn.simplify import SimplifyPass

_ORT = "com.microsoft"
LOWEST = float(np.finfo(np.float32).min)


def ints(g, *values):
    return g.constant(np.array(values, np.int64))


def counting(g, count, axis):
    """0, 1, 2... as a column, or as a row."""
    line = g.op("Range", *(g.constant(np.int64(x)) for x in (0, count, 1)))
    return g.op("Unsqueeze", line, ints(g, 1 - axis))


def heads(g, name, tokens, count=4, width=8, dtype="float32", batch=2):
    x = g.input(name, [batch, tokens, count * width], dtype)
    return g.op("Transpose", g.op("Reshape", x, ints(g, 0, 0, count, width)), perm=[0, 2, 1, 3])


def repeated(g, x, times):
    copies = g.op("Expand", g.op("Unsqueeze", x, ints(g, 2)), ints(g, 1, 1, times, 1, 1))
    shape = g.op("Mul", g.op("Shape", x), ints(g, 1, times, 1, 1))
    return g.op("Reshape", copies, shape)


def guarded(g, shares, dtype="float32"):
    return g.op("Where", g.op("IsNaN", shares), g.constant(np.zeros((), dtype)), shares)


def attention(on_scores, rows=6, columns=6, on_shares=None, groups=4, opset=17, **sizes):
    """`on_scores(g, scores)` and `on_shares(g, shares)` stand on either side of the softmax."""
    g = Graph()
    q = heads(g, "q", rows, **sizes)
    k, v = (repeated(g, heads(g, x, columns, groups, **sizes), 4 // groups) for x in "kv")
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    shares = g.op("Softmax", on_scores(g, scores))
    return g.model(g.op("MatMul", on_shares(g, shares) if on_shares else shares, v), opset=opset)


def fused(kind, inputs, outputs=1, domain=_ORT, opset=17, **attributes):
    """One node. A tuple is the shape of a float input, and an array is a constant.

    An array in a list is an input's value. Also gives the values of the inputs.
    """
    g, names, feed = Graph(), [], {}
    for i, x in enumerate(inputs):
        if isinstance(x, tuple | list):
            value = x[0] if isinstance(x, list) else g.random.standard_normal(x, np.float32)
            feed[g.input(f"x{i}", value.shape, value.dtype.name)] = value
        names.append("" if x is None else f"x{i}" if f"x{i}" in feed else g.constant(x))
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    g.nodes.append(onnx.helper.make_node(kind, names, results, domain=domain, **attributes))
    model = g.model(opset=opset) if not domain else Graph().model(opset=opset)
    model.graph.CopyFrom(onnx.helper.make_graph(g.nodes, "graph", g.inputs, [], g.initializers))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name)
    if domain:
        model.opset_import.add(domain=domain, version=1)
    return model, feed


class Recognised:
    """A model after `nn-recognise-attention`."""

    def __init__(self, model):
        self.module, self.weights = import_onnx(model)
        attach_weights(context := new_context(), self.weights)
        for each in (SimplifyPass(), RecogniseAttentionPass()):
            each.apply(context, self.module)
        self.module.verify()
        self.ops = list(program.main_block(self.module).ops)
        self.found = [op for op in self.ops if isinstance(op, nn.AttentionOp)]

    def run(self, feed):
        inputs = [feed[spec.name] for spec in input_specs(self.module)]
        return Evaluator(self.module, self.weights).outputs(inputs)


def decoder(grouped=False, window=None, width=16, layers=2, vocabulary=50):
    """With a growing past. Positions and the mask come from its length, as in `transformers`.

    A `grouped` one is as onnxruntime's model builder writes it.
    """
    g, hidden = Graph(), 4 * width
    ids = g.input("input_ids", ["batch", "tokens"], "int64")
    mask = g.input("attention_mask", ["batch", "total"], "int64")
    names = [[f"{i}.key", f"{i}.value"] for i in range(layers)]
    pasts = [
        [g.input(f"past_key_values.{x}", ["batch", 2, "past", width]) for x in y] for y in names
    ]
    zero, one = (g.constant(np.int64(n)) for n in (0, 1))
    past = g.op("Gather", g.op("Shape", pasts[0][0]), g.constant(np.int64(2)))
    total = g.op("Add", past, g.op("Gather", g.op("Shape", ids), one))
    places, table = g.op("Range", past, total, one), g.parameter([vocabulary, hidden])
    x = g.op("Add", g.op("Gather", table, ids), g.op("Gather", g.parameter([600, hidden]), places))
    ahead = g.op("Sub", g.op("Range", zero, total, one), g.op("Unsqueeze", places, ints(g, 1)))
    seen = g.op("LessOrEqual", ahead, zero)
    seen = g.op("And", seen, g.op("Greater", ahead, ints(g, -window))) if window else seen
    seen = g.op("And", seen, g.op("Cast", g.op("Unsqueeze", mask, ints(g, 1, 2)), to=9))
    bias = g.op("Where", seen, g.number(0), g.number(LOWEST))
    last = g.op("Sub", g.op("ReduceSum", mask, ints(g, 1), keepdims=0), one)
    lengths = [g.op("Cast", each, to=6) for each in (last, total)]

    def by_head(y):
        return g.op("Transpose", g.op("Reshape", y, ints(g, 0, 0, -1, width)), perm=[0, 2, 1, 3])

    for old, own in zip(pasts, names, strict=True):
        presents = [f"present.{name}" for name in own]
        q, *new = (g.op("MatMul", x, g.parameter([hidden, n * width])) for n in (4, 2, 2))
        if grouped:
            y, sizes = f"attended.{own[0]}", {"num_heads": 4, "kv_num_heads": 2}
            inputs, kind = [q, *new, *old, *lengths], "GroupQueryAttention"
            g.nodes.append(
                onnx.helper.make_node(kind, inputs, [y, *presents], domain=_ORT, **sizes)
            )
        else:
            k, v = (
                repeated(g, g.op("Concat", before, by_head(added), name=name, axis=2), 2)
                for before, added, name in zip(old, new, presents, strict=True)
            )
            scores = g.op("MatMul", by_head(q), g.op("Transpose", k, perm=[0, 1, 3, 2]))
            y = g.op("MatMul", guarded(g, g.op("Softmax", g.op("Add", scores, bias))), v)
            y = g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), ints(g, 0, 0, -1))
        x = g.op("Tanh", g.op("Add", x, g.op("MatMul", y, g.parameter([hidden, hidden]))))
    logits = g.op("MatMul", x, g.op("Transpose", table), name="logits")
    outputs = [
        onnx.ValueInfoProto(name=x) for x in (logits, *(f"present.{x}" for y in names for x in y))
    ]
    graph = onnx.helper.make_graph(g.nodes, "decoder", g.inputs, outputs, g.initializers)
    opsets = [onnx.helper.make_opsetid(*x) for x in (("", 17), (_ORT, 1))]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)
