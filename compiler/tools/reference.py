"""What an ONNX model should give: by onnxruntime, and for a second opinion in float64."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from accc.frontend.element_types import PLAIN_TYPES
from accc.frontend.onnx import graph as onnx_graph
from accc.frontend.onnx import noise
from accc.frontend.onnx.file import Model, read_model, read_tensor, with_data
from accc.frontend.onnx.walker import opsets_of
from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import Array

Runner = Callable[[Mapping[str, Array]], list[Array]]

# The attributes by which nodes name an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# Larger weights are fed like inputs, since a model that holds them may not exceed 2 GiB.
_INLINE_BYTES = 1 << 16
_FIRST_IR_WITH_FUNCTIONS = 8


class NoReference(Error):
    """The reference failed, which says nothing of the program."""


def reference(model: Model, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
    """onnxruntime's values of any tensors of a model, with its optimisations off."""
    return reference_runner(model, inputs, outputs)(inputs)


def reference_runner(
    model: Model, inputs: Collection[str], outputs: Sequence[str], optimised: bool = False
) -> Runner:
    """`reference`, for many sets of inputs. bfloat16, which it lacks, is computed in float32.

    An `optimised` one is for timing: it runs the model as users do, with its weights as constants.
    """
    proto, weights = _prepared(model, inputs, outputs, {TensorProto.BFLOAT16: TensorProto.FLOAT})
    options = onnxruntime.SessionOptions()
    if optimised:
        held = _as_constants(proto.graph, weights, options)
    else:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        _keep_activations(proto)
    options.log_severity_level = 4
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():  # a worker's share of cores
        options.intra_op_num_threads = int(threads)
    with _blaming("onnxruntime"):
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    if optimised:
        held.clear()  # the session has copied them
        weights = {}

    def run(feed: Mapping[str, Array]) -> list[Array]:
        given = {
            k: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for k, x in feed.items()
        }
        with _blaming("onnxruntime"):
            return list(session.run(list(outputs), weights | given))

    return run


def _keep_activations(proto: onnx.ModelProto) -> None:
    """An `accuracy_level` lets onnxruntime round a product's activations, as far as to int8."""
    for attribute in onnx_graph.messages_in(proto, "AttributeProto"):
        if attribute.name == "accuracy_level":
            attribute.i = 0


def _as_constants(graph: onnx.GraphProto, weights: Mapping[str, Array], options: Any) -> list[Any]:
    """Hands onnxruntime the large weights as side data. They must live until it has loaded."""
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in weights.values()]
    for i in reversed(range(len(graph.input))):
        if (value := graph.input[i]).name in weights:
            kind, sizes = value.type.tensor_type.elem_type, weights[value.name].shape
            tensor = graph.initializer.add(name=value.name, data_type=kind, dims=sizes)
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            del graph.input[i]
    if weights:
        options.add_external_initializers(list(weights), values)
    return values


def float64_runner(model: Model, inputs: Collection[str], outputs: Sequence[str]) -> Runner:
    """ONNX's own evaluator, with float64 for float32. It is slow, and has faults of its own."""
    proto, weights = _prepared(model, inputs, outputs, {TensorProto.FLOAT: TensorProto.DOUBLE})
    with _blaming("ONNX's evaluator"):
        evaluator = ReferenceEvaluator(proto)

    def run(feed: Mapping[str, Array]) -> list[Array]:
        given = {k: x.astype(np.float64) if x.dtype == np.float32 else x for k, x in feed.items()}
        with _blaming("ONNX's evaluator"), np.errstate(all="ignore"):
            return list(map(np.asarray, evaluator.run(list(outputs), weights | given)))

    return run


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # their errors share no base class
        raise NoReference(
            f"{name} cannot run this model on these inputs, so there is no reference, and nothing "
            f"is known of the program: {error}"
        ) from error


def _prepared(
    model: Model, inputs: Collection[str], outputs: Sequence[str], types: Mapping[int, int]
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A model that needs no side file and has other `types`, and the weights to feed it."""
    original, folder = read_model(model)
    proto = onnx.ModelProto()
    proto.CopyFrom(original)
    graph = proto.graph
    _check_names(graph, inputs, outputs)
    # Declared shapes may be stale, or overridden by --shape or by a larger batch.
    del graph.value_info[:], graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
    for value in graph.input:
        if value.name in inputs:
            value.type.tensor_type.ClearField("shape")
    _drop_unused(graph, outputs, inputs)
    _check_fed(graph, inputs)
    _seed_noise(proto)

    def converted(tensor: TensorProto) -> Array:
        wanted = types.get(tensor.data_type, tensor.data_type)
        return read_tensor(tensor, folder).astype(onnx.helper.tensor_dtype_to_np_dtype(wanted))

    weights, declared = {}, {value.name for value in graph.input}
    for i in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[i]
        plain = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name in PLAIN_TYPES
        if tensor.external_data and plain and np.prod(tensor.dims) > _INLINE_BYTES:
            weights[tensor.name] = converted(tensor)
            if tensor.name not in declared:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[i]
    for tensor in onnx_graph.messages_in(proto, "TensorProto"):
        if tensor.data_type in types:
            tensor.CopyFrom(numpy_helper.from_array(converted(tensor), tensor.name))
        elif tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(with_data(tensor, folder))
    for declaration in onnx_graph.messages_in(proto, "Tensor"):
        declaration.elem_type = types.get(declaration.elem_type, declaration.elem_type)
    for attribute in onnx_graph.messages_in(proto, "AttributeProto"):
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in types:
            attribute.i = types[attribute.i]
    return proto, weights


def _seed_noise(proto: onnx.ModelProto) -> None:
    """Random ops draw the numbers that they draw in accc."""
    opset = opsets_of(proto.opset_import).get("", 0)
    nodes = onnx_graph.messages_in(proto, "NodeProto")
    for i, node in enumerate([x for x in nodes if onnx_graph.kind_of(x) in noise.KINDS]):
        attributes, name = {x.name: x for x in node.attribute}, onnx_graph.node_name(node)
        function = noise.definition(node.op_type, name, attributes, opset)
        node.op_type = function.name = f"{function.name}{i}"
        node.domain = function.domain
        del node.attribute[:]
        proto.functions.append(function)
        if not i:
            proto.opset_import.add(domain=function.domain, version=1)
            proto.ir_version = max(proto.ir_version, _FIRST_IR_WITH_FUNCTIONS)


def _check_names(graph: onnx.GraphProto, inputs: Collection[str], outputs: Sequence[str]) -> None:
    declared = {value.name for value in graph.input}
    tensors = {name for node in graph.node for name in node.output}
    tensors |= declared | {tensor.name for tensor in graph.initializer}
    tensors |= {tensor.values.name for tensor in graph.sparse_initializer}
    for role, names, known in (("input", inputs, declared), ("tensor", outputs, tensors)):
        for name in (name for name in names if name not in known):
            raise Error(
                f"the model has no {role} {name!r}, so it is not the one that was compiled; "
                + suggestion(name, map(onnx_graph.text, known))
            )


def _check_fed(graph: onnx.GraphProto, inputs: Collection[str]) -> None:
    given = {*inputs, *(tensor.name for tensor in graph.initializer)}
    for value in (value for value in graph.input if value.name not in given):
        raise Error(
            f"the model needs the input {value.name!r}, which the program lacks, so it is not the "
            "one that was compiled"
        )


def _drop_unused(graph: onnx.GraphProto, outputs: Sequence[str], fed: Collection[str]) -> None:
    """Remove what a cut with --outputs left behind: it may need inputs that the program lacks."""
    writers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set(), list(outputs)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += onnx_graph.reads(writers[name]) if name in writers else []
    for i in reversed(range(len(graph.node))):
        if needed.isdisjoint(filter(None, graph.node[i].output)):
            del graph.node[i]
    for i in reversed(range(len(graph.input))):
        if graph.input[i].name not in needed and graph.input[i].name not in fed:
            del graph.input[i]
