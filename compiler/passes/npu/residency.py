"""Which tensors of a nest, or of a fused chain, may lie whole on chip."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import prod

from xdsl.ir import SSAValue

from accc.dialects import accel
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of, shape_of
from accc.passes.looptree.tiling_problem import is_weight
from accc.targets.npu.chip import Chip

# How many tensors of one nest are considered for staying on chip: its result and the largest.
_MAX_RESIDENT = 5


def room_of(tensor: SSAValue, bank: int) -> int:
    return bytes_of(tensor) + -bytes_of(tensor) % bank


def resident_choices(
    chain: Sequence[lt.NestOp], chip: Chip, capacity: int
) -> Iterator[tuple[int, ...]]:
    """Sets of positions in `accel.chain_tensors`. Without tiling, everything must be resident."""
    tensors = accel.chain_tensors(chain)
    allowed = [i for i, x in enumerate(tensors) if not (chip.weight_buffer and is_weight(x))]
    if not chip.tiling:
        yield tuple(allowed)
        return

    def pays(tensor: SSAValue) -> bool:
        """Only a tensor that nests make or read more than once can gain from staying. A
        single number gains next to nothing, and would double the choices."""
        views = sum(isinstance(use.operation, lt.ViewOp) for use in tensor.uses)
        shared = views + isinstance(tensor.owner, lt.NestOp) > 1
        return shared and prod(shape_of(tensor)) > 1 and bytes_of(tensor) <= capacity

    useful = [i for i in allowed if pays(tensors[i])]
    useful.sort(key=lambda i: (tensors[i].owner is not chain[-1], -bytes_of(tensors[i])))
    candidates = sorted(useful[:_MAX_RESIDENT])
    for count in range(len(candidates) + 1):
        yield from combinations(candidates, count)
