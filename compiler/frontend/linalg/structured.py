"""Turns a structured op, which is operands, indexing maps and a body, into `nn` ops."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from accc.dialects.index import Index
from accc.dialects.nn.builder import NnBuilder, Value
from accc.dialects.nn.ops import Shape
from accc.dialects.syntax import require
from accc.frontend.linalg import reductions
from accc.frontend.linalg.bodies import OPERAND, Evaluator, Node, as_extremum, condition
from accc.frontend.linalg.literals import loop
from accc.frontend.linalg.reductions import Loops
from accc.frontend.linalg.views import View, apply, combine, read
from accc.runtime.formats import FLOATS, identity, numpy_type

FOLDS = {
    **{f"arith.{f}{kind}": f for f in ("add", "mul") for kind in "fi"},
    **{f"arith.{f}{kind}": f for f in ("max", "min") for kind in ("imumf", "numf", "si", "f")},
}
_NO_FOLD = "a reduction must be a sum, a product, a maximum, a minimum, or the index of one"
_FOLDS_OF_FLAGS = {"arith.ori": "max", "arith.andi": "min"}


@dataclass(frozen=True)
class Structured:
    """`operands` are the inputs and then the outputs; `yields` has a node for each output."""

    operands: Sequence[View]
    maps: Sequence[Sequence[Index]]
    yields: Sequence[Node]


def lower(b: NnBuilder, op: Structured, wanted: Sequence[bool]) -> list[View | None]:
    """Only the `wanted` results: beside a maximum, torch-mlir computes its index too."""
    require(len(op.yields) == len(wanted), f"the body must yield {len(wanted)} values")
    lowering = _Lowering(b, op)
    return [lowering.result(i) if needed else None for i, needed in enumerate(wanted)]


def _extents(op: Structured) -> Shape:
    require(len(op.maps) == len(op.operands), "every operand needs an indexing map")
    sizes: dict[str, int] = {}
    axes: list[tuple[Index, int]] = []
    for view, access in zip(op.operands, op.maps, strict=True):
        require(
            len(access) == len(view.shape),
            f"an operand of shape {list(view.shape)} has {len(access)} indices",
        )
        axes += zip(access, view.shape, strict=True)
    for index, size in axes:
        if (name := index.variable) is not None:
            require(sizes.setdefault(name, size) == size, f"sizes {sizes[name]} and {size} clash")
    for index, size in axes:
        require(index.variables <= sizes.keys(), "no operand gives a loop its extent")
        low, high = index.range(sizes)
        require(low >= 0 and high < size, f"an index reaches {high} on an axis of {size}")
    return tuple(sizes.get(loop(d), 1) for d in range(1 + max(map(int, sizes), default=-1)))


class _Lowering:
    def __init__(self, b: NnBuilder, op: Structured) -> None:
        self._b, self._op = b, op
        self._extents = extents = _extents(op)
        self._first_output = len(op.operands) - len(op.yields)
        self._value = Evaluator(b, extents, lambda i: read(b, op.operands[i], op.maps[i], extents))

    def result(self, number: int) -> View:
        b, position, node = self._b, self._first_output + number, self._op.yields[number]
        initial, access = self._op.operands[position], self._op.maps[position]
        axes = {int(x.variable): axis for axis, x in enumerate(access) if x.variable is not None}
        require(
            all(n == 1 or axis in axes.values() for axis, n in enumerate(initial.shape)),
            "each axis of a result must be indexed by a loop of its own",
        )
        loops = Loops(self._extents, list(axes))

        def stored(view: View) -> View:
            return view.renamed(b, [axes.get(d) for d in range(len(view.shape))], initial.shape)

        fold = self._as_fold(node, position) if loops.reduced else None
        if fold is not None:
            function, term = fold
            result = stored(self._reduce(function, term, loops, initial, "numf" in node.name))
            if initial.uniform != identity(function, initial.format):
                result = apply(b, function, result, initial)
        elif all(self._extents[d] == 1 for d in loops.reduced):
            result = stored(self._value(node))
        else:
            result = stored(self._position_of_extremum(node, position, loops))
        require(result.format == initial.format, f"{result.format} is yielded to {initial.format}")
        return result

    def _reads_output(self, node: Node) -> bool:
        return any(x.name == OPERAND and x.number >= self._first_output for x in node.leaves)

    def _as_fold(self, node: Node, position: int) -> tuple[str, Node] | None:
        """The function and the term, if the node is `function(running result, term)`."""
        flags = self._op.operands[position].format == "bool"
        function, *pair = as_extremum(node) or (
            (_FOLDS_OF_FLAGS if flags else FOLDS).get(node.name),
            *node.operands,
        )
        for running, term in (pair, pair[::-1]) if function and len(pair) == 2 else ():
            assert isinstance(running, Node) and isinstance(term, Node)
            if (running.name, running.number) == (OPERAND, position) and not self._reads_output(
                term
            ):
                return str(function), term
        return None

    def _unindexed(self, node: Node) -> tuple[View, Sequence[Index]] | None:
        """A node that depends on one operand alone, on that operand's own axes, and its map."""
        tensors = [x for x in node.leaves if x.name != OPERAND or self._op.maps[x.number]]
        if len(tensors) != 1 or tensors[0].name != OPERAND:
            return None
        number = tensors[0].number
        value = Evaluator(self._b, self._op.operands[number].shape, self._op.operands.__getitem__)
        return value(node), self._op.maps[number]

    def _reduce(self, function: str, term: Node, loops: Loops, start: View, no_nan: bool) -> View:
        b = self._b
        windowed = any(len(index.terms) > 1 for access in self._op.maps for index in access)
        if function == "add" and term.name in ("arith.mulf", "arith.muli"):
            factors, accumulator = self._narrow_factors(term)
            pair = [x for x in map(self._unindexed, factors if windowed else ()) if x is not None]
            for image, filter in (pair, pair[::-1]) if len(pair) == 2 else ():
                if found := reductions.convolution(b, image, filter, loops, accumulator):
                    return found
            x, y = map(self._value, factors)
            if found := reductions.product(b, x, y, loops, accumulator):
                return found

        def known(view: View) -> View:
            neutral = identity(function, view.format)
            return combine(b, lambda x: b.apply("select", b.apply("eq", x, x), x, neutral), view)

        if windowed and (alone := self._unindexed(term)):
            harmless = [identity(function, start.format)]
            harmless += [start.uniform] if function in ("max", "min") else []
            alone = known(alone[0]) if no_nan else alone[0], alone[1]
            if found := reductions.pooling(b, function, alone, loops, harmless):
                return found
        value = self._value(term)
        return self._fold(function, known(value) if no_nan else value, loops)

    def _narrow_factors(self, product: Node) -> tuple[Sequence[Node], str | None]:
        """Factors that are both widened from one format stay narrow, with a wide accumulator."""
        if all(x.name in ("arith.extf", "arith.extsi") for x in product.operands):
            sources = [x.operands[0] for x in product.operands]
            formats = {x.name == OPERAND and self._op.operands[x.number].format for x in sources}
            if len(formats) == 1 and not formats & {False, "bool"}:
                return sources, product.operands[0].detail
        return product.operands, None

    def _fold(self, function: str, view: View, loops: Loops) -> View:
        b = self._b
        if not view.shape:
            view = view.renamed(b, [], self._extents)
        sizes = [self._extents[d] if d in loops.reduced else 1 for d in view.order]
        axes = [axis for axis, size in enumerate(sizes) if size > 1]
        value = b.reduce(function, b.expand(view.value, sizes), axes) if axes else view.value
        return View(value, view.order, view.shape)

    def _position_of_extremum(self, node: Node, position: int, loops: Loops) -> View:
        """`select(term > running maximum, index, running index)`. A NaN counts as the extremum."""
        b, long = self._b, [d for d in loops.reduced if self._extents[d] > 1]
        require(node.name == "arith.select", _NO_FOLD)
        test, label, running = condition(node), *node.operands[1:]
        function = {"gt": "max", "lt": "min"}.get(test.detail[1:])
        require(function and (running.name, running.number) == (OPERAND, position), _NO_FOLD)
        term, best = test.operands
        require(best.name == OPERAND and best.number >= self._first_output, _NO_FOLD)
        fold = self._as_fold(self._op.yields[best.number - self._first_output], best.number)
        require(fold == (function, term) and not self._reads_output(label), _NO_FOLD)
        values, labels = self._value(term), self._value(label)
        require(labels.varying == long and len(long) == 1 and _ascends(labels), _NO_FOLD)

        def candidates(x: Value, top: Value, index: Value) -> Value:
            last = np.array(identity("min", labels.format), numpy_type(labels.format))
            unless_nan = b.apply("select", b.apply("eq", x, x), last, index)
            return b.apply("select", b.apply("eq", x, top), index, unless_nan)

        top = self._fold(str(function), values, loops)
        first = self._fold("min", combine(b, candidates, values, top, labels), loops)
        pair = (top, self._value(best)) if function == "max" else (self._value(best), top)
        return apply(b, "select", apply(b, "le", *pair), self._value(running), first)


def _ascends(view: View) -> bool:
    x = view.value
    return isinstance(x, np.ndarray) and view.format not in FLOATS and all(np.diff(x.ravel()) > 0)
