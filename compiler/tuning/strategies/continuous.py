"""SciPy's optimisers, over the positions of each parameter's values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from accc.runtime.formats import Array
from accc.tuning.run import Run

# What a failure costs. The optimisers subtract costs, so it must be finite.
_FAILED = 1e100


def _restarting(run: Run, attempt: Callable[[Callable[[Array], float]], Any]) -> None:
    """Start anew whenever the optimiser converges."""
    space, repaired = run.space, dict[bytes, int]()

    def cost(point: Array) -> float:
        """An illegal point stands for a legal one nearby."""
        genes = np.rint(point).astype(np.int32)
        if (key := genes.tobytes()) not in repaired:
            number = int(space.find(genes[None])[0])
            repaired[key] = number if number >= 0 else space.nearest(genes, run.rng)
        return min(run.cost(repaired[key]), _FAILED)

    while True:
        before = len(run.times)
        attempt(cost)
        if len(run.times) == before:
            run.evaluate(run.any_unmeasured())


def minimize(run: Run) -> None:
    """Nelder-Mead, from a simplex that spans half of each parameter's range."""
    top = run.space.sizes - 1

    def attempt(cost: Callable[[Array], float]) -> None:
        start = run.space.genes[run.any_unmeasured()].astype(np.float64)
        steps = np.where(start > top / 2, -1, 1) * np.maximum(top / 2, 1)
        simplex = np.vstack([start, start + np.diag(steps)])
        options = {"initial_simplex": simplex, "xatol": 0.5, "fatol": np.inf}
        bounds = optimize.Bounds(0, top)
        optimize.minimize(cost, start, method="Nelder-Mead", bounds=bounds, options=options)

    _restarting(run, attempt)


def differential_evolution(run: Run) -> None:
    """With SciPy's default settings, on integers, and without polishing."""
    bounds = [(0, size - 1) for size in run.space.sizes]

    def attempt(cost: Callable[[Array], float]) -> None:
        whole, seed = [True] * len(bounds), int(run.rng.integers(1 << 31))
        optimize.differential_evolution(
            cost, bounds, maxiter=100, integrality=whole, polish=False, seed=seed
        )

    _restarting(run, attempt)
