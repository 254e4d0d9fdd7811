"""Poses an operator to Shoehorn. Both the pass that offers tilings and the one that builds do."""

from collections.abc import Set as AbstractSet
from dataclasses import dataclass

from xdsl.ir import SSAValue

from accc.dialects.attributes import format_of
from accc.dialects.looptree.geometry import Axis
from accc.dialects.looptree.operator import Access, Operator
from accc.runtime.formats import width
from accc.scheduling import shoehorn


@dataclass(frozen=True)
class Posed:
    """`inputs` and `extras` say which of the operator's are the problem's: those not resident."""

    problem: shoehorn.Problem
    inputs: list[int]
    extras: list[int]


def is_tileable(operator: Operator) -> bool:
    accesses = (*operator.inputs, *operator.extras, operator.output)
    return all(not a.lookups and all(index.is_linear for index in a.indices) for a in accesses)


def _operand(access: Access) -> shoehorn.Operand:
    axes = map(Axis.of, access.indices, access.shape)
    return shoehorn.Operand(
        tuple(shoehorn.Axis(axis.terms, axis.low, axis.high) for axis in axes), width(access.format)
    )


def pose(operator: Operator, resident: AbstractSet[SSAValue], output_resident: bool) -> Posed:
    inputs = [i for i, access in enumerate(operator.inputs) if access.source not in resident]
    extras = [i for i, access in enumerate(operator.extras) if access.source not in resident]
    result = format_of(operator.result_type)
    in_place = operator.function is not None and operator.accumulator == result
    accumulates_apart = operator.function is not None and not (in_place and output_resident)
    problem = shoehorn.Problem(
        tuple(operator.dims.items()),
        tuple(operator.reductions.items()),
        tuple(_operand(operator.inputs[i]) for i in inputs),
        tuple(_operand(operator.extras[i]) for i in extras),
        accumulator_width=width(operator.accumulator) if accumulates_apart else 0,
        result_width=0 if in_place or output_resident else width(result),
        store_width=0 if output_resident else width(result),
    )
    return Posed(problem, inputs, extras)
