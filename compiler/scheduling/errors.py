"""How a validator rejects a solution."""


class InvalidSolution(AssertionError):
    """A solver broke its own rules: a fault of accc, never of the input."""
