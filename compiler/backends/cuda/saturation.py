"""Finds the bodies that end by rounding to a byte, which one instruction does for two values."""

from accc.runtime.formats import INTEGERS, identity, parse_number, width
from accc.runtime.scalar import Body, BodyBuilder, Step


def before_saturation(body: Body) -> Body | None:
    """A float32 that gives the body's result when it is rounded to nearest even, and saturated."""
    steps, format = dict(enumerate(body.steps, len(body.arguments))), body.result

    def literal(number: int) -> float | None:
        step = steps.get(number)
        if step and step.function == "cast":
            return literal(step.operands[0])
        return parse_number(step.literal) if step and step.function == "literal" else None

    def is_whole(number: int) -> bool:
        step = steps.get(number)
        if step and step.function == "add":
            return all(map(is_whole, step.operands))
        if step and step.function == "cast":
            return body.formats[step.operands[0]] in INTEGERS
        known = literal(number)
        return bool(step and step.function == "round") if known is None else known % 1 == 0

    last, count = steps.get(len(body.formats) - 1), len(body.arguments)
    builder = BodyBuilder(body.arguments)

    def up_to(number: int) -> Body:
        return Body(body.arguments, body.steps[: number - count + 1])

    if last and last.function == "select":  # the padding of a result is zero
        test, value, other = last.operands
        inner = test < count <= value and literal(other) == 0 and before_saturation(up_to(value))
        if not inner:
            return None
        sides = builder.inline(inner, range(count)), builder.add(Step.constant(0, "float32"))
        return builder.finish(builder.apply("select", test, *sides))
    if last is None or last.function != "cast" or width(format) != 1 or format == "bool":
        return None
    (value,) = last.operands
    limits: dict[str, float] = {}
    if format in INTEGERS:
        for function in ("min", "max"):
            step = steps.get(value)
            limit = literal(step.operands[1]) if step and step.function == function else None
            if step is None or limit is None or limit % 1:
                return None
            value, limits[function] = step.operands[0], limit
        inside = (
            identity("max", format) <= limits["max"] <= limits["min"] <= identity("min", format)
        )
        if not (inside and is_whole(value)):
            return None
        if value in steps and steps[value].function == "round":
            (value,) = steps[value].operands
    if body.formats[value] != "float32":
        return None
    if value >= count:
        value = builder.inline(up_to(value), range(count))
    for function, limit in limits.items():
        if limit != identity(function, format):
            value = builder.apply(function, value, builder.add(Step.constant(limit, "float32")))
    return builder.finish(value)
