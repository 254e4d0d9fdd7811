"""Winograd's F(2x2, 3x3): a convolution as three products, with 16 multiplications in place of 36.

Each 4x4 patch of the input is transformed into 16 planes, each plane is multiplied by its own
matrix of transformed weights, and each 2x2 patch of the result is gathered from the planes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects import program
from accc.dialects.attributes import tensor_type
from accc.dialects.index import Index
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.operator import MAC, Access, Operator
from accc.passes.opencl.problem import Problem
from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.runtime.scalar import Body

_INPUT = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_OUTPUT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)
INPUT_MATRIX = np.kron(_INPUT, _INPUT)
OUTPUT_MATRIX = np.kron(_OUTPUT, _OUTPUT)
_PLANE = {"plane": 16}
# With fewer channels, the transforms cost more than they save.
_LEAST_CHANNELS = 16


def _whole(source: SSAValue | None, dims: dict[str, int]) -> Access:
    return Access(source, tuple(dims.values()), tuple(map(Index.of, dims)))


@dataclass(frozen=True)
class Winograd:
    """`places` are the two dimensions of the result's positions, and `taps` those of the filter."""

    problem: Problem
    places: tuple[str, ...]
    taps: tuple[str, ...]
    channel: str

    @staticmethod
    def of(problem: Problem) -> "Winograd | None":
        """None unless it is a float32 convolution by 3x3 weights, without strides or groups."""
        operator = problem.operator
        if not problem.product or problem.batch or problem.window != [3, 3]:
            return None
        x, w = operator.inputs
        floats = {x.format, w.format, operator.accumulator} == {"float32"}
        if not floats or not is_weight(w) or w.fill or len(operator.reductions) != 3:
            return None
        pairs = []
        for index in x.indices:
            if len(index.terms) == 2 and index.is_linear and {c for _, c in index.terms} == {1}:
                pairs.append(sorted(index.variables, key=operator.reductions.__contains__))
            elif index.terms and not index.variable:
                return None
        if len(pairs) != 2 or any(p not in problem.rows or r in operator.dims for p, r in pairs):
            return None
        places, taps = zip(*pairs, strict=True)
        others = [dim for dim in operator.reductions if dim not in taps]
        variables = [dim for index in x.indices for dim in index.variables]
        if len(others) != 1 or len(set(variables)) < len(variables):
            return None
        if min(problem.size(others), problem.size(problem.columns)) < _LEAST_CHANNELS:
            return None
        return Winograd(problem, places, taps, others[0])

    def _dims(self, *names: str) -> dict[str, int]:
        """The extents of dimensions, with the places counted in patches."""
        extents = self.problem.operator.extents
        return {d: ceil_div(extents[d], 2) if d in self.places else extents[d] for d in names}

    def _planes(self, *last: str) -> dict[str, int]:
        return _PLANE | self._dims(*self.problem.rows, *last)

    def _product(self, dims: dict[str, int], reduced: dict[str, int], *inputs: Access) -> Operator:
        output, location = _whole(None, dims), self.problem.operator.location
        type, body = tensor_type(output.shape, "float32"), Body(("float32",))
        kind = {program.KIND: program.to_attribute("winograd")}
        return Operator(dims, reduced, MAC, inputs, (), body, output, type, location, kind)

    def transformed_weights(self, weights: Array) -> Array:
        """By plane, channel and column."""
        access = self.problem.operator.inputs[1]
        dims = self._dims(*self.taps, self.channel, *self.problem.columns)
        grids = dict(zip(dims, np.ix_(*map(range, dims.values())), strict=True))
        filters = weights.reshape(access.shape)[tuple(x.evaluate(grids) for x in access.indices)]
        flat = np.broadcast_to(filters, tuple(dims.values())).reshape(9, -1)
        planes: Array = np.kron(_FILTER, _FILTER) @ flat
        return planes.reshape(16, *list(dims.values())[2:])

    def input_transform(
        self, matrix: SSAValue, pad: Callable[[Operator, Access], Access] = lambda _, x: x
    ) -> Operator:
        dims = self._planes(self.channel)
        taps, x = dict.fromkeys(self.taps, 4), self.problem.operator.inputs[0]
        patches = x.substitute({dim: Index.of(dim) * 2 for dim in self.places}, dims | taps)
        inputs = _whole(matrix, _PLANE | taps), replace(patches, fill=x.fill or "0.0")
        operator = self._product(dims, taps, *inputs)
        return replace(operator, inputs=(inputs[0], pad(operator, inputs[1])))

    def multiplication(self, patches: SSAValue, weights: SSAValue) -> Operator:
        """It stands for the convolution in the report."""
        depth, columns = self._dims(self.channel), self._dims(*self.problem.columns)
        inputs = _whole(patches, self._planes(*depth)), _whole(weights, _PLANE | depth | columns)
        operator = self._product(self._planes(*columns), depth, *inputs)
        return replace(operator, attributes=self.problem.operator.attributes)

    def output_transform(self, matrix: SSAValue, planes: SSAValue) -> Operator:
        """It has the convolution's epilogue."""
        operator = self.problem.operator
        halves = {dim: Index.of(dim).divmod(2, operator.extents) for dim in self.places}
        read = _whole(planes, self._planes(*self.problem.columns))
        within = (*(rest for _, rest in halves.values()), Index.of("plane"))
        patch = {dim: half for dim, (half, _) in halves.items()}
        inputs = (
            Access(matrix, (2, 2, 16), within),
            read.substitute(patch, operator.extents | _PLANE),
        )
        kind = {program.KIND: program.to_attribute("winograd")}
        return replace(operator, reductions=_PLANE, inputs=inputs, attributes=kind)
