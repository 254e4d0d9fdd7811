"""Fits the models to measured designs. It sees trees and measurements, and nothing else."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from accc.runtime.formats import Array
from accc.scheduling.fpga import coarse, features, fine, resources
from accc.scheduling.fpga.board import RESOURCES, Board
from accc.scheduling.fpga.correction import Correction, Recipe
from accc.scheduling.fpga.model import Model
from accc.scheduling.fpga.tree import Count, Forest, Tree

# What leaving a prior by a factor of e costs, in designs that are wrong by that factor.
_TRUST = 0.5
_STEP = 1e-5
_RESOURCE = Recipe(trees=40, depth=5, leaf=2, rate=0.3, clip=0.2)
_CLOCK = Recipe(trees=60, depth=4, leaf=10, rate=0.12, clip=0.1)
_COARSE = Recipe(trees=100, depth=6, leaf=6, rate=0.25, clip=0.2)
_FINE = Recipe(trees=150, depth=6, leaf=10, rate=0.2, clip=0.2, doubt=0.13)
# How far a constant may move, as a power of e. A norm below 1 is none.
_REACH = 4
_LEAST = {"sharpness": 1.0}
_MOST = {"distance": 1.0, "coarse_distance": 1.0}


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

    lower = np.maximum(start - _REACH, np.log([_LEAST.get(key, 1e-30) for key in keys]))
    upper = np.minimum(start + _REACH, np.log([_MOST.get(key, 1e30) for key in keys]))
    found = least_squares(
        lambda point: residuals(point[None])[0],
        start,
        slopes,
        bounds=(lower, upper),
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

    styles = np.array([features.style(tree) for tree in trees])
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
        name: Correction.fit(styles, seen, np.maximum(measured[name], 1) / used[name], _RESOURCE)
        for name in counted
    }
    corrections["clock"] = Correction.fit(styles, seen, measured["clock"] / clock_of(model), _CLOCK)
    clocked = replace(model, corrections={"clock": corrections["clock"]})
    clock = each(lambda tree, _: clocked.circuit(tree, board)[1])

    def coarse_cycles(trial: Model) -> Array:
        return each(lambda tree, at: trial.coarse_cycles(tree, board, clock[at]))

    def fine_cycles(trial: Model) -> Array:
        return each(lambda tree, at: trial.fine_timing(tree, board, clock[at]).cycles)

    model = fit_constants(model, coarse.PRIORS, coarse_cycles, measured["cycles"])
    model = fit_constants(model, fine.PRIORS, fine_cycles, measured["cycles"])

    def coarse_features(tree: Tree, at: Array) -> dict[str, Count]:
        timing = coarse.timing(tree, board, model.constants, clock[at])
        return model.coarse_features(tree, timing, clock[at])

    def fine_features(tree: Tree, at: Array) -> dict[str, Count]:
        return model.fine_features(
            tree, board, model.fine_timing(tree, board, clock[at]), clock[at]
        )

    ratios = measured["cycles"] / coarse_cycles(model), measured["cycles"] / fine_cycles(model)
    corrections["coarse"] = Correction.fit(styles, table(coarse_features), ratios[0], _COARSE)
    corrections["fine"] = Correction.fit(styles, table(fine_features), ratios[1], _FINE)
    return replace(model, corrections=corrections)
