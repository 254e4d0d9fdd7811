"""Integer arithmetic that Python lacks. It works on arrays too."""

from typing import Any, TypeVar

N = TypeVar("N")


def ceil_div(a: N, b: Any) -> N:
    number: Any = a
    quotient: N = -(-number // b)
    return quotient


def round_up(a: N, b: Any) -> N:
    rounded: N = ceil_div(a, b) * b
    return rounded
