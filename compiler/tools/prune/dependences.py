"""Finds the channels that can only be removed together, and removes them.

Every channel that a layer makes gets a number, which follows it through the graph. Where two
channels meet, as in a residual sum or an attention head, they are joined into one *unit*. Units
that pass through the same tensors form a *group*, which has one pruning ratio.

Shape arithmetic is not interpreted. A Shape goes on giving the dense sizes, so all that is computed
from it keeps its value, and the entries that count channels are scaled where an op takes them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import helper

from accc.runtime.formats import Array
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network, Node, attribute, edited, kind
from accc.tools.prune.rules import trace
from accc.tools.prune.tracing import FIXED, Size

_CULPRITS_NAMED = 4


@dataclass(frozen=True)
class Group:
    """`coupled` groups are written by several layers, as a residual stream is."""

    name: str
    units: Array
    depth: float
    coupled: bool


class Dependences:
    """`tracks` give each tensor's units. There are `count`, and `keep` has a flag for each."""

    def __init__(self, network: Network, layers: Sequence[Layer]) -> None:
        self._network, self._layers, self._trace = network, layers, trace(network, layers)
        self.count, units, self.tracks = self._trace.resolve()
        self._fixed = units[FIXED]
        self.groups = self._find_groups(layers)
        self._removable = np.zeros(self.count, bool)
        for group in self.groups:
            self._removable[group.units] = True
        self.tracks = {k: x for k, x in self.tracks.items() if len(x.channels) > 1}
        self._readers = network.readers()
        self._sizes: dict[str, list[Size]] = {}
        for size in self._trace.sizes:
            if self._shrinking_axis(size.tensor) == size.along:
                self._sizes.setdefault(size.output, []).append(size)

    def units(self, tensor: str, layer: Layer) -> Array:
        """Of a layer's input or output."""
        track = self.tracks.get(tensor)
        if track and track.axis == layer.axis:
            return track.channels
        return np.full(self._network.shapes[tensor][layer.axis], self._fixed)

    def _find_groups(self, layers: Sequence[Layer]) -> list[Group]:
        # Split the units again and again, by how often each occurs in a tensor.
        labels = (np.arange(self.count) == self._fixed).astype(np.int64)
        for track in self.tracks.values():
            occurrences = np.bincount(track.channels, minlength=self.count)
            labels = np.unique(labels * (occurrences.max() + 1) + occurrences, return_inverse=True)[
                1
            ]
        mixing = [layer for layer in layers if not layer.depthwise]
        groups: list[Group] = []
        for first in np.sort(np.unique(labels, return_index=True)[1]):
            units = np.flatnonzero(labels == labels[first])
            writers = [layer for layer in mixing if first in self.units(layer.output, layer)]
            if len(units) > 1 and writers:
                depth = float(np.mean([layer.depth for layer in writers]))
                name = writers[0].name + (f" +{len(writers) - 1}" if writers[1:] else "")
                groups.append(Group(name, units, depth, len(writers) > 1))
        return sorted(groups, key=lambda group: group.depth)

    def obstacles(self) -> str:
        """What keeps the channels of the layers that can lose none. It may be empty."""
        outputs = [layer.node.output[0] for layer in self._layers]
        found = self._trace.culprits(x for x in outputs if self._shrinking_axis(x) is None)
        found.sort(key=lambda culprit: culprit.startswith(("the input", "the output")))
        more = len(found) - _CULPRITS_NAMED
        return ", ".join(found[:_CULPRITS_NAMED]) + (f" and {more} more" if more > 0 else "")

    def _shrinking_axis(self, tensor: str) -> int | None:
        track = self.tracks.get(tensor)
        return track.axis if track and self._removable[track.channels].any() else None

    def remove(self, keep: Array) -> Network:
        """The network with only these units. No weight changes its value.

        It has the same nodes in the same order, whichever units are kept.
        """
        network = self._network.copy()
        constants = network.constants
        for cut in self._trace.cuts:
            if (track := self.tracks.get(cut.tensor)) and track.axis == cut.along:
                flags = keep[track.channels[: cut.stop : cut.step]]
                if not flags.all():
                    constants[cut.constant] = constants[cut.constant].compress(flags, cut.axis)
        network.nodes = [
            new
            for node in network.nodes
            for new in (self._dense_shape if kind(node) == "Shape" else self._resized)(
                network, node, keep
            )
        ]
        return network

    def _resized(self, network: Network, node: Node, keep: Array) -> list[Node]:
        """The node with arguments that count the kept channels, after any that compute them."""
        computed: dict[int, Array] = {}
        for size in self._sizes.get(node.output[0], ()):
            count = int(keep[self.tracks[size.tensor].channels[size.span]].sum())
            if size.input >= len(node.input):
                value = attribute(node, size.argument)
                if isinstance(value, list):
                    value[size.entry] = count
                changed = {size.argument: value if isinstance(value, list) else count}
                node = edited(node, None, **changed)
            elif (name := node.input[size.input]) in network.constants:
                network.constants[name] = network.constants[name].copy()
                network.constants[name][size.entry] = count
            elif (dense := network.sizes[name])[size.entry]:
                ratios = computed.setdefault(size.input, np.ones((2, len(dense)), dense.dtype))
                ratios[:, size.entry] = count, dense[size.entry]
        before: list[Node] = []
        for index, ratios in computed.items():
            name = network.fresh_name(f"{node.output[0]}.kept{index}")
            before += _scaled(network, node.input[index], name, ratios)
            node = edited(node, [name if i == index else x for i, x in enumerate(node.input)])
        return [*before, node]

    def _dense_shape(self, network: Network, node: Node, keep: Array) -> list[Node]:
        tensor, output = node.input[0], node.output[0]
        rank, axis = len(network.shapes.get(tensor, ())), self._shrinking_axis(tensor)
        axes = np.arange(rank)[attribute(node, "start", 0) : attribute(node, "end", rank)]
        if axis is None or axis not in axes or self._ignores(output, axes == axis):
            return [node]
        flags, ratios = keep[self.tracks[tensor].channels], np.ones((2, len(axes)), np.int64)
        ratios[:, axes == axis] = [[len(flags)], [flags.sum()]]
        shape = edited(node)
        shape.output[0] = network.fresh_name(f"{output}.kept")
        return [shape, *_scaled(network, shape.output[0], output, ratios)]

    def _ignores(self, shape: str, entries: Array) -> bool:
        """Whether only other entries than these are gathered from a shape."""
        return shape not in self._network.outputs and all(
            kind(reader) == "Gather"
            and (indices := self._network.argument(reader, "", 1)) is not None
            and not entries[indices].any()
            for reader in self._readers[shape]
        )


def _scaled(network: Network, source: str, result: str, ratios: Array) -> list[Node]:
    """Multiply sizes by fractions. An axis that merges channels with the batch stays right."""
    top, bottom = (network.add_constant(f"{result}.ratio", row) for row in ratios)
    product = network.fresh_name(f"{result}.product")
    return [
        helper.make_node("Mul", [source, top], [product]),
        helper.make_node("Div", [product, bottom], [result]),
    ]
