"""The indexing maps and bodies that linalg's named ops leave unwritten."""

import re
from collections.abc import Sequence

import numpy as np
from xdsl.utils.exceptions import VerifyException

from accc.dialects.index import Index
from accc.dialects.syntax import require
from accc.frontend.linalg import scalars
from accc.frontend.linalg.bodies import CAPTURED, Node
from accc.frontend.linalg.literals import affine_map, enumerator, integers, loop
from accc.frontend.linalg.reader import Op
from accc.frontend.linalg.views import View
from accc.runtime.formats import FLOATS, numpy_type, width

_PRODUCTS = {
    "dot": "k,k,",
    "matvec": "mk,k,m",
    "vecmat": "k,kn,n",
    "matmul": "mk,kn,mn",
    "matmul_transpose_a": "km,kn,mn",
    "matmul_transpose_b": "mk,nk,mn",
    "mmt4d": "MKmk,NKnk,MNmn",
}
_PRODUCTS |= {f"batch_{name}": f"b{x.replace(',', ',b')}" for name, x in _PRODUCTS.items()}
_PRODUCTS |= {
    "batch_reduce_matmul": "bmk,bkn,mn",
    "quantized_matmul": "mk,kn,,,mn",
    "quantized_batch_matmul": "bmk,bkn,,,bmn",
    "contract": "",
}
_CONVOLUTION = re.compile(r"(depthwise_)?conv_([123])d(?:_([ngcdhw]+)_([gfcmdhw]+))?(_q)?")
_POOLING = re.compile(r"pooling_([ncdhw]+)_(sum|max|min)(_unsigned)?")
# What each function is on floats, and on integers.
_FUNCTIONS = {
    **{f: (f"arith.{f}f", f"arith.{f}i") for f in ("add", "sub", "mul")},
    **{
        f + suffix: (f"arith.{f}imumf", f"arith.{f}{kind}")
        for f in ("max", "min")
        for suffix, kind in (("", "si"), ("_signed", "si"), ("_unsigned", "ui"))
    },
    **{
        f: (f"math.{f}",) * 2
        for f in ("exp", "log", "ceil", "floor", "round", "sqrt", "rsqrt", "tanh", "erf", "powf")
    },
    "div": ("arith.divf", "arith.divsi"),
    "div_unsigned": ("arith.divf", "arith.divui"),
    "abs": ("math.absf", "math.absi"),
    "negf": ("arith.negf",) * 2,
    "select": ("arith.select",) * 2,
}
_OTHERS = (
    *("generic", "map", "reduce", "transpose", "broadcast", "fill", "copy", "square", "reciprocal"),
    *("elementwise", "elemwise_unary", "elemwise_binary"),
)


def is_structured(name: str) -> bool:
    dialect, _, kind = name.partition(".")
    listed = kind in _PRODUCTS or kind in _FUNCTIONS or kind in _OTHERS
    return dialect == "linalg" and bool(
        listed or _CONVOLUTION.fullmatch(kind) or _POOLING.fullmatch(kind)
    )


def indexing_maps(op: Op, operands: Sequence[View]) -> list[list[Index]]:
    kind, given = op.name.removeprefix("linalg."), op.attributes
    if "indexing_maps" in given:
        return list(map(affine_map, given["indexing_maps"]))
    if kind in _PRODUCTS:
        return _from_letters(op, _PRODUCTS[kind].split(","), "")
    if match := _CONVOLUTION.fullmatch(kind):
        spatial = "dhw"[-int(match[2]) :]
        image, filter = match[3] or spatial, match[4] or spatial
        result = image + "m" * ("m" in filter) if match[1] else image.replace("c", "f")
        return _from_letters(op, [image, filter, *["", ""] * bool(match[5]), result], spatial)
    if match := _POOLING.fullmatch(kind):
        spatial = re.sub("[nc]", "", match[1])
        return _from_letters(op, [match[1], spatial, match[1]], spatial)
    every = [Index.of(loop(d)) for d in range(max(len(x.shape) for x in operands))]
    if kind == "transpose":
        order = integers(given["permutation"])
        require(sorted(order) == list(range(len(every))), f"{order} is not a permutation")
        return [every, [every[axis] for axis in order]]
    if kind in ("broadcast", "reduce"):
        fewer = [x for d, x in enumerate(every) if d not in integers(given["dimensions"])]
        pair = [fewer, every] if kind == "broadcast" else [every, fewer]
        return [access for access in pair for _ in range(len(operands) // 2)]
    return [every if x.shape else [] for x in operands]


def _from_letters(op: Op, layouts: Sequence[str], spatial: str) -> list[list[Index]]:
    """A spatial letter is a window in the first operand, and a tap of it in the second."""
    letters = dict.fromkeys(layouts[-1] + "".join(layouts) + spatial.upper())
    loops = {letter: Index.of(loop(d)) for d, letter in enumerate(letters)}
    strides, dilations = (
        integers(op.attributes.get(key, [1] * len(spatial)), len(spatial))
        for key in ("strides", "dilations")
    )
    windows = {
        x: loops[x] * stride + loops[x.upper()] * dilation
        for x, stride, dilation in zip(spatial, strides, dilations, strict=True)
    }
    special = [windows, {x: loops[x.upper()] for x in spatial}, {}]
    return [[(loops | special[min(i, 2)])[x] for x in own] for i, own in enumerate(layouts)]


def _converted(x: Node, source: str, to: str, unsigned: bool) -> Node:
    if source == to:
        return x
    sign = "u" if unsigned or source == "bool" else "s"
    if source in FLOATS:
        name = (
            f"fpto{sign}i"
            if to not in FLOATS
            else "extf"
            if width(to) > width(source)
            else "truncf"
        )
    else:
        name = (
            f"{sign}itofp"
            if to in FLOATS
            else f"ext{sign}i"
            if width(to) > width(source)
            else "trunci"
        )
    return Node(f"arith.{name}", (x,), to)


def implied_body(op: Op, nodes: Sequence[Node], formats: Sequence[str]) -> Node:
    """What an op without a written body yields. The last node is its running result."""
    kind, to, running = op.name.removeprefix("linalg."), formats[-1], nodes[-1]
    if kind in ("map", "reduce"):  # the short form: `{ arith.addf }`
        names = [*op.attributes, *(x.name for x in op.walk())]
        payload = next((name for name in names if name in scalars.NAMES), None)
        require(payload, "the op of its body is not supported")
        operands = nodes[:-1] if kind == "map" else nodes[::-1]
        return Node(str(payload), tuple(operands), to)
    unsigned = kind.endswith("_unsigned") or "unsigned" in enumerator(op.attributes.get("cast"))
    function = enumerator(op.attributes.get("kind", op.attributes.get("fun", kind)))
    inputs = [
        x if function == "select" else _converted(x, own, to, unsigned)
        for x, own in zip(nodes[:-1], formats, strict=False)
    ]

    def call(name: str, *operands: Node) -> Node:
        if name not in _FUNCTIONS:
            raise VerifyException(f"the function {name} is not supported")
        if to == "bool" and name in ("add", "mul"):
            return Node("arith.ori" if name == "add" else "arith.andi", operands)
        return Node(_FUNCTIONS[name][to not in FLOATS], operands)

    if kind in _PRODUCTS or _CONVOLUTION.fullmatch(kind):
        if len(inputs) == 4:  # with zero points
            inputs = [call("sub", *inputs[i::2]) for i in range(2)]
        return call("add", running, call("mul", *inputs))
    if match := _POOLING.fullmatch(kind):
        return call(match[2].replace("sum", "add") + (match[3] or ""), running, inputs[0])
    if function == "square":
        return call("mul", inputs[0], inputs[0])
    if function == "reciprocal":
        return call("div", Node(CAPTURED, view=View.of(np.ones((), numpy_type(to)))), inputs[0])
    if kind in ("fill", "copy", "transpose", "broadcast"):
        return inputs[0]
    return call(function, *inputs)
