"""Picks the special-function unit's short forms for a body that ends in a 16-bit float.

The library's exp, erf, tanh and division take 10 to 30 instructions each, which can outlast the
product whose epilogue they are. The short forms err by about 1e-6, far less than the last rounding.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import permutations
from math import isclose

from accc.runtime.formats import parse_number, working_format
from accc.runtime.scalar import Body, Step

# These err by a small amount, not by a small fraction, so they serve only where 1 is added.
_BESIDE_ONE = {"exp": "quick_exp", "erf": "quick_erf", "tanh": "quick_tanh"}
_SMALL = 1 << 21
_JUMPS = {"floor", "ceil", "round", "fmod", "pow"}


def approximations(body: Body, to_bytes: bool = False) -> dict[int, str]:
    """The function of scalars.cuh that replaces a step, by the step's number.

    A result may be on its way `to_bytes`. Divisions then stay exact, since ties are common there.
    """
    if working_format(body.result) == body.result and not to_bytes:
        return _roots(body)
    steps = dict(enumerate(body.steps, len(body.arguments)))
    users: dict[int, list[int]] = defaultdict(list)
    exact: set[int] = set()  # values whose last bit can decide a jump
    for number, step in reversed(steps.items()):
        for operand in step.operands:
            users[operand].append(number)
        floats = working_format(step.format) == "float32"
        if number in exact or step.function in _JUMPS or not floats:
            exact.update(step.operands)

    def is_one(number: int) -> bool:
        step = steps.get(number)
        return bool(step and step.literal and abs(parse_number(step.literal)) == 1)

    def adds_one(number: int) -> bool:
        step = steps.get(number)
        return bool(step and step.function == "add" and any(map(is_one, step.operands)))

    def is_clamped(number: int, functions: tuple[str, ...] = ("max", "min")) -> bool:
        """Whether a value serves only within limits that are small literals."""
        if not functions:
            return True
        user = steps[users[number][0]] if len(users[number]) == 1 else None
        limit = steps.get(user.operands[-1]) if user and user.function == functions[0] else None
        small = limit and limit.literal and abs(parse_number(limit.literal)) < _SMALL
        return bool(small) and is_clamped(users[number][0], functions[1:])

    found = {
        number: "round_small"
        for number, step in steps.items()
        if (step.function, step.format) == ("round", "float32") and is_clamped(number)
    }
    for number, step in steps.items():
        if step.format != "float32" or number in exact:
            continue
        if step.function in _BESIDE_ONE and all(map(adds_one, users[number])):
            found[number] = _BESIDE_ONE[step.function]
        elif step.function == "div":
            sigmoid = is_one(step.operands[0]) and adds_one(step.operands[1])
            if sigmoid or not to_bytes:
                found[number] = "quick_inverse" if sigmoid else "quick_divide"
        elif step.function == "mul" and (x := _gelu_argument(steps, number)) is not None:
            found[number] = f"quick_gelu({{{x}}})"
    return _roots(body) | {number - len(body.arguments): name for number, name in found.items()}


def _roots(body: Body) -> dict[int, str]:
    """A local response norm's power is as accurate from two roots, so any result may use them."""
    literals = dict(enumerate((step.literal for step in body.steps), len(body.arguments)))
    return {
        number: f"pow_minus_three_quarters({{{step.operands[0]}}})"
        for number, step in enumerate(body.steps)
        if (step.function, step.format) == ("pow", "float32")
        and parse_number(literals.get(step.operands[1]) or "0") == -0.75
    }


def _gelu_argument(steps: Mapping[int, Step], number: int) -> int | None:
    """The x of `x * 0.5 * (1 + erf(x / sqrt(2)))`, with its factors in any order."""

    def operands(value: int, function: str) -> tuple[int, ...]:
        return steps[value].operands if value in steps and steps[value].function == function else ()

    def beside(value: int, function: str, constant: float) -> int | None:
        """The y of `y function constant`."""
        pair = operands(value, function)
        for y, other in (pair, pair[::-1])[: 1 + (function != "div")] if pair else ():
            literal = steps[other].literal if other in steps else ""
            if literal and isclose(parse_number(literal), constant, rel_tol=2e-7):
                return y
        return None

    for pair in permutations(operands(number, "mul")):
        for half, x, gate in permutations((*operands(pair[0], "mul"), pair[1]), 3):
            erf = beside(gate, "add", 1)
            for scaled in operands(erf, "erf") if erf is not None else ():
                given = beside(scaled, "mul", 0.5**0.5), beside(scaled, "div", 2**0.5)
                if x in given and half in steps and steps[half].literal == "0.5":
                    return x
    return None
