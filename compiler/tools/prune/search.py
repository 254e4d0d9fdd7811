"""The strategies that propose episodes. Each is a function of its seed and the rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import norm

from accc.runtime.formats import Array
from accc.tools.prune.agent import Agent
from accc.tools.prune.experience import Experience, returns_of
from accc.tools.prune.history import Forecast, Lessons
from accc.tools.prune.states import View

STRATEGIES = ("ddpg", "uniform", "random")

# The deviation of the exploring noise, in actions: at first, and its decay an episode.
_NOISE, _DECAY = 0.18, 0.98
# Episodes before a new agent starts to learn.
_WARM_UP = 5
# Every so many of the noisy episodes, the actor runs without noise.
_GREEDY_EVERY = 3
_GUIDED_EPISODES = 6
# What a replayed episode counts at first, and the episodes after which it counts half of that:
# if it would get the same reward here, and if not. Those of a less similar problem count less,
# and fade sooner.
_SAME_REPLAY, _OTHER_REPLAY = (3.0, 100), (0.5, 10)
# History is on trial for so many episodes, and is dropped if no run of it fits better than this.
_TRIAL, _LEAST_FIT = 12, 0.2
# The critic rounds the actor's choice in so many rounds, each of so many moves of this deviation.
_ROUNDS, _MOVES, _MOVE = 3, 64, 0.08
# It explores in so many rounds, each of so many trades of this reach from the best few candidates.
_TRADING_ROUNDS, _TRADES, _REACH, _CANDIDATES = 8, 75, 0.15, 4
# The price of leaving the actor's choice, when it rounds and when it explores.
_SHORT_LEASH, _LONG_LEASH = 1.0, 0.2


@dataclass(frozen=True)
class Episode:
    """`fold` numbers the samples that gave the reward."""

    counts: tuple[int, ...]
    reward: float
    seconds: float = 0.0
    fold: int = 0


class Search:
    """Random search, which the other strategies refine.

    One that `adapts` to its rewards could fit their samples, so those rotate.
    """

    adapts = False

    def __init__(self, view: View, seed: int) -> None:
        self.view, self.episodes = view, list[Episode]()
        self._seed = seed

    def _random(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, len(self.episodes)])

    def _noise(self, deviation: float) -> Array:
        return self._random().normal(0, deviation, len(self.view.states))

    def propose(self) -> Array:
        return self.view.counts(self._noise(_NOISE))

    def observe(self, episode: Episode) -> None:
        self.episodes.append(episode)

    def weights(self) -> Mapping[str, Array] | None:
        return None

    def ranked(self) -> list[Episode]:
        """The distinct episodes, best first."""
        distinct = {episode.counts: episode for episode in self.episodes}
        return sorted(distinct.values(), key=lambda episode: -episode.reward)


class UniformSearch(Search):
    def propose(self) -> Array:
        choices = self.view.budget.uniform()
        return choices[len(self.episodes) % len(choices)]


class AgentSearch(Search):
    """A new agent explores by noise for `noisy_episodes`. An inherited one has those behind it."""

    adapts, noisy_episodes = True, 50

    def __init__(self, view: View, seed: int, lessons: Lessons) -> None:
        super().__init__(view, seed)
        self._agent, self._lessons = Agent(view, np.random.default_rng(seed)), lessons
        if lessons.weights:
            self._agent.inherit(lessons.weights)
        self._forecasts = [Forecast(view, x) for x in lessons.replay]
        self._fits, self._ranking = [1.0] * len(lessons.replay), list[Episode]()
        # After history's own proposals, even ratios run as a control.
        self._control = max(len(lessons.guides), 1) if lessons.sources else None
        for _ in range(_WARM_UP if lessons.replay else 0):
            # One episode, with whatever reward, only fixes the run's baseline.
            counts = view.counts(self._agent.act())
            self._agent.train_critic(self._experience([Episode(tuple(counts), 0)]), self._earlier())
            self._agent.train_actor(view.actions(counts))

    def _experience(self, episodes: Sequence[Episode]) -> Experience:
        view, counts = self.view, np.array([x.counts for x in episodes])
        returns, folds = (
            returns_of([x.reward for x in episodes]),
            np.array([x.fold for x in episodes]),
        )
        ratios = counts / view.budget.sizes
        return Experience(
            view.actions(counts), returns, folds, view.sensitivity.terms(ratios), ratios
        )

    def _earlier(self) -> list[Experience]:
        faded = []
        for x, fit in zip(self._lessons.replay, self._fits, strict=True):
            weight, half_life = _OTHER_REPLAY if x.ratios is None else _SAME_REPLAY
            age = len(self.episodes) / half_life
            if fit >= _LEAST_FIT:
                faded.append(replace(x, weight=fit**2 * weight * x.weight / (1 + age / x.weight)))
        return faded

    def _is_misled(self) -> bool:
        done, rewards = len(self.episodes), [x.reward for x in self.episodes]
        if self._control is None or not self._control < done <= _TRIAL:
            return False
        lost = rewards[self._control] > max(rewards[: self._control])
        return lost or max(self._fits, default=1) < _LEAST_FIT

    def _start_afresh(self) -> None:
        """As without history, but for the episodes that have run."""
        self._agent = Agent(self.view, np.random.default_rng(self._seed))
        self._lessons, self._forecasts, self._fits, self._control = Lessons(), [], [], None

    def ranked(self) -> list[Episode]:
        """Rewards from several folds do not compare, so the critic's means over them decide."""
        return self._ranking or super().ranked()

    def propose(self) -> Array:
        done, guides = len(self.episodes), self._lessons.guides
        if done < len(guides):
            return self.view.counts(guides[done])
        if done == self._control:
            return self.view.budget.uniform()[0]
        actions = self._agent.act()
        if guides and done < _GUIDED_EPISODES:
            guide = guides[int(np.argmax([x.reward for x in self.episodes[: len(guides)]]))]
            actions += (1 - done / _GUIDED_EPISODES) * (guide - actions)
        if self._lessons.weights or done >= self.noisy_episodes:
            return self._explored(actions) if done else self._rounded(actions)
        if (done - len(guides)) % _GREEDY_EVERY == 0 and self._has_learnt():
            return self._rounded(actions)
        return self.view.counts(actions + self._noise(_NOISE * _DECAY**done))

    def _has_learnt(self) -> bool:
        return len(self.episodes) >= _WARM_UP or bool(self._lessons.sources)

    def _judge(self, counts: Array, actions: Array, leash: float) -> tuple[Array, Array]:
        """The critic's values, less the price of leaving `actions`, and their deviations."""
        found = self.view.actions(counts)
        values, deviations = self._agent.values(found)
        return values - leash * (found - actions) ** 2 @ self.view.shares, deviations

    def _tried(self, counts: Array) -> Array:
        seen = {x.counts for x in self.episodes}
        return np.array([tuple(row) in seen for row in counts.tolist()])

    def _rounded(self, actions: Array) -> Array:
        """Channels are whole, so the critic picks among untried counts near the actor's choice."""
        view, random = self.view, self._random()
        centre, shape = actions, (_MOVES, len(actions))
        for _ in range(_ROUNDS):
            moves = random.normal(0, _MOVE, shape) * (random.random(shape) < 0.25)
            moves[0] = 0
            near = view.counts(centre + moves)
            values = self._judge(near, actions, _SHORT_LEASH)[0] - 1e3 * self._tried(near)
            centre = view.actions(best := near[values.argmax()])
        return np.asarray(best)

    def _explored(self, actions: Array) -> Array:
        """Climbs from the actor's choice and the best episodes, by the expected improvement."""
        budget, random = self.view.budget, self._random()
        known = [x.counts for x in self.ranked()[: _CANDIDATES - 1]]
        best = np.array([*known, self.view.counts(actions)])
        record = self._judge(best[:1], actions, _LONG_LEASH)[0]
        for _ in range(_TRADING_ROUNDS):
            traded = budget.trades(np.tile(best, (_TRADES, 1)), _REACH, random)
            near = np.unique(np.vstack([best, traded]), axis=0)
            values, deviations = self._judge(near, actions, _LONG_LEASH)
            lead = (values - record) / deviations
            gains = deviations * (lead * norm.cdf(lead) + norm.pdf(lead))
            best = near[np.lexsort([-lead, -gains, self._tried(near)])[:_CANDIDATES]]
        return np.asarray(best[0])

    def observe(self, episode: Episode) -> None:
        super().observe(episode)
        own = self._experience(self.episodes)
        self._fits = [forecast.fit(own) for forecast in self._forecasts]
        if self._is_misled():
            self._start_afresh()
        if not self._has_learnt():
            return
        self._agent.train_critic(own, self._earlier())
        if own.folds.any():
            order = np.argsort(-self._agent.values(own.actions)[0], kind="stable")
            self._ranking = list(
                {self.episodes[i].counts: self.episodes[i] for i in order}.values()
            )
        self._agent.train_actor(self.view.actions(np.array(self.ranked()[0].counts)))

    def weights(self) -> Mapping[str, Array]:
        return self._agent.weights()


def new_search(strategy: str, view: View, seed: int, lessons: Lessons) -> Search:
    if strategy == "ddpg":
        return AgentSearch(view, seed, lessons)
    return UniformSearch(view, seed) if strategy == "uniform" else Search(view, seed)
