"""Attention on a scratchpad: how it is posed to Shoehorn, and the nest of a tiling."""

from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from contextlib import ExitStack
from dataclasses import replace

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.looptree.attention import OnlineSoftmax, skipping, starts_product
from accc.dialects.looptree.operator import NestBuilder, Operator
from accc.passes.looptree.tiling_problem import Poser, is_weight
from accc.runtime.formats import width
from accc.scheduling.objective import Cost
from accc.scheduling.shoehorn import Work
from accc.scheduling.shoehorn.attention import Attention, AttentionTiling, Instruction, Tile
from accc.targets.npu.chip import Chip

_KEYS_AND_VALUES = 1, 2


def _heads(operator: Operator) -> tuple[list[str], list[str]]:
    """The dimensions of the heads that keys or values use, and the others."""
    used = operator.inputs[1].dims | operator.inputs[2].dims
    heads = [dim for dim in operator.dims if dim not in "ie"]
    return [x for x in heads if x in used], [x for x in heads if x not in used]


def build_attention(
    operator: Operator,
    resident: AbstractSet[SSAValue | None],
    chip: Chip,
    tiling: AttentionTiling,
) -> lt.NestOp:
    """`resident` has the operands that lie on chip, and None if the result does."""
    b, (shared, others) = NestBuilder(operator), _heads(operator)
    tiles, waiting = (
        list(b.inputs),
        {i: x for i, x in enumerate(operator.inputs) if x.source not in resident},
    )

    def stage(which: list[int], double: bool) -> None:
        for i in which:
            own_memory = chip.weight_buffer and is_weight(waiting[i].source)
            buffer = b.buffer_like(tiles[i], accel.WEIGHTS if own_memory else accel.SCRATCHPAD)
            assert isinstance(buffer.owner, lt.BufferOp)
            buffer.owner.double = UnitAttr() if double else None
            tiles[i] = b.copy(tiles[i], buffer)
            del waiting[i]

    with ExitStack() as scopes:
        for dim in shared:
            scopes.enter_context(b.loop(dim, 1))
        stage([i for i in waiting if tiling.holds and i in _KEYS_AND_VALUES], False)
        for dim in others:
            scopes.enter_context(b.loop(dim, 1))
        scopes.enter_context(b.loop("i", tiling.queries))
        stage([i for i, x in waiting.items() if "j" not in x.dims], tiling.double)
        softmax = OnlineSoftmax(b, accel.SCRATCHPAD)
        with b.loop("j", tiling.keys, conditions=skipping(operator)):
            stage(list(waiting), tiling.double)
            softmax.add(softmax.weights(tiles[0], tiles[1], tiles[3:]), tiles[2])
        result = b.output if None in resident else b.buffer_like(b.output, accel.SCRATCHPAD)
        softmax.finish([], result)
        if result is not b.output:
            b.copy(result, b.output)
    return b.nest


def _tile(tile: SSAValue) -> Tile:
    return lt.tile_op(tile).used_dims, width(format_of(tile))


def _instructions(op: Operation) -> Iterator[Instruction]:
    if isinstance(op, lt.LeafOp | lt.CopyOp) and not starts_product(op):
        kind = {lt.ContractOp.name: "product", lt.MaskOp.name: "mask"}.get(op.name, "vector")
        by_keys = op.loops[-1].dim.data == "j"
        yield Instruction(kind, tuple(map(_tile, op.operands)), by_keys)


def pose_attention(
    operator: Operator, resident: AbstractSet[SSAValue | None], chip: Chip
) -> Attention:
    """Its arithmetic is read off the nest that has everything on chip."""
    assert operator.softmax is not None
    conditions = [(x.coefficient("i"), x.coefficient("j"), x.constant) for x in skipping(operator)]
    plain = all(len(index.terms) < 2 for x in operator.inputs for index in x.indices)
    if (
        operator.epilogue_operands
        or not plain
        or any(x.fill is not None for x in operator.inputs)
        or any(not x.is_linear or x.variables - {"i", "j"} for x in operator.softmax.conditions)
    ):
        where = next(iter(program.names_in(operator.location)), "attention")
        raise PassFailedException(
            f"in {where!r}: attention on a scratchpad has plain views, no epilogue operands, and "
            "conditions that are linear in i and j"
        )
    everything = {None, *(x.source for x in operator.inputs)}
    posed = Poser(operator, chip)({x for x in resident if x}, None in resident)
    nest = build_attention(operator, everything, chip, AttentionTiling(1, 1, False, False, Cost()))
    assert posed.problem.work is not None
    work = Work((), (), posed.problem.work.result, 0, False)
    shared, others = _heads(operator)
    buffers = tuple(_tile(op.result) for op in nest.walk() if isinstance(op, lt.BufferOp))
    instructions = tuple(x for op in nest.walk() for x in _instructions(op))
    nest.erase()  # or its views would count as uses
    return Attention(
        replace(posed.problem, work=work),
        tuple(number for number, i in enumerate(posed.inputs) if i in _KEYS_AND_VALUES),
        (*shared, *others),
        len(shared),
        tuple(conditions),
        buffers,
        instructions,
    )
