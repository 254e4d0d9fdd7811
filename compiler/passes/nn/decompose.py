"""nn-decompose"""

from dataclasses import dataclass
from functools import singledispatch

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn import attention, deferred, recurrence
from accc.dialects.nn.builder import NnBuilder, Value
from accc.dialects.nn.expression import Scalar, call
from accc.dialects.nn.narrow import fold_narrow
from accc.dialects.weights import weights_of
from accc.runtime.formats import parse_number, working_format


@dataclass(frozen=True)
class DecomposePass(ModulePass):
    """Expand composites into the other ops, apart from the kinds in `keep`.

    It also folds the large masks that no attention has made a band of, and narrow weights unless
    `keep` has `dequantize`.
    """

    name = "nn-decompose"
    keep: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        deferred.fold_all(program.main_block(op), weights_of(ctx, op))
        fold_narrow(program.main_block(op), weights_of(ctx, op), lambda x: x.kind in self.keep)
        if "attention" not in self.keep:
            attention.expand_all(op, weights_of(ctx, op))
        composites = [x for x in op.walk() if isinstance(x, nn.CompositeOp)]
        for each in composites:
            if each.kind not in self.keep:
                b = NnBuilder(InsertPoint.before(each), weights_of(ctx, op))
                b.location = each.location
                Rewriter.replace_op(each, [], [b.materialise(_expand(each, b))])
        if any(isinstance(each, nn.LstmOp) for each in composites):  # their weights are transposed
            program.erase_unused(program.main_block(op))


@singledispatch
def _expand(op: nn.CompositeOp, b: NnBuilder) -> Value:
    raise NotImplementedError(op.name)


@_expand.register
def _softmax(op: nn.SoftmaxOp, b: NnBuilder) -> Value:
    x, axes, format = op.input, [op.axis.data], format_of(op.input)
    wide = working_format(format)
    largest = b.cast(b.reduce("max", x, axes), wide)
    powers = b.apply("exp", b.apply("sub", b.cast(x, wide), largest))
    return b.cast(b.apply("div", powers, b.reduce("add", powers, axes)), format)


@_expand.register
def _layer_norm(op: nn.LayerNormOp, b: NnBuilder) -> Value:
    """The variance is taken about the mean: the mean of the squares would cancel."""
    x, sizes, wide = op.input, shape_of(op.input), working_format(format_of(op.input))
    axes, epsilon = [len(sizes) - 1], parse_number(op.epsilon.data)
    mean = b.apply("div", b.reduce("add", x, axes, wide), sizes[-1])
    squares = b.compute(lambda x, mean: (x - mean) * (x - mean), x, mean, to=wide)
    spread = b.reduce("add", squares, axes)
    factor = b.compute(lambda total: 1 / call("sqrt", total / sizes[-1] + epsilon), spread)

    def normalised(x: Scalar, mean: Scalar, factor: Scalar, *affine: Scalar) -> Scalar:
        y = (x - mean) * factor
        for function, extra in zip(("mul", "add"), affine, strict=False):
            y = call(function, y, extra)
        return y

    return b.compute(normalised, x, mean, factor, *op.affine)


@_expand.register
def _lstm(op: nn.LstmOp, b: NnBuilder) -> Value:
    w, r, bias = map(b.known, (op.weights, op.recurrence, op.bias))
    inputs = recurrence.project(b, op.input, w, bias)
    cell = recurrence.LstmCell(b, b.materialise(b.transpose(r, (1, 0))))
    state: recurrence.State = (op.hidden, op.cell)
    outputs = []
    for step in range(shape_of(op.input)[0]):
        state = cell(recurrence.step_of(b, inputs, step), state)
        outputs.append(state[0])
    return recurrence.stacked(b, outputs)
