"""FlexASR's piecewise-linear functions, on 20-bit values with 14 fraction bits."""

from dataclasses import dataclass

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.numbers.rounding import narrow, shift_right


@dataclass(frozen=True)
class Segments:
    """Lines of equal length. `starts` and `rises` have `precision` fraction bits."""

    precision: int
    starts: tuple[int, ...]
    rises: tuple[int, ...]

    def __call__(self, position: Array) -> Array:
        """`position` counts segments with `precision` fraction bits; the result has twice those."""
        index = np.clip(position >> self.precision, 0, len(self.starts) - 1)
        along = position & (1 << self.precision) - 1
        starts, rises = np.array(self.starts, np.int64), np.array(self.rises, np.int64)
        return np.asarray((starts[index] << self.precision) + rises[index] * along)


# On [0, 5), [0, 3) and [0.5, 1).
SIGMOID = Segments(
    10, (513, 668, 798, 890, 948, 982, 1001, 1012), (155, 130, 92, 58, 34, 19, 10, 6)
)
TANH = Segments(
    10,
    (1, 252, 476, 653, 783, 871, 928, 965, 988, 1002, 1011, 1016),
    (251, 224, 177, 129, 88, 57, 37, 23, 14, 9, 5, 3),
)
INVERSE_SQRT = Segments(
    12,
    (5789, 5458, 5178, 4938, 4728, 4543, 4378, 4229),
    (-331, -279, -240, -210, -185, -165, -148, -134),
)
_ONE = 1 << 20  # as the first two give it
_EIGHT_FIFTHS = 1638  # 10 fraction bits
_ROOT_HALF = 2896  # 12 fraction bits


def sigmoid(x: Array) -> Array:
    size = np.abs(np.asarray(x, np.int64))
    y = np.where(size < 5 << 14, SIGMOID(size * _EIGHT_FIFTHS >> 14), _ONE - 1)
    return np.asarray(np.where(x < 0, _ONE - y, y) >> 6, np.int32)


def tanh(x: Array) -> Array:
    size = np.abs(np.asarray(x, np.int64))
    y = np.where(size < 3 << 14, TANH(size >> 2), _ONE - 1)
    return np.asarray(np.where(x < 0, -y, y) >> 6, np.int32)


def inverse_sqrt(x: Array) -> Array:
    """`x` is read as unsigned. The result wraps, and zero gives all ones."""
    x = np.asarray(x, np.int64) & (1 << 20) - 1
    length = np.frexp(x)[1].astype(np.int64)
    # x = f * 2**exponent with f in [0.5, 1), whose sixteenths are the segments.
    exponent = length - 14
    y = INVERSE_SQRT(shift_right(x, length - 16) - (1 << 15))
    y = np.where(exponent & 1, y * _ROOT_HALF >> 12, y)
    y = narrow(shift_right(y, 10 + (exponent >> 1)), 20, "wrap")
    return np.where(x == 0, -1, y).astype(np.int32)
