"""Gradient-boosted trees, searched by simulated annealing, after TVM's XGBoost tuner."""

import numpy as np
from sklearn.ensemble import GradientBoostingRegressor

from accc.runtime.formats import Array
from accc.tuning.prior import build_prior
from accc.tuning.run import Run

_BATCH = 32
_RANDOM_SHARE = 0.05
_CHAINS = 128
_STEPS = 100


def boosted(run: Run) -> None:
    """Measure a batch, fit the trees to throughput, and anneal on them for the next batch.

    What each task of the history says of a configuration is one more feature.
    """
    space, rng = run.space, run.rng
    prior = build_prior(space, run.history, run.estimates)
    features = np.column_stack([space.genes, prior.columns]).astype(np.float32)
    chains = rng.integers(len(space), size=_CHAINS)
    batch = (np.argsort(prior.mean) if prior.names else rng.permutation(len(space)))[:_BATCH]
    while True:
        for number in batch.tolist():
            run.evaluate(run.any_unmeasured() if rng.random() < _RANDOM_SHARE else number)
        if not len(batch):
            run.evaluate(run.any_unmeasured())
        speeds = np.nan_to_num(1 / np.maximum(list(run.times.values()), 1e-30))
        trees = GradientBoostingRegressor(
            n_estimators=40, learning_rate=0.3, max_depth=4, random_state=int(rng.integers(1 << 31))
        )
        trees.fit(features[list(run.times)], speeds / (speeds.max() or 1))
        batch = _anneal(run, trees.predict(features), chains)


def _anneal(run: Run, scores: Array, chains: Array) -> Array:
    """Move the chains on, and give the best unmeasured configurations that they came across."""
    seen = np.zeros(len(scores), bool)
    for temperature in np.linspace(0.2, 0, _STEPS, endpoint=False):
        moves = run.space.mutate(chains, run.rng)
        moves = np.where(moves < 0, chains, moves)
        seen[moves] = True
        odds = np.exp(np.minimum((scores[moves] - scores[chains]) / temperature, 0))
        np.copyto(chains, moves, where=run.rng.random(len(chains)) < odds)
    found = run.rng.permutation(np.flatnonzero(seen & run.unmeasured))
    return found[np.argsort(-scores[found], kind="stable")[:_BATCH]]
