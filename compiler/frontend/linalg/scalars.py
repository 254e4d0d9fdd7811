"""The ops of `arith` and `math`, on whole tensors.

Upstream's integers are signless. Here they are signed, and an unsigned op converts on both sides.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from accc.dialects.nn import expression
from accc.dialects.nn.builder import NnBuilder, Value, format
from accc.dialects.nn.expression import call, select
from accc.dialects.syntax import require
from accc.frontend.linalg.literals import bare
from accc.frontend.linalg.reader import Op
from accc.runtime.formats import FLOATS, INTEGERS, width

Scalar: TypeAlias = Callable[..., Value]

# In the order of their numbers in the generic syntax.
_PREDICATES = {
    "arith.cmpi": ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"),
    "arith.cmpf": (
        *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
        *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
    ),
}
# An unordered comparison is the negation of an ordered one.
_NEGATED = {
    "ueq": "one",
    "ugt": "ole",
    "uge": "olt",
    "ult": "oge",
    "ule": "ogt",
    "une": "oeq",
    "uno": "ord",
    "true": "false",
}


def predicate(op: Op) -> str:
    known = _PREDICATES[op.name]
    word = known[bare(op.attributes["predicate"])] if op.generic else op.words[0]
    word = getattr(word, "value", word)  # quoted, in old files
    require(word in known, f"{word} is not a predicate")
    return str(word)


def _unsigned(b: NnBuilder, x: Value) -> Value:
    return b.cast(x, f"u{format(x)}") if format(x).startswith("int") else x


def _not(b: NnBuilder, x: Value) -> Value:
    return b.apply("xor", x, True)


def compare(b: NnBuilder, x: Value, y: Value, *, word: str) -> Value:
    if format(x) in FLOATS and word in _NEGATED:
        return _not(b, compare(b, x, y, word=_NEGATED[word]))
    if word.startswith("u"):
        x, y = _unsigned(b, x), _unsigned(b, y)
    match word:
        case "false":
            return np.array(False)
        case "ord":
            return b.apply("and", b.apply("eq", x, x), b.apply("eq", y, y))
        case "one":
            return b.apply("or", b.apply("lt", x, y), b.apply("lt", y, x))
        case "ne":
            return _not(b, b.apply("eq", x, y))
    relation = word[-2:]
    return b.apply(relation.replace("g", "l"), *((y, x) if "g" in relation else (x, y)))


def convert(b: NnBuilder, x: Value, *, to: str, name: str) -> Value:
    if name in ("extui", "uitofp", "index_castui"):
        x = _unsigned(b, x)
    elif format(x) == "bool" and to != "bool":  # a signed true is -1
        return b.apply("neg", b.cast(x, to))
    if to == "bool" and format(x) in INTEGERS:
        x = b.apply("and", x, 1)
    return b.cast(b.cast(x, f"u{to}") if name == "fptoui" and to.startswith("int") else x, to)


def _plain(function: str) -> Scalar:
    return lambda b, *operands: b.apply(function, *operands)


def _on_unsigned(function: Scalar) -> Scalar:
    return lambda b, x, y: b.cast(function(b, _unsigned(b, x), _unsigned(b, y)), format(x))


def _ignoring_nan(function: str) -> Scalar:
    def known(b: NnBuilder, x: Value, other: Value) -> Value:
        if isinstance(x, np.ndarray) and not np.isnan(x).any():
            return x
        return b.apply("select", b.apply("eq", x, x), x, other)

    return lambda b, x, y: b.apply(function, known(b, x, y), known(b, y, x))


def _remainder(b: NnBuilder, x: Value, y: Value) -> Value:
    return b.apply("sub", x, b.apply("mul", b.apply("div", x, y), y))


def _floor_divide(b: NnBuilder, x: Value, y: Value) -> Value:
    rest = _remainder(b, x, y)
    signs_differ = b.apply("xor", b.apply("lt", rest, 0), b.apply("lt", y, 0))
    too_high = b.apply("and", _not(b, b.apply("eq", rest, 0)), signs_differ)
    return b.apply("sub", b.apply("div", x, y), b.cast(too_high, format(x)))


def _with_sign_of(b: NnBuilder, size: Value, x: Value) -> Value:
    return b.apply("select", b.apply("lt", x, 0), b.apply("neg", size), size)


def _round_away(b: NnBuilder, x: Value) -> Value:
    whole = b.apply("floor", size := b.apply("abs", x))
    up = b.cast(b.apply("le", 0.5, b.apply("sub", size, whole)), format(x))
    return _with_sign_of(b, b.apply("add", whole, up), x)


def _logarithm(base: float) -> Scalar:
    return lambda b, x: b.apply("div", b.apply("log", x), float(np.log(base)))


def _leading_zeros(b: NnBuilder, x: Value) -> Value:
    """A binary search: each step drops the lower half of the bits if the upper is not zero."""
    bits = 8 * width(format(x))

    def count(x: expression.Scalar) -> expression.Scalar:
        rest = x.to("uint64") & (1 << bits) - 1
        zeros = rest.literal(bits)
        for step in (bits >> n for n in range(1, bits.bit_length())):
            upper = call("shr", rest, step)
            zeros, rest = select(upper > 0, zeros - step, zeros), select(upper > 0, upper, rest)
        return zeros - rest

    return b.compute(count, x, to=format(x))


def rounding(op: Op) -> str:
    """That of `tosa.apply_scale`, which older versions give as a flag."""
    flag = op.attributes.get("double_round") == "true"
    return "double" if flag or "DOUBLE_ROUND" in str((op.attributes, op.words)) else "single"


def _rescale(b: NnBuilder, x: Value, factor: Value, shift: Value, *, double: bool) -> Value:
    """`x * factor / 2^shift`, rounded half up; `double` rounds at bit 31 first."""

    def scaled(*operands: expression.Scalar) -> expression.Scalar:
        x, factor, shift = (each.to("int64") for each in operands)
        total = x * factor + call("shr", call("shl", 1, shift), 1)
        if double:
            total += select(shift > 31, select(x >= 0, x.literal(1 << 30), -(1 << 30)), 0)
        return call("shr", total, shift)

    return b.compute(scaled, x, factor, shift, to="int32")


_SAME = {
    **{f"arith.{f}{kind}": f for f in ("add", "sub", "mul") for kind in "fi"},
    **{f"arith.{f}{kind}": f for f in ("max", "min") for kind in ("imumf", "si", "f")},
    **{f"arith.{f}i": f for f in ("and", "or", "xor")},
    "arith.divf": "div",
    "arith.divsi": "div",
    "arith.negf": "neg",
    "arith.select": "select",
    "math.absf": "abs",
    "math.absi": "abs",
    "math.powf": "pow",
    "math.roundeven": "round",
    **{
        f"math.{f}": f
        for f in (
            *("exp", "log", "sqrt", "tanh", "erf", "floor", "ceil", "sin", "cos", "tan"),
            *("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "expm1", "log1p"),
        )
    },
}
SCALARS: dict[str, Scalar] = {
    **{name: _plain(function) for name, function in _SAME.items()},
    **{f"arith.{f}ui": _on_unsigned(_plain(f)) for f in ("max", "min", "div")},
    **{f"arith.{f}numf": _ignoring_nan(f) for f in ("max", "min")},
    "arith.remsi": _remainder,
    "arith.remf": _plain("fmod"),
    "arith.shli": _plain("shl"),
    "arith.shrsi": _plain("shr"),
    "arith.shrui": _on_unsigned(_plain("shr")),
    "arith.remui": _on_unsigned(_remainder),
    "arith.floordivsi": _floor_divide,
    "arith.ceildivsi": lambda b, x, y: b.apply("neg", _floor_divide(b, b.apply("neg", x), y)),
    "math.rsqrt": lambda b, x: b.apply("div", 1, b.apply("sqrt", x)),
    "math.fpowi": lambda b, x, n: b.apply("pow", x, b.cast(n, format(x))),
    "math.fma": lambda b, x, y, z: b.apply("add", b.apply("mul", x, y), z),
    "math.exp2": _plain("exp2"),
    "math.log2": _logarithm(2),
    "math.log10": _logarithm(10),
    "math.ctlz": _leading_zeros,
    "math.round": _round_away,
    "math.trunc": lambda b, x: _with_sign_of(b, b.apply("floor", b.apply("abs", x)), x),
    "math.isnan": lambda b, x: compare(b, x, x, word="une"),
}
CASTS = tuple(
    f"arith.{name}"
    for name in (
        *("extf", "truncf", "extsi", "extui", "trunci"),
        *("sitofp", "uitofp", "fptosi", "fptoui", "index_cast", "index_castui"),
    )
)
RESCALE = "tosa.apply_scale"
NAMES = frozenset((RESCALE, *SCALARS, *CASTS, *_PREDICATES))


def function_of(name: str, detail: str) -> Scalar:
    """`detail` is a comparison's predicate, a rounding, or the format of a conversion."""
    if name == RESCALE:
        return partial(_rescale, double=detail == "double")
    if name in CASTS:
        return partial(convert, to=detail, name=name.removeprefix("arith."))
    return partial(compare, word=detail) if name in _PREDICATES else SCALARS[name]
