"""convert-nn-to-looptree"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.index import Index, flatten, unflatten
from accc.dialects.looptree.concatenation import padding, sum_of_parts
from accc.dialects.looptree.narrow import is_narrow
from accc.dialects.looptree.operator import ATTEND, MAC, Access, Operator, Softmax, build_untiled
from accc.runtime.formats import identity, parse_number
from accc.runtime.scalar import Body, BodyBuilder, Step


@dataclass(frozen=True)
class NnToLooptreePass(ModulePass):
    """Turn each `nn` op that is not the host's into an untiled nest.

    Views absorb reshapes, the slices that scalar bodies read, and the padding of a convolution.
    """

    name = "convert-nn-to-looptree"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        for each in reversed(list(block.ops)):  # so that a nest's sources are still `nn` ops
            kept = isinstance(each, nn.ReshapeOp | nn.DequantizeOp)
            kept |= program.HOST in each.attributes
            if isinstance(each, nn.TensorOp) and not each.result.uses:
                block.erase_op(each)
            elif isinstance(each, nn.TensorOp) and not kept:
                operator = _through_slices(_operator(each).without_unit_dims())
                Rewriter.replace_op(each, build_untiled(operator))
        program.erase_unused(block)


def _through_slices(operator: Operator) -> Operator:
    """The operator, with its body's operands read straight from the tensors they are cut from."""
    epilogue_operands, names = [], []
    for access in operator.epilogue_operands:
        while access.fill is None and not access.lookups and access.source is not None:
            cut, indices = access.source.owner, list(access.indices)
            if not isinstance(cut, nn.SliceOp) or program.HOST in cut.attributes:
                break
            if access.shape != shape_of(cut.result):
                position = flatten(indices, access.shape, operator.extents)
                indices = unflatten(position, shape_of(cut.result), operator.extents)
            if not all(index.is_linear for index in indices):
                break
            ranges = zip(indices, cut.starts.data, cut.steps.data, strict=True)
            access = _read(cut.input, [index * step + at for index, at, step in ranges])
            names += program.node_names(cut)
        epilogue_operands.append(access)
    location = program.location([*program.names_in(operator.location), *names])
    return replace(
        operator,
        epilogue_operands=tuple(epilogue_operands),
        location=location if names else operator.location,
    )


def _read(
    x: SSAValue,
    indices: Sequence[Index | str],
    fill: str | None = None,
    shape: Sequence[int] | None = None,
    lookups: Mapping[str, Access] | None = None,
) -> Access:
    shape = shape_of(x) if shape is None else shape
    while isinstance(x.owner, nn.ReshapeOp):
        x = x.owner.input
    return Access(
        x, tuple(shape), tuple(map(Index.of, indices)), fill, tuple((lookups or {}).items())
    )


def _broadcast(x: SSAValue, dims: Sequence[str], shape: Sequence[int] | None = None) -> Access:
    shape = shape_of(x) if shape is None else shape
    indices = [Index.of(dim if size > 1 else 0) for dim, size in zip(dims, shape, strict=True)]
    return _read(x, indices, shape=shape)


def _result_dims(op: nn.TensorOp) -> dict[str, int]:
    return {f"d{axis}": size for axis, size in enumerate(shape_of(op.result))}


def _nest(
    op: nn.TensorOp,
    dims: Mapping[str, int],
    epilogue_operands: Sequence[Access],
    body: Body | None = None,
    function: str | None = None,
    reductions: Mapping[str, int] | None = None,
    inputs: Sequence[Access] = (),
) -> Operator:
    notes = {program.KIND: op.kind, **({program.MACS: op.macs} if op.macs else {})}
    return Operator(
        dims,
        reductions or {},
        function,
        tuple(inputs),
        tuple(epilogue_operands),
        op.full_epilogue
        if isinstance(op, nn.AccumulatingOp)
        else body or Body((epilogue_operands[0].format,)),
        Access(None, tuple(dims.values()), tuple(map(Index.of, dims))),
        op.result.type,
        op.location,
        {**op.attributes, **{key: program.to_attribute(note) for key, note in notes.items()}},
    )


def _spatial(
    op: nn.ConvOp | nn.PoolOp, window: Sequence[int]
) -> tuple[dict[str, int], dict[str, int], list[Index]]:
    """The dimensions of the positions and of the window, and the input's indices."""
    rank = len(window)
    places = list("pq"[:rank]) if rank <= 2 else [f"p{axis}" for axis in range(rank)]
    taps = list("rs"[:rank]) if rank <= 2 else [f"r{axis}" for axis in range(rank)]
    indices = [
        Index.of(places[i]) * op.strides.data[i]
        + Index.of(taps[i]) * op.dilations.data[i]
        - op.pads.data[i]
        for i in range(rank)
    ]
    positions = dict(zip(places, shape_of(op.result)[2:], strict=True))
    return positions, dict(zip(taps, window, strict=True)), indices


def _fill(op: nn.ConvOp | nn.PoolOp, function: str) -> str | None:
    format = format_of(op.input)
    return Step.constant(identity(function, format), format).literal if any(op.pads.data) else None


@singledispatch
def _operator(op: nn.TensorOp) -> Operator:
    raise PassFailedException(f"in {program.describe(op)}: run nn-decompose to expand {op.name}")


@_operator.register
def _conv(op: nn.ConvOp) -> Operator:
    k, c, *window = shape_of(op.filter)
    positions, taps, indices = _spatial(op, window)
    source, fill, pad = op.input, _fill(op, "add"), op.input.owner
    # A quantised convolution is padded with its input's zero point.
    if (
        fill is None
        and isinstance(pad, nn.PadOp)
        and program.HOST not in pad.attributes
        and shape_of(pad.input)[:2] == shape_of(source)[:2]
    ):
        source, fill = pad.input, pad.fill.data
        indices = [i - before for i, before in zip(indices, pad.pads.data[2:], strict=False)]
    n, _, *sizes = shape_of(source)
    groups = op.groups.data
    # With groups, every channel axis is seen as two: the group, and the channel within it.
    g = {"g": groups} if groups > 1 else {}
    dims = {"n": n, **g, "k": k // groups, **positions}
    x = _read(source, ["n", *g, "c", *indices], fill, [n, *g.values(), c, *sizes])
    w = _read(op.filter, [*g, "k", "c", *taps], shape=[*g.values(), k // groups, c, *window])
    epilogue_operands = []
    for extra in op.epilogue_operands:
        batch, channels, *rest = shape_of(extra)
        split = [*g.values(), k // groups] if channels > 1 else [1] * (len(g) + 1)
        epilogue_operands.append(_broadcast(extra, list(dims), [batch, *split, *rest]))
    return _nest(op, dims, epilogue_operands, None, MAC, {"c": c, **taps}, [x, w])


@_operator.register
def _matmul(op: nn.MatmulOp) -> Operator:
    *batch, m, n = shape_of(op.result)
    outer = {f"b{axis}": size for axis, size in enumerate(batch)}
    dims = {**outer, "m": m, "n": n}
    inputs = [_broadcast(op.left, [*outer, "m", "k"]), _broadcast(op.right, [*outer, "k", "n"])]
    inputs.sort(key=is_narrow)  # kernels widen their second input
    epilogue_operands = [_broadcast(extra, list(dims)) for extra in op.epilogue_operands]
    return _nest(op, dims, epilogue_operands, None, MAC, {"k": shape_of(op.left)[-1]}, inputs)


@_operator.register
def _attention(op: nn.AttentionOp) -> Operator:
    """The heads are seen as two axes: the key head `g`, and the query head `h` that shares it."""
    batch, heads, rows, columns = op.scores_shape
    groups, width = shape_of(op.keys)[1::2]
    dims = {"b": batch, "g": groups, "h": heads // groups, "i": rows, "e": shape_of(op.values)[3]}

    def by_head(x: SSAValue, *last: str) -> Access:
        first, count, *rest = shape_of(x)
        split = [min(count, groups), max(count // groups, 1)]
        return _broadcast(x, [*"bgh", *last], [first, *split, *rest])

    inputs = [by_head(op.queries, *"id"), by_head(op.keys, *"jd"), by_head(op.values, *"je")]
    inputs += [by_head(x, *"ij") for x in op.score_operands]
    body = op.full_scores
    builder, score = BodyBuilder(body.arguments), 0
    if (scale := parse_number(op.scale.data)) != 1:
        score = builder.apply("mul", score, builder.add(Step.constant(scale, body.result)))
    scores = builder.finish(builder.inline(body, [score, *range(1, len(body.arguments))]))
    lo, hi = op.band.data if op.band else (-rows, columns)
    ahead = Index.of("j") - Index.of("i")
    conditions = [ahead - lo] * (lo > 1 - rows) + [ahead * -1 + hi] * (hi < columns - 1)
    rounding = Body((body.result,)).cast_to(format_of(op.result))
    operator = _nest(op, dims, [], rounding, ATTEND, {"j": columns, "d": width}, inputs)
    return replace(operator, softmax=Softmax(scores, tuple(conditions), op.empty.data))


@_operator.register
def _pool(op: nn.PoolOp) -> Operator:
    positions, taps, indices = _spatial(op, op.window.data)
    dims = dict(zip("nc", shape_of(op.input), strict=False)) | positions
    x = _read(op.input, ["n", "c", *indices], _fill(op, op.function.data))
    epilogue_operands = [_broadcast(extra, list(dims)) for extra in op.epilogue_operands]
    return _nest(op, dims, epilogue_operands, None, op.function.data, taps, [x])


@_operator.register
def _reduce(op: nn.ReduceOp) -> Operator:
    dims, sizes = _result_dims(op), shape_of(op.input)
    x = _read(op.input, [f"r{i}" if i in op.axes.data else dim for i, dim in enumerate(dims)])
    epilogue_operands = [_broadcast(extra, list(dims)) for extra in op.epilogue_operands]
    reductions = {f"r{axis}": sizes[axis] for axis in op.axes.data}
    return _nest(op, dims, epilogue_operands, None, op.function.data, reductions, [x])


@_operator.register
def _elementwise(op: nn.ElementwiseOp) -> Operator:
    dims = _result_dims(op)
    return _nest(op, dims, [_broadcast(x, list(dims)) for x in op.inputs], op.full_body)


@_operator.register
def _transpose(op: nn.TransposeOp) -> Operator:
    order = op.permutation.data
    indices = [f"d{order.index(axis)}" for axis in range(len(order))]
    return _nest(op, _result_dims(op), [_read(op.input, indices)])


@_operator.register
def _slice(op: nn.SliceOp) -> Operator:
    dims = _result_dims(op)
    ranges = zip(dims, op.starts.data, op.steps.data, strict=True)
    return _nest(op, dims, [_read(op.input, [Index.of(d) * step + at for d, at, step in ranges])])


@_operator.register
def _pad(op: nn.PadOp) -> Operator:
    dims = _result_dims(op)
    indices = [Index.of(dim) - pad for dim, pad in zip(dims, op.pads.data, strict=False)]
    return _nest(op, dims, [_read(op.input, indices, op.fill.data)])


@_operator.register
def _concat(op: nn.ConcatOp) -> Operator:
    """The sum of the parts, each padded to the whole."""
    dims, format, axis = _result_dims(op), format_of(op.result), op.axis.data
    parts, offset = [], 0
    for x in op.inputs:
        indices = [Index.of(dim) - (offset if i == axis else 0) for i, dim in enumerate(dims)]
        parts.append(_read(x, indices, padding(format)))
        offset += shape_of(x)[axis]
    return _nest(op, dims, parts, sum_of_parts(format, len(parts)))


@_operator.register
def _gather(op: nn.GatherOp) -> Operator:
    names, axis, rank = list(_result_dims(op)), op.axis.data, len(shape_of(op.indices))
    lookup = _read(op.indices, names[axis : axis + rank])
    indices = [*names[:axis], "entry", *names[axis + rank :]]
    constant = isinstance(op.indices.owner, nn.WeightOp)  # those have been checked already
    fill = Step.constant(0, format_of(op.input)).literal if constant else None
    return _nest(op, _result_dims(op), [_read(op.input, indices, fill, lookups={"entry": lookup})])
