"""Kernels in which the lanes of a warp share a row: long reductions, softmax and layer norm.

The reductions of a row and the elementwise nests around them become one kernel. Values along the
row are computed again for each use, from inputs that the cache still holds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import gcd, prod

from xdsl.ir import Operation, SSAValue

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import format_of
from accc.dialects.index import Index, flatten, unflatten
from accc.dialects.looptree.contraction import CHUNK_BYTES, matrix_roles, storage_order
from accc.dialects.looptree.operator import (
    ATTEND,
    Access,
    NestBuilder,
    Operator,
    fused_dims,
    in_registers,
)
from accc.dialects.looptree.views import offset
from accc.passes.cuda import columns
from accc.runtime.formats import width
from accc.targets.cuda.gpu import WARP, team_size

_THREADS = 128
_MAX_MEMBERS = 8

# The nests of one kernel in their order, each over the rows `i` and, if it has them, positions `j`.
Group = dict[Operation, Operator]


def _reduction(operator: Operator) -> Operator | None:
    """The operator over `i` and `j`, if it is a reduction that a warp does better than a thread."""
    if (
        operator.function in (None, ATTEND)
        or operator.ordered
        or operator.prologue
        or matrix_roles(operator)
    ):
        return None
    rows, length = prod(operator.dims.values()), prod(operator.reductions.values())
    largest = max(range(len(operator.inputs)), key=lambda i: prod(operator.inputs[i].shape))
    strides = offset(operator.inputs[largest], operator.extents)
    order = sorted(operator.reductions, key=lambda dim: -abs(strides.coefficient(dim)))
    fused = fused_dims(operator, {"i": storage_order(operator)}, {"j": order})
    access = fused.inputs[largest]
    contiguous = (
        offset(access, fused.extents).coefficient("j") == 1 and length >= 8 and access.fill is None
    )
    few = length >= 256 and rows <= 8192 and not columns.lanes_of(operator)
    return fused if contiguous or few else None


def _member(operator: Operator, rows: int, length: int) -> Operator | None:
    if any(access.lookups for access in operator.inputs + operator.epilogue_operands):
        return None
    if operator.function is not None:
        fused = _reduction(operator)
        return fused if fused and fused.extents == {"i": rows, "j": length} else None
    order, total = storage_order(operator), prod(operator.dims.values())
    if total not in (rows, rows * length):
        return None
    dims = {"i": rows} | ({"j": length} if total > rows else {})
    digits = unflatten(_position(dims), [operator.dims[dim] for dim in order], dims)
    return operator.reindexed(dims, {}, dict(zip(order, digits, strict=True)))


def _position(dims: Mapping[str, int]) -> Index:
    return flatten([Index.of(d if n > 1 else 0) for d, n in dims.items()], [*dims.values()], dims)


def _is_in_step(access: Access, user: Operator, producer: Operator) -> bool:
    """Whether an access is to the producer's element of the same row, and the same position."""
    if not producer.dims.keys() <= user.extents.keys() or access.fill is not None:
        return False
    units = {dim: Index() for dim, extent in user.extents.items() if extent == 1}
    return offset(access, user.extents).substitute(units, user.extents) == _position(producer.dims)


def group_ending_at(last: Operation, operators: Mapping[Operation, Operator]) -> Group | None:
    """`last` with the nests that only it needs, if they reduce rows."""
    operator = operators[last]
    near = [operator, *(operators.get(owner) for owner in _producers(operator))]
    for fused in filter(None, map(_reduction, filter(None, near))):
        rows, length = fused.extents.values()
        if (sink := _member(operator, rows, length)) is None:
            continue
        group, order = {last: sink}, [last]
        while len(group) < _MAX_MEMBERS and (found := _next(group, operators, rows, length)):
            group[found[0]] = found[1]
            order.insert(0, found[0])
        if any(member.function for member in group.values()):
            return {nest: group[nest] for nest in order}
    return None


def _producers(operator: Operator) -> list[Operation]:
    owners = (
        x.source.owner for x in operator.inputs + operator.epilogue_operands if x.source is not None
    )
    return [owner for owner in owners if isinstance(owner, Operation)]


def _next(
    group: Group, operators: Mapping[Operation, Operator], rows: int, length: int
) -> tuple[Operation, Operator] | None:
    for nest in dict.fromkeys(x for member in group.values() for x in _producers(member)):
        if nest in group or nest not in operators:
            continue
        result = nest.results[0]
        if any(use.operation.parent_op() not in group for use in result.uses):
            continue
        member = _member(operators[nest], rows, length)
        if (
            member
            and _is_in_step(member.output, member, member)
            and all(
                _is_in_step(access, user, member)
                for user in group.values()
                for access in user.inputs + user.epilogue_operands
                if access.source is result
            )
        ):
            return nest, member
    return None


def build(group: Group) -> lt.NestOp:
    return _Builder(group).nest


class _Builder:
    """Reductions run over `r`, and the last nest, if it is as long as the row, over `j`."""

    def __init__(self, group: Group) -> None:
        self._members: dict[SSAValue, Operator] = {x.results[0]: y for x, y in group.items()}
        *_, last = group.values()
        self._length = next(x.reductions["j"] for x in group.values() if x.function)
        self._extents = {"i": last.dims["i"], "j": self._length, "r": self._length}
        outside = [
            self._along(access, dim)
            for member in group.values()
            for access in member.inputs + member.epilogue_operands
            if access.source not in self._members
            for dim in ("r", *last.dims.keys() - {"i"})
        ]
        accesses = tuple(dict.fromkeys(outside))
        whole = replace(
            last,
            reductions={"r": self._length},
            inputs=(),
            epilogue_operands=accesses,
            location=program.location(program.node_names(*group)),
        )
        self._b = b = NestBuilder(whole, _THREADS)
        self._views = dict(zip(accesses, b.epilogue_operands, strict=True))
        widest = max((width(x.format) for x in accesses if "r" in x.dims), default=4)
        self._lanes = gcd(min(CHUNK_BYTES // widest, 8), self._length)
        while self._lanes > 1 and self._length <= self._lanes * WARP // 2 and last.dims["i"] < 2048:
            self._lanes //= 2
        self._sums: dict[SSAValue | None, SSAValue] = {}
        rows = _THREADS // team_size(self._length // self._lanes)
        with b.loop("i", rows, "grid"), b.loop("i", 1, "thread"):
            for result, member in self._members.items():
                if "j" not in member.dims:
                    self._sums[result] = self._row_value(member)
            if "j" in last.dims:
                with b.loop("j", self._lanes, "thread"):
                    b.copy(self._computed(last, "j", {}), b.output)
            else:
                b.copy(self._sums[result], b.output)
        for view in reversed(b.nest.views):
            if not view.result.uses:
                b.nest.body.block.erase_op(view)
        self.nest = b.nest

    def _along(self, access: Access, dim: str) -> Access:
        return access.substitute({"j": Index.of(dim)}, self._extents)

    def _value(self, access: Access, dim: str, known: dict[object, SSAValue]) -> SSAValue:
        if access.source in self._sums:
            return self._sums[access.source]
        member = self._members.get(access.source) if access.source else None
        key = access.source if member else access
        if key not in known:
            known[key] = (
                self._computed(member, dim, known)
                if member
                else in_registers(self._b, self._views[self._along(access, dim)])
            )
        return known[key]

    def _computed(
        self,
        member: Operator,
        dim: str,
        known: dict[object, SSAValue],
        first: Sequence[SSAValue] = (),
    ) -> SSAValue:
        operands = [
            *first,
            *(self._value(access, dim, known) for access in member.epilogue_operands),
        ]
        over = ["i", dim][: len(member.dims)]
        result = self._b.buffer(over, "registers", format_of(member.result_type), "term")
        self._b.operator = replace(self._b.operator, body=member.body)
        self._b.map(operands, result)
        return result

    def _row_value(self, member: Operator) -> SSAValue:
        b = self._b
        if member.function is None:
            return self._computed(member, "r", {})
        b.operator = replace(b.operator, function=member.function)
        accumulator = b.buffer(["i"], "registers", member.accumulator, "acc")
        with b.inside(b.accumulate(accumulator).body), b.loop("r", self._lanes, "thread"):
            known: dict[object, SSAValue] = {}
            b.leaf([self._value(access, "r", known) for access in member.inputs], accumulator)
        return self._computed(member, "r", {}, [accumulator])
