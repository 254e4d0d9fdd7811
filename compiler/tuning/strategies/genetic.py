"""A plain genetic algorithm, which knows no history and no model."""

import numpy as np

from accc.tuning.run import Run

_FOUNDERS = 16
_POPULATION = 8
_MUTATION_RATE = 0.3
# Children in a row that may fail to improve on the best.
_PATIENCE = 100


def genetic(run: Run) -> None:
    """Steady state: each child replaces the worst parent at once. Stagnation starts afresh."""
    space, rng = run.space, run.rng
    while True:
        population = []
        for _ in range(_FOUNDERS):
            number = run.any_unmeasured()
            population.append((run.cost(number), number))
        stale = 0
        while stale < _PATIENCE:
            population = sorted(population)[:_POPULATION]
            # Each parent is the better of two.
            mother, father = (
                population[i][1] for i in rng.integers(_POPULATION, size=(2, 2)).min(0)
            )
            genes = space.cross(np.array([mother]), np.array([father]), rng)[0]
            if rng.random() < _MUTATION_RATE:
                which = rng.integers(len(genes))
                genes[which] = rng.integers(space.sizes[which])
            # A child that is illegal, or already known, mutates as little as makes it new.
            child = space.nearest(genes, rng, run.unmeasured)
            cost = run.cost(child)
            stale = 0 if cost < population[0][0] else stale + 1
            population.append((cost, child))
