"""How channels pass through each op.

An op without a rule here fixes its inputs' channels, so an unknown op costs freedom but never
correctness. A rule returns the labels of the op's first output, or None if it cannot follow them.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.tools.prune.layers import WEIGHTED, Layer
from accc.tools.prune.network import Network, Node, attribute, kind, reads
from accc.tools.prune.tracing import FIXED, Cut, Size, Trace, on_axis, reshaped, varying

_ELEMENTWISE = """Abs Add And Cast Ceil Celu Clip Cos Div Dropout Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log
    Max Mean Min Mish Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Softplus Softsign Sqrt Sub Sum Swish Tanh ThresholdedRelu Where"""
_POOLS = "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool"
_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum"
# A group normalisation with this many groups loses whole ones, which leaves the others' statistics
# as they are. With fewer that is too coarse, and each group loses the same positions.
_MANY_GROUPS = 8
# The input number of an argument that is always an attribute.
_ATTRIBUTE = 99

Rule = Callable[[Trace, Node], Array | None]
_RULES: dict[str, Rule] = {}
# Ops that may carry channels in other inputs than the first.
_MANY_INPUTS = {*_ELEMENTWISE.split(), "Attention", "Concat", "MatMul"}


def _rule(ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def trace(network: Network, layers: Sequence[Layer]) -> Trace:
    t = Trace(network)
    t.sources = {name: f"the input {name!r}" for name in network.inputs}
    by_output = {layer.node.output[0]: layer for layer in layers}
    producers = {name: node for node in network.nodes for name in node.output}
    for node in network.nodes:
        op, output, labels = kind(node), node.output[0], None
        t.culprit = f"{op} {node.name or output!r}"
        tracked = [name for name in reads(node) if name in t.labels]
        passes = op in _RULES and (op == "Split" or not any(node.output[1:]))
        if layer := by_output.get(output):
            labels = _layer(t, layer)
        elif op in WEIGHTED and (weight := _unusable_weight(network, node, producers)):
            t.culprit, passes = f"{weight} of {t.culprit}", False
        elif op == "Shape" and tracked:
            continue  # `Dependences.remove` makes it give the dense sizes
        elif passes and tracked and (op in _MANY_INPUTS or tracked == node.input[:1]):
            is_filled_tensor = all(network.shapes.get(output, [0]))
            labels = _RULES[op](t, node) if is_filled_tensor else None
        if labels is None:
            for name in tracked:
                t.fix(t.labels[name])
        else:
            t.put(output, labels)
        source = _source(t, node) if passes and not layer else t.culprit
        t.sources |= {name: source for name in node.output if name not in t.labels}
    for name in network.outputs:
        if name in t.labels:
            t.fix(t.labels[name], f"the output {name!r}")
    return t


def _source(t: Trace, node: Node) -> str:
    """An op that would let channels pass is not to blame for those that were fixed before it."""
    if kind(node) == "Gather" and node.input[0] in t.network.constants:
        return f"the table {node.input[0]!r} of {t.culprit}"
    inputs = node.input if kind(node) in _MANY_INPUTS else node.input[:1]
    shapes = t.network.shapes
    largest = max(inputs, key=lambda x: (prod(shapes.get(x, [0])), x in t.sources))
    return t.sources.get(largest, t.culprit)


def _unusable_weight(network: Network, node: Node, producers: dict[str, Node]) -> str | None:
    """Describes the weight of a node that is no layer, unless it is a product of activations."""
    name = node.input[1]
    while (producer := producers.get(name)) and kind(producer) in ("Cast", "Reshape", "Transpose"):
        name = producer.input[0]
    if producer and "Dequantize" in kind(producer) and producer.input[0] in network.constants:
        return f"the quantised weight {producer.input[0]!r}"
    if kind(node) == "MatMul" or name in network.constants:
        return None
    return f"the computed weight {node.input[1]!r}"


def _layer(t: Trace, layer: Layer) -> Array:
    inputs = t.along(layer.input, layer.axis)
    outputs = t.new(layer.output_shape[layer.axis])
    is_matmul = layer.node.op_type == "MatMul"
    columns, rows = (0, 1) if is_matmul or layer.transposed else (1, 0)
    if layer.depthwise:
        if layer.input in t.sources:
            t.fix(outputs, t.sources[layer.input])
        t.join(outputs.reshape(len(inputs), -1), inputs[:, None])
        _count(t, layer.node, "group", _ATTRIBUTE, 0, layer.input, 1)
    else:
        # A convolution's groups must stay equal, so each loses the same positions.
        for channels in (inputs, outputs):
            t.join(by_group := channels.reshape(layer.groups, -1), by_group[:1])
    # A weight's first axis spans all groups, and its second only one.
    for axis, tensor in ((rows, layer.node.output[0]), (columns, layer.input)):
        if axis == 0 or not layer.depthwise:
            t.cuts.append(Cut(layer.weight, axis, tensor, layer.axis, layer.weight_shape[axis]))
    if not is_matmul:  # whose bias is cut by the rule for its Add
        t.cuts.append(Cut(layer.bias, 0, layer.output, layer.axis))
    return on_axis(outputs, layer.axis, len(layer.output_shape))


def _argument(t: Trace, node: Node, name: str, index: int) -> list[Any] | None:
    """Like `Network.argument`, but also one that is computed from shapes."""
    found = t.network.argument(node, name, index)
    if found is None and node.input[index] in t.network.sizes:
        return list(t.network.sizes[node.input[index]].ravel().tolist())
    return found


def _axes(t: Trace, node: Node, index: int) -> list[int] | None:
    axes, rank = _argument(t, node, "axes", index), len(t.shape(node.input[0]))
    return None if axes is None else [axis % rank for axis in axes]


def _count(
    t: Trace,
    node: Node,
    argument: str,
    index: int,
    entry: int,
    tensor: str,
    axis: int,
    span: range | None = None,
) -> None:
    span = range(t.shape(tensor)[axis]) if span is None else span
    t.sizes.append(Size(node.output[0], argument, index, entry, tensor, axis, span))


def _meet(t: Trace, node: Node, operands: Sequence[tuple[str, Array]], rank: int) -> Array:
    """Join the labels of operands that broadcast against each other, and cut the constants.

    Only the first `rank` axes count. An axis that one of them cannot shrink shrinks in none.
    """
    computed, held = [], set()
    for name, labels in operands:
        shape = t.shape(name)
        offset = labels.ndim - len(shape)
        axes = [axis for axis in range(offset, rank) if shape[axis - offset] > 1]
        if name in t.network.constants:
            t.cuts += [Cut(name, axis - offset, node.output[0], axis) for axis in axes]
            continue
        rigid = {axis for axis in axes if labels.shape[axis] == 1}
        for _, other in operands:
            if name in t.sources and other.size > 1 and rigid.issuperset(varying(other)):
                return _fixed(t, operands, t.sources[name])
        held |= rigid
        computed.append(labels)
    left = [x for x in (t.hold(labels, held) for labels in computed) if x.size > 1]
    for labels in left[1:]:
        t.join(left[0], labels)
    if not left:
        return _fixed(t, operands, t.culprit)
    return np.broadcast_to(left[0], np.broadcast_shapes(*(x.shape for x in left)))


def _fixed(t: Trace, operands: Sequence[tuple[str, Array]], culprit: str) -> Array:
    for _, labels in operands:
        t.fix(labels, culprit)
    return np.array(FIXED)


@_rule(_ELEMENTWISE)
def _elementwise(t: Trace, node: Node) -> Array:
    rank = len(t.shape(node.output[0]))
    return _meet(t, node, [(name, t.get(name, rank)) for name in node.input if name], rank)


@_rule("MatMul")
def _batched_product(t: Trace, node: Node) -> Array | None:
    """Whole matrices go, such as those of an attention head."""
    rank = len(t.shape(node.output[0]))
    if min(len(t.shape(name)) for name in node.input) < 2:
        return None
    matrices = [(name, t.hold(t.get(name, rank), [rank - 2, rank - 1])) for name in node.input]
    return _meet(t, node, matrices, rank - 2)


@_rule("Attention")
def _attention(t: Trace, node: Node) -> Array | None:
    """A key head goes with its value head and all the query heads that read it."""
    inputs: list[str] = [*node.input, ""]
    (q, k, v, mask), cache = inputs[:4], inputs[4:]
    if any(cache) or mask in t.labels or (mask and t.shape(mask)[-3:-2] not in ((), (1,))):
        return None
    rank = len(t.shape(q))
    axis, heads = (1, t.shape(k)[1]) if rank == 4 else (2, attribute(node, "kv_num_heads"))
    parts = [t.along(name, axis).reshape(heads, -1) for name in (q, k, v)]
    for part in parts:
        t.join(part, first := parts[0][:, :1])
    if rank == 3:
        for name in ("q_num_heads", "kv_num_heads"):
            span = range(0, t.shape(q)[2], t.shape(q)[2] // attribute(node, name))
            _count(t, node, name, _ATTRIBUTE, 0, q, 2, span)
    return on_axis(first.repeat(t.shape(node.output[0])[axis] // heads), axis, rank)


@_rule("RotaryEmbedding")
def _rotary(t: Trace, node: Node) -> Array | None:
    labels = t.get(node.input[0])
    return t.hold(labels, [0, 2, 3]) if labels.ndim == 4 else None


@_rule(_POOLS)
def _pool(t: Trace, node: Node) -> Array:
    return on_axis(t.along(node.input[0], 1), 1, len(t.shape(node.input[0])))


def _cut_parameters(t: Trace, node: Node, step: int = 1) -> bool:
    constants = t.network.constants
    if not all(x in constants and constants[x].ndim == 1 for x in node.input[1:]):
        return False
    t.cuts += [Cut(name, 0, node.output[0], 1, step=step) for name in node.input[1:]]
    return True


@_rule("BatchNormalization")
def _batch_norm(t: Trace, node: Node) -> Array | None:
    return _pool(t, node) if _cut_parameters(t, node) else None


@_rule("InstanceNormalization")
def _instance_norm(t: Trace, node: Node) -> Array | None:
    """Exporters spell a group normalisation with it, between two reshapes."""
    if not _cut_parameters(t, node):
        return None
    labels, groups = t.get(node.input[0]), t.shape(node.input[0])[1]
    if 2 in varying(labels) and groups < _MANY_GROUPS and labels.shape[1] == groups:
        return on_axis(t.along(node.input[0], 2), 2, labels.ndim)
    return _pool(t, node)


@_rule("GroupNormalization")
def _group_norm(t: Trace, node: Node) -> Array | None:
    x, groups = node.input[0], attribute(node, "num_groups")
    by_group = t.along(x, 1).reshape(groups, -1)
    width = by_group.shape[1]
    per_channel = t.shape(node.input[1]) == (by_group.size,)  # opset 18 has one scale a group
    if groups >= _MANY_GROUPS or width == 1:
        t.join(by_group, by_group[:, :1])
        _count(t, node, "num_groups", _ATTRIBUTE, 0, x, 1, range(0, by_group.size, width))
    else:
        t.join(by_group, by_group[:1])
        if not per_channel:
            return _pool(t, node)
    return _pool(t, node) if _cut_parameters(t, node, 1 if per_channel else width) else None


@_rule("LayerNormalization RMSNormalization Softmax LogSoftmax")
def _normalise(t: Trace, node: Node) -> Array | None:
    labels = t.get(node.input[0])
    is_softmax = kind(node).endswith("Softmax")
    flattens = is_softmax and t.network.opset < 13
    axis = attribute(node, "axis", 1 if flattens else -1) % labels.ndim
    if any(len(t.shape(name)) > labels.ndim - axis for name in node.input[1:] if name):
        return None
    return t.hold(labels, [axis] if is_softmax and not flattens else range(axis, labels.ndim))


@_rule(_REDUCTIONS)
def _reduce(t: Trace, node: Node) -> Array | None:
    if not (axes := _axes(t, node, 1)):
        return None
    labels = t.hold(t.get(node.input[0]), axes)
    return labels if attribute(node, "keepdims", 1) else labels.squeeze(tuple(axes))


@_rule("Gather")
def _gather(t: Trace, node: Node) -> Array:
    labels = t.get(node.input[0])
    axis = attribute(node, "axis", 0) % labels.ndim
    indices = np.zeros([1] * len(t.shape(node.input[1])), np.int64)
    return np.asarray(t.hold(labels, [axis]).take(indices, axis))


@_rule("Slice")
def _slice(t: Trace, node: Node) -> Array | None:
    x, labels, axes = node.input[0], t.get(node.input[0]), _axes(t, node, 3)
    starts, ends, steps = (
        _argument(t, node, *each) for each in (("starts", 1), ("ends", 2), ("steps", 4))
    )
    if axes is None or not (axes := axes or list(range(len(starts or ())))):
        return None
    for entry, axis in enumerate(axes):
        if labels.shape[axis] == 1:
            continue
        if starts is None or ends is None or steps is None or (steps and steps[entry] != 1):
            labels = t.hold(labels, [axis])
            continue
        span = range(size := labels.shape[axis])[starts[entry] : ends[entry]]
        _count(t, node, "starts", 1, entry, x, axis, range(span.start))
        if ends[entry] <= size:
            _count(t, node, "ends", 2, entry, x, axis, range(span.stop))
        labels = labels.take(span, axis)
    return labels


@_rule("Transpose")
def _transpose(t: Trace, node: Node) -> Array:
    return t.get(node.input[0]).transpose(attribute(node, "perm"))


@_rule("Flatten Reshape Squeeze Unsqueeze")
def _reshape(t: Trace, node: Node) -> Array | None:
    before, after = t.shape(node.input[0]), t.shape(node.output[0])
    if not after or (kind(node) == "Squeeze" and not _axes(t, node, 1)):
        return None  # a last remaining channel would be squeezed too
    labels = reshaped(old := t.get(node.input[0]), before, after)
    if kind(node) == "Reshape":
        if not (shape := _argument(t, node, "shape", 1)):
            return None
        for axis, size in enumerate(shape):
            moved = size == 0 and prod(before[:axis]) != prod(after[:axis])
            if moved and max(old.shape[axis], labels.shape[axis]) > 1:
                return None  # it copies the size of an axis that holds something else
            if size > 0:
                _count(t, node, "shape", 1, axis, node.output[0], axis)
    return labels


@_rule("Expand")
def _expand(t: Trace, node: Node) -> Array | None:
    if (shape := _argument(t, node, "shape", 1)) is None:
        return None
    rank = len(t.shape(node.output[0]))
    for entry, size in enumerate(shape):
        if size > 1:
            _count(t, node, "shape", 1, entry, node.output[0], rank - len(shape) + entry)
    return t.get(node.input[0], rank)


@_rule("DepthToSpace")
def _depth_to_space(t: Trace, node: Node) -> Array:
    channels, block = t.along(node.input[0], 1), attribute(node, "blocksize") ** 2
    depth_last = attribute(node, "mode", b"DCR") == b"CRD"
    pixels = channels.reshape(-1, block).T if depth_last else channels.reshape(block, -1)
    t.join(pixels, pixels[:1])
    return on_axis(pixels[0], 1, 4)


@_rule("Concat")
def _concat(t: Trace, node: Node) -> Array:
    parts = [t.get(name) for name in node.input]
    axis = attribute(node, "axis", 1) % parts[0].ndim
    if all(part.shape[axis] == 1 for part in parts):
        if rigid := [name for name in node.input if name not in t.labels]:
            culprit = t.sources.get(rigid[0], f"the constant {rigid[0]!r} of {t.culprit}")
            return _fixed(t, list(zip(node.input, parts, strict=True)), culprit)
        for part in parts[1:]:
            t.join(parts[0], part)
        return parts[0]
    others = [(*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in parts]
    shape = list(np.broadcast_shapes(*others))
    for i, name in enumerate(node.input):
        shape[axis] = t.shape(name)[axis]
        parts[i] = np.broadcast_to(parts[i], shape)
    return np.concatenate(parts, axis)


@_rule("Split")
def _split(t: Trace, node: Node) -> Array | None:
    x, labels, given = node.input[0], t.get(node.input[0]), _argument(t, node, "split", 1)
    axis = attribute(node, "axis", 0) % labels.ndim
    if not all(name and all(t.shape(name)) for name in node.output):
        return None
    ends = np.cumsum(sizes := [t.shape(name)[axis] for name in node.output])
    if labels.shape[axis] == 1 or given is None or not (given or len(set(sizes)) == 1):
        parts = [t.hold(labels, [axis])] * len(sizes)
    else:
        parts = np.split(labels, ends[:-1], axis)
        for entry, (size, end) in enumerate(zip(sizes, ends, strict=True)):
            if given:
                _count(t, node, "split", 1, entry, x, axis, range(end - size, end))
            else:
                t.join(parts[0], parts[entry])
    for name, part in zip(node.output[1:], parts[1:], strict=True):
        t.put(name, part)
    return parts[0]


@_rule("Pad")
def _pad(t: Trace, node: Node) -> Array | None:
    labels, axes = t.get(node.input[0]), _axes(t, node, 3)
    if not (pads := _argument(t, node, "pads", 1)) or axes is None:
        return None
    axes = axes or list(range(labels.ndim))
    for entry, axis in enumerate(axes):
        before, after = pads[entry], pads[entry + len(axes)]
        if labels.shape[axis] == 1 or not (before or after):
            continue
        is_constant = attribute(node, "mode", b"constant") == b"constant"
        if min(before, after) < 0 or not is_constant or varying(labels) != [axis]:
            labels = t.hold(labels, [axis])
            continue
        channels = np.concatenate([t.new(before), labels.ravel(), t.new(after)])
        labels, y, size = on_axis(channels, axis, labels.ndim), node.output[0], len(channels)
        _count(t, node, "pads", 1, entry, y, axis, range(before))
        _count(t, node, "pads", 1, entry + len(axes), y, axis, range(size - after, size))
    return labels


@_rule("Resize Upsample")
def _resize(t: Trace, node: Node) -> Array | None:
    before, after = t.shape(node.input[0]), t.shape(node.output[0])
    if (sizes := _argument(t, node, "sizes", 3)) is None:
        return None
    for entry, axis in enumerate(_axes(t, node, _ATTRIBUTE) or range(len(before))):
        if sizes:
            _count(t, node, "sizes", 3, entry, node.output[0], axis)
    return t.hold(t.get(node.input[0]), np.flatnonzero(np.not_equal(before, after)).tolist())
