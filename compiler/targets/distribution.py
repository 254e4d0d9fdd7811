"""The magnitudes that a tensor takes, from which its scale is chosen."""

from dataclasses import dataclass, field

import numpy as np

from accc.dialects.nn.masks import MASK
from accc.runtime.deviation import pieces
from accc.runtime.formats import Array

# A magnitude's bin is the exponent and the first four mantissa bits of its float32.
_SHIFT = 19
_BINS = 255 << 23 - _SHIFT
_EDGES = (np.arange(_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_CENTRES = _EDGES * (1 + 1 / 48)
_LARGEST = 3e38
_MASK_GAP = 32
_SHORTEST_ROW = 64


@dataclass
class Distribution:
    """A histogram of magnitudes. NaN is left out, and an infinity counts as the largest float.

    `spreads` has, for each run that was observed by rows, the deviation within a typical row.
    """

    counts: Array = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    largest: float = 0.0
    spreads: list[float] = field(default_factory=list)

    @staticmethod
    def of(x: Array) -> "Distribution":
        distribution = Distribution()
        distribution.observe(x)
        return distribution

    def observe(self, x: Array, rows: bool = False) -> None:
        with np.errstate(all="ignore"):
            if rows and x.ndim and x.shape[-1] >= _SHORTEST_ROW:
                self.spreads.append(float(np.median(np.asarray(x, np.float32).std(-1))))
        for (piece,) in pieces(x):
            self._count(piece)

    def _count(self, values: Array) -> None:
        with np.errstate(all="ignore"):
            sizes = np.abs(np.asarray(values, np.float32))
        if not sizes.max() <= _LARGEST:
            sizes = np.minimum(sizes[~np.isnan(sizes)], np.float32(_LARGEST))
        self.counts += np.bincount(sizes.view(np.uint32) >> _SHIFT, minlength=_BINS)
        self.largest = max(self.largest, float(sizes.max(initial=0)))

    def __add__(self, other: "Distribution") -> "Distribution":
        return Distribution(self.counts + other.counts, max(self.largest, other.largest))

    def below(self, limit: float) -> "Distribution":
        counts = np.where(limit > _EDGES, self.counts, 0)
        seen = _CENTRES[counts > 0].max(initial=0)
        return self if self.largest < limit else Distribution(counts, float(seen))

    @property
    def has_mask(self) -> bool:
        """Whether some values, such as -1e9 or -inf, lie far beyond all the others."""
        masks, rest = self.counts * (_EDGES >= MASK / 2), self.below(MASK / 2).largest
        return self.largest >= MASK and 0 < rest * _MASK_GAP < _EDGES[masks > 0].min()

    @property
    def headroom(self) -> float:
        """A margin for the values to come: the fewer were seen, the wider."""
        return 1 + min(4 / max(float(self.counts[1:].sum()), 1) ** 0.5, 0.5)

    def sample(self, per_bin: int = 16) -> tuple[Array, Array]:
        """Magnitudes that stand for all, rare ones included, and how many each stands for."""
        used = np.flatnonzero(self.counts[1:]) + 1
        spread = np.random.default_rng(0).random((len(used), per_bin))
        sizes = ((used[:, None] + spread) * (1 << _SHIFT)).astype(np.uint32).view(np.float32)
        return np.minimum(sizes, np.float32(self.largest)), self.counts[used, None] / per_bin

    def clip(self, levels: int) -> float:
        """The range at which `levels` equal steps have the least squared error."""
        used = np.flatnonzero(self.counts)
        sizes = np.minimum(_CENTRES[used], self.largest)
        ranges = self.largest * 2.0 ** (-np.arange(64)[:, None] / 8)
        inside = np.minimum(np.square(ranges / levels) / 12, np.square(sizes))
        errors = np.where(sizes > ranges, np.square(sizes - ranges) + inside, inside)
        return float(ranges[np.argmin(errors @ self.counts[used]), 0])
