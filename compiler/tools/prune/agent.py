"""A DDPG agent: a deterministic actor that climbs a critic, which learns from replayed episodes.

An episode is rewarded only at its end, and its steps are deterministic, so its return is a baseline
plus the sum of its actions' advantages. The critic is fitted to that sum over whole episodes rather
than by one-step bootstrapping, which would need hundreds of episodes to carry a reward back through
30 layers. An advantage is a concave parabola in the action, with coefficients from a network.
The critic's `ResidualProcess` adds what the parabolas miss.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from accc.runtime.formats import Array
from accc.tools.prune.experience import NOISE, Experience
from accc.tools.prune.mlp import Mlp
from accc.tools.prune.residual import ResidualProcess
from accc.tools.prune.sensitivity import TRAITS
from accc.tools.prune.states import View

_CRITIC_STEPS, _CRITIC_RATE = 60, 3e-3
_ACTOR_STEPS, _ACTOR_RATE = 20, 1e-3
_TARGET_RATE = 0.05
_CURVATURE = 2.0
_CRITIC_PRIOR, _ACTOR_PRIOR = 1e-3, 0.05
# How firmly the actor is held near the best episode, where the critic has seen most.
_TRUST = 2.0
_REPLAYED = 160
# The actor sees the sensitivity as the parabola through three ratios that are this far apart.
_REACH = 0.08


def weight_shapes(states: Array) -> dict[str, tuple[int, ...]]:
    """Of `Agent.weights`, for parts with these states."""
    shapes: dict[str, tuple[int, ...]] = {"harm": (TRAITS,)}
    for name, outputs in (("actor", 1), ("critic", 2)):
        mlp = Mlp(states, outputs, np.random.default_rng(0))
        shapes |= {name: mlp.shared.shape, f"{name}_table": mlp.table.shape}
    return shapes


class Agent:
    def __init__(self, view: View, random: np.random.Generator) -> None:
        self._view, self._sensitivity = view, np.zeros(TRAITS)
        self._residual: ResidualProcess | None = None
        self._actor, self._critic = Mlp(view.states, 1, random), Mlp(view.states, 2, random)
        self._target = Mlp(view.states, 2, random)
        self._target.parameters[:] = self._critic.parameters

    def weights(self) -> dict[str, Array]:
        networks = {"actor": self._actor, "critic": self._target}
        shared = {name: mlp.shared for name, mlp in networks.items()}
        shared["harm"] = self._residual.traits if self._residual else self._sensitivity
        return shared | {f"{name}_table": mlp.table for name, mlp in networks.items()}

    def inherit(self, weights: Mapping[str, Array]) -> None:
        """Start from another agent's `weights`, whose tables have a row for each part here."""
        for name, mlp in (("actor", self._actor), ("critic", self._critic)):
            mlp.inherit(weights[name], weights[f"{name}_table"])
        self._target.parameters[:] = self._critic.parameters
        self._sensitivity = weights["harm"]

    def act(self) -> Array:
        """An action for each part, from its state."""
        return self._actor()[:, 0]

    def values(self, actions: Array) -> tuple[Array, Array]:
        """The critic's sum of advantages for each row of actions, and its deviation."""
        smooth = self._terms(actions) @ np.concatenate(_coefficients(self._target))
        ratios = self._view.ratios(actions)
        if not self._residual:
            return smooth + self._view.sensitivity.terms(ratios) @ self._sensitivity, np.full(
                len(ratios), NOISE
            )
        mean, deviation = self._residual.at(ratios)
        return smooth + mean, deviation

    def _terms(self, actions: Array) -> Array:
        """What multiplies the parabolas' coefficients."""
        return np.column_stack([self._view.shares * actions, -self._view.shares * actions**2])

    def train_critic(self, own: Experience, earlier: Sequence[Experience]) -> None:
        """Generalised least squares, in which the Gaussian process counts as correlated noise."""
        replay = [x.best(_REPLAYED) for x in (own, *earlier)]
        if all(len(x.returns) == 1 for x in replay):
            return
        self._residual = residual = ResidualProcess(self._view, replay, self._sensitivity)
        rows = [
            np.column_stack(
                [
                    self._terms(x.actions),
                    x.returns - x.returns[0] - x.sensitivities @ self._sensitivity,
                ]
            )
            for x in replay
        ]
        whitened = residual.whiten(np.concatenate(rows))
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
        residual.fit(returns - terms @ np.concatenate(_coefficients(self._target)))

    def _sensitivity_near(self, anchor: Array) -> Array:
        """The slopes and curvatures of quadratic fits to the loss, around some actions."""
        view, (low, high) = self._view, self._view.bounds
        weights = (
            self._residual.weights
            if self._residual
            else view.sensitivity.traits @ self._sensitivity
        )
        reach = min(_REACH / view.span, (high - low) / 2)
        centre = np.clip(anchor, low + reach, high - reach)
        below, at, above = (
            view.sensitivity.gains(view.ratios(anchor + np.diag(centre + move - anchor))) @ weights
            for move in (-reach, 0, reach)
        )
        curvature = np.maximum(2 * at - below - above, 0) / (2 * reach**2)
        slope = (above - below) / (2 * reach) + 2 * curvature * centre
        return np.asarray(np.array([slope, curvature]) / view.shares)

    def train_actor(self, anchor: Array) -> None:
        """`anchor` holds the best actions that are known."""
        view, (low, high) = self._view, self._view.bounds
        slope, curvature = np.array(_coefficients(self._target)) + self._sensitivity_near(anchor)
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
