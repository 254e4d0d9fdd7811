"""Fits the models to measured designs. It sees trees and measurements, and nothing else."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from accc.runtime.formats import Array
from accc.scheduling.fpga import coarse, fine, resources
from accc.scheduling.fpga.board import RESOURCES, Board
from accc.scheduling.fpga.correction import Correction
from accc.scheduling.fpga.model import Model
from accc.scheduling.fpga.tree import Count, Forest, Tree

# What leaving a prior by a factor of e costs, in designs that are wrong by that factor.
_TRUST = 0.5
_STEP = 1e-5
# A norm below 1 is none.
_LEAST = {"sharpness": 1.0}


def fit_constants(
    model: Model,
    names: Iterable[str],
    predict: Callable[[Model], Count],
    measured: Array,
    trust: float = _TRUST,
) -> Model:
    """The model whose constants `names` bring `predict` nearest to `measured`, in proportion.

    `predict` is also given columns of constants, and must then answer with a row for each.
    """
    from scipy.optimize import least_squares

    keys = list(names)
    start = np.log([model.constants[key] for key in keys])

    def residuals(points: Array) -> Array:
        trial = model.changed({key: np.exp(points[:, [i]]) for i, key in enumerate(keys)})
        errors = np.broadcast_to(np.log(predict(trial) / measured), (len(points), len(measured)))
        return np.concatenate([errors, (points - start) * trust], axis=1)

    def slopes(point: Array) -> Array:
        rows = residuals(np.vstack([point, point + _STEP * np.eye(len(keys))]))
        return np.asarray((rows[1:] - rows[0]).T / _STEP)

    lower = np.array([np.log(_LEAST[key]) if key in _LEAST else -np.inf for key in keys])
    found = least_squares(
        lambda point: residuals(point[None])[0],
        np.maximum(start, lower + _STEP),
        slopes,
        bounds=(lower, np.inf),
        loss="soft_l1",
        f_scale=0.1,
        ftol=1e-4,
        max_nfev=40,
    )
    return model.changed({k: float(f"{x:.4g}") for k, x in zip(keys, np.exp(found.x), strict=True)})


def fit(trees: Sequence[Tree], measured: Mapping[str, Array], board: Board) -> Model:
    """Fit everything, from the priors. `measured` has "clock", "cycles" and any resources.

    The clock is fitted to modelled resources and the cycles at the modelled clock, since that is
    all there is before synthesis.
    """
    forest, model = Forest(trees), Model()

    def each(function: Callable[[Tree, Array], Count]) -> Array:
        return np.asarray(forest.gather([function(tree, at) for at, tree in forest.groups]))

    def table(function: Callable[[Tree, Array], Mapping[str, Count]]) -> dict[str, Array]:
        rows = [function(tree, at) for at, tree in forest.groups]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: forest.gather([row.get(name, 0) for row in rows]) for name in names}

    parts = table(lambda tree, _: resources.inventory(tree, board.hard_float))
    counted = [name for name in RESOURCES if name in measured]
    for name in counted:
        prices = [key for key in resources.RESOURCE_PRIORS if key.startswith(f"{name}_per_")]
        model = fit_constants(
            model,
            prices,
            lambda m, name=name: resources.usage(parts, board, m.constants)[name],  # type: ignore[misc]
            np.maximum(measured[name], 1),
            # Parts rise and fall together, so a free fit would shift one's price onto another.
            trust=len(trees) / 200,
        )
    used = resources.usage(parts, board, model.constants)

    def clock_of(trial: Model) -> Count:
        return resources.clock_mhz(parts, used, board, trial.constants)

    model = fit_constants(model, resources.CLOCK_PRIORS, clock_of, measured["clock"])
    seen = table(lambda tree, _: model.circuit_features(tree, board))
    corrections = {
        name: Correction.fit(seen, np.maximum(measured[name], 1) / used[name], 40, 5)
        for name in counted
    }
    corrections["clock"] = Correction.fit(seen, measured["clock"] / clock_of(model), 100, 5)
    clock = clock_of(model) * corrections["clock"].factor(seen)

    def coarse_cycles(trial: Model) -> Array:
        return each(lambda tree, at: trial.coarse_cycles(tree, board, clock[at]))

    def fine_cycles(trial: Model) -> Array:
        return each(lambda tree, at: trial.fine_timing(tree, board, clock[at]).cycles)

    model = fit_constants(model, coarse.PRIORS, coarse_cycles, measured["cycles"])
    model = fit_constants(model, fine.PRIORS, fine_cycles, measured["cycles"])
    seen = table(lambda tree, at: model.run_features(tree, board, clock[at]))
    corrections["cycles"] = Correction.fit(seen, measured["cycles"] / fine_cycles(model), 150, 6)
    return replace(model, corrections=corrections)
