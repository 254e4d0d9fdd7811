"""Imports the nodes of a graph in order, and those of the functions and subgraphs within them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import onnx
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from accc.dialects import program
from accc.dialects.nn.builder import LimitError, NnBuilder, Value
from accc.frontend.limits import check_nesting, check_nodes
from accc.frontend.onnx import graph as onnx_graph
from accc.frontend.onnx import ragged
from accc.frontend.onnx.ops import IMPORTERS, Node
from accc.frontend.onnx.ops.entries import Entry, carrier, stored
from accc.frontend.onnx.ops.lengths import Count
from accc.frontend.onnx.ops.selections import counted, source_of
from accc.runtime.errors import Error

# Tensors by name. An initializer is read when it is first used. None is an omitted argument.
Scope: TypeAlias = dict[str, Entry | onnx.TensorProto | onnx.SparseTensorProto | None]
# Hears of a node that failed, or with None of one that depends on such a node.
OnFailure: TypeAlias = Callable[[onnx.NodeProto, Error | None], None]

# What an importer may raise on ranks, sizes or values that its op does not allow.
_MALFORMED = (ValueError, IndexError, OverflowError, ZeroDivisionError)


class UnsupportedOpError(Error):
    pass


def initializers(graph: onnx.GraphProto) -> Scope:
    return {
        **{tensor.name: tensor for tensor in graph.initializer},
        **{tensor.values.name: tensor for tensor in graph.sparse_initializer},
    }


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {onnx_graph.domain_of(each): each.version for each in imports}


@dataclass
class Shared:
    """What all the graphs of one model have in common."""

    builder: NnBuilder
    functions: onnx_graph.Functions
    folder: Path | None
    nodes: int = 0
    warnings: list[str] = field(default_factory=list)
    # The names of the random nodes that have drawn their numbers.
    drawn: set[str] = field(default_factory=set)
    # For each mask that NonZero has read at run time, unless that is refused.
    selections: dict[SSAValue, Count] | None = None


@dataclass(frozen=True)
class Walker:
    """Imports at one place in a model: in its graph, or inside the node `name`.

    `arguments` are the attributes of the function call around it. Nodes are named after the path
    to them, unless they are `anonymous`, as the steps of an op that ONNX defines by a function.
    """

    shared: Shared
    opsets: Mapping[str, int]
    name: str = ""
    arguments: Mapping[str, onnx.AttributeProto] | None = None
    captured: Mapping[str, Entry | None] | None = None
    depth: int = 0
    anonymous: bool = False
    # The initializers of the node's subgraphs, which all rounds of a loop share.
    constants: dict[int, Scope] = field(default_factory=dict)

    @property
    def folder(self) -> Path | None:
        return self.shared.folder

    def reserve(self, nodes: int) -> None:
        check_nodes(self.shared.nodes + nodes)

    def charge(self, nodes: int) -> None:
        self.shared.nodes += nodes
        self.reserve(0)

    def warn(self, message: str) -> None:
        self.shared.warnings.append(f"{self.name!r} {message}")

    def draw(self, own_name: str) -> None:
        if own_name in self.shared.drawn:
            raise Error(
                "it would draw the same numbers in each round or call; make them an input instead"
            )
        self.shared.drawn.add(own_name)
        self.warn("is random, and draws the same numbers in every run, from its seed or its name")

    def count_of(self, mask: Value) -> Count | None:
        found = self.shared.selections
        if found is None or not isinstance(mask, SSAValue):
            return None
        if (source := source_of(mask)) not in found:
            found[source] = counted(self.shared.builder, source)
        return found[source]

    def look_up(self, scope: Scope, name: str) -> Entry | None:
        entry = scope[name]
        if isinstance(entry, onnx.TensorProto | onnx.SparseTensorProto):
            entry = scope[name] = stored(entry, self.folder)
            self.shared.builder.allow(carrier(entry))
        return entry

    def run(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        scope: Scope,
        on_failure: OnFailure | None = None,
    ) -> None:
        """Add what sorted `nodes` compute to `scope`, and drop from it what is no longer needed."""
        self.charge(max(len(nodes), 1))
        reads = [onnx_graph.reads(node) for node in nodes]
        last_use = {name: i for i, names in enumerate(reads) for name in names}
        kept, failed = set(outputs), set[str]()
        for i, proto in enumerate(nodes):
            problem, skipped = None, not failed.isdisjoint(reads[i])
            if not skipped:
                try:
                    needed = [bool(n) and (n in last_use or n in kept) for n in proto.output]
                    results = self._node(proto, reads[i], needed, scope)
                    scope.update(zip(proto.output, results, strict=False))
                except Error as error:
                    if on_failure is None or isinstance(error, LimitError):
                        raise
                    problem = error
            if on_failure and (skipped or problem):
                failed.update(proto.output)
                on_failure(proto, problem)
            for name in reads[i]:  # lets go of constants that have been folded
                if last_use[name] == i and name not in kept:
                    scope.pop(name, None)

    def _node(
        self, proto: onnx.NodeProto, reads: Sequence[str], needed: Sequence[bool], scope: Scope
    ) -> Sequence[Entry | None]:
        own, kind = onnx_graph.node_name(proto), onnx_graph.kind_of(proto)
        name = self.name if self.anonymous else f"{self.name}/{own}" if self.name else own
        function = self.shared.functions.get(onnx_graph.function_key(proto))
        if function is None and kind not in IMPORTERS:
            raise UnsupportedOpError(f"node {name!r}: the op {kind!r} is not supported")
        self.shared.builder.location = program.location([name])
        where = "" if self.anonymous else f"node {name!r} ({kind}): "
        try:
            captured = {each: self.look_up(scope, each) for each in reads}
            inner = replace(self, name=name, captured=captured, depth=self.depth + 1, constants={})
            operands = [captured.get(each) for each in proto.input]
            attributes = self._attributes(proto)
            if function is not None and (kind not in IMPORTERS or proto.domain):
                return inner.call(function, operands, attributes, needed)
            opset = self.opsets.get(onnx_graph.domain_of(proto), 1)
            node = Node(self.shared.builder, inner, kind, opset, operands, attributes, needed, own)
            if ragged.applies(operands):
                return node.imported(partial(ragged.imported, IMPORTERS[kind]))
            return node.imported(IMPORTERS[kind])
        except Error as error:
            if not str(error).startswith("node "):  # else a node within this one has been named
                error.args = (f"{where}{error}",)
            raise
        except (VerifyException, *_MALFORMED) as error:
            raise Error(f"{where}{error}; check the model, and any --shape") from error

    def _attributes(self, proto: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
        """In a function, an attribute may refer to one of the call's, which may be absent."""
        found = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                found[attribute.name] = attribute
            elif attribute.ref_attr_name in (arguments := self.arguments or {}):
                found[attribute.name] = arguments[attribute.ref_attr_name]
        return found

    def call(
        self,
        function: onnx.FunctionProto,
        operands: Sequence[Entry | None],
        attributes: Mapping[str, onnx.AttributeProto],
        needed: Sequence[bool],
        anonymous: bool = False,
    ) -> list[Entry | None]:
        if len(operands) > len(function.input) or any(needed[len(function.output) :]):
            raise Error("it has more inputs or outputs than its function; export the model again")
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        inner = replace(
            self,
            opsets={**self.opsets, **opsets_of(function.opset_import)},
            arguments=defaults | dict(attributes),
            anonymous=anonymous or self.anonymous,
        )
        scope: Scope = dict.fromkeys(function.input)
        scope.update(zip(function.input, operands, strict=False))
        outputs = [name * wanted for name, wanted in zip(function.output, needed, strict=False)]
        results = iter(inner._evaluate(function.node, list(filter(None, outputs)), scope))
        return [next(results) if name else None for name in outputs]

    def subgraph(self, graph: onnx.GraphProto, operands: Sequence[Entry]) -> list[Entry]:
        if len(operands) != len(graph.input):
            raise Error(f"its subgraph takes {len(graph.input)} inputs, and gets {len(operands)}")
        own = {name for node in graph.node for name in node.output}
        scope: Scope = {k: v for k, v in (self.captured or {}).items() if k not in own}
        own_constants = self.constants.setdefault(id(graph), initializers(graph))
        scope |= {name: self.look_up(own_constants, name) for name in own_constants}
        scope.update(zip((value.name for value in graph.input), operands, strict=True))
        return self._evaluate(graph.node, [value.name for value in graph.output], scope)

    def _evaluate(
        self, nodes: Iterable[onnx.NodeProto], outputs: Sequence[str], scope: Scope
    ) -> list[Entry]:
        check_nesting(self.depth)
        location = self.shared.builder.location
        self.run(onnx_graph.needed_nodes(nodes, outputs, scope), outputs, scope)
        self.shared.builder.location = location
        results = [entry for name in outputs if (entry := self.look_up(scope, name)) is not None]
        if len(results) < len(outputs):
            raise Error("it returns an input that is omitted; export the model again")
        return results
