"""Finds the bodies that one instruction computes for a pair of 16-bit floats."""

from dataclasses import dataclass

from accc.runtime.formats import parse_number
from accc.runtime.scalar import Body


@dataclass(frozen=True)
class MultiplyAdd:
    """The product of two arguments, perhaps plus a third, perhaps through a ReLU."""

    arguments: tuple[int, ...]
    relu: bool


def multiply_add(body: Body) -> MultiplyAdd | None:
    """The product is exact in float32, so the instruction's one rounding loses nothing."""
    count, format = len(body.arguments), body.result
    steps = dict(enumerate(body.steps, count))

    def operands(number: int, function: str, of: str = "float32") -> tuple[int, ...]:
        step = steps.get(number)
        return step.operands if step and (step.function, step.format) == (function, of) else ()

    def argument(number: int) -> int | None:
        return next((x for x in operands(number, "cast") if x < count), None)

    def is_zero(number: int) -> bool:
        step = steps.get(number)
        return bool(step and step.literal and parse_number(step.literal) == 0)

    if {*body.arguments} != {format} or not (
        last := operands(len(body.formats) - 1, "cast", format)
    ):
        return None
    (value,), added = last, tuple[int, ...]()
    clipped = sorted(operands(value, "max"), key=is_zero)
    if relu := bool(clipped) and is_zero(clipped[1]):
        value = clipped[0]
    if terms := sorted(operands(value, "add"), key=lambda x: argument(x) is not None):
        value, added = terms[0], tuple(terms[1:])
    found = [argument(x) for x in (*operands(value, "mul"), *added)]
    known = tuple(x for x in found if x is not None)
    return MultiplyAdd(known, relu) if len(known) == len(added) + 2 else None
