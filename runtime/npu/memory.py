"""Simulated memory that knows which of its bytes were written, and counts its traffic."""

from bisect import bisect_right
from collections.abc import Sequence
from math import prod

import numpy as np

from accc.runtime.errors import SimulationError
from accc.runtime.formats import Array, numpy_type
from accc.runtime.ila.language import Memory
from accc.runtime.integers import round_up


class MemoryState:
    """The bytes of one memory, for `lanes` independent runs of the same commands.

    Its traffic is counted apart for the parts between some `edges`.
    """

    def __init__(self, memory: Memory, lanes: int, edges: Sequence[int] = ()) -> None:
        self.memory = memory
        self.lanes = lanes
        self.pitch = round_up(memory.size, 64)
        self.data = np.zeros(lanes * self.pitch, np.uint8)
        self.written = np.zeros(memory.size, np.uint8)
        self.edges = edges
        self.bytes_read, self.bytes_written = [0] * (len(edges) + 1), [0] * (len(edges) + 1)

    def dense(self, format: str, shape: Sequence[int]) -> "Pattern":
        size = numpy_type(format).itemsize
        return Pattern(
            self, format, shape, [size * prod(shape[i + 1 :]) for i in range(len(shape))]
        )


class Pattern:
    """A strided way to access a memory, at any address. Tiles have a leading lane axis."""

    def __init__(
        self, state: MemoryState, format: str, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        self._state = state
        self._dtype = numpy_type(format)
        self._shape, self._strides = tuple(shape), tuple(strides)
        self._lane_shape, self._lane_strides = (state.lanes, *shape), (state.pitch, *strides)
        size = self._dtype.itemsize
        self._bytes = prod(shape) * size
        reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        self._low = sum(min(reach, 0) for reach in reaches)
        self._high = sum(max(reach, 0) for reach in reaches) + size
        # The flags of an element's bytes are tested together, as one unsigned integer.
        self._flag_type = np.dtype(f"u{size}")
        self._all_written = (1 << 8 * size) - 1

    def _views(self, address: int, verb: str) -> tuple[Array, Array]:
        state = self._state
        if self._bytes == 0:
            return np.empty(self._lane_shape, self._dtype), np.empty(0, self._flag_type)
        if address + self._low < 0 or address + self._high > state.memory.size:
            raise SimulationError(
                f"{verb} of {state.memory.name} bytes {address + self._low} to "
                f"{address + self._high} is out of range: it has {state.memory.size} bytes"
            )
        return (
            np.ndarray(self._lane_shape, self._dtype, state.data, address, self._lane_strides),
            np.ndarray(self._shape, self._flag_type, state.written, address, self._strides),
        )

    def peek(self, address: int) -> Array:
        """Read as the host does, without traffic. The result is a view."""
        values, flags = self._views(address, "a read")
        if self._bytes and np.minimum.reduce(flags, axis=None) != self._all_written:
            raise SimulationError(
                f"a read of {self._state.memory.name} at {address} "
                "takes bytes that were never written"
            )
        return values

    def poke(self, address: int, tile: Array) -> None:
        """Write as the host does, without traffic."""
        values, flags = self._views(address, "a write")
        values[...] = tile
        flags.fill(self._all_written)

    def read(self, address: int) -> Array:
        self._state.bytes_read[bisect_right(self._state.edges, address)] += self._bytes
        return self.peek(address)

    def write(self, address: int, tile: Array) -> None:
        self._state.bytes_written[bisect_right(self._state.edges, address)] += self._bytes
        self.poke(address, tile)
