"""Ops whose results are known when compiling."""

from math import ceil, prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, check_folded_size, format
from accc.frontend.onnx.file import format_name
from accc.frontend.onnx.ops.entries import Entry, carrier, type_of, typed
from accc.frontend.onnx.ops.node import Node, imports
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, numpy_type, working_format


def sizes_in(node: Node, position: int) -> list[int]:
    sizes = [int(size) for size in node.constant(position).ravel()]
    if min(sizes, default=0) < 0:
        raise Error(f"the shape {sizes} has a negative size")
    return sizes


@imports("Constant")
def _constant(b: NnBuilder, node: Node) -> Entry:
    for key in ("value", "sparse_value"):
        if (tensor := node.attribute(key, None)) is not None:
            entry: Entry = tensor
            return entry
    for name, dtype in (("value_float", np.float32), ("value_int", np.int64)):
        for key in (name, f"{name}s"):
            if (value := node.attribute(key, None)) is not None:
                return np.asarray(value, dtype)
    raise Error("constants of type STRING are not supported; use numbers or booleans")


@imports("ConstantOfShape")
def _constant_of_shape(b: NnBuilder, node: Node) -> Entry:
    given, sizes = node.attribute("value", np.zeros(1, np.float32)), sizes_in(node, 0)
    return typed(b.expand(b.reshape(carrier(given), ()), sizes), type_of(given))


@imports("Shape")
def _shape(b: NnBuilder, node: Node) -> Value:
    return np.array(
        node.shape(0)[node.attribute("start", 0) : node.attribute("end", None)], np.int64
    )


@imports("Size")
def _size(b: NnBuilder, node: Node) -> Value:
    return np.array(prod(node.shape(0)), np.int64)


@imports("Range")
def _range(b: NnBuilder, node: Node) -> Value:
    (start, limit, delta), own = map(node.scalar, range(3)), format(node[0])
    node.choice("stash_type", 1)
    if not delta:
        raise Error("its step is 0")
    count = ceil((limit - start) / delta) if own in FLOATS else -((start - limit) // delta)
    check_folded_size([count := max(count, 0)], own)
    steps = np.arange(count, dtype=working_format(own))
    return np.asarray(start + steps * delta).astype(numpy_type(own), copy=False)


@imports("EyeLike")
def _eye(b: NnBuilder, node: Node) -> Value:
    given, (rows, columns) = node.attribute("dtype", None), node.shape(0)
    own = type_of(node.entry(0)).format if given is None else format_name(given)
    check_folded_size((rows, columns), own)
    return np.eye(rows, columns, max(-rows, min(node.attribute("k", 0), columns)), numpy_type(own))
