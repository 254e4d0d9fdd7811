"""Strategies that learn nothing."""

from accc.tuning.run import Run


def exhaustive(run: Run) -> None:
    """Every configuration, in the order given."""
    for number in range(len(run.space)):
        run.evaluate(number)


def random(run: Run) -> None:
    """Uniformly, without replacement."""
    for number in run.rng.permutation(len(run.space)).tolist():
        run.evaluate(number)
