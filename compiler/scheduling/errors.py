"""How a solver refuses a problem, and how a validator rejects a solution."""

from accc.runtime.errors import Error


class InvalidSolution(AssertionError):
    """A solver broke its own rules: a fault of accc, never of the input."""


def expect(condition: object, message: str) -> None:
    """Refuse a problem that breaks a rule."""
    if not condition:
        raise Error(message)


def check(condition: object, message: str) -> None:
    """Reject a solution that breaks a rule."""
    if not condition:
        raise InvalidSolution(message)
