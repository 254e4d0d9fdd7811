"""Spells number formats, constants, indices and scalar bodies in C."""

import math
from collections.abc import Mapping, Sequence

from accc.dialects.index import Division, Extents, Index
from accc.runtime.formats import FLOATS, identity, parse_number, width, working_format
from accc.runtime.scalar import Body

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "eq": "==",
    "lt": "<",
    "le": "<=",
}
_MATH = {"round": "rint", "abs": "fabs"}
# Functions whose meaning in accc differs from C's, and which each language's prelude defines.
_HELPERS = {"min": "minimum", "max": "maximum", "div": "divide", "abs": "magnitude"}


def type_name(format: str) -> str:
    """Each prelude defines the 16-bit floats and the integers under these names."""
    return {"float32": "float", "float64": "double"}.get(format, format)


def convert(value: str, source: str, target: str) -> str:
    if source == target:
        return value
    if working_format(source) != source:
        return convert(f"to_float({value})", "float32", target)
    if working_format(target) != target:
        return f"to_{target}({convert(value, source, 'float32')})"
    return f"({type_name(target)})({value})"


def literal(text: str, format: str) -> str:
    value = parse_number(text)
    if format not in FLOATS:
        if format == "int64" and value == identity("max", format):
            return f"({value + 1}LL - 1)"
        if format == "int32" and abs(value) < 1 << 31:
            return str(value)
        return f"({type_name(format)}){value}{'LL' if value < 0 else 'ULL'}"
    if math.isfinite(value):
        spelled = repr(float(value)) + ("" if format == "float64" else "f")
    else:
        spelled = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    if format == "float64":
        return spelled if math.isfinite(value) else f"(double){spelled}"
    return convert(spelled, "float32", format)


def call(function: str, format: str, operands: Sequence[str], result: str) -> str:
    """A scalar function of operands in `format`. They are names, calls or indexed elements."""
    if function == "select":
        return "{} ? {} : {}".format(*operands)
    if function == "cast":
        return convert(operands[0], format, result)
    working = working_format(format)
    values = [convert(operand, format, working) for operand in operands]
    if function in ("min", "max") or (function in _HELPERS and format not in FLOATS):
        text = f"{_HELPERS[function]}({', '.join(values)})"
    elif function in _OPERATORS:
        text = f" {_OPERATORS[function]} ".join(values)
    elif function in ("shl", "shr"):
        text = _shift(function, format, *values)
    elif function == "neg":
        text = f"-({values[0]})"
    else:
        suffix = "f" if working == "float32" else ""
        text = f"{_MATH.get(function, function)}{suffix}({', '.join(values)})"
    return text if result == "bool" else convert(text, working, result)


def _shift(function: str, format: str, value: str, count: str) -> str:
    """C leaves a count undefined that is negative or not below the width."""
    valid = f"(uint64)({count}) < {8 * width(format)}"
    if function == "shl":
        return f"({type_name(format)})({valid} ? (uint64)({value}) << {count} : 0)"
    spent = "0" if format.startswith("u") else f"-({value} < 0)"
    return f"({type_name(format)})({valid} ? {value} >> {count} : {spent})"


def statements(
    body: Body, arguments: Sequence[str], functions: Mapping[int, str] | None = None
) -> tuple[list[str], str]:
    """The declarations that compute a body, and the name of its result.

    `functions` names what to call instead for some steps, by their numbers. One that takes other
    values than its step does is a whole call, with their numbers in braces.
    """
    names, lines, formats = list(arguments), [], body.formats
    for number, step in enumerate(body.steps):
        if step.function == "literal":
            names.append(literal(step.literal, step.format))
            continue
        operands = [names[i] for i in step.operands]
        if functions and number in functions:
            own = "(" not in functions[number]
            value = functions[number].format(*names) + f"({', '.join(operands)})" * own
        else:
            value = call(step.function, formats[step.operands[-1]], operands, step.format)
        names.append(f"value_{number}")
        lines.append(f"const {type_name(step.format)} {names[-1]} = {value};")
    return lines, names[-1]


def index(expression: Index, extents: Extents) -> str:
    def division(atom: Division) -> str:
        # C rounds towards zero, so a dividend that can be negative is lifted first.
        lift = max(0, -(atom.operand.range(extents)[0] // atom.divisor))
        lifted = atom.operand + lift * atom.divisor
        operand = index(lifted, extents)
        if len(lifted.terms) > 1 or lifted.constant:
            operand = f"({operand})"
        if atom.kind == "mod":
            return f"{operand} % {atom.divisor}"
        return f"({operand} / {atom.divisor} - {lift})" if lift else f"{operand} / {atom.divisor}"

    return expression.spell(division)


def comment(text: str) -> str:
    """A line comment that no text can end, continue or turn into a trigraph."""
    safe = (c if " " <= c <= "~" and c not in "\\?" else f"<{ord(c):02x}>" for c in text)
    return "// " + "".join(safe)
