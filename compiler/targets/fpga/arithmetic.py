"""The operators that a leaf becomes in hardware."""

from collections import Counter
from math import ceil, log2

from accc.runtime.formats import FLOATS, width
from accc.runtime.scalar import Body

_FLOAT_KINDS = {"add": "float_add", "sub": "float_add", "mul": "float_multiply"}
_FLOAT_LOGIC = ("min", "max", "neg", "abs", "eq", "lt", "le", "select", "cast", "round")
# Rough latencies, which only choose the longest path. The fine model prices it.
_WEIGHTS = {"float_function": 20, "float_add": 8, "logic": 1}


def kind_of(function: str, format: str, constant: bool = False) -> str:
    """`format` is that of the operands, of which one may be `constant`."""
    if format in FLOATS:
        simple = function in (*_FLOAT_LOGIC, "floor", "ceil")
        return _FLOAT_KINDS.get(function, "logic" if simple else "float_function")
    if function == "mul" and constant:
        return "constant_multiply"
    if function == "mul":
        return "narrow_multiply" if width(format) <= 2 else "wide_multiply"
    return "float_function" if function == "div" else "logic"


def of_body(body: Body) -> tuple[Counter[str], Counter[str]]:
    """All operators of a scalar body, and those on its longest path."""
    formats, first = body.formats, len(body.arguments)
    operations: Counter[str] = Counter()
    paths: list[Counter[str]] = [Counter() for _ in body.arguments]
    for step in body.steps:
        if not step.operands:
            paths.append(Counter())
            continue
        constant = any(i >= first and not body.steps[i - first].operands for i in step.operands)
        kind = kind_of(step.function, formats[step.operands[-1]], constant)
        operations[kind] += 1
        before = max(
            (paths[i] for i in step.operands),
            key=lambda path: sum(_WEIGHTS.get(name, 5) * n for name, n in path.items()),
        )
        paths.append(before + Counter([kind]))
    return operations, paths[-1]


def of_fold(
    function: str, format: str, terms: int, factors: str | None = None
) -> tuple[Counter[str], Counter[str]]:
    """Folding `terms` into one result by a tree. With `factors`, each is a product of two such."""
    kind = kind_of(function, format)
    operations, chain = Counter({kind: terms}), Counter({kind: 1 + ceil(log2(terms))})
    if factors:
        operations[kind_of("mul", factors)] += terms
        chain[kind_of("mul", factors)] += 1
    return operations, chain
