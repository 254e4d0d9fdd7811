"""The ops that make, reshape, cut and join tensors. Sizes and offsets must be constant by now."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from accc.dialects.nn import builder as nb
from accc.dialects.nn.builder import NnBuilder, Value
from accc.dialects.syntax import require
from accc.frontend.linalg.bodies import Evaluator, Node
from accc.frontend.linalg.literals import affine_map, bare, integers, last_type, loop
from accc.frontend.linalg.reader import Op, Ref
from accc.frontend.linalg.views import View, apply, regrouped
from accc.runtime.formats import numpy_type

# How the generic syntax marks a number that an operand gives.
_DYNAMIC = -(1 << 63)


@dataclass(frozen=True)
class Call:
    """An op with the values of its operands. `body` reads its region, with nodes for arguments."""

    b: NnBuilder
    op: Op
    values: Mapping[Ref, View]
    body: Callable[[Sequence[Node]], list[Node]]

    @property
    def operands(self) -> list[View]:
        return [self.values[x] for x in self.op.operands]

    def number(self, word: Any) -> int:
        value = self.values[word].uniform if isinstance(word, Ref) else word
        require(isinstance(value, int), "a size or an offset depends on the input's data")
        return int(value)

    def lists(self, tensors: int, *names: str) -> list[list[int]]:
        """Lists that mix numbers and operands, which come after the first `tensors` operands."""
        if self.op.generic:
            dynamic = iter(self.op.operands[tensors:])
            static = [integers(self.op.attributes[f"static_{name}"]) for name in names]
            words = [[next(dynamic) if x == _DYNAMIC else x for x in each] for each in static]
        else:
            words = [x for x in self.op.words if isinstance(x, list)][-len(names) :]
        return [list(map(self.number, each)) for each in words]

    def setting(self, name: str) -> int:
        """From `name(1)`."""
        return int(bare(self.op.attributes[name]) if self.op.generic else self.op.after(name)[0])

    def declared_shape(self, dynamic: Sequence[Ref]) -> list[int]:
        sizes = map(self.number, dynamic)
        shape = [size or next(sizes) for size in last_type(self.op).shape]
        require(min(shape, default=1) > 0, "empty tensors are not supported")
        return shape

    def reshaped(self, x: View, shape: Sequence[int]) -> View:
        require(prod(shape) == prod(x.shape), f"cannot reshape {list(x.shape)} to {list(shape)}")
        axes = iter(axis for axis, n in enumerate(shape) if n > 1)
        if [n for n in shape if n > 1] == [n for n in x.shape if n > 1]:
            return x.renamed(self.b, [next(axes) if n > 1 else None for n in x.shape], shape)
        value = x.arranged(self.b, sorted(x.order))
        expanded, stored = regrouped(nb.shape(value), x.shape, tuple(shape))
        return View.of(self.b.reshape(self.b.expand(value, expanded), stored), shape)


def _empty(call: Call) -> View:
    shape = call.declared_shape(call.op.operands)
    return View.of(np.zeros((1,) * len(shape), numpy_type(last_type(call.op).format)), shape)


def _splat(call: Call) -> View:
    return call.operands[0].renamed(call.b, [], call.declared_shape(call.op.operands[1:]))


def _from_elements(call: Call) -> View:
    parts = [call.b.reshape(x.value, [1]) for x in call.operands]
    return View.of(call.b.reshape(call.b.concat(parts, 0), call.declared_shape(())))


def _groups(op: Op) -> list[list[int]]:
    groups = op.attributes["reassociation"] if op.generic else op.words[1]
    return list(map(integers, groups))


def _collapse(call: Call) -> View:
    x = call.operands[0]
    return call.reshaped(x, [prod(x.shape[axis] for axis in group) for group in _groups(call.op)])


def _expand(call: Call) -> View:
    x, op = call.operands[0], call.op
    if "output_shape" in op.words or "static_output_shape" in op.attributes:
        return call.reshaped(x, call.lists(1, "output_shape")[0])
    shape = [size or 0 for size in last_type(op).shape]
    for size, group in zip(x.shape, _groups(op), strict=False):
        rest = size // prod(shape[axis] or 1 for axis in group)
        for axis in group:
            shape[axis] = shape[axis] or rest
    return call.reshaped(x, shape)


def _reshape(call: Call) -> View:
    x, sizes = call.operands
    shape = sizes.dense(call.b)
    require(isinstance(shape, np.ndarray), "the shape depends on the input's data")
    return call.reshaped(x, np.asarray(shape).tolist())


def _pad(call: Call) -> View:
    b, x = call.b, call.operands[0]
    low, high = call.lists(1, "low", "high")
    (fill,) = call.body([Node("linalg.index", number=d) for d in range(len(x.shape))])
    value = None if fill.leaves else Evaluator(b, (), call.operands.__getitem__)(fill).uniform
    require(value is not None, "the padding must be one constant")
    pads = [side[axis] for side in (low, high) for axis in x.order]
    shape = tuple(map(sum, zip(x.shape, low, high, strict=True)))
    return View(b.pad(x.dense(b, x.order), pads, value), x.order, shape)  # type: ignore[arg-type]


def _ranges(call: Call, tensors: int, shape: Sequence[int]) -> list[range]:
    lists = call.lists(tensors, "offsets", "sizes", "strides")
    ranges = [range(at, at + n * step, step) for at, n, step in zip(*lists, strict=True)]
    require(
        all(r and 0 <= r[0] < n and 0 <= r[-1] < n for r, n in zip(ranges, shape, strict=True)),
        f"the slice is empty, or leaves the shape {list(shape)}",
    )
    return ranges


def _extract_slice(call: Call) -> View:
    b, x = call.b, call.operands[0]
    ranges = _ranges(call, 1, x.shape)
    stored = [ranges[axis] if axis in x.varying else range(1) for axis in x.order]
    sizes = list(map(len, ranges))
    part = View(b.slice(x.value, stored), x.order, tuple(sizes))
    declared = last_type(call.op).shape
    if len(declared) == len(sizes):
        return part
    long = iter([n for n in sizes if n > 1])  # the type leaves out some axes of size 1
    return call.reshaped(part, [1 if n == 1 else next(long, 1) for n in declared])


def _spread(b: NnBuilder, x: Value, ranges: list[range], shape: Sequence[int], fill: Any) -> Value:
    """`x` at the positions `ranges` of a tensor of `fill`."""
    require(all(r.step > 0 for r in ranges), "the strides must be positive")
    for axis, r in enumerate(ranges):
        if r.step > 1 and len(r) > 1:
            sizes = list(nb.shape(x))
            column = b.reshape(x, [prod(sizes[: axis + 1]), 1, prod(sizes[axis + 1 :])])
            sizes[axis] *= r.step
            x = b.reshape(b.pad(column, [0, 0, 0, 0, r.step - 1, 0], fill), sizes)
    x = b.slice(x, [range(r[-1] - r[0] + 1) for r in ranges])
    ends = [n - 1 - r[-1] for r, n in zip(ranges, shape, strict=True)]
    return b.pad(x, [r[0] for r in ranges] + ends, fill)


def _insert_slice(call: Call) -> View:
    b, (x, into) = call.b, call.operands[:2]
    ranges = _ranges(call, 2, into.shape)
    part = b.reshape(x.dense(b), list(map(len, ranges)))
    placed = View.of(_spread(b, part, ranges, into.shape, into.uniform or 0))
    if into.uniform is not None:
        return placed
    inside = np.ones((1,) * len(ranges), bool)
    for r, grid in zip(ranges, np.ix_(*map(range, into.shape)), strict=True):
        inside = inside & np.isin(grid, r) if len(r) < grid.size else inside
    return apply(b, "select", View.of(inside, into.shape), placed, into)


def _concat(call: Call) -> View:
    b, parts, axis = call.b, call.operands, call.setting("dim")
    order = parts[0].order
    joined = b.concat([x.dense(b, order) for x in parts], order.index(axis))
    return View(joined, order, tuple(nb.shape(joined)[order.index(a)] for a in sorted(order)))


def _softmax(call: Call) -> View:
    b, x = call.b, call.operands[0]
    axis = x.order.index(call.setting("dimension"))
    return replace(x, value=b.softmax(x.dense(b, x.order), axis))


def _affine_apply(call: Call) -> View:
    (index,) = affine_map(call.op.attributes.get("map") or call.op.words[0])
    values = {loop(i): call.number(x) for i, x in enumerate(call.op.operands)}
    return View.of(np.array(index.evaluate(values), np.int64))


TENSOR_OPS: dict[str, Callable[[Call], View]] = {
    "tensor.empty": _empty,
    "tensor.splat": _splat,
    "tensor.from_elements": _from_elements,
    "tensor.cast": lambda call: call.operands[0],
    "tensor.collapse_shape": _collapse,
    "tensor.expand_shape": _expand,
    "tensor.reshape": _reshape,
    "tensor.pad": _pad,
    "tensor.extract_slice": _extract_slice,
    "tensor.insert_slice": _insert_slice,
    "tensor.concat": _concat,
    "linalg.softmax": _softmax,
    "affine.apply": _affine_apply,
}
