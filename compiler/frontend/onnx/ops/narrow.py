"""onnxruntime's ops on weights that are quantised in blocks."""

from collections.abc import Sequence
from math import gcd, prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format
from accc.frontend.indexing import wrapped
from accc.frontend.onnx.ops.entries import type_of
from accc.frontend.onnx.ops.node import Node, axis_of, imports
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, Array
from accc.runtime.integers import ceil_div
from accc.runtime.narrow import NarrowWeights, unpack

# bitsandbytes' FP4, whose top bit is the sign, and QLoRA's NormalFloat.
_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]
_TABLES = np.array([[*_FP4, *-_FP4], _NF4], np.float32)


def _part(
    node: Node, position: int, name: str, sizes: Sequence[int], formats: Sequence[str] = FLOATS
) -> Array:
    """A constant input, which files hold flat or in its shape."""
    array = node.constant(position)
    if array.size != prod(sizes) or array.dtype.name not in formats:
        raise Error(
            f"its {name} must be {prod(sizes):,} values of {' or '.join(formats)}, not "
            f"{array.size:,} of {array.dtype.name}; export the model again"
        )
    return array.reshape(sizes)


def _times(b: NnBuilder, x: Value, stored: NarrowWeights) -> Value:
    if format(x) not in FLOATS:
        raise Error(f"it multiplies floats, not {format(x)}")
    return b.matmul(x, b.narrow(stored, format(x)))


@imports("com.microsoft.MatMulNBits")
def _matmul_nbits(b: NnBuilder, node: Node) -> Value:
    """`accuracy_level` lets a runtime round the activations too, which accc does not."""
    k, n, block = (node.positive(name) for name in ("K", "N", "block_size"))
    bits, count, x = node.choice("bits", 4, 2, 8), ceil_div(k, block), node[0]
    node.ignore("accuracy_level")
    node.choice("weight_prepacked", 0)
    if block * bits % 8:
        raise Error(f"a block of {block} codes of {bits} bits does not fill whole bytes")
    packed = _part(node, 1, "weights", (n, count * block * bits // 8), ["uint8"])
    scales, zeros = _part(node, 2, "scales", (n, count)), np.full((1, 1), 1 << bits - 1, np.uint8)
    if node.has(3) and format(node[3]) == "uint8":
        zeros = _part(node, 3, "zero points", (n, ceil_div(count * bits, 8)), ["uint8"])
        zeros = unpack(zeros, bits, 1, count)
    elif node.has(3):
        zeros = _part(node, 3, "zero points", (n, count))
    packed = packed[:, : ceil_div(k * bits, 8)]
    stored = NarrowWeights((n, k), bits, 1, (1, block), packed, scales, zeros)
    if node.has(4):  # the block of each channel: sorted, they are blocks again
        groups = node.constant(4).ravel()[:k]
        if groups.dtype.kind != "i" or len(groups) < k or groups.min() < 0 or groups.max() >= count:
            raise Error(f"g_idx must give each of {k} channels one of {count} blocks")
        order = np.argsort(groups, kind="stable")
        block = int(np.gcd.reduce(np.flatnonzero(np.diff(groups[order])) + 1)) or k
        firsts = groups[order][::block]
        parameters = scales[:, firsts], zeros[:, firsts] if zeros.size > 1 else zeros
        stored = NarrowWeights.of(stored.codes()[:, order], bits, (1, block), *parameters)
        x = b.gather(x, order.astype(np.int32), len(node.shape(0)) - 1)
    y = _times(b, x, stored.simplified().transposed((1, 0)))
    return b.apply("add", y, node[5]) if node.has(5) else y


@imports("com.microsoft.MatMulBnb4")
def _matmul_bnb4(b: NnBuilder, node: Node) -> Value:
    """Its blocks run on from row to row, and the first code of a byte is the high one."""
    k, n, block = (node.positive(name) for name in ("K", "N", "block_size"))
    table = _TABLES[node.choice("quant_type", 0, 1)]
    node.ignore("training_mode")
    packed = _part(node, 1, "weights", [ceil_div(n * k, 2)], ["uint8"])
    codes = unpack(packed << 4 | packed >> 4, 4, 0, n * k).reshape(n, k)
    scales, run = _part(node, 2, "scales", [ceil_div(n * k, block)]), gcd(k, block)
    scales = scales[np.arange(0, n * k, run) // block].reshape(n, -1)
    stored = NarrowWeights.of(codes, 4, (1, run), scales, np.zeros((1, 1), np.uint8), table)
    return _times(b, node[0], stored.transposed((1, 0) if node.flag("transB", True) else (0, 1)))


@imports("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(b: NnBuilder, node: Node) -> Value:
    codes, element = node.constant(0), type_of(node.entry(0))
    gathered = axis_of(node.attribute("gather_axis", 0), codes.ndim)
    axis = axis_of(node.attribute("quantize_axis", 1), codes.ndim)
    block, bits = node.positive("block_size", 128), node.choice("bits", 4, 2, 8)
    if element.name not in ("int4", "uint4", "uint8"):
        raise Error(f"its table must be int4, uint4 or uint8, not {element.name}")
    in_bytes, least = element.name == "uint8", element.limits[0]
    bits, last = bits if in_bytes else 4, codes.ndim - 1
    if in_bytes:
        codes = unpack(codes, bits, last, codes.shape[last] * 8 // bits)
    blocks = [block if i == axis else 1 for i in range(codes.ndim)]
    counts = list(map(ceil_div, codes.shape, blocks))
    scales, zeros = _part(node, 2, "scales", counts), np.asarray(in_bytes << bits - 1)
    if node.has(3) and in_bytes:
        sizes = [*counts[:last], ceil_div(counts[last] * bits, 8)]
        zeros = unpack(_part(node, 3, "zero points", sizes, ["uint8"]), bits, last, counts[last])
    elif node.has(3):
        zeros = _part(node, 3, "zero points", counts, [element.format])
    stored = NarrowWeights.of(codes - least, bits, blocks, scales, zeros - least)
    indices = wrapped(b, node[1], codes.shape[gathered])
    return b.gather(b.narrow(stored, scales.dtype.name), indices, gathered)
