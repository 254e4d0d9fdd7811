"""Channel numbers on tensors, and the record of which channels must go together.

A tensor's *labels* are an array that broadcasts to its shape, and give the channel of each element.
They may vary along several axes, as after a reshape into attention heads. Only one axis of a tensor
can shrink, so `resolve` joins channels along all but one.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from accc.runtime.formats import Array
from accc.tools.prune.network import Network

# The channel to which all that must stay are joined.
FIXED = 0


@dataclass(frozen=True)
class Track:
    """The unit at each index along the one axis of a tensor that can shrink."""

    axis: int
    channels: Array


@dataclass(frozen=True)
class Cut:
    """A constant that shrinks along `axis` when `tensor` does along `along`.

    It takes every `step`th of the tensor's first `stop` channels.
    """

    constant: str
    axis: int
    tensor: str
    along: int
    stop: int | None = None
    step: int = 1


@dataclass(frozen=True)
class Size:
    """An entry of a node's argument, which counts the channels `span` of `tensor` along an axis.

    The argument is input number `input` if the node has that, and otherwise an attribute.
    """

    output: str
    argument: str
    input: int
    entry: int
    tensor: str
    along: int
    span: range


def varying(labels: Array) -> list[int]:
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def first_along(labels: Array, axes: Iterable[int]) -> Array:
    chosen = set(axes)
    return labels[tuple(slice(1 if i in chosen else None) for i in range(labels.ndim))]


def compact(labels: Array) -> Array:
    """With a size of 1 on each axis along which nothing changes."""
    for axis in varying(labels):
        if (labels == (first := first_along(labels, [axis]))).all():
            labels = first
    return labels


def on_axis(channels: Array, axis: int, rank: int) -> Array:
    return channels.reshape([-1 if i == axis else 1 for i in range(rank)])


def reshaped(labels: Array, before: tuple[int, ...], after: tuple[int, ...]) -> Array:
    """Only the runs of axes that are merged or split with a varying one are written out."""
    starts = [[prod(shape[:i]) for i in range(len(shape))] for shape in (before, after)]
    borders = set(starts[0]) & set(starts[1])
    runs = [[max(x for x in borders if x <= start) for start in each] for each in starts]
    wanted = {runs[0][axis] for axis in varying(labels)}
    old, new = (
        [size if run in wanted else 1 for size, run in zip(*pair, strict=True)]
        for pair in zip((before, after), runs, strict=True)
    )
    return np.broadcast_to(labels, old).reshape(new)


class Trace:
    """`culprit` describes the op being traced, and is blamed for the channels that it fixes."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.count, self.culprit = 1, ""
        self.labels: dict[str, Array] = {}
        self.cuts: list[Cut] = []
        self.sizes: list[Size] = []
        # For each tensor without labels, the op or input whose channels it carries.
        self.sources: dict[str, str] = {}
        self._links = [np.zeros((2, 1), np.int64)]
        self._blamed: list[tuple[str, Array]] = []

    def shape(self, name: str) -> tuple[int, ...]:
        constants = self.network.constants
        return constants[name].shape if name in constants else self.network.shapes[name]

    def new(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)

    def get(self, name: str, rank: int | None = None) -> Array:
        """A tensor's labels, with leading axes added up to `rank`."""
        labels = self.labels.get(name, np.full([1] * len(self.shape(name)), FIXED))
        return labels.reshape((1,) * ((rank or 0) - labels.ndim) + labels.shape)

    def put(self, name: str, labels: Array) -> None:
        if (labels := compact(labels)).size > 1:
            self.labels[name] = labels
        else:
            self.fix(labels)

    def join(self, a: Array, b: Array) -> None:
        self._links.append(np.stack([x.ravel() for x in np.broadcast_arrays(a, b)]))

    def fix(self, labels: Array, culprit: str | None = None) -> None:
        self._blamed.append((culprit or self.culprit, labels.ravel()))

    def hold(self, labels: Array, axes: Iterable[int]) -> Array:
        """Keep the sizes of some axes: channels along them go together, or stay if all do."""
        first = first_along(labels, axes)
        if first.size == 1:
            self.fix(labels)
        elif first.size < labels.size:
            self.join(labels, first)
        return first

    def along(self, name: str, axis: int) -> Array:
        """A tensor's channels along an axis. Every other axis keeps its size."""
        labels = self.get(name)
        labels = self.hold(labels, set(range(labels.ndim)) - {axis})
        channels = labels.ravel() if labels.size > 1 else np.array(FIXED)
        return np.broadcast_to(channels, self.shape(name)[axis])

    def _components(self, *more: Array) -> tuple[int, Array]:
        links = np.concatenate([*self._links, *more], axis=1)
        graph = coo_array((np.ones(links.shape[1]), tuple(links)), (self.count,) * 2)
        count, components = connected_components(graph, directed=False)
        return int(count), np.asarray(components)

    def resolve(self) -> tuple[int, Array, dict[str, Track]]:
        """The number of units, the unit of each channel, and the tensors that can shrink."""
        while True:
            fixed = np.concatenate([[FIXED], *(labels for _, labels in self._blamed)])
            count, units = self._components(np.stack([fixed, np.full_like(fixed, FIXED)]))
            found = {name: compact(units[labels]) for name, labels in self.labels.items()}
            if not (unsettled := [k for k, x in found.items() if len(varying(x)) > 1]):
                break
            # One choice settles many tensors, so those that share a unit wait for the next round.
            taken = np.zeros(count, bool)
            for name in unsettled:
                if not taken[found[name]].any():
                    labels, longest = self.labels[name], int(np.argmax(found[name].shape))
                    self.join(labels, first_along(labels, set(range(labels.ndim)) - {longest}))
                    taken[found[name]] = True
        tracks = {k: Track(int(np.argmax(x.shape)), x.ravel()) for k, x in found.items()}
        return count, units, tracks

    def culprits(self, names: Iterable[str]) -> list[str]:
        """What fixes channels of these tensors, or channels that go together with them."""
        _, components = self._components()
        reached = np.zeros(self.count, bool)
        for name in names:
            reached[components[self.get(name)]] = True
        reached = reached[components]
        reached[FIXED] = False
        return list(dict.fromkeys(who for who, labels in self._blamed if reached[labels].any()))
