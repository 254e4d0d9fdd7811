"""Finds the channels that can only be removed together, and removes them.

Every channel that a layer makes gets a number, which follows it through the graph. Where two
channels meet, as in a residual sum or a depthwise convolution, they are joined into one *unit*.
Units that pass through the same tensors form a *group*, which has one pruning ratio. An op without
a rule here holds its inputs' channels fixed, so an unknown op costs freedom but never correctness.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from accc.runtime.formats import Array
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network, Node, attribute, edited, kind, reads

# The channel to which all that must stay are joined.
_FIXED = 0

_ELEMENTWISE = """Abs Add And Cast Ceil Celu Clip Cos Div Dropout Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity LeakyRelu Less LessOrEqual Log Max Mean
    Min Mish Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Softplus
    Softsign Sqrt Sub Sum Swish Tanh ThresholdedRelu Where"""
_POOLS = "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool"
_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum"


@dataclass(frozen=True)
class Track:
    """The channel at each index along one axis of a tensor."""

    axis: int
    channels: Array


@dataclass(frozen=True)
class _Size:
    """An entry of a node's argument, which counts some channels."""

    output: str
    argument: str
    input: int
    entry: int
    channels: Array


@dataclass(frozen=True)
class Group:
    """`coupled` groups are written by several layers, as a residual stream is."""

    name: str
    units: Array
    depth: float
    coupled: bool


class _Tracer:
    def __init__(self, network: Network, layers: Sequence[Layer]) -> None:
        self.network = network
        self.count = 1
        self.tracks: dict[str, Track] = {}
        self.links = [np.zeros((2, 1), np.int64)]
        self.cuts: list[tuple[str, Track]] = []
        self.sizes: list[_Size] = []
        rules: dict[str, Callable[[Node], Track | None]] = {
            **dict.fromkeys(_ELEMENTWISE.split(), self._elementwise),
            **dict.fromkeys(_POOLS.split(), self._pool),
            **dict.fromkeys(_REDUCTIONS.split(), self._reduce),
            **dict.fromkeys(["Flatten", "Reshape", "Squeeze", "Unsqueeze"], self._reshape),
            **dict.fromkeys(["BatchNormalization", "InstanceNormalization"], self._normalise),
            **dict.fromkeys(["Resize", "Upsample"], self._resize),
            "Concat": self._concat,
            "Pad": self._pad,
            "Slice": self._slice,
            "Split": self._split,
            "Transpose": self._transpose,
        }
        by_output = {layer.node.output[0]: layer for layer in layers}
        readers = network.readers()
        for node in network.nodes:
            tracked = [name for name in reads(node) if name in self.tracks]
            rule, track = rules.get(kind(node)), None
            if layer := by_output.get(node.output[0]):
                track = self._layer(layer)
            elif rule and tracked and (kind(node) == "Split" or not any(node.output[1:])):
                many = rule in (self._elementwise, self._concat)
                track = rule(node) if many or tracked == node.input[:1] else None
            elif kind(node) == "Shape" and tracked and self._ignores_channels(node, readers):
                continue
            if track:
                self.tracks[node.output[0]] = track
            else:
                self._fix(tracked)
        self._fix(network.outputs)

    def _new(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)

    def _join(self, a: Array, b: Array | int) -> None:
        self.links.append(np.stack([x.ravel() for x in np.broadcast_arrays(a, b)]))

    def _fix(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.tracks:
                self._join(self.tracks[name].channels, _FIXED)

    def _along(self, name: str, axis: int) -> Array:
        """A tensor's channels along an axis. Those along any other axis are held fixed."""
        track, constants = self.tracks.get(name), self.network.constants
        if track and track.axis == axis:
            return track.channels
        self._fix([name])
        shape = constants[name].shape if name in constants else self.network.shapes[name]
        return np.full(shape[axis], _FIXED)

    def _layer(self, layer: Layer) -> Track:
        inputs = self._along(layer.input, layer.axis)
        outputs = self._new(layer.output_shape[layer.axis])
        if layer.depthwise:
            self._join(outputs.reshape(len(inputs), -1), inputs[:, None])
            self.sizes.append(_Size(layer.output, "group", 3, 0, inputs))
        else:
            # A convolution's groups must stay equal, so each loses the same positions.
            for channels in (inputs, outputs):
                self._join(rows := channels.reshape(layer.groups, -1), rows[:1])
            inputs = inputs[: len(inputs) // layer.groups]
        is_matmul = layer.node.op_type == "MatMul"
        self.cuts.append((layer.weight, Track(int(is_matmul), outputs)))
        if not layer.depthwise:
            self.cuts.append((layer.weight, Track(int(not is_matmul), inputs)))
        if not is_matmul:  # whose bias is cut by the rule for its Add
            self.cuts.append((layer.bias, Track(0, outputs)))
        return Track(layer.axis, outputs)

    def _elementwise(self, node: Node) -> Track | None:
        shapes, constants = self.network.shapes, self.network.constants
        if (result := shapes.get(node.output[0])) is None:
            return None
        tracked = [name for name in node.input if name in self.tracks]
        widest = max(tracked, key=lambda name: len(self.tracks[name].channels))
        channels, back = (
            self.tracks[widest].channels,
            self.tracks[widest].axis - len(shapes[widest]),
        )
        if len(channels) != result[back]:
            return None
        for name in filter(None, node.input):
            shape = constants[name].shape if name in constants else shapes[name]
            if len(shape) < -back or shape[back] != len(channels):
                self._fix([name])
            elif name in constants:
                self.cuts.append((name, Track(len(shape) + back, channels)))
            else:
                self._join(channels, self._along(name, len(shape) + back))
        return Track(len(result) + back, channels)

    def _pool(self, node: Node) -> Track | None:
        track = self.tracks[node.input[0]]
        return track if track.axis == 1 else None

    def _normalise(self, node: Node) -> Track | None:
        track, constants = self._pool(node), self.network.constants
        if not track or not all(x in constants and constants[x].ndim == 1 for x in node.input[1:]):
            return None
        self.cuts += [(name, Track(0, track.channels)) for name in node.input[1:]]
        return track

    def _axes(self, node: Node, index: int) -> list[int] | None:
        axes, rank = self.network.argument(node, "axes", index), self._rank(node)
        return None if axes is None else [axis % rank for axis in axes]

    def _rank(self, node: Node) -> int:
        return len(self.network.shapes[node.input[0]])

    def _reduce(self, node: Node) -> Track | None:
        track, axes = self.tracks[node.input[0]], self._axes(node, 1)
        if not axes or track.axis in axes:
            return None
        dropped = 0 if attribute(node, "keepdims", 1) else sum(a < track.axis for a in axes)
        return Track(track.axis - dropped, track.channels)

    def _slice(self, node: Node) -> Track | None:
        track, axes = self.tracks[node.input[0]], self._axes(node, 3)
        starts = self.network.argument(node, "starts", 1)
        if axes is None or not (axes or starts):
            return None
        return None if track.axis in (axes or range(len(starts or ()))) else track

    def _transpose(self, node: Node) -> Track:
        track = self.tracks[node.input[0]]
        order = attribute(node, "perm", range(self._rank(node))[::-1])
        return Track(list(order).index(track.axis), track.channels)

    def _reshape(self, node: Node) -> Track | None:
        """Follows the channels if they stay within one axis, alone or merged with others."""
        track, shapes = self.tracks[node.input[0]], self.network.shapes
        before, after = shapes[node.input[0]], shapes[node.output[0]]
        outer, inner = prod(before[: track.axis]), prod(before[track.axis + 1 :])
        if len(track.channels) == 1 or 0 in before:
            return None
        for axis in range(len(after)):
            copies, rest = divmod(outer, prod(after[:axis]))
            repeats, remainder = divmod(inner, prod(after[axis + 1 :]))
            if not rest and not remainder:
                break
        else:
            return None
        channels = np.tile(np.repeat(track.channels, repeats), copies)
        if kind(node) == "Squeeze" and not self._axes(node, 1):
            return None  # a last remaining channel would be squeezed too
        if kind(node) == "Reshape":
            shape = self.network.argument(node, "shape", 1)
            if not shape or (axis != track.axis and 0 in shape[min(axis, track.axis) :]):
                return None
            if shape[axis] > 0:
                self.sizes.append(_Size(node.output[0], "shape", 1, axis, channels))
        return Track(axis, channels)

    def _concat(self, node: Node) -> Track:
        axis = next(self.tracks[name].axis for name in node.input if name in self.tracks)
        parts = [self._along(name, axis) for name in node.input]
        if attribute(node, "axis", 1) % len(self.network.shapes[node.output[0]]) == axis:
            return Track(axis, np.concatenate(parts))
        self._join(np.stack(parts), parts[0])
        return Track(axis, parts[0])

    def _split(self, node: Node) -> Track | None:
        track, given = self.tracks[node.input[0]], self.network.argument(node, "split", 1)
        parts = [track.channels] * len(node.output)
        if attribute(node, "axis", 0) % self._rank(node) == track.axis:
            sizes = [self.network.shapes[name][track.axis] for name in node.output if name]
            if given is None or len(sizes) < len(parts) or not (given or len(set(sizes)) == 1):
                return None
            parts = np.split(track.channels, np.cumsum(sizes)[:-1])
            if given:
                self.sizes += [_Size(node.output[0], "split", 1, *x) for x in enumerate(parts)]
            else:
                self._join(np.stack(parts), parts[0])
        for name, part in zip(node.output, parts, strict=True):
            self.tracks[name] = Track(track.axis, part)
        return self.tracks[node.output[0]]

    def _pad(self, node: Node) -> Track | None:
        track, axes = self.tracks[node.input[0]], self._axes(node, 3)
        if not (pads := self.network.argument(node, "pads", 1)) or axes is None:
            return None
        axes = axes or list(range(self._rank(node)))
        entries = [i for i, axis in enumerate(axes * 2) if axis == track.axis]
        if not any(pads[i] for i in entries):
            return track
        if min(pads[i] for i in entries) < 0 or attribute(node, "mode", b"constant") != b"constant":
            return None
        ends = [self._new(pads[i]) for i in entries]
        self.sizes += [
            _Size(node.output[0], "pads", 1, *x) for x in zip(entries, ends, strict=True)
        ]
        return Track(track.axis, np.concatenate([ends[0], track.channels, ends[1]]))

    def _resize(self, node: Node) -> Track | None:
        track, axes = self.tracks[node.input[0]], self._axes(node, len(node.input))
        sizes = self.network.argument(node, "sizes", 3)
        if sizes is None or self.network.shapes[node.output[0]][track.axis] != len(track.channels):
            return None
        axes = axes or list(range(self._rank(node)))
        if sizes and track.axis in axes:
            entry = axes.index(track.axis)
            self.sizes.append(_Size(node.output[0], "sizes", 3, entry, track.channels))
        return track

    def _ignores_channels(self, shape: Node, readers: dict[str, list[Node]]) -> bool:
        """Whether only the sizes of other axes are taken from a Shape."""
        axis, rank = self.tracks[shape.input[0]].axis, self._rank(shape)
        axes = np.arange(rank)[attribute(shape, "start", 0) : attribute(shape, "end", rank)]
        if axis not in axes:
            return True
        return shape.output[0] not in self.network.outputs and all(
            kind(reader) == "Gather"
            and (indices := self.network.argument(reader, "", 1)) is not None
            and axis not in axes[indices]
            for reader in readers[shape.output[0]]
        )


class Dependences:
    """`tracks` give each tensor's units. There are `count`, and `keep` has a flag for each."""

    def __init__(self, network: Network, layers: Sequence[Layer]) -> None:
        self._network, self._tracer = network, (tracer := _Tracer(network, layers))
        links = np.concatenate(tracer.links, axis=1)
        graph = coo_array((np.ones(links.shape[1]), tuple(links)), (tracer.count,) * 2)
        self.count, self._units = connected_components(graph, directed=False)
        self.tracks = {k: Track(t.axis, self._units[t.channels]) for k, t in tracer.tracks.items()}
        self.groups = self._find_groups(layers)

    def units(self, tensor: str, layer: Layer) -> Array:
        """Of a layer's input or output."""
        track = self.tracks.get(tensor)
        if track and track.axis == layer.axis:
            return track.channels
        return np.full(self._network.shapes[tensor][layer.axis], self._units[_FIXED])

    def _find_groups(self, layers: Sequence[Layer]) -> list[Group]:
        # Split the units again and again, by how often each occurs in a tensor.
        labels = (np.arange(self.count) == self._units[_FIXED]).astype(np.int64)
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

    def remove(self, keep: Array) -> Network:
        """The network with only these units. No weight changes its value."""
        network, kept = self._network.copy(), keep[self._units]
        constants = network.constants
        for name, track in self._tracer.cuts:
            if not (flags := kept[track.channels]).all():
                constants[name] = constants[name].compress(flags, track.axis)
        positions = {node.output[0]: i for i, node in enumerate(network.nodes)}
        for size in self._tracer.sizes:
            node, count = network.nodes[positions[size.output]], int(kept[size.channels].sum())
            if size.input < len(node.input):
                name = node.input[size.input]
                constants[name] = constants[name].copy()
                constants[name][size.entry] = count
                continue
            value = attribute(node, size.argument)
            if isinstance(value, list):
                value[size.entry] = count
            change = {size.argument: value if isinstance(value, list) else count}
            network.nodes[positions[size.output]] = edited(node, None, **change)
        return network
