"""A latency budget goes where the time is, on made-up targets whose times are known."""

import numpy as np
import pytest
from networks import Graph
from prunable import DATA, SHAPE, conv

from accc.runtime.errors import Error
from accc.tools.prune.compiling import Measurement
from accc.tools.prune.loading import read_network
from accc.tools.prune.problem import Problem
from accc.tools.prune.target_cost import target_cost


def chosen(pattern, share, seconds, aligned=1):
    """The counts for three hidden layers of 64 channels, where `seconds` times a layer."""
    g = Graph()
    x = g.input("x", ["n", *SHAPE])
    for c, k in ((3, 64), (64, 64), (64, 64), (64, 4)):
        x = g.op("Relu", conv(g, x, c, k, 1))
    problem = Problem(read_network(g.model(x)), DATA, pattern, multiple=4)
    problem.calibrate()

    def compile(counts):
        constants = problem.space.cut(counts).constants
        rows = [problem.network.nodes.index(layer.node) for layer in problem.layers]
        times = [seconds(i, constants[layer.weight]) for i, layer in enumerate(problem.layers)]
        return Measurement(sum(times), dict(zip(rows, times, strict=True)))

    cost = target_cost(problem.space, "latency", compile, aligned)
    budget = cost.budget(share)
    counts = cost.settle(budget, budget.uniform()[0])
    assert cost(counts) <= share * cost(budget.sizes)
    return counts, budget


def test_channels_go_in_the_steps_of_each_layers_tiles():
    def seconds(layer, w):
        tile = (4, 16, 64, 4)[layer]
        return len(w) + -len(w) % tile

    counts, budget = chosen("channels", 0.7, seconds)
    assert [part.step for part in budget.parts] == [4, 16, 64]
    assert counts[0] < 64 and counts[1] in (16, 32, 48) and counts[2] == 64


def test_wide_layers_stay_aligned_while_the_budget_allows():
    """The estimate cannot see what misaligned rows cost."""
    counts, budget = chosen("channels", 0.7, lambda _, w: len(w), aligned=16)
    assert [part.step for part in budget.parts] == [16] * 3 and not (counts % 16).any()
    for share, aligned in ((0.7, 64), (0.2, 16)):
        _, budget = chosen("channels", share, lambda _, w: len(w), aligned)
        assert [part.step for part in budget.parts] == [4] * 3


def sparse_kernels(layer, w):
    """They take the middle layers, and overtake dense ones at 70% zeros."""
    return (5, 100, 10, 5)[layer] * (min(1, 0.1 + 3 * (w != 0).mean()) if layer in (1, 2) else 1)


def test_zeros_go_only_where_they_save_time():
    counts, budget = chosen("unstructured", 0.7, sparse_kernels)
    assert counts[1] / budget.sizes[1] == pytest.approx(0.18, abs=0.01)
    assert (counts == budget.sizes).tolist() == [True, False, True, True]
    counts, _ = chosen("unstructured", 0.25, sparse_kernels)
    assert (counts == budget.sizes).tolist() == [True, False, False, True]
    with pytest.raises(Error, match=r"0\.23 of the dense model's time remains"):
        chosen("unstructured", 0.2, sparse_kernels)


def test_two_of_four_takes_the_layers_that_buy_the_time():
    def seconds(layer, w):
        return (5, 10, 100, 5)[layer] * (0.6 if np.count_nonzero(w) <= w.size / 2 else 1)

    counts, budget = chosen("2:4", 0.7, seconds)
    assert (counts / budget.sizes).tolist() == [1, 0.5, 1]
