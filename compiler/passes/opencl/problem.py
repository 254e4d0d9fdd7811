"""Sees an operator as a batch of tiles of rows by columns, which is all that the kernels know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from accc.dialects.attributes import format_of
from accc.dialects.index import flatten
from accc.dialects.looptree.contraction import storage_order
from accc.dialects.looptree.operator import MAC, Access, Operator, fused_dims
from accc.targets.opencl.device import VECTOR_FORMATS


@dataclass(frozen=True)
class Problem:
    """The parallel dimensions of an operator in three groups. Vectors run along the `columns`.

    In a `product`, one input has the rows and the other the columns.
    """

    operator: Operator
    product: bool
    batch: list[str]
    rows: list[str]
    columns: list[str]

    def size(self, dims: Sequence[str]) -> int:
        return prod(self.operator.extents[dim] for dim in dims)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, rows, columns and reduction."""
        groups = self.batch, self.rows, self.columns, list(self.operator.reductions)
        g, m, n, k = map(self.size, groups)
        return g, m, n, k

    @property
    def window(self) -> list[int]:
        """A convolution's filter: the reduced dimensions that slide along a parallel one."""
        operator = self.operator
        slides = [x.variables for a in operator.inputs[:1] for x in a.indices]
        return [
            extent
            for dim, extent in operator.reductions.items()
            if any(dim in variables and variables & operator.dims.keys() for variables in slides)
        ]

    @property
    def vectorises(self) -> bool:
        operator = self.operator
        format = operator.accumulator if operator.function else format_of(operator.result_type)
        return format in VECTOR_FORMATS

    @property
    def transposed(self) -> list[int]:
        """The epilogue_operands that are contiguous along the rows, and not along the columns."""
        if self.operator.function or not self.rows:
            return []
        return [
            i
            for i, access in enumerate(self.operator.epilogue_operands)
            if stride(self.operator, access, self.rows[-1]) == 1
            and stride(self.operator, access, self.columns[-1]) > 1
        ]

    def fused(self, reductions: Mapping[str, Sequence[str]]) -> Operator:
        """The operator over `g`, `m` and `n`, with these groups of reduced dimensions."""
        return fused_dims(
            self.operator, {"g": self.batch, "m": self.rows, "n": self.columns}, reductions
        )


def stride(operator: Operator, access: Access, dim: str) -> int:
    """How many elements lie between the first two along `dim`."""
    offset, origin = (
        flatten(access.indices, access.shape, operator.extents),
        dict.fromkeys(operator.extents, 0),
    )
    return abs(int(offset.evaluate(origin | {dim: 1}) - offset.evaluate(origin)))


def leaves_tensor(operator: Operator, access: Access) -> bool:
    ranges = (index.range(operator.extents) for index in access.indices)
    return any(low < 0 or high >= n for (low, high), n in zip(ranges, access.shape, strict=True))


def runs(operator: Operator, dims: Sequence[str], accesses: Sequence[Access]) -> list[list[str]]:
    """`dims`, with neighbours grouped where one counter walks both in every access."""
    extents, groups = operator.extents, list[list[str]]()

    def continues(access: Access, outer: str, inner: str) -> bool:
        for index, size in zip(access.indices, access.shape, strict=True):
            low, high = index.range(extents)
            if index.variables & {outer, inner} and (
                low < 0 or high >= size or not index.is_linear
            ):
                return False
        offset = flatten(access.indices, access.shape, extents)
        return offset.coefficient(outer) == offset.coefficient(inner) * extents[inner]

    for dim in dims:
        if groups and all(continues(access, groups[-1][-1], dim) for access in accesses):
            groups[-1].append(dim)
        else:
            groups.append([dim])
    return groups


def reduction_order(operator: Operator) -> list[str]:
    """The reduced dimensions, from the slowest to the fastest in the first input."""
    return sorted(operator.reductions, key=lambda dim: -stride(operator, operator.inputs[0], dim))


def pose(operator: Operator) -> Problem | None:
    """None for what only the plain kernel can do: a gather, or a reduction in a fixed order."""
    accesses = (*operator.inputs, *operator.epilogue_operands)
    if operator.ordered or not operator.dims or any(access.lookups for access in accesses):
        return None
    order = storage_order(operator)
    if operator.function == MAC and operator.reductions:
        a, b = (access.dims for access in operator.inputs)
        batch, rows = [d for d in order if d in a & b], [d for d in order if d not in b]
        problem = Problem(operator, True, batch, rows, [d for d in order if d in b - a])
        if problem.size(problem.columns) >= 4:
            return problem
    *outer, columns = runs(operator, order, (*accesses, operator.output))
    others = [dim for group in outer for dim in group]
    for group in outer:
        problem = Problem(operator, False, [d for d in others if d not in group], group, columns)
        if problem.transposed:
            return problem
    return Problem(operator, False, [], others, columns)
