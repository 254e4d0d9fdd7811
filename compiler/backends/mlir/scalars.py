"""Scalar bodies in `arith` and `math`, with the results that `accc.runtime.scalar` defines."""

import math
from collections.abc import Sequence

import numpy as np
from xdsl.utils.exceptions import PassFailedException

from accc.backends.mlir.writer import Writer
from accc.runtime.formats import FLOATS, numpy_type, parse_number, width, working_format
from accc.runtime.mlir.lowering import scalar_type
from accc.runtime.scalar import Body

_ON_FLOATS = {
    **{f: f"arith.{f}f" for f in ("add", "sub", "mul", "div", "neg")},
    "min": "arith.minimumf",
    "max": "arith.maximumf",
    "fmod": "arith.remf",
    "abs": "math.absf",
    "pow": "math.powf",
    "round": "math.roundeven",
    **{
        f: f"math.{f}"
        for f in (
            *("exp", "exp2", "log", "sqrt", "tanh", "erf", "floor", "ceil", "log1p", "expm1"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh"),
            "atanh",
        )
    },
}


def literal(w: Writer, text: str, format: str) -> str:
    number, type = parse_number(text), scalar_type(format)
    if format == "bool":
        return w.pure(f"arith.constant {str(bool(number)).lower()}")
    if format not in FLOATS:
        signed = np.array(number, format).view(f"int{8 * width(format)}")
        return w.pure(f"arith.constant {signed} : {type}")
    value = np.array(number, numpy_type(format))
    spelled = np.format_float_scientific(
        numpy_type(working_format(format)).type(value), min_digits=1
    )
    if not math.isfinite(value):
        spelled = f"0x{int(value.view(f'uint{8 * width(format)}')):X}"
    return w.pure(f"arith.constant {spelled} : {type}")


def _sign(format: str) -> str:
    return "s" if format.startswith("int") else "u"


def cast(w: Writer, x: str, source: str, to: str) -> str:
    if to == "bool" != source:
        test = "cmpf une" if source in FLOATS else "cmpi ne"
        return w.pure(f"arith.{test}, {x}, {literal(w, '0', source)} : {scalar_type(source)}")
    if scalar_type(source) == scalar_type(to):
        return x
    wider = width(to) > width(source) or source == "bool"
    if source in FLOATS and to in FLOATS:
        if width(source) == width(to):
            return cast(w, cast(w, x, source, "float32"), "float32", to)
        op = "extf" if wider else "truncf"
    elif source in FLOATS:
        op = f"fpto{_sign(to)}i"
    elif to in FLOATS:
        op = f"{_sign(source)}itofp"
    else:
        op = f"ext{_sign(source)}i" if wider else "trunci"
    if source in FLOATS and to not in FLOATS and width(to) < 8:
        return cast(w, cast(w, x, source, "int64"), "int64", to)  # wraps, where fptosi is poison
    if "bfloat16" in (source, to) and "float32" not in (source, to):  # all that upstream expands
        return cast(w, cast(w, x, source, "float32"), "float32", to)
    return w.pure(f"arith.{op} {x} : {scalar_type(source)} to {scalar_type(to)}")


def apply(w: Writer, function: str, operands: Sequence[str], format: str) -> str:
    """`format` is that of the operands. 16-bit floats are widened, and the result is rounded."""
    if function == "select":
        return w.pure(f"arith.select {', '.join(operands)} : {scalar_type(format)}")
    working = working_format(format)
    joined = ", ".join(cast(w, x, format, working) for x in operands)
    type = scalar_type(working)
    if function in ("eq", "lt", "le"):
        kind = "f o" if format in FLOATS else "i " + ("" if function == "eq" else _sign(format))
        return w.pure(f"arith.cmp{kind}{function}, {joined} : {type}")
    if format not in FLOATS:
        return _on_integers(w, function, operands, format)
    if function not in _ON_FLOATS:
        raise PassFailedException(f"upstream MLIR has no scalar function {function}")
    return cast(w, w.pure(f"{_ON_FLOATS[function]} {joined} : {type}"), working, format)


def _on_integers(w: Writer, function: str, operands: Sequence[str], format: str) -> str:
    sign, x, y = _sign(format), operands[0], operands[-1]

    def op(name: str, *values: str) -> str:
        return w.pure(f"{name} {', '.join(values)} : {scalar_type(format)}")

    def number(value: int) -> str:
        return literal(w, str(value), format)

    match function:
        case "add" | "sub" | "mul" | "and" | "or" | "xor":
            return op(f"arith.{function}i", x, y)
        case "min" | "max":
            return op(f"arith.{function}{sign}i", x, y)
        case "neg":
            return op("arith.subi", number(0), x)
        case "abs":
            return op("math.absi", x) if sign == "s" else x
        case "div":  # processors trap on a divisor of 0, and on the least integer over -1
            traps, rescue = op("arith.cmpi eq,", y, number(0)), number(0)
            if sign == "s":
                traps = w.pure(f"arith.ori {traps}, {op('arith.cmpi eq,', y, number(-1))} : i1")
                rescue = op("arith.muli", x, y)
            quotient = op(f"arith.div{sign}i", x, op("arith.select", traps, number(1), y))
            return op("arith.select", traps, rescue, quotient)
        case "shl" | "shr":
            last = number(8 * width(format) - 1)
            if function == "shr" and sign == "s":
                return op("arith.shrsi", x, op("arith.minui", y, last))
            shifted = op("arith.shli" if function == "shl" else "arith.shrui", x, y)
            return op("arith.select", op("arith.cmpi ule,", y, last), shifted, number(0))
    raise PassFailedException(f"upstream MLIR has no scalar function {function} on {format}")


def inline(w: Writer, body: Body, arguments: Sequence[str]) -> str:
    values, formats = list(arguments), body.formats
    for step in body.steps:
        operands = [values[i] for i in step.operands]
        if step.function == "literal":
            values.append(literal(w, step.literal, step.format))
        elif step.function == "cast":
            values.append(cast(w, operands[0], formats[step.operands[0]], step.format))
        else:
            values.append(apply(w, step.function, operands, formats[step.operands[-1]]))
    return values[-1]
