"""An e-graph whose nodes are ops of one block, and whose classes are sets of equal tensors.

Rules build ordinary IR at the end of the block, and say which tensors are equal. Extraction then
keeps one op for each class that is needed, and erases the rest.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from accc.dialects import nn
from accc.dialects.nn.builder import NnBuilder, Value
from accc.dialects.weights import Weights
from accc.scheduling import extraction


class EGraph:
    def __init__(self, block: Block, weights: Weights) -> None:
        assert block.last_op is not None
        self.block, self.end = block, block.last_op
        self.builder = NnBuilder(InsertPoint.before(self.end), weights)
        self.nodes: list[Operation] = []
        self._parents: dict[SSAValue, SSAValue] = {}
        self._members: dict[SSAValue, list[SSAValue]] = {}
        self._labels: dict[Operation, Hashable] = {}
        self._duplicates: set[Operation] = set()
        self._seen: set[Any] = set()
        self._merged = False
        self.rebuild()
        self._original = list(self.nodes)

    def find(self, value: SSAValue) -> SSAValue:
        while value in self._parents:
            value = self._parents[value]
        return value

    def producers(self, value: SSAValue) -> Iterator[Operation]:
        """Every op that is known to give this tensor."""
        for member in list(self._members.get(self.find(value), [value])):
            if isinstance(member.owner, Operation) and member.owner not in self._duplicates:
                yield member.owner

    def first(self, *match: Any) -> bool:
        """Whether a rule meets this match for the first time."""
        return match not in self._seen and not self._seen.add(match)  # type: ignore[func-returns-value]

    def equate(self, known: SSAValue, new: Value) -> None:
        a, b = self.find(known), self.find(self.builder.materialise(new))
        assert a.type == b.type, f"a rule turned {a.type} into {b.type}"
        if a is not b:
            self._members[a] = self._members.pop(a, [a]) + self._members.pop(b, [b])
            self._parents[b], self._merged = a, True

    def rebuild(self) -> bool:
        """Take in the new ops, and merge equal ops of equal operands. Says whether any was new."""
        op = self.nodes[-1].next_op if self.nodes else self.block.first_op
        grew = op is not self.end or self._merged
        while op is not None and op is not self.end:
            self.nodes.append(op)
            if isinstance(op, nn.TensorOp):
                properties = tuple(sorted(op.properties.items()))
                self._labels[op] = op.name, properties, op.scalar_body, op.result.type, op.location
            op = op.next_op
        self._merged = True
        while self._merged:
            self._merged, table = False, dict[Hashable, Operation]()
            for op, label in self._labels.items():
                twin = table.setdefault((label, *map(self.find, op.operands)), op)
                if twin is not op:
                    self.equate(twin.results[0], op.results[0])
                    self._duplicates.add(op)
        return grew

    def live(self) -> list[Operation]:
        return [op for op in self.nodes if op not in self._duplicates]

    def extract(
        self, cost: Callable[[Operation], int | None], effort: float
    ) -> extraction.Solution:
        """Leave the cheapest program in the block. An op without a cost cannot be part of it."""
        numbers: dict[SSAValue, int] = {}

        def number(value: SSAValue) -> int:
            return numbers.setdefault(self.find(value), len(numbers))

        values: list[SSAValue] = list(self.block.args)
        nodes = [extraction.Node(number(value), (), 0) for value in values]
        for op in self.live():
            if (price := cost(op)) is not None:
                children = tuple(map(number, op.operands))
                values += op.results
                nodes += [extraction.Node(number(x), children, price) for x in op.results]
        foreign = [op for op in self._original if not isinstance(op, nn.TensorOp | nn.WeightOp)]
        roots = [number(x) for op in (*foreign, self.end) for x in (*op.operands, *op.results)]
        known = {nodes[i].group: i for i in reversed(range(len(nodes)))}
        solution = extraction.solve(nodes, roots, known, effort)

        chosen = {group: values[i] for group, i in solution.choice.items()}
        kept = {x.owner for x in chosen.values() if isinstance(x.owner, Operation)} | {*foreign}
        for op in (*kept, self.end):
            op.operands = [chosen[number(x)] for x in op.operands]
        for op in self.nodes:
            op.detach()
        # Each op goes where the program first needs it, so the model's order survives.
        wanted = [chosen.get(number(x)) for op in self._original for x in op.results]
        self._place([*(x.owner for x in wanted if x is not None), *foreign], kept)
        for op in self.nodes:
            if op.parent is None:
                op.drop_all_references()
        return solution

    def _place(self, order: list[Any], kept: set[Operation]) -> None:
        pending = [op for op in reversed(order) if not isinstance(op, nn.WeightOp)]
        pending = [x.owner for x in self.end.operands] + pending
        while pending:
            op = pending[-1]
            if op not in kept or op.parent is not None:
                pending.pop()
            elif missing := [
                x.owner for x in op.operands if x.owner in kept and not x.owner.parent
            ]:
                pending += reversed(missing)
            else:
                self.block.insert_op_before(op, self.end)
