"""The layers that have weights, each seen as matrices times columns of input."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from accc.runtime.formats import Array
from accc.tools.prune.network import Network, Node, attribute, kind, reads

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_RECTIFIERS = ("Relu", "Clip")


def is_float(value: Array | None) -> bool:
    return value is not None and value.dtype.kind == "f" and value.size > 0


def bias_adder(network: Network, matmul: Node, sole: Mapping[str, Node]) -> Node | None:
    """The Add that gives a MatMul with constant weights its bias."""
    add, shape = sole.get(matmul.output[0]), network.constants[matmul.input[1]].shape[1:]
    if add is None or kind(add) != "Add":
        return None
    biases = [network.constants[name] for name in add.input if name in network.constants]
    return add if biases and biases[0].shape == shape else None


@dataclass(frozen=True, eq=False)
class Layer:
    """A Conv, a ConvTranspose, a Gemm, or a MatMul with its Add.

    `depth` counts the layers on the longest path to it. If its output only goes into a residual sum
    whose other term is ready first, `shortcut` is that term and `result` the sum; otherwise
    `result` is its own output. `rectified` says that negative results are cut off.
    """

    node: Node
    bias: str
    output: str
    shortcut: str | None
    result: str
    rectified: bool
    depth: int
    weight_shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.node.name or self.node.output[0]

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def weight(self) -> str:
        return str(self.node.input[1])

    @property
    def is_conv(self) -> bool:
        return self.node.op_type in ("Conv", "ConvTranspose")

    @property
    def transposed(self) -> bool:
        return self.node.op_type == "ConvTranspose"

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.input_shape[1] == self.groups

    @property
    def taps(self) -> int:
        return prod(self.weight_shape[2:])

    @property
    def axis(self) -> int:
        """Of the channels, in the input and in the output."""
        return 1 if self.is_conv else len(self.output_shape) - 1

    @property
    def positions(self) -> int:
        """At how many it applies its filters, in the network's batch."""
        return prod(self.output_shape) // self.output_shape[self.axis]

    @property
    def fan_in(self) -> int:
        return prod(self.weight_shape) // self.output_shape[self.axis]

    def matrices(self, weight: Array) -> Array:
        """The weight, pruned or not, as [group, output, input channel and tap]."""
        w = weight.T if self.node.op_type == "MatMul" else weight
        if self.transposed:
            w = w.reshape(len(w) if self.depthwise else self.groups, -1, w.shape[1], self.taps)
            return w.swapaxes(1, 2).reshape(len(w), w.shape[2], -1).astype(np.float32, copy=False)
        per_group = self.weight_shape[0] // self.groups if self.depthwise else len(w) // self.groups
        return w.reshape(-1, per_group, prod(w.shape[1:])).astype(np.float32, copy=False)

    def store(self, network: Network, matrices: Array, bias: Array) -> None:
        old = network.constants[self.weight]
        if self.transposed:
            matrices = matrices.reshape(*matrices.shape[:2], -1, self.taps).swapaxes(1, 2)
        weight = matrices[0].T if self.node.op_type == "MatMul" else matrices.reshape(old.shape)
        network.constants[self.weight] = weight.astype(old.dtype, order="C")
        network.constants[self.bias] = bias.ravel().astype(old.dtype)

    def columns(self, x: Array, positions: Array) -> Array:
        """What the weights multiply at some positions, as [channel and tap, column]."""
        if not self.is_conv:
            return self.outputs(x, positions)
        offsets, inside = (table[:, positions] for table in self._windows)
        taken = np.take(x.reshape(*x.shape[:2], -1), offsets, axis=2).transpose(1, 2, 0, 3)
        columns = np.multiply(taken, inside[:, None], dtype=np.float32, order="C")
        return np.asarray(columns.reshape(x.shape[1] * self.taps, -1))

    def outputs(self, y: Array, positions: Array) -> Array:
        """A tensor shaped like the output, at the same positions, as [channel, column]."""
        if not self.is_conv:
            # The positions wrap if the layer's rows do not grow with the batch.
            rows = np.take(y.reshape(-1, y.shape[-1]), positions, axis=0, mode="wrap")
            return np.asarray(rows.T, np.float32)
        taken = np.take(y.reshape(*y.shape[:2], -1), positions, axis=2)
        return np.asarray(taken.transpose(1, 0, 2).reshape(y.shape[1], -1), np.float32)

    @cached_property
    def _windows(self) -> tuple[Array, Array]:
        """For [tap, position]: the offset into one input channel, and whether it is not padding."""
        sizes, results, kernel = self.input_shape[2:], self.output_shape[2:], self.weight_shape[2:]
        rank = len(sizes)
        strides = np.array(attribute(self.node, "strides", [1] * rank))
        dilations = np.array(attribute(self.node, "dilations", [1] * rank))
        before = np.array(attribute(self.node, "pads", [0] * rank)[:rank])
        mode = attribute(self.node, "auto_pad", b"")
        if mode.startswith(b"SAME") or attribute(self.node, "output_shape"):
            coarse, fine = (sizes, results) if self.transposed else (results, sizes)
            reach = (np.array(coarse) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
            reach += attribute(self.node, "output_padding", 0)
            before = (np.maximum(reach - fine, 0) + (mode != b"SAME_UPPER")) // 2
        taps = (np.indices(kernel).reshape(rank, -1).T * dilations)[:, None]
        places = np.indices(results).reshape(rank, -1).T
        if self.transposed:
            points, between = np.divmod(places + before - taps, strides)
            points[between > 0] = -1
        else:
            points = taps + places * strides - before
        inside = ((points >= 0) & (points < sizes)).all(axis=2)
        offsets = np.ravel_multi_index(tuple(np.moveaxis(points, 2, 0)), sizes, mode="clip")
        return np.asarray(offsets), np.asarray(inside, np.float32)


def _bias_and_output(
    network: Network, node: Node, sole: Mapping[str, Node]
) -> tuple[str, str] | None:
    constants, op = network.constants, kind(node)
    if op not in WEIGHTED or not is_float(constants.get(node.input[1])):
        return None
    if op == "MatMul":
        add = bias_adder(network, node, sole) if constants[node.input[1]].ndim == 2 else None
        return (
            None if add is None else (next(x for x in add.input if x in constants), add.output[0])
        )
    bias = constants.get([*node.input, ""][2])
    if bias is None or bias.ndim != 1 or attribute(node, "transA", 0):
        return None
    return node.input[2], node.output[0]


def _rectifies(network: Network, node: Node | None) -> bool:
    if node is None or kind(node) not in _RECTIFIERS:
        return False
    if kind(node) == "Relu" or attribute(node, "min") == 0:
        return True
    return len(node.input) > 1 and network.argument(node, "", 1) == [0]


def find_layers(network: Network, transposed: bool = True) -> list[Layer]:
    """In an order in which they can be refitted: shallow ones first.

    Without `transposed`, a ConvTranspose is no layer.
    """
    sole, shapes = network.sole_readers(), network.shapes
    depths: dict[str, int] = {}
    found = []
    for node in network.nodes:
        depth = max((depths.get(name, 0) for name in reads(node)), default=0)
        wanted = transposed or kind(node) != "ConvTranspose"
        if names := _bias_and_output(network, node, sole) if wanted else None:
            found.append((depth, node, *names))
        depths |= dict.fromkeys(node.output, depth + bool(names))
    layers = []
    for depth, node, bias, output in sorted(found, key=lambda item: item[0]):
        shortcut, result = None, output
        if (add := sole.get(output)) and kind(add) == "Add":
            other = add.input[add.input[0] == output]
            if shapes.get(other) == shapes[output] and depths.get(other, 0) <= depth:
                shortcut, result = other, add.output[0]
        sizes = network.constants[node.input[1]].shape, shapes[node.input[0]], shapes[output]
        rectified = _rectifies(network, sole.get(result))
        layers.append(Layer(node, bias, output, shortcut, result, rectified, depth, *sizes))
    return layers


def node_macs(network: Network, node: Node) -> int:
    """The multiply-accumulates of a node of the dense network, for one sample."""
    op = kind(node)
    if op not in WEIGHTED:
        return 0
    x, w, y = (
        network.constants[name].shape if name in network.constants else network.shapes[name]
        for name in (*node.input[:2], node.output[0])
    )
    if op.startswith("Conv"):
        return prod(y if op == "Conv" else x) * prod(w[1:]) // network.batch
    return prod(y) * x[0 if attribute(node, "transA", 0) else -1] // network.batch
