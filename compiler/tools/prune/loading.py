"""Reads a model into the form that pruning needs, and leaves its function as it is.

Constants are folded, batch normalisation joins the layer before it, and every layer has a bias.
"""

import graphlib
from math import prod

import numpy as np
import onnx
from onnx import helper, inliner

from accc.frontend.onnx.file import Model, read_model, read_tensor
from accc.frontend.onnx.importer import default_digests
from accc.runtime.data import Data
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.tools.prune.execution import Feed, fixed_batch, run
from accc.tools.prune.layers import WEIGHTED, bias_adder, is_float
from accc.tools.prune.network import Network, Node, attribute, edited, kind, reads, subgraphs

_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dequantize", "Sequence", "SplitToSequence")


def read_network(model: Model) -> Network:
    proto, folder = read_model(model)
    if proto.functions:
        proto = inliner.inline_local_functions(proto)
    graph = proto.graph
    if graph.sparse_initializer:
        raise Error("the model has sparse initializers; export it with dense ones")
    constants = {tensor.name: read_tensor(tensor, folder) for tensor in graph.initializer}
    if sum(x.nbytes for x in constants.values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise Error("the model's weights take 2 GB or more, which is too large to prune")
    nodes = []
    for node in _in_running_order(list(graph.node)):
        if kind(node) == "Constant" and (value := attribute(node, "value")) is not None:
            constants[node.output[0]] = read_tensor(value, folder)
        else:
            nodes.append(edited(node))
    shell = onnx.ModelProto()
    shell.CopyFrom(proto)
    shell.ir_version = max(shell.ir_version, 4)  # earlier versions list the weights as inputs
    shell.graph.name = graph.name or "graph"
    for part in ("node", "initializer", "value_info", "input"):
        shell.graph.ClearField(part)
    shell.graph.input.extend(value for value in graph.input if value.name not in constants)
    # A copy, since clearing a message does not free its weights.
    network = Network(onnx.ModelProto.FromString(shell.SerializeToString()), nodes, constants)
    network.nodes = network.needed(network.outputs)
    network.defaults = default_digests(graph, folder)
    if not network.inputs:
        raise Error("the model has no inputs, so there is nothing to calibrate it on")
    return network


def _in_running_order(nodes: list[Node]) -> list[Node]:
    writers = {name: i for i, node in enumerate(nodes) for name in node.output}
    before = {i: [writers[x] for x in reads(node) if x in writers] for i, node in enumerate(nodes)}
    if all(j < i for i in before for j in before[i]):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError:
        raise Error("the model's graph has a cycle; export it again") from None


def normalise(original: Network, samples: Data) -> Network:
    network = original.copy()
    _fold_constants(network)
    # Three samples, so that the batch is not mistaken for a dimension of size 1 or 2.
    network.batch = fixed_batch(network) or 3
    feed = samples[np.arange(network.batch) % len(samples)].inputs
    names = [name for node in network.nodes for name in node.output if name]
    values = {**feed, **next(run(network.part(names, feed), [feed], optimise=False))}
    network.shapes = {k: v.shape for k, v in values.items() if isinstance(v, np.ndarray)}
    network.sizes = _computed_from_shapes(network, values)
    for value in network.shell.graph.output:
        if not value.type.tensor_type.HasField("shape") and value.name in network.shapes:
            element = helper.np_dtype_to_tensor_dtype(values[value.name].dtype)
            rank = len(network.shapes[value.name])
            value.type.CopyFrom(helper.make_tensor_type_proto(element, [None] * rank))
    _unshare_constants(network)
    sole = network.sole_readers()
    network.nodes = [new for node in network.nodes for new in _plain(network, node, sole)]
    _fold_batch_norms(network)
    network.nodes = network.needed(network.outputs)
    return network


def _is_pure(node: Node) -> bool:
    return not ("." in kind(node) or kind(node).startswith(_NEVER_FOLDED) or subgraphs(node))


def _computed_from_shapes(network: Network, values: Feed) -> dict[str, Array]:
    known = set(network.constants)
    for node in network.nodes:
        if kind(node) in ("Shape", "Size") or (_is_pure(node) and known.issuperset(reads(node))):
            known.update(node.output)
    arrays = {k: v for k, v in values.items() if k in known and isinstance(v, np.ndarray)}
    return {k: v for k, v in arrays.items() if v.ndim == 1 and v.dtype.kind == "i"}


def _fold_constants(network: Network) -> None:
    known, folded = set(network.constants), []
    for node in network.nodes:
        if _is_pure(node) and known.issuperset(reads(node)):
            known.update(node.output)
            folded += [name for name in node.output if name]
    if folded:
        network.constants |= next(run(network.part(folded, {}), [{}], optimise=False))
        network.nodes = [node for node in network.nodes if set(folded).isdisjoint(node.output)]


def _unshare_constants(network: Network) -> None:
    """Give each use of a constant a name of its own, under which it can be cut or refitted."""
    taken = {x for node in network.nodes if subgraphs(node) for x in reads(node)}
    taken.update(network.outputs)
    for position, node in enumerate(network.nodes):
        inputs = list(node.input)
        for i, name in enumerate(inputs):
            if name in network.constants and name in taken:
                inputs[i] = network.add_constant(f"{name}.{position}", network.constants[name])
            taken.add(name)
        network.nodes[position] = edited(node, inputs)


def _plain(network: Network, node: Node, sole: dict[str, Node]) -> list[Node]:
    """What replaces a node: the same operation, in the one spelling that the rules expect."""
    constants, op = network.constants, kind(node)
    if op == "Reshape" and len(node.input) == 2 and node.input[1] not in constants:
        return [_without_computed_shape(network, node)]
    if op not in WEIGHTED or not is_float(constants.get(node.input[1])):
        return [node]
    x, weight, bias = [*node.input, ""][:3]
    w, y = constants[weight], node.output[0]
    if op == "MatMul":
        if w.ndim != 2 or bias_adder(network, node, sole):
            return [node]
        product, bare = network.fresh_name(f"{y}.product"), edited(node)
        bare.output[0], network.shapes[product] = product, network.shapes[y]
        bias = network.add_constant(f"{weight}.bias", np.zeros(w.shape[1], w.dtype))
        return [bare, helper.make_node("Add", [product, bias], [y])]
    bias = bias or network.add_constant(f"{weight}.bias", np.zeros(network.shapes[y][1], w.dtype))
    if op.startswith("Conv"):
        return [edited(node, [x, weight, bias])]
    b = constants.get(bias)
    if attribute(node, "transA", 0) or b is None or prod(b.shape[:-1]) > 1:
        return [node]
    w = w if attribute(node, "transB", 0) else w.T
    constants[weight] = w * attribute(node, "alpha", 1.0)
    constants[bias] = np.broadcast_to(b.ravel(), len(w)) * attribute(node, "beta", 1.0)
    return [edited(node, [x, weight, bias], alpha=None, beta=None, transB=1)]


def _without_computed_shape(network: Network, node: Node) -> Node:
    """Exporters spell `x.view(x.size(0), -1)` with Shape. A constant is simpler to cut."""
    before, after = network.shapes[node.input[0]], network.shapes[node.output[0]]
    if len(after) < 2 or before[:1] != after[:1] or prod(after[2:]) != 1:
        return node
    shape = np.array([0, -1, *after[2:]], np.int64)
    name = network.add_constant(f"{node.output[0]}.shape", shape)
    return edited(node, [node.input[0], name], allowzero=None)


def _fold_batch_norms(network: Network) -> None:
    constants, sole, gone = network.constants, network.sole_readers(), set()
    for position, node in enumerate(network.nodes):
        norm = sole.get(node.output[0])
        is_gemm = kind(node) == "Gemm" and attribute(node, "transB") and len(node.input) == 3
        if not (norm and kind(norm) == "BatchNormalization" and (kind(node) == "Conv" or is_gemm)):
            continue
        names = [*node.input[1:], *norm.input[1:]]
        if len(norm.output) > 1 or not all(is_float(constants.get(name)) for name in names):
            continue
        w, b, *statistics = (constants[name] for name in names)
        if any(x.shape != w.shape[:1] for x in (b, *statistics)):
            continue
        scale, shift, mean, variance = (x.astype(np.float64) for x in statistics)
        gain = scale / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
        constants[names[0]] = (w.T * gain).T.astype(w.dtype, order="C")
        bias = (b * attribute(node, "beta", 1.0) - mean) * gain + shift
        constants[names[1]] = bias.astype(w.dtype)
        network.nodes[position] = fused = edited(node, beta=None)
        fused.name, fused.output[0] = node.name or node.output[0], norm.output[0]
        gone.add(id(norm))
    network.nodes = [node for node in network.nodes if id(node) not in gone]
