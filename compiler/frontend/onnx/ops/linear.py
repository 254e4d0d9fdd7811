"""Matrix products."""

from dataclasses import replace
from functools import partial

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.ops import broadcast
from accc.frontend.onnx.ops import integers
from accc.frontend.onnx.ops.entries import Dequantised, Entry, tensor_of
from accc.frontend.onnx.ops.node import Node, imports
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS


def transposed(b: NnBuilder, x: Entry, order: list[int]) -> Entry:
    """What is quantised stays so, by channel too."""
    if not isinstance(x, Dequantised):
        return b.transpose(tensor_of(b, x), order)
    value, scale, zero = (
        b.transpose(part, order) if shape(part) else part for part in (x.value, x.scale, x.zero)
    )
    return replace(x, value=value, scale=scale, zero=zero)


def _turn(b: NnBuilder, node: Node, position: int) -> None:
    """Swap the last two axes of an input."""
    if (rank := len(node.shape(position))) > 1:
        order = [*range(rank - 2), rank - 1, rank - 2]
        node.operands[position] = transposed(b, node.entry(position), order)


def _product(b: NnBuilder, node: Node, bias: Entry | None = None) -> Value:
    ranks = len(node.shape(0)), len(node.shape(1))
    pair = integers.quantised_pair(node, [[-1], [-2]]) if min(ranks) > 1 else None
    if pair:
        multiply = partial(integers.matmul, b)
        return integers.scaled_product(b, pair, pair[1].scale, multiply, bias, lambda x: x)
    y = b.matmul(node[0], node[1])
    return y if bias is None else b.apply("add", y, tensor_of(b, bias))


def _scaled(b: NnBuilder, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if format(x) in FLOATS or factor == int(factor):
        return b.apply("mul", x, factor)
    return b.compute(lambda x: x.to("float64") * factor, x, to=format(x))


@imports("MatMul")
def _matmul(b: NnBuilder, node: Node) -> Value:
    return _product(b, node)


@imports("Gemm")
def gemm(b: NnBuilder, node: Node) -> Value:
    for position, name in enumerate(("transA", "transB")):
        if len(node.shape(position)) != 2 and (position or node.opset < 29):
            raise Error(f"input {position} must be a matrix, not {list(node.shape(position))}")
        if node.attribute(name, 0):
            _turn(b, node, position)
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    biased, result = node.has(2) and beta != 0, (*node.shape(0)[:-1], node.shape(1)[1])
    if biased and broadcast(node.shape(2), result) != result:
        raise Error(f"a bias {list(node.shape(2))} does not suit a result {list(result)}")
    if biased and alpha == beta == 1:
        return _product(b, node, node.entry(2))
    y, own = _product(b, node), format(node[2]) if biased else ""
    if biased and own not in FLOATS and (alpha % 1 or beta % 1):  # the sum is rounded, once
        return b.compute(
            lambda y, c: y.to("float64") * alpha + c.to("float64") * beta, y, node[2], to=own
        )
    y = _scaled(b, y, alpha)
    return b.apply("add", y, _scaled(b, node[2], beta)) if biased else y


@imports("com.microsoft.FusedMatMul")
def _fused_matmul(b: NnBuilder, node: Node) -> Value:
    for position, letter in enumerate("AB"):
        if node.flag(f"transBatch{letter}") and (rank := len(node.shape(position))) > 2:
            order = [*range(1, rank - 1), 0, rank - 1]
            node.operands[position] = transposed(b, node.entry(position), order)
        if node.flag(f"trans{letter}"):
            _turn(b, node, position)
    return _scaled(b, _product(b, node), node.attribute("alpha", 1.0))
