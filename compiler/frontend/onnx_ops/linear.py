"""Matrix products and reductions."""

from collections.abc import Sequence
from math import prod

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.frontend.onnx_ops.node import Node, axis_of, imports
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, working_format

_REDUCTIONS = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}


@imports("MatMul")
def _matmul(b: NnBuilder, node: Node) -> Value:
    return b.matmul(node[0], node[1])


@imports("Gemm")
def _gemm(b: NnBuilder, node: Node) -> Value:
    def matrix(position: int, attribute: str) -> Value:
        return b.transpose(node[position], (1, 0) if node.attribute(attribute, 0) else (0, 1))

    def scaled(x: Value, factor: float) -> Value:
        if format(x) not in FLOATS and factor != int(factor):
            raise Error(f"integers cannot be scaled by {factor}")
        return x if factor == 1 else b.apply("mul", x, factor)

    y = scaled(b.matmul(matrix(0, "transA"), matrix(1, "transB")), node.attribute("alpha", 1.0))
    beta, bias = node.attribute("beta", 1.0), node.optional(2)
    return y if bias is None or beta == 0 else b.apply("add", y, scaled(bias, beta))


def mean(b: NnBuilder, x: Value, axes: Sequence[int]) -> Value:
    total = b.reduce("add", x, axes, working_format(format(x)))
    return b.cast(b.apply("div", total, prod(shape(x)[axis] for axis in axes)), format(x))


@imports("ReduceMean", *_REDUCTIONS)
def _reduce(b: NnBuilder, node: Node) -> Value:
    x, rank = node[0], len(shape(node[0]))
    keep, nothing = node.attribute("keepdims", 1), node.attribute("noop_with_empty_axes", 0)
    given = node.integers("axes", 1)
    if not given and nothing:
        return x
    axes = sorted({axis_of(axis, rank) for axis in given or range(rank)})
    if node.op_type == "ReduceMean":
        y = mean(b, x, axes)
    else:
        y = b.reduce(_REDUCTIONS[node.op_type], x, axes)
    return y if keep else b.reshape(y, [n for axis, n in enumerate(shape(x)) if axis not in axes])
