"""Poses an operator to Shoehorn, for the passes that list candidate tilings and that build them."""

from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace
from math import prod

from xdsl.ir import Attribute, SSAValue

from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.index import Index, flatten
from accc.dialects.looptree.geometry import Axis
from accc.dialects.looptree.operator import MAC, Access, Operator
from accc.runtime.formats import width
from accc.runtime.npu.mapping import Mapping
from accc.scheduling import shoehorn
from accc.scheduling.shoehorn.leaves import Leaf
from accc.targets.npu.chip import Chip, array_dims
from accc.targets.npu.layouts import byte_strides
from accc.targets.npu.tiles import is_weight_in_dram


@dataclass(frozen=True)
class Posed:
    """The problem has these of the operator's operands: those that are not resident."""

    problem: shoehorn.Problem
    inputs: list[int]
    epilogue_operands: list[int]


def is_tileable(operator: Operator) -> bool:
    accesses = (*operator.inputs, *operator.epilogue_operands, operator.output)
    return all(not a.lookups and all(index.is_linear for index in a.indices) for a in accesses)


def is_weight(tensor: SSAValue | None) -> bool:
    return tensor is not None and isinstance(tensor.owner, nn.WeightOp)


def can_overwrite(operator: Operator, tensor: SSAValue) -> bool:
    """Whether each element of a tensor is read only to finish the result's at the same place."""

    def place(access: Access) -> object:
        return flatten(access.indices, access.shape, operator.extents)

    reads = [access for access in operator.epilogue_operands if access.source is tensor]
    return (
        width(format_of(tensor)) == width(format_of(operator.result_type))
        and prod(shape_of(tensor)) == prod(operator.output.shape)
        and not any(access.source is tensor for access in operator.inputs)
        and all(x.fill is None and place(x) == place(operator.output) for x in reads)
    )


def _on_chip(access: Access, type: Attribute, chip: Chip) -> shoehorn.Operand:
    axes = map(Axis.of, access.indices, access.shape)
    return shoehorn.Operand(
        tuple(shoehorn.Axis(axis.terms, axis.low, axis.high) for axis in axes),
        width(format_of(type)),
        chip.number(accel.WEIGHTS) if is_weight(access.source) else 0,
    )


def _in_dram(access: Access, type: Attribute, chip: Chip) -> shoehorn.Operand:
    axes, source = map(Axis.of, access.indices, access.shape), access.source
    pairs = list(zip(axes, byte_strides(type, access.shape), strict=True))
    views = (use.operation for use in (source.uses if source else ()))
    return replace(
        _on_chip(access, type, chip),
        in_flash=bool(chip.hardware.flash and source and is_weight_in_dram(source)),
        strides=tuple(axis.scale * stride for axis, stride in pairs),
        offset=sum(max(axis.offset, 0) * stride for axis, stride in pairs),
        packed=any(isinstance(view, lt.ViewOp) and accel.is_packable(view) for view in views),
    )


def _typed(accesses: Iterable[Access]) -> list[tuple[Access, Attribute]]:
    return [(access, access.source.type) for access in accesses if access.source]


def _multiples(operator: Operator, chip: Chip) -> dict[str, int]:
    if not chip.tiling:
        return operator.extents
    multiples = {}
    if operator.function == MAC:
        spans = array_dims(operator.dims, operator.reductions, operator.inputs[1].dims)
        sizes = zip(spans, (chip.rows, chip.columns), strict=True)
        multiples = {dim: size for dim, size in sizes if dim and size > 1}
    if operator.records:
        within = operator.reductions.keys() - operator.inputs[1].dims | {lt.BYTE}
        multiples |= {dim: n for dim, n in operator.reductions.items() if dim in within}
    if operator.ordered:  # only cuts of the outermost reduction keep the order of the terms
        multiples |= dict(list(operator.reductions.items())[1:])
    return multiples


class Poser:
    """Poses one operator, with any of its tensors on chip."""

    def __init__(self, operator: Operator, chip: Chip) -> None:
        self._operator, self._chip = operator, chip
        own = _typed(operator.inputs), _typed(operator.epilogue_operands)
        self._inputs, self._extras = ([_in_dram(*x, chip) for x in group] for group in own)
        self._factors, self._operands = (tuple(_on_chip(*x, chip) for x in group) for group in own)
        made = operator.output, operator.result_type
        self._results = _in_dram(*made, chip), _on_chip(*made, chip)
        self._multiples = tuple(_multiples(operator, chip).items())
        self._format = format_of(operator.result_type)
        self._mapping = Mapping()
        if operator.function == MAC:
            dims = tuple(operator.dims.items()), tuple(operator.reductions.items())
            sums = width(operator.accumulator), chip.number(accel.ACCUMULATORS)
            leaf = Leaf(*dims, self._factors, *sums, lt.BYTE if operator.records else None)
            self._mapping = chip.mapping(leaf, list(program.names_in(operator.location)))

    def __call__(
        self, resident: AbstractSet[SSAValue], output_resident: bool, overwrites: bool = False
    ) -> Posed:
        """If the output `overwrites` an operand, sums cannot gather in it."""
        operator, chip = self._operator, self._chip
        inputs, extras = (
            [i for i, access in enumerate(group) if access.source not in resident]
            for group in (operator.inputs, operator.epilogue_operands)
        )
        own_memory, result = chip.number(accel.ACCUMULATORS), self._results[output_resident]
        if chip.hardware.rtl and operator.function != MAC:  # the array has that memory's write port
            own_memory = 0
        sums_are_results = operator.function is not None and operator.accumulator == self._format
        in_output = sums_are_results and output_resident and not (overwrites or own_memory)
        accumulates_apart = operator.function is not None and not in_output
        needs_no_copy = in_output or (sums_are_results and not output_resident)
        work = shoehorn.Work(
            self._factors,
            self._operands,
            result,
            sum_width=width(operator.accumulator) if operator.function else 0,
            has_epilogue=not (operator.body.is_identity and needs_no_copy),
            byte_dim=lt.BYTE if operator.records else None,
            mapping=self._mapping,
        )
        problem = shoehorn.Problem(
            tuple(operator.dims.items()),
            tuple(operator.reductions.items()),
            tuple(self._inputs[i] for i in inputs),
            tuple(self._extras[i] for i in extras),
            accumulator_width=work.sum_width if accumulates_apart else 0,
            result_width=0 if sums_are_results or output_resident else result.width,
            store_width=0 if output_resident else result.width,
            multiples=self._multiples,
            accumulator_memory=own_memory,
            double_buffered=bool(chip.double_buffer),
            work=work,
            may_double=chip.double_buffer is not False,
        )
        return Posed(problem, inputs, extras)


def whole_access(tensor: SSAValue | None, shape: Sequence[int]) -> Access:
    """With the dimension `d0` along the first axis, `d1` along the second, and so on."""
    indices = (Index.of(f"d{axis}" if size > 1 else 0) for axis, size in enumerate(shape))
    return Access(tensor, tuple(shape), tuple(indices))


def pose_load(access: Access, band: str, chip: Chip) -> shoehorn.Problem:
    """Loading all of a tensor into one buffer, which is cut along `band` only."""
    assert access.source is not None
    dims = {f"d{axis}": size for axis, size in enumerate(access.shape) if size > 1}
    operand = _in_dram(whole_access(access.source, access.shape), access.source.type, chip)
    return shoehorn.Problem(
        *(tuple(dims.items()), (), (replace(operand, memory=0),), (), 0, 0, 0),
        multiples=tuple((dim, size) for dim, size in dims.items() if dim != band),
        work=shoehorn.Work((), (), operand, 0, False),
        may_double=False,
    )
