"""A plain genetic algorithm, which knows no history and no model."""

import numpy as np

from accc.tuning.run import Run

P = dict(first=16, pop=8, mut=0.3, patience=100)


def genetic(run: Run) -> None:
    """Steady state: each child replaces the worst parent at once. Stagnation starts afresh."""
    space, rng = run.space, run.rng
    while True:
        population = []
        for _ in range(P["first"]):
            number = run.any_unmeasured()
            population.append((run.cost(number), number))
        stale = 0
        while stale < P["patience"]:
            population = sorted(population)[: P["pop"]]
            # Each parent is the better of two.
            mother, father = (population[i][1] for i in rng.integers(P["pop"], size=(2, 2)).min(0))
            genes = space.cross(np.array([mother]), np.array([father]), rng)[0]
            if rng.random() < P["mut"]:
                which = rng.integers(len(genes))
                genes[which] = rng.integers(space.sizes[which])
            # A child that is illegal, or already known, mutates as little as makes it new.
            child = space.nearest(genes, rng, run.unmeasured)
            cost = run.cost(child)
            stale = 0 if cost < population[0][0] else stale + 1
            population.append((cost, child))
