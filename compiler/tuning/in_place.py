"""Searches the kinds of a program's layers by timing the whole program.

A kernel's time alone misses what its neighbours do to it: they evict its code and weights, choose
its layouts, and hold the multiprocessors on which it would start.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

# The kind of kernel of each layer.
Kinds: TypeAlias = tuple[str, ...]

# A layer changes its kind for this share of its time, or more. Less is noise.
_GAIN = 0.02
# A change to a layer with this share of a program's time, or more, shows in the program's.
_VISIBLE = 0.03


@dataclass(frozen=True)
class Timing:
    """A program's seconds, and each layer's with the kernels that lead up to it."""

    seconds: float
    layers: Sequence[float]


# Yields programs with their timings, or with why they failed. It may run out of time.
Measure: TypeAlias = Callable[[Sequence[Kinds]], Iterable[tuple[Kinds, Timing | str]]]


def search(starts: Sequence[Kinds], rivals: Sequence[Collection[str]], measure: Measure) -> None:
    """Measure `starts`, then each kind in all layers that have it as a rival, and then mixes.

    A mix is the fastest program so far, with each layer's fastest kind. It shows what the changes
    do to each other, and so leads to the next, until one repeats. A layer's own time misses what it
    does to the others, so the fastest program is then tried with one large layer changed at a time.
    """
    start, programs = starts[0], list(starts)
    programs += [
        tuple(kind if kind in others else own for own, others in zip(start, rivals, strict=True))
        for kind in sorted({kind for others in rivals for kind in others})
    ]
    tried, timed = set[Kinds](), dict[Kinds, Timing]()
    latest: list[dict[str, float]] = [{} for _ in start]
    while programs := [x for x in dict.fromkeys(programs) if x not in tried]:
        tried.update(programs)
        timings = {x: found for x, found in measure(programs) if isinstance(found, Timing)}
        # Of two times for a layer's kind, that of the faster program is nearer to its final place.
        for kinds in sorted(timings, key=lambda x: -timings[x].seconds):
            timed[kinds] = timings[kinds]
            for times, kind, seconds in zip(latest, kinds, timings[kinds].layers, strict=True):
                times[kind] = seconds
        if timed:
            best = min(timed, key=lambda x: timed[x].seconds)
            mix = tuple(map(_better, best, latest))
            programs = list(_neighbours(best, timed[best], rivals)) if mix in tried else [mix]


def _neighbours(kinds: Kinds, timing: Timing, rivals: Sequence[Collection[str]]) -> Iterator[Kinds]:
    """The largest layers come first, since time may run out."""
    for layer in sorted(range(len(kinds)), key=lambda i: -timing.layers[i]):
        if timing.layers[layer] >= _VISIBLE * timing.seconds:
            yield from ((*kinds[:layer], x, *kinds[layer + 1 :]) for x in rivals[layer])


def _better(kind: str, times: Mapping[str, float]) -> str:
    best = min(times, key=times.__getitem__)
    return best if times[best] < (1 - _GAIN) * times[kind] else kind
