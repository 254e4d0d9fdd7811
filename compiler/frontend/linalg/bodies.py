"""The body of a structured op as an expression, which is evaluated on whole tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from accc.dialects.index import Index
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.nn.ops import Shape
from accc.dialects.syntax import require
from accc.frontend.linalg import scalars
from accc.frontend.linalg.literals import bare, last_type, loop
from accc.frontend.linalg.reader import Op, Ref
from accc.frontend.linalg.views import View, combine, positions, take

OPERAND, CAPTURED, INDEX, EXTRACT = "operand", "captured", "linalg.index", "tensor.extract"
DIM = "tensor.dim"
YIELDS = ("linalg.yield", "tensor.yield", "iree_linalg_ext.yield")
BRANCH, BRANCH_YIELD = "scf.if", "scf.yield"


@dataclass(frozen=True, eq=False)
class Node:
    """An op of the body, or a leaf: an operand or a loop by `number`, or a `view` from outside."""

    name: str
    operands: tuple["Node", ...] = ()
    detail: str = ""
    number: int = 0
    view: View | None = None

    @cached_property
    def leaves(self) -> frozenset["Node"]:
        """The operands and loops that the value depends on."""
        if self.name in (OPERAND, INDEX):
            return frozenset([self])
        return frozenset().union(*(x.leaves for x in self.operands))


def scalar_node(op: Op, operands: Sequence[Node]) -> Node:
    if op.name in scalars.CASTS:
        return Node(op.name, tuple(operands), last_type(op).format)
    if op.name in ("arith.cmpf", "arith.cmpi"):
        return Node(op.name, tuple(operands), scalars.predicate(op))
    if op.name == scalars.RESCALE:
        return Node(op.name, tuple(operands), scalars.rounding(op))
    if op.name == INDEX:
        return Node(INDEX, number=bare(op.attributes["dim"]) if op.generic else op.words[0])
    require(op.name in scalars.NAMES or op.name in (EXTRACT, DIM), f"{op.name} cannot be in a body")
    return Node(op.name, tuple(operands))


def read_body(
    ops: Sequence[Op],
    parameters: Mapping[Ref, Node],
    outer: Callable[[Ref], View],
    constant: Callable[[Op], View],
) -> list[Node]:
    """What the body yields."""
    nodes = dict(parameters)
    for op in ops:
        for x in op.operands:
            if x not in nodes:
                nodes[x] = Node(CAPTURED, view=outer(x))
        operands = [nodes[x] for x in op.operands]
        if op.name in (*YIELDS, BRANCH_YIELD):
            return operands
        if op.name == BRANCH and op.results:
            pairs = zip(*(read_body(x.ops, nodes, outer, constant) for x in op.blocks), strict=True)
            for result, pair in zip(op.results, pairs, strict=True):
                nodes[result] = Node("arith.select", (operands[0], *pair))
        elif op.name == "arith.constant":
            nodes[op.results[0]] = Node(CAPTURED, view=constant(op))
        elif op.results:  # an assertion has none
            nodes[op.results[0]] = scalar_node(op, operands)
    return []


def condition(select: Node) -> Node:
    """What a select tests. TOSA's lowering adds "and the running result is not NaN" to it."""
    test = select.operands[0]
    if test.name == "arith.andi":
        comparison, guard = test.operands
        if guard.detail == "ord" and {*guard.operands} == {*comparison.operands[1:]}:
            return comparison
    return test


def as_extremum(node: Node) -> tuple[str, Node, Node] | None:
    """`max` or `min`, and its operands, if the node selects one of two values that it compares."""
    if node.name != "arith.select" or not condition(node).name.startswith("arith.cmp"):
        return None
    test, chosen, other = condition(node), *node.operands[1:]
    if test is not node.operands[0] and other is not test.operands[1]:
        return None
    relation = test.detail[1:]
    unsigned = test.name == "arith.cmpi" and test.detail.startswith("u")
    if unsigned or relation not in ("gt", "ge", "lt", "le") or {chosen, other} != {*test.operands}:
        return None
    return "max" if ("g" in relation) == (chosen is test.operands[0]) else "min", chosen, other


class Evaluator:
    """Gives nodes their values at every point of `extents`. `operand` gives those of operands."""

    def __init__(self, b: NnBuilder, extents: Shape, operand: Callable[[int], View]) -> None:
        self._b, self._extents, self._operand = b, extents, operand
        self._values: dict[Node, View] = {}

    def __call__(self, node: Node) -> View:
        if node not in self._values:
            self._values[node] = self._evaluate(node)
        return self._values[node]

    def _evaluate(self, node: Node) -> View:
        b, name, operands = self._b, node.name, node.operands
        if node.view is not None:
            return node.view
        if name == OPERAND:
            return self._operand(node.number)
        if name == INDEX:
            return positions(Index.of(loop(node.number)), self._extents)
        if name == DIM:
            return View.of(np.array(self(operands[0]).shape[self(operands[1]).uniform], np.int64))
        if name == EXTRACT:
            return take(b, self(operands[0]), list(map(self, operands[1:])), self._extents)
        if (extremum := as_extremum(node)) and self._keeps_nan(node):  # a ReLU or a clamp
            return combine(b, partial(b.apply, extremum[0]), *map(self, extremum[1:]))
        return combine(b, partial(scalars.function_of(name, node.detail), b), *map(self, operands))

    def _keeps_nan(self, select: Node) -> bool:
        """Whether a select gives NaN when either value is, as `max` and `min` do."""
        test, if_true, if_false = select.operands
        if test.name != "arith.cmpf":  # integers, or a guarded comparison
            return test.name == "arith.cmpi" or condition(select).detail.startswith("u")
        dropped = self(if_false if test.detail.startswith("u") else if_true).value
        return isinstance(dropped, np.ndarray) and not np.isnan(dropped).any()
