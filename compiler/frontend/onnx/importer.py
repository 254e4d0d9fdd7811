"""Turns an ONNX model into `nn`. Shapes are inferred anew, and constants fold on the way."""

import logging
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint
from xdsl.utils.exceptions import VerifyException

from accc.dialects import program
from accc.dialects.nn.deferred import DeferringBuilder
from accc.dialects.weights import Weights
from accc.frontend.batches import Batches, Shapes
from accc.frontend.binding import Binding, to_text
from accc.frontend.onnx import graph as onnx_graph
from accc.frontend.onnx.arguments import Arguments, add_arguments
from accc.frontend.onnx.file import Model, read_model, read_tensor
from accc.frontend.onnx.graph import node_name
from accc.frontend.onnx.ops.entries import depends_on_data, tensor_of
from accc.frontend.onnx.ops.node import NotConstantError, schema_of
from accc.frontend.onnx.refusal import Refusal
from accc.frontend.onnx.seeding import made_up_count, seeded
from accc.frontend.onnx.walker import (
    Scope,
    Shared,
    UnsupportedOpError,
    Walker,
    initializers,
    opsets_of,
)
from accc.runtime.artifact import CACHE_LENGTH
from accc.runtime.data import value_digest
from accc.runtime.errors import Error

__all__ = ["import_onnx", "node_name"]

OLDEST_OPSET = 7
NEWEST_OPSET = 29

_log = logging.getLogger("accc")


def import_onnx(
    model: Model,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    binding: Binding | None = None,
) -> tuple[ModuleOp, Weights]:
    """The module that computes `outputs`, or else the model's own, and its weights."""
    (proto, folder), binding = read_model(model), binding or Binding()
    proto = seeded(proto, folder) if binding.seed_weights else proto
    module, weights, arguments = _import(proto, folder, shapes, outputs, binding)

    def at_other_sizes(shapes: Shapes) -> tuple[ModuleOp, Weights]:
        others = {name: x for name, x in arguments.sizes.items() if name not in binding.fixed}
        held = Binding(fixed=binding.fixed)
        return _import(proto, folder, {**others, **shapes}, outputs, held, quiet=True)[:2]

    function = program.main_function(module)
    fed = {name: arguments.sizes.get(name, ()) for name in arguments.names.values()}
    notes: dict[str, Any] = {program.SEEDED: made_up_count(proto)}
    if arguments.state.pairs:
        notes[program.STATE] = arguments.state.described(arguments.entries)
    else:
        kinds = {node.op_type for node in onnx_graph.messages_in(proto, "NodeProto")}
        reads_shapes = bool(kinds & {"Shape", "Size"})
        Batches(fed, arguments.symbolic, reads_shapes, at_other_sizes).mark(module, weights)
    digests = {name: value_digest(x) for name, x in arguments.fixed.items()}
    notes[program.DEFAULTS] = default_digests(proto.graph, folder) | digests
    notes[program.FIXED] = {name: to_text(x) for name, x in arguments.fixed.items()}
    notes[program.SYMBOLS] = arguments.symbols
    function.attributes.update({key: program.to_attribute(x) for key, x in notes.items() if x})
    return module, weights


def default_digests(graph: onnx.GraphProto, folder: Path | None) -> dict[str, str]:
    """Of the inputs that have an initializer, and that a node reads."""
    read = {name for node in graph.node for name in onnx_graph.reads(node)}
    declared = {value.name for value in graph.input if isinstance(value.name, str)} & read
    digests = {}
    for tensor in (x for x in graph.initializer if x.name in declared):
        with suppress(Error):  # import has refused it, if the outputs need it
            digests[tensor.name] = value_digest(read_tensor(tensor, folder))
    return digests


def _import(
    proto: onnx.ModelProto,
    folder: Path | None,
    shapes: Shapes | None,
    outputs: Sequence[str] | None,
    binding: Binding,
    quiet: bool = False,
    selecting: bool = True,
) -> tuple[ModuleOp, Weights, Arguments]:
    """Where what a mask selects cannot be followed, the refusal is that of a second try without."""
    graph, opsets = proto.graph, opsets_of(proto.opset_import)
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    onnx_graph.check_size(graph, functions)
    scope = initializers(graph)
    for value in graph.input:  # an initializer is only the default of such an input
        if value.name in binding.fixed or value.name in binding.state:
            scope.pop(value.name, None)
    inputs = [value for value in graph.input if value.name not in scope]
    given = {*scope, *(value.name for value in inputs)}
    names = _cut_names(outputs, graph) if outputs else [output.name for output in graph.output]
    for name in (*names, *(value.name for value in inputs)):
        if not isinstance(name, str) or not name:
            raise Error(f"{name!r} is not a name in UTF-8; export the model again")
    nodes = onnx_graph.needed_nodes(graph.node, names, given)
    _check_opset(opsets.get(""), nodes)
    if outputs:  # a cut may leave inputs that nothing reads
        read = {*names, *(name for node in nodes for name in onnx_graph.reads(node))}
        read.update(binding.fixed)
        unread = {value.name for value in inputs} - read
        inputs = [value for value in inputs if value.name in read]
        shapes = {name: shape for name, shape in (shapes or {}).items() if name not in unread}

    block, weights = Block(), Weights()
    b = DeferringBuilder(InsertPoint.at_end(block), weights, limited=True)
    walker = Walker(Shared(b, functions, folder, selections={} if selecting else None), opsets)
    try:
        arguments = add_arguments(block, inputs, names, shapes or {}, binding)
    except Error as error:
        raise _with_unsupported(error, nodes, Refusal(functions)) from error
    scope |= arguments.entries
    try:
        with np.errstate(all="ignore"):
            _import_nodes(walker, nodes, names, scope, arguments.names)
            results = [_result(walker, scope, name, arguments) for name in names]
    except Error:
        if not walker.shared.selections:
            raise
        return _import(proto, folder, shapes, outputs, binding, quiet, selecting=False)
    block.add_op(ReturnOp(*results))
    program.erase_unused(block)

    function = FuncOp("main", (block.arg_types, [x.type for x in results]), Region(block))
    for key, value in ((program.INPUTS, arguments.names.values()), (program.OUTPUTS, names)):
        function.attributes[key] = program.to_attribute(list(value))
    if empty := arguments.empty:
        function.attributes[program.EMPTY] = program.to_attribute(
            {"name": name, "shape": x.shape, "dtype": x.dtype.name} for name, x in empty.items()
        )
    weights.drop_unused(module := ModuleOp([function]))
    for message in () if quiet else walker.shared.warnings:
        _log.warning("%s", message)
    return module, weights, arguments


def _cut_names(pieces: Sequence[str], graph: onnx.GraphProto) -> list[str]:
    """The command splits --outputs at commas, which a name may hold too."""
    known: Container[str] = {name for node in graph.node for name in node.output} | {
        value.name for value in (*graph.input, *graph.initializer)
    }
    names, rest = [], [pieces] if isinstance(pieces, str) else list(pieces)
    while rest:
        count = next((n for n in range(1, len(rest) + 1) if ",".join(rest[:n]) in known), 1)
        name, rest = ",".join(rest[:count]), rest[count:]
        names.append(name if name in known else name.strip())
    return list(dict.fromkeys(filter(None, names))) or [""]


def _check_opset(opset: int | None, nodes: Sequence[onnx.NodeProto]) -> None:
    standard = {onnx_graph.kind_of(node) for node in nodes if not onnx_graph.domain_of(node)}
    if opset is None:
        if standard:
            raise Error("the model names no opset, so it may be cut short; export it again")
        return

    def unchanged(kind: str) -> bool:
        old, new = schema_of(kind, max(opset, 1)), schema_of(kind, OLDEST_OPSET)
        return old is None or new is None or old.since_version == new.since_version

    if opset > NEWEST_OPSET or (opset < OLDEST_OPSET and not all(map(unchanged, standard))):
        raise Error(
            f"the model has opset {opset}, and accc reads {OLDEST_OPSET} to {NEWEST_OPSET}; "
            "convert it with onnx.version_converter"
        )


def _with_unsupported(error: Error, nodes: Sequence[onnx.NodeProto], refusal: Refusal) -> Error:
    """Nobody should have to fix shapes only to learn that ops are missing."""
    for node in nodes:
        refusal.scan(node)
    return Error("\n".join([str(error), *refusal.lines()]))


def _import_nodes(
    walker: Walker,
    nodes: Sequence[onnx.NodeProto],
    outputs: Sequence[str],
    scope: Scope,
    arguments: Mapping[SSAValue, str],
) -> None:
    """Goes on past a node that fails, to find all such nodes and the last tensors before them."""
    refusal, cut, inputs = Refusal(walker.shared.functions), list[str](), set(arguments.values())

    def computed(name: str) -> bool:
        return name not in inputs and isinstance(name, str) and depends_on_data(scope.get(name))

    def on_failure(node: onnx.NodeProto, error: Error | None) -> None:
        refusal.scan(node)
        cut.extend(filter(computed, onnx_graph.reads(node)))
        if error is not None and not isinstance(error, UnsupportedOpError):
            refusal.problems.append(str(error))
        if isinstance(error, NotConstantError) and len(refusal.problems) < 100:
            refusal.deciding_inputs.update(arguments[x] for x in _arguments_behind(error.value))
            refusal.deciding_inputs.discard(CACHE_LENGTH)

    walker.run(nodes, outputs, scope, on_failure)
    if refusal:
        raise refusal.error(list(dict.fromkeys([*filter(computed, outputs), *cut])))


def _arguments_behind(value: SSAValue) -> list[SSAValue]:
    seen, pending = set(), [value]
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            pending += x.owner.operands if isinstance(x.owner, Operation) else ()
    return [x for x in seen if isinstance(x.owner, Block)]


def _result(walker: Walker, scope: Scope, name: str, arguments: Arguments) -> SSAValue:
    """An output without elements is added to the empty tensors, and zeros stand in for it."""
    b = walker.shared.builder
    try:
        entry = walker.look_up(scope, name)
        assert entry is not None
        entry = arguments.state.result(b, name, entry, arguments.entries)
        value = b.folded(b.widened(tensor_of(b, entry)))
        if isinstance(value, np.ndarray) and not value.size:
            arguments.empty[name] = value
            value = np.broadcast_to(np.zeros((), value.dtype), value.shape[0] or 1)
        return b.materialise(value)
    except (Error, VerifyException) as error:
        raise Error(f"the output {name!r} cannot be compiled: {error}") from error
