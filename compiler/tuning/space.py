"""The legal configurations of a search, as rows of small integers."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from math import isfinite
from numbers import Real
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from accc.runtime.formats import Array

Config: TypeAlias = Mapping[str, Any]

# The value of a parameter that a configuration does not have.
_ABSENT = object()
# How much of the squared distance between two ordered values comes from their merely differing.
# Kernels are not smooth: 32 can be fast, and 48 beside it slow.
_ROUGHNESS = 0.5
_MANY = 64


def _hashable(value: Any) -> Hashable:
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Hashable) else repr(value)


def _column(configs: Sequence[Config], name: str) -> list[Any]:
    try:
        values = list(map(itemgetter(name), configs))
        set(values)
    except (KeyError, TypeError):
        return [_hashable(config.get(name, _ABSENT)) for config in configs]
    return values


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and isfinite(value)


class Parameter:
    """The values that one parameter takes. Numbers are ordered; anything else is a category."""

    def __init__(self, name: str, values: Iterable[Hashable]) -> None:
        self.name = name
        self.values: list[Any] = list(dict.fromkeys(values))
        self.ordered = all(map(_is_number, self.values))
        if self.ordered:
            self.values.sort()
        self._levels = {value: level for level, value in enumerate(self.values)}

    def levels(self, values: Sequence[Any]) -> Array:
        """The position of each value. An unknown number falls between two; anything else is -1."""
        levels = dict(self._levels)
        for value in set(values) - levels.keys():
            levels[value] = -1
            if self.ordered and _is_number(value):
                between = np.interp(value, self.values, range(len(self.values)))
                levels[value] = float(np.clip(between, 0.01, len(self.values) - 1.01)) + 1e-6
        return np.fromiter(map(levels.__getitem__, values), np.float64, len(values))

    def embedding(self, levels: Array) -> Array:
        """Points whose squared distance is 1 between the two most different values."""
        count = len(self.values)
        rough = _ROUGHNESS if self.ordered and count > 2 else 1.0
        if count > _MANY:
            if self.ordered:  # as good as continuous
                return levels[:, None] / (count - 1)
            levels, count = levels % _MANY, _MANY  # a few categories pass for each other
        same: Array = (levels[:, None] == np.arange(count)) * np.sqrt(rough / 2)
        if rough == 1:
            return same
        position = np.where(levels < 0, 0.5, levels / (count - 1))
        return np.column_stack([same, position * 2 * np.sqrt(1 - rough)])


class Space:
    """`genes[i]` holds the levels of `configs[i]`, for the parameters that vary."""

    def __init__(self, configs: Sequence[Config]) -> None:
        names = list(
            dict.fromkeys(name for keys in dict.fromkeys(map(tuple, configs)) for name in keys)
        )
        self.parameters: list[Parameter] = []
        columns = []
        for name in names:
            values = _column(configs, name)
            if len((parameter := Parameter(name, values)).values) > 1:
                self.parameters.append(parameter)
                columns.append(parameter.levels(values))
        genes = np.array(columns, np.int32).reshape(len(columns), len(configs)).T
        self._salt = np.random.default_rng(0).integers(1 << 62, size=len(columns))
        # A configuration that is listed twice counts once. `kept` are the positions that stay.
        self.kept = np.sort(np.unique(genes @ self._salt, return_index=True)[1])
        self.configs: list[Config] = [configs[i] for i in self.kept.tolist()]
        self.genes = np.asfortranarray(genes[self.kept])
        self.sizes = np.array([len(parameter.values) for parameter in self.parameters], np.int64)
        codes = self.genes @ self._salt
        self._order = np.argsort(codes)
        self._codes = codes[self._order]

    def __len__(self) -> int:
        return len(self.configs)

    def find(self, genes: Array) -> Array:
        """The number of the configuration in each row, or -1 where it is not legal."""
        codes = genes.astype(np.int64) @ self._salt
        at = np.minimum(np.searchsorted(self._codes, codes), len(self) - 1)
        return np.where((self._codes[at] == codes) & (genes % 1 == 0).all(1), self._order[at], -1)

    def levels(self, configs: Sequence[Config]) -> Array:
        """The genes of configurations from elsewhere, which need not be legal here."""
        columns = [each.levels(_column(configs, each.name)) for each in self.parameters]
        return np.array(columns).reshape(len(columns), len(configs)).T

    def embed(self, levels: Array) -> Array:
        parts = [each.embedding(levels[:, i]) for i, each in enumerate(self.parameters)]
        return np.column_stack([np.zeros(len(levels)), *parts]).astype(np.float32)

    @cached_property
    def points(self) -> Array:
        return self.embed(self.genes)

    def differences(self, genes: Array) -> Array:
        """In how many parameters each configuration differs from `genes`."""
        counts: Array = (self.genes != genes).sum(1, dtype=np.int32)
        return counts

    def nearest(self, genes: Array, rng: np.random.Generator, allowed: Array | None = None) -> int:
        """One of the (allowed) configurations that differ from `genes` in the fewest parameters."""
        counts = self.differences(genes)
        if allowed is not None:
            counts[~allowed] = len(self.parameters) + 1
        closest = np.flatnonzero(counts == counts.min())
        return int(closest[rng.integers(len(closest))])

    def mutate(self, parents: Array, rng: np.random.Generator) -> Array:
        """Each configuration with one parameter changed, or -1 where that is not legal."""
        genes, rows = self.genes[parents], np.arange(len(parents))
        which = rng.integers(len(self.sizes), size=len(parents))
        sizes = self.sizes[which]
        genes[rows, which] = (genes[rows, which] + rng.integers(1, sizes)) % sizes
        return self.find(genes)

    def cross(self, mothers: Array, fathers: Array, rng: np.random.Generator) -> Array:
        """Genes that each come from one of two configurations."""
        coins = rng.random((len(mothers), len(self.sizes))) < 0.5
        return np.where(coins, self.genes[mothers], self.genes[fathers])


def squared_distances(a: Array, b: Array) -> Array:
    distances: Array = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
    return np.maximum(distances, 0, out=distances)
