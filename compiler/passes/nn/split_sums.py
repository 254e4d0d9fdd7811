"""nn-split-sums"""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder, Value, shape
from accc.dialects.weights import weights_of
from accc.runtime.integers import ceil_div

_BLOCK = 512
# A product's terms have both signs more often than not, so its errors grow more slowly.
_LONGEST_PRODUCT = 32768


@dataclass(frozen=True)
class SplitSumsPass(ModulePass):
    """Sum more than `longest` floats in blocks, and then sum the blocks' results.

    One float32 accumulator loses its terms' last bits as it grows, and all of them after 2^24.
    A reduction whose length is a multiple of `unless_multiple` is left to a later pass.
    """

    name = "nn-split-sums"
    longest: int = 4096
    unless_multiple: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.longest < _BLOCK:
            raise PassFailedException(f"longest must be {_BLOCK} or more, not {self.longest}")
        block = program.main_block(op)
        for each in list(block.ops):
            if not isinstance(each, nn.AccumulatingOp) or each.epilogue is not None:
                continue
            function = each.plain_attributes.get("function", "add")
            if function != "add" or format_of(each.accumulator) != "float32":
                continue
            b = NnBuilder(InsertPoint.before(each), weights_of(ctx, op))
            b.location = each.location
            if (total := self._split(b, each)) is not None:
                total = b.cast(b.reshape(total, shape_of(each.result)), format_of(each.result))
                Rewriter.replace_op(each, [], [b.materialise(total)])
        program.erase_unused(block)

    def _split(self, b: NnBuilder, op: nn.AccumulatingOp) -> Value | None:
        x: Value = op.operands[0]
        sizes = shape(x)
        if isinstance(op, nn.ReduceOp) and prod(sizes[i] for i in op.axes.data) > self.longest:
            if (
                self.unless_multiple
                and prod(sizes[i] for i in op.axes.data) % self.unless_multiple == 0
            ):
                return None
            for axis in sorted(op.axes.data, reverse=True):
                x = self._along(b, x, axis)
            return x
        if isinstance(op, nn.PoolOp) and prod(op.window.data) > self.longest:
            return _axis_by_axis(b, op)
        if isinstance(op, nn.MatmulOp) and sizes[-1] > max(self.longest, _LONGEST_PRODUCT):
            parts = _partial_products(b, b.known(op.left), b.known(op.right), self.longest)
            return self._along(b, parts, len(sizes) - 2)
        return None

    def _along(self, b: NnBuilder, x: Value, axis: int) -> Value:
        sizes = shape(x)
        outer, length, inner = prod(sizes[:axis]), sizes[axis], prod(sizes[axis + 1 :])
        while length > self.longest:
            block = next((n for n in range(_BLOCK, _BLOCK // 4, -1) if length % n == 0), None)
            if block:
                x = b.reduce(
                    "add", b.reshape(x, (outer, length // block, block, inner)), [2], "float32"
                )
            else:  # a pool's padding fills the last block
                rows, step = b.reshape(x, (outer, 1, length, inner)), (_BLOCK, 1)
                x = b.pool("add", rows, step, step, (1, 1), (0, 0, -length % _BLOCK, 0), "float32")
            length = prod(shape(x)) // (outer * inner)
        whole = b.reshape(x, (*sizes[:axis], length, *sizes[axis + 1 :]))
        return b.reduce("add", whole, [axis] * (length > 1), "float32")


def _axis_by_axis(b: NnBuilder, op: nn.PoolOp) -> Value:
    x: Value = op.input
    rank = len(op.window.data)
    for axis in reversed(range(rank)):
        window, strides, dilations = (
            [n if i == axis else 1 for i, n in enumerate(numbers.data)]
            for numbers in (op.window, op.strides, op.dilations)
        )
        pads = [n if i % rank == axis else 0 for i, n in enumerate(op.pads.data)]
        x = b.pool("add", x, window, strides, dilations, pads, "float32")
    return x


def _partial_products(b: NnBuilder, left: Value, right: Value, length: int) -> Value:
    """[*batch, blocks, m, n], for blocks of `length` terms."""
    (*ours, m, k), (*theirs, _, n), rank = shape(left), shape(right), len(shape(left))
    blocks, spare = ceil_div(k, length), -k % length
    left = b.pad(left, [0] * (2 * rank - 1) + [spare], 0)
    right = b.pad(right, [0] * (2 * rank - 2) + [spare, 0], 0)
    left = b.reshape(left, (*ours, m, blocks, length))
    left = b.transpose(left, (*range(rank - 2), rank - 1, rank - 2, rank))
    return b.matmul(left, b.reshape(right, (*theirs, blocks, length, n)), "float32")
