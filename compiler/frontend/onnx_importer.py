"""Turns an ONNX graph into `nn`. Shapes are inferred anew, and constants fold on the way."""

import heapq
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region
from xdsl.rewriter import InsertPoint
from xdsl.utils.exceptions import VerifyException

from accc.dialects import program
from accc.dialects.attributes import shape_of, tensor_type
from accc.dialects.nn.builder import NnBuilder, Value
from accc.dialects.weights import Weights
from accc.frontend.onnx_file import Model, format_name, read_model, read_tensor
from accc.frontend.onnx_ops import IMPORTERS, Node
from accc.runtime.errors import Error, suggestion

_log = logging.getLogger("accc")
_OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")


def import_onnx(
    model: Model,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
) -> tuple[ModuleOp, Weights]:
    """The module that computes `outputs`, or else the model's own, and its weights."""
    proto, folder = read_model(model)
    graph = proto.graph
    opset = max((o.version for o in proto.opset_import if o.domain in _STANDARD_DOMAINS), default=0)
    if opset < _OLDEST_OPSET:
        raise Error(
            f"the model has opset {opset}, and accc reads {_OLDEST_OPSET} and later; "
            "convert it with onnx.version_converter"
        )
    output_names = list(outputs or (output.name for output in graph.output))
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializers]
    nodes = _needed_nodes(graph, output_names, [*initializers, *(value.name for value in inputs)])
    _refuse_unsupported(nodes)
    if outputs:  # a cut may leave inputs that nothing reads
        read = {*output_names, *(name for node in nodes for name in node.input)}
        inputs = [value for value in inputs if value.name in read]

    input_shapes, symbolic = _input_shapes(inputs, shapes or {})
    formats = (format_name(value.type.tensor_type.elem_type) for value in inputs)
    block = Block(arg_types=list(map(tensor_type, input_shapes, formats)))
    weights = Weights()
    builder = NnBuilder(InsertPoint.at_end(block), weights)
    values: dict[str, Value] = {v.name: arg for v, arg in zip(inputs, block.args, strict=True)}
    _import_nodes(nodes, values, initializers, set(output_names), builder, opset, folder)
    try:
        results = [builder.materialise(values[name]) for name in output_names]
    except VerifyException as error:
        raise Error(f"an output cannot be compiled: {error}") from error
    block.add_op(ReturnOp(*results))

    function = FuncOp("main", (block.arg_types, [x.type for x in results]), Region(block))
    leading = {v.name: shape[0] for v, shape in zip(inputs, input_shapes, strict=True) if shape}
    batched = _batched_inputs(leading, symbolic, [shape_of(x) for x in results])
    for key, names in (
        (program.INPUTS, [value.name for value in inputs]),
        (program.OUTPUTS, output_names),
        (program.BATCHED, batched),
    ):
        function.attributes[key] = program.to_attribute(names)
    return ModuleOp([function]), weights


def node_name(node: onnx.NodeProto) -> str:
    """Exporters may leave a node unnamed; then its first output names it."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def _import_nodes(
    nodes: Sequence[onnx.NodeProto],
    values: dict[str, Value],
    initializers: Mapping[str, onnx.TensorProto],
    outputs: set[str],
    builder: NnBuilder,
    opset: int,
    folder: Path | None,
) -> None:
    last_use = {name: i for i, node in enumerate(nodes) for name in node.input}

    def value(name: str) -> Value:
        if name not in values:
            values[name] = read_tensor(initializers[name], folder)
        return values[name]

    for i, proto in enumerate(nodes):
        builder.location = program.location([node_name(proto)])
        needed = [name in last_use or name in outputs for name in proto.output]
        try:
            operands = [value(name) if name else None for name in proto.input]
            node = Node(proto, operands, needed, opset, folder)
            given = IMPORTERS[proto.op_type](builder, node)
            node.refuse_unread_attributes()
            results = list(given) if isinstance(given, Sequence) else [given]
            for name, wanted in list(zip(proto.output, needed, strict=True))[len(results) :]:
                if name and wanted:
                    raise Error(f"its output {name!r} is not supported")
        except (Error, VerifyException) as error:
            raise Error(f"node {node_name(proto)!r} ({proto.op_type}): {error}") from error
        values.update(zip(proto.output, results, strict=False))
        for name in proto.input:  # lets go of constants that have been folded
            if last_use[name] == i and name not in outputs:
                values.pop(name, None)
    for name in outputs:
        value(name)


def _needed_nodes(
    graph: onnx.GraphProto, outputs: Sequence[str], given: Iterable[str]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, sorted, and otherwise in the file's order."""
    nodes, known = list(graph.node), {"", *given}
    writers: dict[str, int] = {}
    for i, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in known or writers.setdefault(name, i) != i:
                raise Error(f"the tensor {name!r} is defined twice; the model is damaged")
    for name in outputs:
        if not name or (name not in writers and name not in known):
            raise Error(f"the model has no tensor {name!r}; {suggestion(name, writers)}")
    waiting: dict[int, set[int]] = {}
    followers: dict[int, list[int]] = {}
    pending = [writers[name] for name in outputs if name in writers]
    while pending:
        if (i := pending.pop()) in waiting:
            continue
        for name in nodes[i].input:
            if name not in writers and name not in known:
                raise Error(f"node {node_name(nodes[i])!r} reads {name!r}, which nothing defines")
        waiting[i] = {writers[name] for name in nodes[i].input if name in writers}
        pending += waiting[i]
        for writer in waiting[i]:
            followers.setdefault(writer, []).append(i)
    ready = sorted(i for i in waiting if not waiting[i])
    order = []
    while ready:
        order.append(nodes[i := heapq.heappop(ready)])
        for follower in followers.get(i, ()):
            waiting[follower].remove(i)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if stuck := [i for i in sorted(waiting) if waiting[i]]:
        raise Error(f"the graph has a cycle that node {node_name(nodes[stuck[0]])!r} depends on")
    return order


def _refuse_unsupported(nodes: Sequence[onnx.NodeProto]) -> None:
    missing: dict[str, list[str]] = {}
    for node in nodes:
        standard = node.domain in _STANDARD_DOMAINS
        if not standard or node.op_type not in IMPORTERS:
            kind = node.op_type if standard else f"{node.domain}.{node.op_type}"
            missing.setdefault(kind, []).append(node_name(node))
    if missing:
        listed = "; ".join(
            f"{kind!r} in {', '.join(map(repr, names[:3]))}"
            + (f" and {len(names) - 3} more" if names[3:] else "")
            for kind, names in missing.items()
        )
        raise Error(
            f"unsupported ops: {listed}. `accc ops` lists the supported ones, "
            "and --outputs cuts the graph before a node"
        )


def _input_shapes(
    inputs: Sequence[onnx.ValueInfoProto], given: Mapping[str, Sequence[int]]
) -> tuple[list[tuple[int, ...]], list[str]]:
    """A static shape for each input, and the inputs whose first dimension was symbolic."""
    declared = {value.name: value.type.tensor_type for value in inputs}
    bound: dict[str, int] = {}  # a symbol that one --shape fixes holds for all inputs
    for name, shape in given.items():
        if name not in declared:
            raise Error(f"--shape: the model has no input {name!r}; {suggestion(name, declared)}")
        if not all(hasattr(size, "__index__") and size > 0 for size in shape):
            raise Error(f"--shape: the sizes of {name!r} must be positive integers, not {shape}")
        dims = declared[name].shape.dim
        if declared[name].HasField("shape") and len(dims) != len(shape):
            raise Error(f"--shape: {name!r} has {len(dims)} dimensions, not {len(shape)}")
        bound |= {d.dim_param: int(n) for d, n in zip(dims, shape, strict=False) if d.dim_param}
    shapes, symbolic = [], []
    for name, tensor in declared.items():
        dims = tensor.shape.dim
        if dims and dims[0].dim_value <= 0:
            symbolic.append(name)
        if name in given:
            shapes.append(tuple(map(int, given[name])))
            continue
        if not tensor.HasField("shape"):
            raise Error(f"the input {name!r} has no tensor shape; give it with --shape")
        sizes = [d.dim_value if d.dim_value > 0 else bound.get(d.dim_param) for d in dims]
        if None in sizes[1:]:
            axis = sizes.index(None, 1)
            example = "x".join(
                str(size or d.dim_param or "?") for size, d in zip(sizes, dims, strict=True)
            )
            raise Error(
                f"dimension {axis} ({dims[axis].dim_param!r}) of the input {name!r} is symbolic; "
                f"fix it with --shape {name}={example}"
            )
        if sizes and sizes[0] is None:
            _log.info("the first dimension of %r is symbolic; it is 1 unless --shape says so", name)
        shapes.append(tuple(size or 1 for size in sizes))
    return shapes, symbolic


def _batched_inputs(
    leading: Mapping[str, int], symbolic: Sequence[str], outputs: Sequence[tuple[int, ...]]
) -> list[str]:
    """The inputs whose first axis holds samples, as that of every output must."""
    names = list(symbolic or leading)
    batch = leading[names[0]] if names else None
    if all(shape[:1] == (batch,) for shape in outputs):
        return [name for name in names if leading[name] == batch]
    return []
