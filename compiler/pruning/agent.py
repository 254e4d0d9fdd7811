"""A DDPG agent: a deterministic actor that climbs a critic, which learns from replayed episodes.

An episode is rewarded only at its end, and its steps are deterministic, so its return is a baseline
plus the sum of its actions' advantages. The critic is fitted to that sum over whole episodes rather
than by one-step bootstrapping, which would need hundreds of episodes to carry a reward back through
30 layers. An advantage is a concave parabola in the action, with coefficients from a network.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, cholesky, solve_triangular

from accc.pruning.mlp import Mlp
from accc.pruning.states import View
from accc.runtime.formats import Array

_CRITIC_STEPS, _CRITIC_RATE = 60, 3e-3
_ACTOR_STEPS, _ACTOR_RATE = 20, 1e-3
_TARGET_RATE = 0.05
_CURVATURE = 2.0
_CRITIC_PRIOR, _ACTOR_PRIOR = 1e-3, 0.05
# How firmly the actor is held near the best episode, where the critic has seen most.
_TRUST = 2.0
_REPLAYED = 160
# The height is in deviations of an episode's noise.
_KNOTS, _BUMP_WIDTH, _BUMP_HEIGHT = np.linspace(0, 1, 17), 0.09, 1.5


@dataclass(frozen=True)
class Experience:
    """Episodes of one run, which share a baseline. `actions` is [episode, part].

    `ratios` are those that really ran, if they ran on this network.
    """

    actions: Array
    returns: Array
    ratios: Array | None
    weight: float = 1.0

    def best(self, count: int) -> "Experience":
        order = np.argsort(-self.returns, kind="stable")[:count]
        ratios = None if self.ratios is None else self.ratios[order]
        return Experience(self.actions[order], self.returns[order], ratios, self.weight)

    def covariance(self) -> Array:
        """Of the unknown baseline and the noise. A parabola fits the worst episodes least."""
        gaps = self.returns.max() - self.returns
        noise = 1 + (gaps / (np.median(gaps) + 1e-3)) ** 2
        return np.asarray(1e4 + np.diag(noise / self.weight))


class _Bumps:
    """What the parabolas miss: a part's channels are few, and some matter more than others.

    It is linear in narrow tents over each part's ratio. Ratios of NaN give nothing.
    """

    def __init__(self, view: View) -> None:
        self._scales = _BUMP_HEIGHT * np.sqrt(view.shares)[:, None]
        self.weights = np.zeros(len(view.shares) * len(_KNOTS))

    def features(self, ratios: Array) -> Array:
        tents = np.fmax(1 - np.abs(ratios[..., None] - _KNOTS) / _BUMP_WIDTH, 0)
        return np.asarray((tents * self._scales).reshape(len(ratios), -1))

    def at(self, ratios: Array) -> Array:
        return np.asarray(self.features(ratios) @ self.weights)


def returns_of(rewards: Sequence[float]) -> Array:
    """Halving the loss of reward counts the same at every budget and in every network."""
    return np.asarray(-np.log(np.maximum(1 - np.array(rewards), 1e-9)))


def weight_shapes(states: Array) -> dict[str, tuple[int, ...]]:
    """Of `Agent.weights`, for parts with these states."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, outputs in (("actor", 1), ("critic", 2)):
        mlp = Mlp(states, outputs, np.random.default_rng(0))
        shapes |= {name: mlp.shared.shape, f"{name}_table": mlp.table.shape}
    return shapes


class Agent:
    def __init__(self, view: View, random: np.random.Generator) -> None:
        self._view, self._bumps = view, _Bumps(view)
        self._actor, self._critic = Mlp(view.states, 1, random), Mlp(view.states, 2, random)
        self._target = Mlp(view.states, 2, random)
        self._target.parameters[:] = self._critic.parameters

    def weights(self) -> dict[str, Array]:
        networks = {"actor": self._actor, "critic": self._target}
        shared = {name: mlp.shared for name, mlp in networks.items()}
        return shared | {f"{name}_table": mlp.table for name, mlp in networks.items()}

    def inherit(self, weights: Mapping[str, Array]) -> None:
        """Start from another agent's `weights`, whose tables have a row for each part here."""
        for name, mlp in (("actor", self._actor), ("critic", self._critic)):
            mlp.inherit(weights[name], weights[f"{name}_table"])
        self._target.parameters[:] = self._critic.parameters

    def act(self) -> Array:
        """An action for each part, from its state."""
        return self._actor()[:, 0]

    def values(self, actions: Array) -> Array:
        """The critic's sum of advantages, for each row of actions."""
        smooth = self._terms(actions) @ np.concatenate(_coefficients(self._target))
        ratios = self._view.budget.even + self._view.span * actions
        return np.asarray(smooth + self._bumps.at(ratios))

    def learn(self, replay: Sequence[Experience], anchor: Array) -> None:
        """`anchor` holds the best actions that are known."""
        if replay := [x.best(_REPLAYED) for x in replay if len(x.returns) > 1]:
            self._train_critic(replay)
        self._train_actor(anchor)

    def _terms(self, actions: Array) -> Array:
        """What multiplies the parabolas' coefficients."""
        return np.column_stack([self._view.shares * actions, -self._view.shares * actions**2])

    def _train_critic(self, replay: Sequence[Experience]) -> None:
        """Generalised least squares, in which baselines and bumps count as correlated noise."""
        ratios = [
            np.full(x.actions.shape, np.nan) if x.ratios is None else x.ratios for x in replay
        ]
        bumps = self._bumps.features(np.concatenate(ratios))
        covariance = bumps @ bumps.T + block_diag(*(x.covariance() for x in replay))
        factor = cholesky(covariance, lower=True, check_finite=False)
        rows = [np.column_stack([self._terms(x.actions), x.returns - x.returns[0]]) for x in replay]
        whitened = solve_triangular(factor, np.concatenate(rows), lower=True, check_finite=False)
        terms, returns = whitened[:, :-1], whitened[:, -1]
        for _ in range(_CRITIC_STEPS):
            slope, curvature = _coefficients(self._critic)
            residuals = terms @ np.concatenate([slope, curvature]) - returns
            gradient = (residuals @ terms).reshape(2, -1).T
            gradient[:, 1] *= curvature
            self._critic.descend(gradient, _CRITIC_RATE, _CRITIC_PRIOR)
            self._target.parameters += _TARGET_RATE * (
                self._critic.parameters - self._target.parameters
            )
        left = returns - terms @ np.concatenate(_coefficients(self._target))
        self._bumps.weights = solve_triangular(factor, left, trans="T", lower=True) @ bumps

    def _train_actor(self, anchor: Array) -> None:
        view, (low, high) = self._view, self._view.bounds
        slope, curvature = _coefficients(self._target)
        shares = view.shares_at(anchor)
        for _ in range(_ACTOR_STEPS):
            wanted = self.act()
            actions = np.clip(wanted, low, high)
            gain = (slope - 2 * curvature * actions) * view.shares / shares
            gain += _TRUST * (anchor - actions)
            # What one part takes from the budget, the others pay, at the price of their mean gain.
            price = shares @ gain
            for _ in range(2):
                free = shares * np.where(gain > price, wanted < high, wanted > low) + 1e-9 * shares
                price = free @ gain / free.sum()
            price += 2 * _TRUST * shares @ (actions - anchor)
            # The actor may ask for a little more than is possible, so that noise leaves it there.
            goal = np.clip(wanted + (gain - price) / (2 * curvature + _TRUST), low, high + 0.05)
            self._actor.descend((wanted - goal)[:, None], _ACTOR_RATE, _ACTOR_PRIOR)


def _coefficients(critic: Mlp) -> tuple[Array, Array]:
    slope, logarithm = critic().T
    return slope, _CURVATURE * np.exp(np.clip(logarithm, -5, 5))
