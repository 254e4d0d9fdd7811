"""Where the sparse kernels keep one channel of their input in shared memory."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

import numpy as np

from accc.dialects.index import Extents, Index, row_major_strides
from accc.dialects.looptree.operator import Access
from accc.runtime.formats import Array, width
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda.gpu import WARP

_MAX_BOX = 256
_SWIZZLED_BYTES = (64, 128)
_SAMPLED_ROWS = 2048


@dataclass(frozen=True)
class PlaneAxis:
    """Row `m` and tap `t` read the position `row + tap`, which is one of `size` if it is stored.

    That is the index `position * scale + offset` of a tensor's axis of `length` and `stride`.
    """

    row: Index
    tap: Index
    size: int
    scale: int
    offset: int
    length: int
    stride: int


@dataclass(frozen=True)
class Window:
    """A block keeps `length` slots, from `before` ahead of the corner of its first row."""

    before: int
    length: int


@dataclass(frozen=True)
class Boxes:
    """A stage that TMA fills with `count` boxes of `slots` positions, and then some `zeros`.

    A position has all of a step's channels. Its `pitch`, in bytes, is an odd number of vectors, so
    that neighbouring positions start in different banks. Or it is one that TMA can `swizzle`, which
    does the same, and which TMA writes twice as fast.
    """

    count: int
    slots: int
    zeros: int
    pitch: int

    @property
    def swizzle(self) -> int:
        return self.pitch if self.pitch in _SWIZZLED_BYTES else 0

    @property
    def stage_bytes(self) -> int:
        return (self.count * self.slots + self.zeros) * self.pitch


@dataclass(frozen=True)
class Bands:
    """A tile of `count` bands, `pitch` slots apart. A band is one line of each channel in turn.

    The pitch makes up for a line's padding, so that a warp's positions still meet every bank once.
    """

    line: int
    pitch: int
    count: int

    def place(self, slots: Array) -> Array:
        """Where the first channel has these slots, counted from the start of a line."""
        places: Array = slots // self.line * self.pitch + slots % self.line
        return places


@dataclass(frozen=True)
class Plane:
    """All positions of a channel as one row-major run of slots. A block's rows need a piece of it.

    `channel` is where the channel starts in the tensor. A plane that is not `padded` leaves the
    padding out, so that neighbouring rows read neighbouring banks even across the packed's edges.
    """

    axes: tuple[PlaneAxis, ...]
    channel: Index
    padded: bool
    rows: int
    taps: int
    channels: int
    width: int

    @staticmethod
    def of(access: Access, extents: Extents, padded: bool) -> "Plane | None":
        axes, channel = [], Index()
        strides = row_major_strides(access.shape)
        for index, length, stride in zip(access.indices, access.shape, strides, strict=True):
            low, high = index.range(extents)
            if not index.variables & {"m", "t"} and 0 <= low <= high < length:
                channel += index * stride
                continue
            scale = gcd(*(c for _, c in index.terms)) or 1
            row, tap = (
                Index.sum((a, c // scale) for a, c in index.terms if Index.of(a).variables == {dim})
                for dim in "mt"
            )
            if (row + tap) * scale + index.constant != index or low != index.constant:
                return None
            first, last = 0, (high - low) // scale
            if not padded:
                first, last = max(-(low // scale), 0), min((length - 1 - low) // scale, last)
            if first > last:
                return None
            offset = low + first * scale
            axes.append(
                PlaneAxis(row, tap - first, last - first + 1, scale, offset, length, stride)
            )
        return Plane(
            tuple(axes),
            channel,
            padded,
            extents["m"],
            extents["t"],
            extents["k"],
            width(access.format),
        )

    @property
    def slots(self) -> int:
        return prod(count for count, _ in self.runs)

    def _flat(self, parts: list[Index]) -> Index:
        strides = row_major_strides([axis.size for axis in self.axes])
        if run := self.skewed_run:
            strides = [x // run * self.runs[-1][0] if x >= run else x for x in strides]
        return sum((part * stride for part, stride in zip(parts, strides, strict=True)), Index())

    @cached_property
    def corner(self) -> Index:
        """The slot from which row `m` counts its taps."""
        return self._flat([axis.row for axis in self.axes]).recombined({"m": self.rows})

    @cached_property
    def tap_slots(self) -> Array:
        slots = self._flat([axis.tap for axis in self.axes]).evaluate({"t": np.arange(self.taps)})
        return np.broadcast_to(slots, self.taps)

    @cached_property
    def _corners(self) -> Array:
        return np.broadcast_to(self.corner.evaluate({"m": np.arange(self.rows)}), self.rows)

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The slots and the tensor's stride of each axis, with contiguous ones merged."""
        if self.skewed_run:
            return [*self._runs[:-1], (round_up(self.skewed_run + 3, 4), 1)]
        return self._runs

    @cached_property
    def interleaved(self) -> int:
        """How many channels share a slot: 4 if the tensor has them last, so one load gets them."""
        if self.padded or self.width != 4 or self.channel.coefficient("k") != 1:
            return 1
        counts = self.origin, (self.channel - "k").divisor, *(stride for _, stride in self._runs)
        return 4 if gcd(self.channels, *counts) % 4 == 0 else 1

    @property
    def least_depth(self) -> int:
        """A step's channels are a multiple of this."""
        return 4 if self.skewed_run else self.interleaved

    @property
    def conflicts(self) -> int:
        """A stride puts several lanes on one bank."""
        return min((c for _, c in self.axes[-1].row.terms), default=1) if self.axes else 1

    def passes(self, bands: Bands | None) -> float:
        """The mean passes of a warp's read of 32 banks. Padding between images also adds some."""
        corners = self._corners[: min(self.rows, _SAMPLED_ROWS)]
        banks = (bands.place(corners) if bands else corners) % WARP
        warps = ceil_div(len(banks), WARP)
        counts = np.bincount(np.arange(len(banks)) // WARP * WARP + banks, minlength=warps * WARP)
        return float(counts.reshape(warps, WARP).max(axis=1).mean())

    @property
    def banks(self) -> int:
        """The slots that span all banks once."""
        return 32 // self.interleaved

    @cached_property
    def skewed_run(self) -> int:
        """The length of an packed that is no multiple of 4, but can still be copied 4 at a time.

        The copies then start up to 3 elements early, by the channel, and so do its slots.
        """
        if self.padded or self.width != 4 or not self._runs or self._runs[-1][1] != 1:
            return 0
        *outer, (run, _) = self._runs
        others = self.channel - Index.of("k") * run
        aligned = (
            gcd(self.origin, others.divisor, self.channels * run, *(x for _, x in outer)) % 4 == 0
        )
        return run if aligned and run % 4 and run > 32 and "k" not in others.variables else 0

    @cached_property
    def _runs(self) -> list[tuple[int, int]]:
        runs: list[tuple[int, int]] = []
        for axis in self.axes:
            count, stride = axis.size, axis.scale * axis.stride
            if runs and not self.padded and runs[-1][1] == count * stride:
                count *= runs.pop()[0]
            runs.append((count, stride))
        return runs

    @property
    def origin(self) -> int:
        return sum(axis.offset * axis.stride for axis in self.axes)

    @cached_property
    def lanes(self) -> int:
        """How many slots one copy can fill."""
        if self.skewed_run:
            return 4
        if self.padded or self.width != 4 or not self.runs or self.runs[-1][1] != 1:
            return 1
        strides = [stride for _, stride in self.runs[:-1]]
        return gcd(4, self.runs[-1][0], self.origin, self.channel.divisor, *strides)

    def window(self, rows: int) -> Window:
        starts = np.arange(0, self.rows, rows)
        firsts = self._corners[starts]
        before = int((firsts - np.minimum.reduceat(self._corners, starts)).max())
        before -= int(self.tap_slots.min())
        begins = (firsts - before) // self.lanes * self.lanes
        ends = np.maximum.reduceat(self._corners, starts) + self.tap_slots.max() + 1
        ends += 3 * bool(self.skewed_run)
        return Window(before, round_up(int((ends - begins).max()), self.lanes))

    def bounds(self, tap: int, extents: Extents) -> list[Index]:
        """Expressions of `m` that are all negative where a tap reads a stored position."""
        positions = [(x.row + x.tap.evaluate({"t": tap}), x.size) for x in self.axes]
        bounds = [bound for at, size in positions for bound in (at * -1 - 1, at - size)]
        return [bound for bound in bounds if bound.range(extents)[1] >= 0]

    @cached_property
    def zeros(self) -> int:
        """The zeros that end a channel's room, if taps meet padding that is not stored."""
        needed = any(self.bounds(tap, {"m": self.rows}) for tap in range(self.taps))
        return needed * (64 if self.skewed_run else self.banks)

    def pitch(self, rows: int) -> int:
        """In slots. Interleaved planes are staggered, since one copy writes to several."""
        stagger = 2 * (self.interleaved > 1)
        return round_up(self.window(rows).length, self.banks) + self.zeros + stagger

    def boxes(self, rows: int, depth: int) -> Boxes | None:
        """None unless the positions are evenly spaced, and each has whole steps of channels."""
        whole = gcd(self.channels, (self.channel - "k").divisor) % depth == 0
        if self.interleaved == 1 or len(self.runs) != 1 or not whole or depth >= _MAX_BOX:
            return None
        length = self.window(rows).length
        count = ceil_div(length, _MAX_BOX)
        slots = round_up(ceil_div(length, count), self.banks)
        padded = depth if depth * self.width in _SWIZZLED_BYTES else depth | 4
        return Boxes(count, slots, self.zeros, padded * self.width)

    def bands(self, rows: int, depth: int) -> Bands | None:
        """None unless the padding between short lines would put lanes on the same bank."""
        window = self.window(rows)
        if not self.padded or len(self.axes) < 2 or self.conflicts > 1 or window.before:
            return None
        last = self.axes[-1]
        outputs = last.row.range({"m": self.rows})[1] + 1
        if outputs == last.size or outputs >= 2 * self.banks or outputs % self.banks == 0:
            return None
        pitch = depth * last.size + (outputs - depth * last.size) % self.banks
        return Bands(last.size, pitch, ceil_div(window.length - 1, last.size) + 1)
