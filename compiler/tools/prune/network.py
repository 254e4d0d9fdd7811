"""An ONNX graph whose constants are arrays, so that an edited copy costs next to nothing."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from accc.runtime.formats import Array

Node = onnx.NodeProto


def kind(node: Node) -> str:
    """The op's type; one from another domain gets a name that no rule knows."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def attribute(node: Node, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)


def subgraphs(node: Node) -> list[onnx.GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def reads(node: Node) -> list[str]:
    """The node's inputs, and what its subgraphs take from the enclosing graph."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {name for inner in graph.node for name in inner.output}
        local |= {value.name for value in graph.input} | {t.name for t in graph.initializer}
        used = [name for inner in graph.node for name in reads(inner)]
        names += [n for n in used + [value.name for value in graph.output] if n not in local]
    return names


def edited(node: Node, inputs: Sequence[str] | None = None, **attributes: Any) -> Node:
    """A copy with other inputs or attributes. An attribute of None is removed."""
    copy = Node()
    copy.CopyFrom(node)
    if inputs is not None:
        copy.input[:] = inputs
    del copy.attribute[:]
    copy.attribute.extend(a for a in node.attribute if a.name not in attributes)
    copy.attribute.extend(
        helper.make_attribute(name, value)
        for name, value in attributes.items()
        if value is not None
    )
    return copy


@dataclass
class Network:
    """`nodes` are in running order. Neither a node nor an array is ever changed in place.

    `shell` is the model without nodes and weights. `shapes` are those of the dense network on one
    batch of `batch` samples, and `sizes` the integer vectors that it computes from shapes alone.
    `defaults` has the digests of the inputs that have an initializer, which are constants here.
    """

    shell: onnx.ModelProto
    nodes: list[Node]
    constants: dict[str, Array]
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    batch: int = 1
    sizes: dict[str, Array] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)

    @property
    def opset(self) -> int:
        return int(max(x.version for x in self.shell.opset_import if x.domain in ("", "ai.onnx")))

    @property
    def inputs(self) -> list[str]:
        return [value.name for value in self.shell.graph.input]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.shell.graph.output]

    def copy(self) -> "Network":
        return replace(self, nodes=list(self.nodes), constants=dict(self.constants))

    def readers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in reads(node):
                found.setdefault(name, []).append(node)
        return found

    def sole_readers(self) -> dict[str, Node]:
        """For each tensor that is read once and is not an output, the node that reads it."""
        outputs = set(self.outputs)
        return {x: n[0] for x, n in self.readers().items() if len(n) == 1 and x not in outputs}

    def argument(self, node: Node, name: str, index: int) -> list[Any] | None:
        """A list that old opsets give as an attribute and new ones as an input.

        It is empty if it was left out, and None if it is computed as the model runs.
        """
        if index >= len(node.input) or not node.input[index]:
            return list(attribute(node, name, []))
        value = self.constants.get(node.input[index])
        return None if value is None else list(value.ravel().tolist())

    def fresh_name(self, stem: str) -> str:
        while stem in self.constants or stem in self.shapes:
            stem += "_"
        return stem

    def add_constant(self, stem: str, value: Array) -> str:
        self.constants[name := self.fresh_name(stem)] = value
        return name

    def needed(self, outputs: Iterable[str], given: Container[str] = ()) -> list[Node]:
        wanted, found = {name for name in outputs if name not in given}, []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.output):
                found.append(node)
                wanted.update(name for name in reads(node) if name not in given)
        return found[::-1]

    def to_model(self) -> onnx.ModelProto:
        return self._model(self.needed(self.outputs), self.outputs)

    def part(self, outputs: Sequence[str], given: Mapping[str, Any]) -> onnx.ModelProto:
        """A model that computes `outputs` from values like those `given`, of any batch size."""
        nodes = self.needed(outputs, given)
        model = self._model(nodes, outputs)
        used = {name for node in nodes for name in reads(node)}.union(outputs)
        del model.graph.input[:], model.graph.output[:]
        model.graph.input.extend(_describe(k, v) for k, v in given.items() if k in used)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return model

    def _model(self, nodes: Sequence[Node], outputs: Sequence[str]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.shell)
        model.graph.node.extend(nodes)
        # Each use of a constant has its own name; those that are still one array share it again.
        first: dict[int, str] = {}
        for node in model.graph.node:
            for i, name in enumerate(node.input):
                if name in self.constants:
                    node.input[i] = first.setdefault(id(self.constants[name]), name)
        used = dict.fromkeys([*(x for node in model.graph.node for x in reads(node)), *outputs])
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(self.constants[name]), name)
            for name in used
            if name in self.constants
        )
        return model


def _describe(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, element, None)
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, [None] * value.ndim)
