"""Scores episodes on several folds of samples in turn, so that a search cannot fit one of them."""

from collections.abc import Callable

from accc.tools.prune.network import Network
from accc.tools.prune.reward import Scorer
from accc.tools.prune.samples import Division

_FOLDS, _EPISODES_A_TURN = 4, 5
# A fold of calibration samples must show at least this share of the first fold's loss.
_HONEST = 0.8


class Rotation:
    """Fold 0 is the reward samples. The others are scaled to it by the loss of one `anchor`.

    They are the last of the other samples, which calibrate only if data is short. Where the refit
    has learnt them by heart they would hide its errors, so fold 0 takes their turn.
    """

    def __init__(self, first: Scorer, samples: Division, anchor: Callable[[], Network]) -> None:
        self._first, self._samples, self._anchor = first, samples, anchor
        self._count = min(1 + len(samples.others) // len(samples.rewarded), _FOLDS)
        self._scorers = {0: first}
        self._losses: dict[int, float] = {}

    def fold_of(self, episode: int) -> int:
        fold = episode // _EPISODES_A_TURN % self._count
        start = len(self._samples.others) - fold * len(self._samples.rewarded)
        is_unseen = start >= len(self._samples.calibration)
        return fold if is_unseen or self._scale(fold) <= 1 / _HONEST else 0

    def reward(self, network: Network, fold: int) -> float:
        scale = self._scale(fold)
        return 1 - scale * (1 - self._scorers[fold](network).reward)

    def _scale(self, fold: int) -> float:
        return self._anchor_loss(0) / self._anchor_loss(fold) if fold else 1.0

    def _anchor_loss(self, fold: int) -> float:
        if fold not in self._scorers:
            size, others = len(self._samples.rewarded), self._samples.others
            self._scorers[fold] = self._first.on(others[len(others) - fold * size :][:size])
        if fold not in self._losses:
            self._losses[fold] = max(1 - self._scorers[fold](self._anchor()).reward, 1e-9)
        return self._losses[fold]
