"""Lays the inputs of a product out for its kernel: padded, unfolded by im2col, or in panels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.dialects import program
from accc.dialects.attributes import tensor_type
from accc.dialects.index import Index, flatten, unflatten
from accc.dialects.looptree.narrow import gathered, is_narrow
from accc.dialects.looptree.operator import Access, Operator
from accc.dialects.nn.narrow import narrow_ops
from accc.dialects.weights import Weights
from accc.passes.opencl.problem import Problem, leaves_tensor
from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div, round_up
from accc.runtime.scalar import Body, Step
from accc.targets.opencl.device import QUAD


class Operands:
    """`tile` makes the nest of a copy. `added` are the new ops, which belong before the user."""

    def __init__(self, weights: Weights, tile: Callable[[Operator], Operation]) -> None:
        self._weights, self._tile = weights, tile
        self._panels: dict[object, SSAValue] = {}
        self.added: list[Operation] = []

    def weight(self, array: Array) -> SSAValue:
        self.added.append(op := self._weights.add(np.ascontiguousarray(array)))
        return op.result

    def values_of(self, access: Access) -> Array | None:
        return None if access.source is None else self._weights.constant(access.source)

    def computed(self, nest: Operation) -> SSAValue:
        """The result of a nest that is only a step on the way to its layer's."""
        nest.location = program.location(program.node_names(nest)[:1])
        self.added.append(nest)
        return nest.results[0]

    def _copy(
        self,
        user: Operator,
        kind: str,
        dims: Mapping[str, int],
        source: Access,
        body: Body | None = None,
    ) -> SSAValue:
        shape, body = tuple(dims.values()), body or Body((source.format,))
        operator = Operator(
            dims,
            {},
            None,
            (),
            (source,),
            body,
            Access(None, shape, tuple(map(Index.of, dims))),
            tensor_type(shape, body.result),
            user.location,
            {program.KIND: program.to_attribute(kind)},
        )
        return self.computed(self._tile(operator.without_unit_dims()))

    def padded(self, operator: Operator, access: Access) -> Access:
        """An access that never leaves its tensor, so that the inner loop needs no guard."""
        return self.copied(operator, access) if leaves_tensor(operator, access) else access

    def copied(
        self, operator: Operator, access: Access, body: Body | None = None, last: int | None = None
    ) -> Access:
        """All that `access` reaches, mapped by `body`. The axis `last` goes last, in words."""
        ranges = [index.range(operator.extents) for index in access.indices]
        sizes = {f"d{axis}": high - low + 1 for axis, (low, high) in enumerate(ranges)}
        lows = [low for low, _ in ranges]
        source = replace(access, indices=tuple(map(Index.__add__, map(Index.of, sizes), lows)))
        if last is not None and sizes[f"d{last}"] % QUAD:
            sizes[f"d{last}"] = round_up(sizes[f"d{last}"], QUAD)
            source = replace(source, fill=access.fill or "0")
        order = sorted(range(len(ranges)), key=lambda axis: axis == last)
        dims = {f"d{axis}": sizes[f"d{axis}"] for axis in order}
        indices = tuple(access.indices[axis] - lows[axis] for axis in order)
        return Access(self._copy(operator, "pad", dims, source, body), (*dims.values(),), indices)

    def unfolded(self, problem: Problem, reduced: Sequence[str]) -> Access:
        """im2col: the first input as a matrix, with each result's whole window in a row."""
        operator = problem.operator
        dims = {dim: operator.extents[dim] for dim in (*problem.batch, *problem.rows, *reduced)}
        matrix = self._copy(operator, "im2col", dims, operator.inputs[0])
        return Access(matrix, tuple(dims.values()), tuple(map(Index.of, dims)))

    def _narrow_panels(
        self, problem: Problem, reduced: Sequence[str], shape: tuple[int, ...]
    ) -> SSAValue:
        """Codes share a byte along the reduction, so that a vector of columns has one shift."""
        access, (g, _, n, k), width = problem.operator.inputs[1], problem.sizes, shape[-1]
        groups = problem.batch, reduced, problem.columns

        def in_panels(x: Array) -> Array:
            whole = np.pad(x, [(0, 0), (0, 0), (0, -n % width)], "edge")
            return whole.reshape(g, k, -1, width).swapaxes(1, 2).reshape(shape)

        stored = gathered(access, groups, problem.operator.extents, self._weights).moved(in_panels)
        stored = stored.packed_along(range(len(problem.batch) + 1, len(shape) - 1))
        self.added += narrow_ops(stored, access.format, self._weights)
        return self.added[-1].results[0]

    def in_panels(self, problem: Problem, reduced: Sequence[str], width: int) -> Access:
        """The second input in panels of `width` columns, each of which is read from end to end."""
        operator, (g, _, n, k) = problem.operator, problem.sizes
        access, extents, panels = operator.inputs[1], operator.extents, ceil_div(n, width)
        outer = {dim: extents[dim] for dim in problem.batch}
        inner = {dim: extents[dim] for dim in reduced}
        dims = {**outer, "panel": panels, **inner, "lane0": width}
        sizes = [extents[dim] for dim in problem.columns]
        array = self.values_of(access)
        key = (access, tuple(dims.items()), tuple(problem.columns), tuple(sizes))
        if key in self._panels:
            packed = self._panels[key]
        elif is_narrow(access):
            packed = self._narrow_panels(problem, reduced, tuple(dims.values()))
        elif array is None or leaves_tensor(operator, access):
            digits = unflatten(Index.of("panel") * width + "lane0", sizes, dims)
            source = access.substitute(dict(zip(problem.columns, digits, strict=True)), dims)
            fill = access.fill or Step.constant(0, access.format).literal
            packed = self._copy(operator, "pack", dims, replace(source, fill=fill))
        else:
            order = [*problem.batch, *reduced, *problem.columns]
            grids = dict(zip(order, np.ix_(*(range(extents[d]) for d in order)), strict=True))
            values = array.reshape(access.shape)[tuple(x.evaluate(grids) for x in access.indices)]
            matrix = np.zeros((g, k, panels * width), array.dtype)
            matrix[..., :n] = np.broadcast_to(values, [extents[d] for d in order]).reshape(g, k, n)
            packed = self.weight(matrix.reshape(g, k, panels, width).transpose(0, 2, 1, 3))
        self._panels[key] = packed
        column = flatten(list(map(Index.of, problem.columns)), sizes, extents)
        panel, lane = column.divmod(width, extents)
        indices = (*map(Index.of, outer), panel, *map(Index.of, inner), lane)
        return Access(packed, tuple(dims.values()), indices)
