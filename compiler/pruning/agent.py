"""A DDPG agent: a deterministic actor that climbs a critic, which learns from replayed episodes.

An episode is rewarded only at its end, and its steps are deterministic, so its return is a baseline
plus the sum of its actions' advantages. The critic is fitted to that sum over whole episodes rather
than by one-step bootstrapping, which would need hundreds of episodes to carry a reward back through
30 layers. An advantage is a concave parabola in the action, with coefficients from a network.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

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
_REPLAYED = 256


@dataclass(frozen=True)
class Experience:
    """Episodes of one run, which share a baseline. `actions` is [episode, part]."""

    actions: Array
    returns: Array
    weight: float = 1.0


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
        self._view = view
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

    def value(self, actions: Array) -> float:
        """The sum of the actions' advantages."""
        slope, curvature = _coefficients(self._target)
        return float(self._view.shares @ (slope * actions - curvature * actions**2))

    def learn(self, replay: Sequence[Experience], anchor: Array) -> None:
        """`anchor` holds the best actions that are known."""
        self._train_critic([x for x in replay if len(x.returns) > 1])
        self._train_actor(anchor)

    def _train_critic(self, replay: Sequence[Experience]) -> None:
        if not replay:
            return
        rows = np.concatenate([self._centred(experience) for experience in replay])
        terms, returns = rows[:, :-1], rows[:, -1]
        for _ in range(_CRITIC_STEPS):
            slope, curvature = _coefficients(self._critic)
            residuals = terms @ np.concatenate([slope, curvature]) - returns
            gradient = (residuals @ terms).reshape(2, -1).T
            gradient[:, 1] *= curvature
            self._critic.descend(gradient, _CRITIC_RATE, _CRITIC_PRIOR)
            self._target.parameters += _TARGET_RATE * (
                self._critic.parameters - self._target.parameters
            )

    def _centred(self, experience: Experience) -> Array:
        """A weighted row for each episode: what multiplies the coefficients, then the return."""
        best = np.argsort(-experience.returns, kind="stable")[:_REPLAYED]
        actions, returns, shares = (
            experience.actions[best],
            experience.returns[best],
            self._view.shares,
        )
        # A parabola fits only near the top, so the worst episodes count less.
        gaps = returns[0] - returns
        weights = 1 / (1 + (gaps / (np.median(gaps) + 1e-9)) ** 2)
        rows = np.column_stack([shares * actions, -shares * actions**2, returns])
        rows -= weights @ rows / weights.sum()
        return np.asarray(rows * np.sqrt(weights * experience.weight)[:, None])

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
