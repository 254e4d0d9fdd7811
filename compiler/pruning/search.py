"""The strategies that propose episodes. Each is a function of its seed and the rewards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from accc.pruning.agent import Agent, Experience, returns_of
from accc.pruning.history import Lessons
from accc.pruning.states import View
from accc.runtime.formats import Array

STRATEGIES = ("ddpg", "uniform", "random")

# The deviation of the exploring noise, in actions: at first, its decay an episode, and at last.
_NOISE, _DECAY, _LEAST_NOISE = 0.18, 0.98, 0.04
# Episodes before a new agent starts to learn, and how many an inherited one counts as having seen.
_WARM_UP, _HEAD_START = 5, 50
# Every so many episodes, the actor runs without noise.
_GREEDY_EVERY = 3
_ROUNDINGS, _ROUNDING_NOISE = 12, 0.025
_GUIDED_EPISODES = 12
# Episodes after which those of earlier runs count half as much as at first.
_REPLAY_WEIGHT, _REPLAY_HALF_LIFE = 0.5, 10


@dataclass(frozen=True)
class Episode:
    counts: tuple[int, ...]
    reward: float
    seconds: float = 0.0


class Search:
    """Random search, which the other strategies refine."""

    def __init__(self, view: View, seed: int) -> None:
        self.view, self.episodes = view, list[Episode]()
        self._seed = seed

    def _noise(self, deviation: float, draw: int = 0) -> Array:
        random = np.random.default_rng([self._seed, len(self.episodes), draw])
        return random.normal(0, deviation, len(self.view.states))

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
    def __init__(self, view: View, seed: int, lessons: Lessons) -> None:
        super().__init__(view, seed)
        self._agent, self._lessons = Agent(view, np.random.default_rng(seed)), lessons
        if lessons.weights:
            self._agent.inherit(lessons.weights)
        for _ in range(_WARM_UP if lessons.replay else 0):
            self._agent.learn(self._earlier(), view.actions(view.counts(self._agent.act())))

    def _earlier(self) -> list[Experience]:
        fading = _REPLAY_WEIGHT / (1 + len(self.episodes) / _REPLAY_HALF_LIFE)
        return [replace(x, weight=x.weight * fading) for x in self._lessons.replay]

    def _best(self) -> Array:
        return self.view.actions(np.array(self.ranked()[0].counts))

    def propose(self) -> Array:
        done, guides = len(self.episodes), self._lessons.guides
        if done < len(guides):
            return self.view.counts(guides[done])
        actions = self._agent.act()
        if guides and done < _GUIDED_EPISODES:
            guide = guides[int(np.argmax([x.reward for x in self.episodes[: len(guides)]]))]
            actions += (1 - done / _GUIDED_EPISODES) * (guide - actions)
        age = done + (_HEAD_START if self._lessons.weights else 0)
        deviation = max(_NOISE * _DECAY**age, _LEAST_NOISE)
        if (done - len(guides)) % _GREEDY_EVERY == 0:
            # Channels are whole, so the critic chooses among a few roundings that are still new.
            seen = {episode.counts for episode in self.episodes}
            near = [actions + self._noise(_ROUNDING_NOISE * (i > 0), i) for i in range(_ROUNDINGS)]
            if new := [x for x in map(self.view.counts, near) if tuple(x) not in seen]:
                return max(new, key=lambda counts: self._agent.value(self.view.actions(counts)))
        return self.view.counts(actions + self._noise(deviation))

    def observe(self, episode: Episode) -> None:
        super().observe(episode)
        if len(self.episodes) >= _WARM_UP or self._lessons.sources:
            actions = self.view.actions(np.array([x.counts for x in self.episodes]))
            own = Experience(actions, returns_of([x.reward for x in self.episodes]))
            self._agent.learn([own, *self._earlier()], self._best())

    def weights(self) -> Mapping[str, Array]:
        return self._agent.weights()


def new_search(strategy: str, view: View, seed: int, lessons: Lessons) -> Search:
    if strategy == "ddpg":
        return AgentSearch(view, seed, lessons)
    return UniformSearch(view, seed) if strategy == "uniform" else Search(view, seed)
