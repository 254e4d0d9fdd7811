"""The loops of a command, and the counters that they move."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from math import prod
from typing import Any

from accc.runtime.integers import ceil_div
from accc.runtime.npu.isa.requantisation import Unsupported


@dataclass(frozen=True)
class Loop:
    """Each iteration moves the counters, by name, by their `strides`."""

    count: int
    strides: Mapping[str, int]
    reduced: bool = False

    def __getitem__(self, counter: str) -> int:
        return self.strides.get(counter, 0)

    def in_blocks(self, size: int) -> "Loop":
        strides = {name: stride * size for name, stride in self.strides.items()}
        return Loop(ceil_div(self.count, size), strides, self.reduced)


@dataclass(frozen=True)
class Guard:
    """The `port` has data, and not padding, while the counter `name` is from 0 to `size - 1`."""

    port: str
    name: str
    start: int
    size: int


class Walk:
    """The loops of a descriptor, as few as can be. An address is the counter of its port's name,
    and starts `offsets[port]` bytes from the one that the stream supplies."""

    def __init__(self, fields: Mapping[str, Any], ports: Sequence[str]) -> None:
        self.guards: list[Guard] = []
        self.offsets = dict.fromkeys(ports, 0)
        shapes = (fields.get(f"{port}.extents", fields[f"{port}.shape"]) for port in ports)
        counts = [max(sizes) for sizes in zip(*shapes, strict=True)]
        strides: dict[str, Sequence[int]] = {}
        for port in ports:
            windowed = f"{port}.extents" in fields
            strides |= self._window(fields, port) if windowed else {port: fields[f"{port}.strides"]}
        self.loops = [
            Loop(
                count, {name: own[i] for name, own in strides.items()}, i in fields.get("axes", ())
            )
            for i, count in enumerate(counts)
            if count > 1
        ]
        while self._merge():
            pass

    def _window(self, fields: Mapping[str, Any], port: str) -> dict[str, Sequence[int]]:
        strides, steps = fields[f"{port}.strides"], fields[f"{port}.steps"]
        moves: dict[str, Sequence[int]] = {
            port: [sum(n * x for n, x in zip(step, strides, strict=True)) for step in steps]
        }
        axes = (fields[f"{port}.{key}"] for key in ("origin", "before", "after", "shape"))
        for axis, (origin, before, after, size) in enumerate(zip(*axes, strict=True)):
            self.offsets[port] += (origin - before) * strides[axis]
            if before or after:
                self.guards.append(Guard(port, name := f"{port}.{axis}", origin - before, size))
                moves[name] = [step[axis] * bool(size) for step in steps]
        return moves

    def _merge(self) -> bool:
        for (i, inner), (j, outer) in permutations(enumerate(self.loops), 2):
            follows = all(outer[name] == n * inner.count for name, n in inner.strides.items())
            if follows and inner.reduced == outer.reduced:
                self.loops[i] = replace(inner, count=inner.count * outer.count)
                del self.loops[j]
                return True
        return False

    def take(self, suits: Callable[[Loop], bool], block: int = 1) -> Loop:
        """Remove the longest loop that suits, and in which no block is only partly padding.

        Without any, the result has one iteration.
        """

        def whole(loop: Loop) -> bool:
            moved = (x for x in self.guards if loop[x.name])
            return all(
                loop[x.name] == 1
                and not any(other[x.name] for other in self.loops if other is not loop)
                and x.start % block == x.size % block == 0
                for x in moved
            )

        found = [i for i, loop in enumerate(self.loops) if suits(loop) and whole(loop)]
        if not found:
            return Loop(1, {})
        return self.loops.pop(max(found, key=lambda i: self.loops[i].count))


def iterations(loops: Sequence[Loop]) -> int:
    return prod(loop.count for loop in loops)


class Nest:
    """Loops from the inside out, as the fields of a command that has room for `most`."""

    def __init__(self, loops: Sequence[Loop], most: int) -> None:
        self._loops = [loop for loop in loops if loop.count > 1]
        if len(self._loops) > most:
            raise Unsupported(f"has {most} loops for a command that needs {len(self._loops)}")
        self.last = [loop.count - 1 for loop in self._loops]

    def mask(self, loops: Sequence[Loop]) -> int:
        return sum(any(x is own for x in loops) << i for i, own in enumerate(self._loops))

    def counter(self, name: str, **fields: int) -> dict[str, Any]:
        deltas, back = [], 0
        for loop in self._loops:
            deltas.append(loop[name] - back)
            back += (loop.count - 1) * loop[name]
        return {"deltas": deltas, **fields}

    def guards(self, guards: Sequence[Guard], most: int) -> list[dict[str, Any]]:
        """One without data stays beyond its limit. One that is not used stays at 0."""
        if len(guards) > most:
            raise Unsupported(f"pads {most} axes in a command that needs {len(guards)}")
        return [
            self.counter(x.name, start=x.start if x.size else 1, highest=max(x.size - 1, 0))
            for x in guards
        ]

    def reach(self, guards: Sequence[Guard]) -> int:
        """No count, and no guard's distance from 0, is above this."""
        spans = (
            abs(x.start) + sum(abs(loop[x.name]) * (loop.count - 1) for loop in self._loops)
            for x in guards
        )
        return max([0, *self.last, *spans])

    def width(self, whole: Loop, blocks: Loop, size: int) -> dict[str, int]:
        return {"full": size, "tail": (whole.count - 1) % size + 1, "loops": self.mask([blocks])}
