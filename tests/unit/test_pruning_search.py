"""The budget, the agent and its history, on a problem whose best answer is known."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accc.tools.prune.budget import Budget
from accc.tools.prune.experience import Experience, returns_of
from accc.tools.prune.history import WAYS, Forecast, Lessons, Record, adapt
from accc.tools.prune.mlp import Mlp
from accc.tools.prune.residual import ResidualProcess
from accc.tools.prune.ridge import dense_solver
from accc.tools.prune.search import Episode, new_search
from accc.tools.prune.space import Cost, Part
from accc.tools.prune.sparsity import masked_solver
from accc.tools.prune.states import View


def view_of(count, share, step=1):
    """Equally costly parts, of which some lose far more by pruning than others."""
    sensitivity = np.exp(np.random.default_rng(count).normal(0, 1, count))
    curve = np.linspace(1, 0, 61) ** 3 / count
    parts = [Part(str(i), 60, step, i, False, h * curve) for i, h in enumerate(sensitivity)]
    cost = Cost(np.outer(np.ones(count), [0, 0, 1, 0]), np.zeros((count, count)), np.eye(count))
    return View(Budget(parts, cost, share * count))


def loss(view, counts):
    return sum(part.errors[count] for part, count in zip(view.budget.parts, counts, strict=True))


def least_loss(view):
    """The curves are convex, so the greedy choice is the best."""
    gains = np.sort([-np.diff(part.errors) for part in view.budget.parts], axis=None)
    return gains[: len(gains) - int(view.budget.limit * 60)].sum()


def searched(view, episodes, strategy="ddpg", lessons=None, seed=0):
    search = new_search(strategy, view, seed, lessons or Lessons())
    for _ in range(episodes):
        counts = search.propose()
        assert view.budget.allows(counts)
        search.observe(Episode(tuple(counts), 1 - loss(view, counts)))
    return search


def regret(search):
    return (1 - search.ranked()[0].reward) / least_loss(search.view) - 1


@pytest.fixture(scope="module")
def cold():
    return searched(view_of(8, 0.5), 50)


@given(st.lists(st.floats(-1, 2), min_size=5, max_size=5), st.sampled_from([1, 8]))
def test_any_ratios_use_up_the_budget(ratios, step):
    budget = view_of(5, 0.45, step).budget
    counts = budget.fit(np.array(ratios))
    assert 0.45 * 300 - step <= counts.sum() <= 0.45 * 300
    assert all(0 < count <= 60 and (count % step == 0 or count == 60) for count in counts)


@given(st.lists(st.floats(-1, 2), min_size=12, max_size=12), st.sampled_from([1, 8]))
def test_trades_fit_the_budget_and_leave_most_parts_alone(ratios, step):
    budget = view_of(12, 0.45, step).budget
    counts = budget.fit(np.array(ratios))
    traded = budget.trades(np.tile(counts, (200, 1)), 0.15, np.random.default_rng(0))
    assert len(np.unique(traded, axis=0)) > 10
    assert budget.allows(traded).all() and (traded > 0).all() and (traded <= 60).all()
    assert ((traded % step == 0) | (traded == 60)).all()
    assert (traded != counts).sum(axis=1).max() <= 5


def test_gradients_match_differences():
    random = np.random.default_rng(0)
    mlp = Mlp(random.normal(size=(5, 3)), 2, random)
    mlp.parameters += random.normal(0, 0.1, len(mlp.parameters))
    slope, direction = random.normal(size=(5, 2)), random.normal(size=len(mlp.parameters))
    before = mlp()
    mlp.descend(slope, 0, 0)
    mlp.parameters += 1e-7 * direction
    assert ((mlp() - before) * slope).sum() / 1e-7 == pytest.approx(mlp._gradient @ direction, 1e-4)


def test_the_agent_nears_the_optimum_and_beats_the_baselines(cold):
    assert regret(cold) < 0.03
    assert regret(cold) < regret(searched(cold.view, 50, "random")) / 2
    assert regret(cold) < regret(searched(cold.view, 1, "uniform")) / 10


def record_of(search):
    view, counts = search.view, np.array([x.counts for x in search.episodes])
    rewards, folds = zip(*((x.reward, x.fold) for x in search.episodes), strict=True)
    choices = counts / 60, view.actions(counts), rewards, folds
    return Record(
        "earlier", view.states, view.budget.layout, *choices, search.weights(), view.sensitivity
    )


def test_what_errors_cost_carries_over_to_a_deeper_network(cold):
    view = view_of(20, 0.5)
    assert regret(searched(view, 1, lessons=adapt(view, [record_of(cold)], ["guide"]))) < 0.02


@pytest.mark.slow
def test_the_agent_finds_gains_that_no_error_curve_shows(cold):
    """Channels matter more or less than their errors say. The best counts come from a knapsack.

    Rounding differs between processors and can change a search's path, so it takes several seeds.
    """
    view, shares = view_of(8, 0.4), []
    lessons = adapt(view, [replace(record_of(cold), repeatable=False)], WAYS)
    for seed in range(7):
        errors = np.array([part.errors for part in view.budget.parts])
        steps = -np.diff(errors) * np.random.default_rng(seed).normal(1, 2, (8, 60))
        losses, least = np.cumsum(steps[:, ::-1], axis=1)[:, ::-1], np.zeros(1)
        for row in losses:  # `least[n]` is for n units in the parts so far
            padded = np.pad(least, (0, 59), constant_values=np.inf)
            least = np.min([np.roll(padded, count) + x for count, x in enumerate(row)], axis=0)
        search = new_search("ddpg", view, seed, lessons)
        rankings = []
        for _ in range(100):
            counts = search.propose()
            lost = losses[np.arange(8), np.minimum(counts, 59)].sum()
            search.observe(Episode(tuple(counts), 1 - lost))
            rankings.append(search.ranked())
        first, best = search.episodes[0].reward, np.array([x[0].reward for x in rankings])
        shares.append((best - first) / (1 - least[: 192 + 1].min() - first))
        assert len(rankings[39]) == 40, "no episode is wasted on counts that were tried"
    share = np.median(shares, axis=0)
    assert share[39] > 0.7 and share[99] > 0.85


def test_only_repeatable_episodes_shape_the_residual(cold):
    record, view = record_of(cold), view_of(8, 0.4)
    assert adapt(view, [record], WAYS).replay[0].ratios is record.ratios
    assert adapt(view, [replace(record, repeatable=False)], WAYS).replay[0].ratios is None


def test_the_residual_is_sure_only_where_episodes_ran(cold):
    view, record = cold.view, record_of(cold)
    returns, ratios = returns_of(record.rewards[:10]), record.ratios[:10]
    folds = np.zeros(10, int)
    own = Experience(record.actions[:10], returns, folds, view.sensitivity.terms(ratios), ratios)
    residual = ResidualProcess(view, [own], np.zeros(3))
    residual.fit(residual.whiten(returns))
    (mean, near), (_, far) = residual.at(ratios), residual.at(1 - ratios)
    assert np.ptp(mean - returns) < 0.1 * np.ptp(returns)
    assert near.max() < far.min()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("count", "share"), [(8, 0.4), (20, 0.5)])
def test_each_way_of_history_helps_alone(cold, way, count, share):
    record, view = record_of(cold), view_of(count, share)
    lessons = adapt(view, [record], [way])
    used = {"agent": lessons.weights, "replay": lessons.replay, "guide": lessons.guides}
    assert [name for name in WAYS if used[name]] == [way]
    assert regret(searched(view, 4, lessons=lessons)) < regret(searched(view, 4)) / 2
    assert adapt(view, [record], []) == Lessons(None, [], [], [], [])


def test_the_masked_solver_is_least_squares_on_each_row():
    random = np.random.default_rng(0)
    x = random.normal(size=(12, 100))
    gram, moments = (x @ x.T)[None], random.normal(size=(1, 3, 12))
    mask = random.random(moments.shape) < 0.5
    found = masked_solver(gram, np.zeros(moments.shape), mask)(moments)
    assert not found[~mask].any()
    for row, kept in enumerate(mask[0]):
        exact = dense_solver(gram[:, kept][:, :, kept])(moments[:, row : row + 1, kept])
        np.testing.assert_allclose(found[0, row, kept], exact[0, 0], atol=1e-6)


def test_history_that_misleads_is_dropped(cold):
    """The earlier agent does the opposite of what is right here."""
    record, view = record_of(cold), cold.view
    flipped = {name: -x if "actor" in name else x for name, x in record.weights.items()}
    wrong = replace(record, actions=-record.actions, weights=flipped, repeatable=False)
    search = searched(view, 20, lessons=adapt(view, [wrong], ["agent"]))
    assert not search._lessons.sources and regret(search) < 0.01
    right = searched(view, 13, lessons=adapt(view, [record], WAYS))
    assert right._lessons.sources and right._fits == [1]


def test_a_run_counts_by_how_well_it_foretells_this_one(cold):
    (run,) = adapt(cold.view, [record_of(cold)], ["replay"]).replay
    forecast, noise = Forecast(cold.view, run), np.random.default_rng(0).normal(size=50)
    assert forecast.fit(run) == 1 and forecast.fit(replace(run, returns=-run.returns)) == 0
    assert forecast.fit(replace(run, returns=noise)) < 0.4


def test_a_lucky_fold_does_not_choose_the_winner():
    view = view_of(8, 0.5)
    search = new_search("ddpg", view, 0, Lessons())
    for number in range(40):
        counts, fold = search.propose(), number // 5 % 4
        search.observe(
            Episode(tuple(counts), 1 - loss(view, counts) * (1, 0.85, 1, 1)[fold], 0, fold)
        )
    luckiest = max(search.episodes, key=lambda episode: episode.reward)
    assert loss(view, search.ranked()[0].counts) < loss(view, luckiest.counts)
