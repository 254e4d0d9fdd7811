"""What a search chooses from: for each of several parts, how many of its units to keep."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from accc.runtime.formats import Array
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network


@dataclass(frozen=True)
class Part:
    """A group of channels, or the weights of a layer.

    It keeps a multiple of `step` units, or all. `errors` samples, from keeping nothing to keeping
    all, the relative squared error in the layers that are refitted for it.
    """

    name: str
    size: int
    step: int
    depth: float
    coupled: bool
    errors: Array

    def error(self, ratio: float) -> float:
        return float(np.interp(ratio, np.linspace(0, 1, len(self.errors)), self.errors))


class Price(Protocol):
    """What a budget needs to know of a cost. Ratios are the shares that the parts keep."""

    def each(self, ratios: Array) -> Array:
        """For each row of ratios."""

    def __call__(self, ratios: Array) -> float: ...

    def slopes(self, ratios: Array) -> Array: ...


@dataclass(frozen=True)
class Cost:
    """A sum over layers of a + b i + c o + d i o, where i and o are the shares of a layer's inputs
    and outputs that are kept. MACs have this form exactly, and a target's costs nearly.

    `terms` is [layer, 4]. `inputs` and `outputs` are [layer, part]: the share that a layer loses
    if all of a part goes.
    """

    terms: Array
    inputs: Array
    outputs: Array

    def basis(self, ratios: Array) -> Array:
        i, o = self._kept(ratios)
        return np.array([np.ones_like(i), i, o, i * o]).T

    def _kept(self, ratios: Array) -> tuple[Array, Array]:
        return 1 - (1 - ratios) @ self.inputs.T, 1 - (1 - ratios) @ self.outputs.T

    def each(self, ratios: Array) -> Array:
        (i, o), (a, b, c, d) = self._kept(ratios), self.terms.T
        return np.asarray(a.sum() + i @ b + o @ c + (i * o) @ d)

    def __call__(self, ratios: Array) -> float:
        return float(self.each(ratios))

    def slopes(self, ratios: Array) -> Array:
        (i, o), (_, b, c, d) = self._kept(ratios), self.terms.T
        return np.asarray((b + d * o) @ self.inputs + (c + d * i) @ self.outputs)


class Space(ABC):
    """`cost` counts MACs or weights. `counts` arguments say how many units each part keeps."""

    parts: list[Part]
    cost: Cost

    @property
    def sizes(self) -> Array:
        return np.array([part.size for part in self.parts])

    def obstacles(self) -> str:
        """Names what keeps more from being removed, for a refusal."""
        return ""

    def kept_outputs(self, layer: Layer, counts: Array) -> Array:
        """A flag for each of a dense layer's output channels."""
        return np.ones(layer.output_shape[layer.axis], bool)

    @abstractmethod
    def cut(self, counts: Array) -> Network:
        """Without any refit. It costs what the pruned network does."""

    @abstractmethod
    def sketch(self, counts: Array) -> Network:
        """The pruned network, refitted from cached statistics alone. Episodes are scored on it."""

    @abstractmethod
    def finish(self, counts: Array) -> Network:
        """The pruned network, refitted layer after layer on the calibration samples."""
