"""What rules work with: the e-graph, the target's accelerators, and builders of calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects.builtin import UnknownLoc
from xdsl.ir import Operation, SSAValue

from accc.dialects import nn, program
from accc.dialects.accel.calls import CallOp, WindowsOp, result_shape
from accc.dialects.attributes import format_of, shape_of, tensor_type
from accc.dialects.nn.builder import Value
from accc.passes.offload.matching.egraph import EGraph
from accc.targets.offload.accelerators import Accelerators


@dataclass(frozen=True)
class Origin:
    """The part of the model that a call stands for: its ONNX nodes, `nn` op and products."""

    nodes: tuple[str, ...]
    kind: str
    macs: int

    @staticmethod
    def of(op: nn.TensorOp) -> "Origin":
        kind = program.from_attribute(op.attributes.get(program.KIND)) or op.kind
        return Origin(tuple(program.node_names(op)), kind, op.macs)

    def joined(self, *ops: Operation) -> "Origin":
        return replace(self, nodes=tuple(dict.fromkeys([*self.nodes, *program.node_names(*ops)])))

    def split(self, shares: Sequence[int]) -> list["Origin"]:
        macs = [self.macs * share // sum(shares) for share in shares]
        macs[0] += self.macs - sum(macs)
        return [replace(self, macs=count) for count in macs]


class Matcher:
    """`refusals` says, by ONNX node, why an accelerator that came close could not take it.

    `on_host` has the nodes that may not leave the host, each with the reason.
    """

    def __init__(
        self, graph: EGraph, accelerators: Accelerators, flexible: bool, on_host: Mapping[str, str]
    ) -> None:
        self.graph, self.b = graph, graph.builder
        self.accelerators, self.flexible, self.on_host = accelerators, flexible, on_host
        self.refusals: dict[str, dict[str, str]] = {}

    def wants(self, operation: str) -> bool:
        return any(each.mapping(operation) for each in self.accelerators.values())

    def free(self, op: Operation) -> bool:
        return self.on_host.keys().isdisjoint(program.node_names(op))

    @contextmanager
    def named(self, origin: Origin) -> Iterator[None]:
        self.b.location = program.location(origin.nodes)
        yield
        self.b.location = UnknownLoc()

    def _insert(self, op: nn.TensorOp) -> SSAValue:
        self.graph.block.insert_op_before(op, self.graph.end)
        return op.result

    def call(
        self,
        operation: str,
        operands: Sequence[Value],
        origin: Origin,
        accelerator: str | None = None,
        **options: Any,
    ) -> SSAValue:
        """Without an accelerator, a call only tells the mapping rules what is being computed."""
        inputs = [self.b.materialise(x) for x in operands]
        shape = result_shape(operation, [shape_of(x) for x in inputs], options)
        op = CallOp.make(
            [tensor_type(shape, format_of(inputs[0]))],
            operation=operation,
            inputs=inputs,
            accelerator=accelerator,
            options=program.to_attribute(options),
        )
        op.location = program.location(origin.nodes)
        op.attributes[program.KIND] = program.to_attribute(origin.kind)
        op.attributes[program.MACS] = program.to_attribute(origin.macs)
        return self._insert(op)

    def windows(self, x: Value, op: nn.TensorOp, window: Sequence[int], border: str) -> SSAValue:
        """im2col, with the strides, dilations and pads of a convolution or a pool."""
        source = self.b.materialise(x)
        geometry = {key: op.plain_attributes[key] for key in ("strides", "dilations", "pads")}
        geometry |= {"window": tuple(window), "border": border}
        shape = WindowsOp.infer([shape_of(source)], geometry, ())
        return self._insert(
            WindowsOp.make([tensor_type(shape, format_of(source))], input=source, **geometry)
        )
