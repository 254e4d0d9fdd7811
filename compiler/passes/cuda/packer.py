"""Makes packed copies of tensors: of a weight now, and of any other by a nest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import program
from accc.dialects.attributes import tensor_type
from accc.dialects.index import Index
from accc.dialects.looptree.narrow import is_narrow
from accc.dialects.looptree.operator import Access, Operator, build_untiled
from accc.dialects.looptree.views import producer_of
from accc.dialects.nest_interpreter import run_nest
from accc.dialects.weights import Weights
from accc.runtime.formats import INTEGERS
from accc.runtime.scalar import Body, Step


class Packer:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._packed: dict[object, SSAValue] = {}

    def gathered(self, user: Operation, access: Access, dims: Mapping[str, int]) -> Access:
        """A new tensor over `dims` with what a view reads there, or zeros outside it."""
        new: Operation = (copy := build_untiled(_converting(user, dims, access)))
        if access.source and (array := self.weights.constant(access.source)) is not None:
            new = self.weights.add(*run_nest(copy, {access.source: array}))
            copy.erase()
        Rewriter.insert_op(new, InsertPoint.before(user))
        return Access(new.results[0], tuple(dims.values()), tuple(map(Index.of, dims)))

    def pack(self, user: Operation, access: Access, order: Sequence[int], last: int) -> Access:
        """`access` to a copy with its axes in `order`, the last one padded with zeros to `last`."""
        permuted = access.permuted(order)
        shape = (*permuted.shape[:-1], last)
        moved = [axis for axis in order if access.shape[axis] > 1]
        if shape == permuted.shape and moved == sorted(moved) and not is_narrow(access):
            return permuted
        assert access.source is not None
        key = (access.source, access.shape, tuple(order), last)
        if key not in self._packed:
            new: Operation
            if (array := self.weights.constant(access.source)) is not None:
                packed = np.zeros(shape, array.dtype)
                packed[..., : permuted.shape[-1]] = array.reshape(access.shape).transpose(order)
                new = self.weights.add(packed)
            else:
                new = build_untiled(copy_in_order(user, access, order, shape))
            Rewriter.insert_op(new, InsertPoint.before(user))
            self._packed[key] = new.results[0]
        return replace(permuted, source=self._packed[key], shape=shape)


def copy_in_order(
    user: Operation, access: Access, order: Sequence[int], shape: tuple[int, ...], shift: int = 0
) -> Operator:
    """`shift` is the index at which the copy's last axis but one starts."""
    dims = {f"d{axis}": size for axis, size in enumerate(shape)}
    indices = tuple(
        Index.of(f"d{order.index(axis)}") + shift * (order.index(axis) == len(shape) - 2)
        for axis in range(len(shape))
    )
    return _converting(user, dims, Access(access.source, access.shape, indices))


def _converting(user: Operation, dims: Mapping[str, int], access: Access) -> Operator:
    """A copy that is padded with zeros."""
    source, body, before = access.source, Body((access.format,)), producer_of(access.source)
    fill = 0.0
    # A conversion of the format that comes just before is done in the same sweep.
    if source and before and not before.inputs and len(before.epilogue_operands) == 1:
        casts = all(step.function == "cast" for step in before.body.steps)
        root = 0.0 if casts else _root(before.body) if source.has_one_use() else None
        if root is not None and replace(before.epilogue_operands[0], source=None) == before.output:
            source, body, fill = before.epilogue_operands[0].source, before.body, root
    literal = Step.constant(fill, body.arguments[0]).literal
    return packing(user, dims, replace(access, source=source, fill=literal), body)


def _root(quantise: Body) -> float | None:
    """A float that is quantised to the code 0, and lies well within those that are."""
    if quantise.arguments != ("float32",) or quantise.result not in INTEGERS:
        return None
    trials = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    trials = np.unique(trials[np.isfinite(trials)])
    roots = trials[quantise(trials) == 0]
    return float(roots[len(roots) // 2]) if len(roots) > 2 else None


def packing(user: Operation, dims: Mapping[str, int], read: Access, body: Body) -> Operator:
    shape = tuple(dims.values())
    return Operator(
        dims,
        {},
        None,
        (),
        (read,),
        body,
        Access(None, shape, tuple(map(Index.of, dims))),
        tensor_type(shape, body.result),
        program.location(program.node_names(user)[:1]),
        {program.KIND: program.to_attribute("pack")},
    ).without_unit_dims()
