"""Channel pruning."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import gcd

import numpy as np

from accc.runtime.data import Data
from accc.runtime.formats import Array
from accc.tools.prune.dependences import Dependences, Group
from accc.tools.prune.layers import Layer, node_macs
from accc.tools.prune.network import Network, Node
from accc.tools.prune.ranking import Reader, rank
from accc.tools.prune.refit import Calibration, restoring_gain
from accc.tools.prune.ridge import dense_solver, diagonal
from accc.tools.prune.space import Cost, Part, Space

# onnxruntime's fast convolution takes only such numbers of channels.
_FAST_MULTIPLE = 4
# A relative error too small to measure, and the share of a layer's mean variance that is as none.
_NEGLIGIBLE, _FAINT = 1e-3, 1e-4


class ChannelSpace(Space):
    """Each group's units are ranked once, and a part keeps the first ones."""

    def __init__(
        self, network: Network, dependences: Dependences, calibration: Calibration, multiple: int
    ) -> None:
        self._network, self._dependences, self._calibration = network, dependences, calibration
        self._mixing = [layer for layer in calibration.layers if not layer.depthwise]
        # The unit of each column of a layer's matrices.
        self._columns = {
            layer: dependences.units(layer.input, layer).repeat(layer.taps)[: layer.fan_in]
            for layer in self._mixing
        }
        self._emphasis = self._find_emphasis()
        self._orders, self.parts = [], []
        for group, step in zip(dependences.groups, self.steps(multiple).tolist(), strict=True):
            size = len(group.units)
            order, errors = rank(self._readers(group), size)
            self._orders.append(group.units[order])
            # The ranking's errors are those on the samples that it was fitted to.
            half = size // 2
            unseen = self._held_out_error(group.units[order[half:]])
            errors *= (unseen + _NEGLIGIBLE) / (errors[half] + _NEGLIGIBLE)
            self.parts.append(Part(group.name, size, step, group.depth, group.coupled, errors))
        self.cost = self._macs()

    def steps(self, multiple: int) -> Array:
        """For each group, the units that make up a `multiple` of channels, or all that it has."""
        groups = self._dependences.groups
        widths, sizes = [self._width(x) for x in groups], [len(x.units) for x in groups]
        return np.asarray(np.minimum(multiple // np.gcd(multiple, widths), sizes))

    def _width(self, group: Group) -> int:
        """Removing a unit takes a multiple of this many channels from each layer's matrices."""
        unit, counts = group.units[0], []
        for layer in self._mixing:
            rows = self._dependences.units(layer.output, layer).reshape(layer.groups, -1)[0]
            counts += [(rows == unit).sum(), (self._columns[layer] == unit).sum() // layer.taps]
        return gcd(*counts)

    def _dense(self, layer: Layer) -> Array:
        return layer.matrices(self._network.constants[layer.weight])

    def _find_emphasis(self) -> dict[Layer, Array]:
        """For each layer, a factor on the error of each output, as [group, output, 1].

        An output counts by what later layers take from its channel, not by its own scale, which
        is arbitrary once a batch normalisation is folded into it.
        """
        dependences, found = self._dependences, {}
        taken = np.zeros(dependences.count)
        for _, level in groupby(reversed(self._mixing), lambda layer: layer.depth):
            later = taken.copy()
            for layer in level:
                statistics, dense = self._calibration.statistics[layer], self._dense(layer)
                units, variances = dependences.units(layer.output, layer), statistics.variances
                factors = np.ones(len(units))
                # Channels that must stay, or go together, share a unit and cannot be told apart.
                if len(set(units)) == len(units) and variances @ later[units] > 0:
                    factors = later[units] / (variances + _FAINT * variances.mean())
                    factors *= variances.sum() / (factors @ variances)
                found[layer] = np.sqrt(factors, dtype=np.float32).reshape(len(dense), -1, 1)
                energies = ((dense * found[layer]) ** 2).sum(axis=1) * diagonal(statistics.gram)
                np.add.at(taken, self._columns[layer], energies.sum(axis=0) / statistics.spread)
        return found

    def _readers(self, group: Group) -> list[Reader]:
        readers = []
        for layer in self._mixing:
            units = self._columns[layer]
            if len(found := np.flatnonzero(np.isin(units, group.units))):
                columns = found[np.argsort(units[found], kind="stable")]
                statistics = self._calibration.statistics[layer]
                weights = self._dense(layer) * self._emphasis[layer]
                by_unit = columns.reshape(len(group.units), -1)
                readers.append(Reader(statistics.gram, weights, by_unit, statistics.spread))
        return readers

    def _held_out_error(self, removed: Array) -> float:
        """The relative error of the refitted layers that read these units."""
        total = 0.0
        for layer in self._mixing:
            if not (columns := ~np.isin(self._columns[layer], removed)).all():
                statistics = self._calibration.statistics[layer]
                solve = dense_solver(statistics.gram.compress(columns, 1).compress(columns, 2))
                change = self._dense(layer).copy()
                change[:, :, columns] -= solve(statistics.moments.compress(columns, 2))
                errors = (self._emphasis[layer] * change @ statistics.held_out) ** 2
                total += float(errors.mean(axis=2).sum()) / statistics.spread
        return total

    def shares(self, nodes: Sequence[Node]) -> tuple[Array, Array]:
        """The `inputs` and `outputs` of a Cost with a row for each node."""

        def share(tensor: str) -> list[float]:
            track = self._dependences.tracks.get(tensor)
            return [np.isin(track.channels, x).mean() if track else 0.0 for x in self._orders]

        inputs = np.array([share(node.input[0]) for node in nodes])
        return inputs, np.array([share(node.output[0]) for node in nodes])

    def _macs(self) -> Cost:
        network = self._network
        nodes = [node for node in network.nodes if node_macs(network, node)]
        # Depthwise filters and attention heads each cost the same, however many others are left.
        mixing = {layer.node.output[0] for layer in self._mixing}
        terms = np.zeros((len(nodes), 4))
        for row, node in zip(terms, nodes, strict=True):
            row[3 if node.output[0] in mixing else 2] = node_macs(network, node)
        return Cost(terms, *self.shares(nodes))

    def _keep(self, counts: Array) -> Array:
        keep = np.ones(self._dependences.count, bool)
        for order, count in zip(self._orders, counts, strict=True):
            keep[order[count:]] = False
        return keep

    def _kept_outputs(self, layer: Layer, keep: Array) -> Array:
        return np.asarray(keep[self._dependences.units(layer.output, layer)])

    def kept_outputs(self, layer: Layer, counts: Array) -> Array:
        return self._kept_outputs(layer, self._keep(counts))

    def obstacles(self) -> str:
        return self._dependences.obstacles()

    def cut(self, counts: Array) -> Network:
        return self._dependences.remove(self._keep(counts))

    def sketch(self, counts: Array) -> Network:
        """Some removed channels are still computed, and then read with weights of zero."""
        padded = counts + -counts % _FAST_MULTIPLE
        keep, present, network = self._keep(counts), self._keep(padded), self.cut(padded)
        for layer in self._mixing:
            if (columns := keep[self._columns[layer]]).all():
                continue
            statistics = self._calibration.statistics[layer]
            rows = self._kept_outputs(layer, present)[: statistics.moments.shape[1]]
            dense = self._dense(layer).compress(rows, 1)
            moments = statistics.moments.compress(rows, 1)
            solve = dense_solver(statistics.gram.compress(columns, 1).compress(columns, 2))
            weights = solve(kept := moments.compress(columns, 2))
            weights *= restoring_gain(dense * moments, weights * kept)
            shift = dense @ statistics.mean - weights @ statistics.mean[:, columns]
            read = columns[present[self._columns[layer]]]
            filled = np.zeros((*weights.shape[:2], len(read)), np.float32)
            filled[:, :, read] = weights
            layer.store(network, filled, network.constants[layer.bias] + shift.ravel())
        return network

    def finish(self, counts: Array) -> Network:
        return self.refitted_to(counts, {})

    def refitted_to(
        self, counts: Array, trained: Mapping[str, Array], extra: Data | None = None
    ) -> Network:
        """Some layers are `trained`. The others are refitted to them, on `extra` samples too."""
        keep, network = self._keep(counts), self.cut(counts)
        network.constants.update(trained)
        self._calibration.refit(
            network,
            lambda layer: self._kept_outputs(layer, keep),
            lambda layer, gram, moments: dense_solver(gram),
            trained,
            extra,
        )
        return network
