"""Times a program's launches on the device, in graphs, over the last run's data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from accc.runtime.cuda.launcher import captured, record_in_graph

_LAUNCHES = 16
_ROUNDS = 5
# An event keeps the next kernel from starting early, so it comes this many launches ahead.
_WINDOW = 6
_WINDOW_ROUNDS = 12


@dataclass(frozen=True)
class Stopwatch:
    """`cuda` is CuPy's module of that name, and `launch` enqueues launches on the `stream`."""

    cuda: Any
    stream: Any
    launch: Callable[[Sequence[Any]], None]

    def seconds(self, launches: Sequence[Any]) -> float:
        """The median time of these launches, when they run again and again."""
        repeats = max(_LAUNCHES // max(len(launches), 1), 1)
        graph = captured(self.stream, lambda: self.launch(list(launches) * repeats))
        marks = [self.cuda.Event() for _ in range(_ROUNDS + 1)]
        for mark in marks:
            graph.launch(self.stream)
            mark.record(self.stream)
        return float(np.median(self._between(marks))) / repeats

    def added_seconds(self, launches: Sequence[Any]) -> list[float]:
        """What each launch adds to a run: a window that ends with it, less one that ends before.

        The first launch's time includes an event's.
        """
        count, seconds = len(launches), dict[tuple[int, int], float]()
        for width in (_WINDOW, _WINDOW - 1):
            for phase in range(width):
                seconds |= self._windows(launches, sorted({0, *range(phase, count, width), count}))
        windows = [(max(end - _WINDOW, 0), end) for end in range(1, count + 1)]
        return [seconds[a, b] - (seconds[a, b - 1] if b > 1 else 0) for a, b in windows]

    def _windows(self, launches: Sequence[Any], cuts: list[int]) -> dict[tuple[int, int], float]:
        # A whole run goes first, which leaves the caches as the program finds them.
        parts = [launches, *(launches[a:b] for a, b in pairwise(cuts))]
        marks = [self.cuda.Event() for _ in parts]

        def enqueue() -> None:
            for part, mark in zip(parts, marks, strict=True):
                self.launch(part)
                record_in_graph(mark, self.stream)

        graph, rounds = captured(self.stream, enqueue), []
        for _ in range(_WINDOW_ROUNDS):
            graph.launch(self.stream)
            rounds.append(self._between(marks))
        middle = np.sort(rounds, axis=0)[_WINDOW_ROUNDS // 4 : -_WINDOW_ROUNDS // 4]
        return dict(zip(pairwise(cuts), middle.mean(axis=0).tolist(), strict=True))

    def _between(self, marks: Sequence[Any]) -> list[float]:
        self.stream.synchronize()
        return [self.cuda.get_elapsed_time(*pair) / 1000 for pair in pairwise(marks)]
