"""Lists the configurations of a problem, prunes them by the model, and explains a choice."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from accc.dialects.looptree.operator import Operator
from accc.passes.opencl import model, quads
from accc.passes.opencl.nests import Config
from accc.passes.opencl.problem import Problem, pose, reduction_order, runs
from accc.passes.opencl.winograd import Winograd
from accc.targets.opencl.device import Device

# Of each method, at most this many configurations stay, and none this much worse than its best.
_KEPT, _SLACK = 300, 2.5
# Compilers take seconds over kernels that are much longer.
_MAX_STATEMENTS = 300
_NAMES = [field.name for field in fields(Config)]


def _unrolls(problem: Problem) -> list[int]:
    """A few factors that leave no remainder, and the whole of a small window."""
    operator = problem.operator
    if not operator.reductions:
        return [1]
    inner = problem.size(runs(operator, reduction_order(operator), operator.inputs)[-1])
    factors = {max(d for d in range(1, most + 1) if inner % d == 0) for most in (1, 2, 4, 8, 12)}
    return sorted(factors | {k for k in problem.sizes[3:] if k <= 25 and not problem.product})


def _choices(problem: Problem, device: Device) -> dict[str, Sequence[Any]]:
    lanes, staged = device.lanes, problem.product or bool(problem.transposed)
    choices: dict[str, Sequence[Any]] = {
        "method": ["direct", "im2col"] if problem.product and problem.window else ["direct"],
        "unroll": _unrolls(problem),
        "local": [0] if not staged else [0, 8, 16, 32] if problem.product else [0, 1],
    }
    if quads.depth_of(problem):
        choices |= {"method": ["direct"], "local": [0], "unroll": [1, 2]}
    if device.is_cpu:
        widths = {1, 4, lanes, *(lanes * i for i in (2, 3, 4, 8))}
        choices |= {"group_m": [1, 4], "group_n": [1, 2], "item_n": sorted(widths)}
        choices |= {"item_m": [1, 2, 3, 4, 5, 6, 7, 8, 12, 16], "vector": sorted({1, 4, lanes})}
    else:
        choices |= {"group_m": [1, 2, 4, 8, 16, 32], "group_n": [4, 8, 16, 32, 64, 128]}
        choices |= {"item_m": [1, 2, 4, 8], "item_n": [1, 2, 4, 8], "vector": [1, 2, 4]}
    return choices | ({} if problem.vectorises else {"vector": [1]})


def _legal(problem: Problem, device: Device) -> SimpleNamespace:
    choices, (_, m, n, k) = _choices(problem, device), problem.sizes
    grids = np.meshgrid(*map(np.array, choices.values()), indexing="ij")
    c = SimpleNamespace(**{name: grid.ravel() for name, grid in zip(choices, grids, strict=True)})
    threads, least = c.group_m * c.group_n, 1 if device.is_cpu else model.WARP
    legal = (threads >= min(least, device.max_threads)) & (threads <= min(device.max_threads, 256))
    legal &= (c.item_n % c.vector == 0) & (c.item_m <= m) & (c.item_n < 2 * n)
    legal &= c.item_m * (c.item_n // c.vector) <= (32 if device.is_cpu else 64)
    # A work-group is no larger than it takes to cover the results, unless it is the smallest.
    covers = ((c.group_m // 2) * c.item_m < m) & ((c.group_n // 2) * c.item_n < n)
    legal &= covers | (threads <= least)
    legal &= model.local_bytes(problem, c) <= device.local_bytes
    statements = model.statements(problem, c)
    legal &= statements <= max(_MAX_STATEMENTS, statements[legal].min(initial=1 << 30))
    if problem.product:
        legal &= (c.local == 0) | ((c.local % c.unroll == 0) & (c.local < 2 * k) & (threads > 1))
    return SimpleNamespace(**{name: values[legal] for name, values in vars(c).items()})


def _best(problem: Problem, device: Device) -> list[tuple[float, dict[str, Any]]]:
    """The best of the problem's own methods, in order, with their estimates."""
    c = _legal(problem, device)
    estimate = model.estimate(problem, device, c)
    seconds = estimate.seconds + estimate.preparation
    order = np.argsort(seconds, kind="stable")
    kept = np.zeros(len(order), bool)
    for method in set(c.method):
        own = order[c.method[order] == method][:_KEPT]
        kept[own[seconds[own] <= _SLACK * seconds[own[0]]]] = True
    order = order[kept[order]]
    rows = zip(*(getattr(c, name)[order].tolist() for name in _NAMES), strict=True)
    configs = (dict(zip(_NAMES, row, strict=True)) for row in rows)
    return list(zip(seconds[order].tolist(), configs, strict=True))


def _by_winograd(winograd: Winograd, device: Device) -> list[tuple[float, dict[str, Any]]]:
    """The parameters are those of the multiplication. The transforms get the model's best."""

    def best(operator: Operator) -> list[tuple[float, dict[str, Any]]]:
        problem = pose(operator.without_unit_dims())
        assert problem is not None
        return _best(problem, device)

    # The tensors that do not exist yet are stood in for by others of their kind.
    data, weight = (access.source for access in winograd.problem.operator.inputs)
    assert data is not None and weight is not None
    transforms = winograd.input_transform(weight), winograd.output_transform(weight, data)
    extra = sum(seconds for operator in transforms for seconds, _ in best(operator)[:1])
    return [
        (seconds + extra, config | {"method": "winograd"})
        for seconds, config in best(winograd.multiplication(data, weight))
    ]


def pruned_space(problem: Problem, device: Device) -> tuple[list[Mapping[str, Any]], list[float]]:
    """The configurations that are worth measuring, best first, and their estimated seconds."""
    found = _best(problem, device)
    if winograd := Winograd.of(problem):
        found = sorted([*found, *_by_winograd(winograd, device)], key=lambda pair: pair[0])
    return [config for _, config in found], [seconds for seconds, _ in found]


def estimate(problem: Problem, device: Device, config: Config) -> model.Estimate:
    arrays = {name: np.array([value]) for name, value in asdict(config).items()}
    return model.estimate(problem, device, SimpleNamespace(**arrays))


def explain_method(problem: Problem, device: Device, method: str) -> str:
    """How the methods compare for a convolution's filter size; nothing for any other problem."""
    if not problem.product or not problem.window:
        return ""
    best: dict[str, float] = {}
    for config, seconds in zip(*pruned_space(problem, device), strict=True):
        best.setdefault(config["method"], seconds)
    (g, m, _, k), first = problem.sizes, problem.operator.inputs[0]
    others = (
        f"{name} {best[name] / best['direct']:.2f}" for name in sorted(best.keys() - {"direct"})
    )
    return (
        f"{method}: for a {'x'.join(map(str, problem.window))} filter im2col repeats the input "
        f"{g * m * k / prod(first.shape):.1f} times; estimated times over direct's: "
        f"{', '.join(others)}; "
    )
