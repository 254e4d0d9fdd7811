"""A model with its data: everything that does not change from one episode, or run, to the next."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from accc.runtime.data import Data
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.tools.prune.budget import Budget, unreachable
from accc.tools.prune.channels import ChannelSpace
from accc.tools.prune.dependences import Dependences
from accc.tools.prune.layers import find_layers, node_macs
from accc.tools.prune.loading import normalise
from accc.tools.prune.network import Network
from accc.tools.prune.refit import Calibration
from accc.tools.prune.reward import Scorer
from accc.tools.prune.rotation import Rotation
from accc.tools.prune.samples import divide
from accc.tools.prune.search import Episode, Search
from accc.tools.prune.space import Space
from accc.tools.prune.sparsity import WeightSpace, fits_two_of_four
from accc.tools.prune.store import Run

_log = logging.getLogger("accc")


class Problem:
    """`pattern` is `channels`, `unstructured` or `2:4`. `multiple` is the channels' step."""

    def __init__(
        self,
        original: Network,
        data: Data,
        pattern: str = "channels",
        rewarded: int | None = None,
        multiple: int = 1,
        classifier: bool | None = None,
    ) -> None:
        self.network = network = normalise(original, data)
        self.layers = find_layers(network, transposed=pattern == "channels")
        if not self.layers:
            integers = (k for k, x in network.constants.items() if x.ndim > 1 and x.itemsize == 1)
            quantised = next((k for k in integers if network.constants[k].dtype != bool), None)
            raise Error(
                "the model has no Conv, Gemm or MatMul with constant floating-point weights"
                + (f"; {quantised!r} is quantised, so prune the float model" if quantised else "")
            )
        self.macs = sum(node_macs(network, node) for node in network.nodes)
        self.samples = divide(data, network, self.layers, rewarded)
        self.scorer = Scorer(network, self.samples.rewarded, "--data", classifier)
        self._rewards: dict[tuple[int, ...], float] = {}
        self._make_space = (
            self._channels(multiple) if pattern == "channels" else self._weights(pattern == "2:4")
        )

    def _channels(self, multiple: int) -> Callable[[Calibration], Space]:
        dependences = Dependences(self.network, self.layers)
        if not dependences.groups:
            obstacles = dependences.obstacles() or "ops that join all of a layer's channels"
            remedy = "prune the float model" if "the quantised" in obstacles else "try --sparsity"
            raise Error(f"no channel can be removed: they are kept by {obstacles}; {remedy}")
        return lambda found: ChannelSpace(self.network, dependences, found, multiple)

    def _weights(self, two_of_four: bool) -> Callable[[Calibration], Space]:
        layers = [layer for layer in self.layers if not two_of_four or fits_two_of_four(layer)]
        if not layers:
            raise Error(
                "2:4 needs a layer whose input channels are a multiple of 4; try --sparsity"
            )
        if names := [repr(layer.name) for layer in self.layers if layer not in layers]:
            listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
            _log.info("left dense, since their input channels are no multiple of 4: %s", listed)
        return lambda found: WeightSpace(self.network, layers, found, two_of_four)

    def calibrate(self) -> None:
        """The slow part, apart so that bad input is refused before it. It sets `space`."""
        samples = self.samples.calibration, self.samples.held_out
        self.calibration = Calibration(self.network, self.layers, *samples)
        self.space = self._make_space(self.calibration)

    def budget(self, share: float, option: str = "macs", value: float | None = None) -> Budget:
        """A share of the space's own cost, which the user gave as `--option value`."""
        space = self.space
        dense = space.cost(np.ones(len(space.parts)))
        budget = Budget(space.parts, space.cost, share * dense)
        if budget.lowest > budget.limit:
            raise unreachable(option, value or share, budget.lowest / dense, space.obstacles())
        return budget

    def reward(self, counts: Array) -> float:
        """On the reward samples, which are the first fold of a rotation."""
        if (key := tuple(counts.tolist())) not in self._rewards:
            self._rewards[key] = self.scorer(self.space.sketch(counts)).reward
        return self._rewards[key]

    def explore(self, search: Search, run: Run, episodes: int) -> Iterator[Episode]:
        """Yields each episode. Stored ones are shown to the search again, which restores it."""
        anchor = cache(lambda: self.space.sketch(search.view.budget.uniform()[0]))
        rotation = Rotation(self.scorer, self.samples, anchor)
        for episode in run.episodes[:episodes]:
            search.observe(episode)
            if not episode.fold:
                self._rewards[episode.counts] = episode.reward
            yield episode
        while len(search.episodes) < episodes:
            start = time.perf_counter()
            counts = search.propose()
            if fold := rotation.fold_of(len(search.episodes)) if search.adapts else 0:
                reward = rotation.reward(self.space.sketch(counts), fold)
            else:
                reward = self.reward(counts)
            episode = Episode(tuple(counts.tolist()), reward, fold=fold)
            search.observe(episode)
            run.save_agent(search.weights())
            run.append(replace(episode, seconds=time.perf_counter() - start))
            yield episode
