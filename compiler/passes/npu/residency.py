"""Which tensors of a nest, or of a fused chain, may lie whole on chip."""

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import combinations
from math import prod

from xdsl.ir import Block, Operation, SSAValue

from accc.dialects import accel
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of, shape_of
from accc.passes.looptree.tiling_problem import is_weight
from accc.targets.npu.chip import Chip

# Of so many tensors of one nest, its result and the largest, any set may stay on chip.
_MAX_RESIDENT = 5


def room_of(tensor: SSAValue, bank: int) -> int:
    return bytes_of(tensor) + -bytes_of(tensor) % bank


def _may_stay(tensor: SSAValue, capacity: int) -> bool:
    """Only a tensor that nests make or read more than once can gain from staying. A single number
    gains next to nothing, and would double the choices."""
    views = sum(isinstance(use.operation, lt.ViewOp) for use in tensor.uses)
    shared = views + isinstance(tensor.owner, lt.NestOp) > 1
    return shared and prod(shape_of(tensor)) > 1 and bytes_of(tensor) <= capacity


def resident_choices(
    chain: Sequence[lt.NestOp], chip: Chip, capacity: int
) -> Iterator[tuple[int, ...]]:
    """Sets of positions in `accel.chain_tensors`. Without tiling, everything must be resident."""
    tensors = accel.chain_tensors(chain)
    allowed = [i for i, x in enumerate(tensors) if not (chip.weight_buffer and is_weight(x))]
    if not chip.tiling:
        yield tuple(allowed)
        return

    useful = [i for i in allowed if _may_stay(tensors[i], capacity)]
    useful.sort(key=lambda i: (tensors[i].owner is not chain[-1], -bytes_of(tensors[i])))
    candidates = sorted(useful[:_MAX_RESIDENT])
    for count in range(len(candidates) + 1):
        yield from combinations(candidates, count)
    if len(chain) == 1:  # a wide sum or concatenation may hold its other operands as well
        yield from (tuple(sorted(useful[:n])) for n in range(_MAX_RESIDENT + 1, len(useful) + 1))


class Bystanders:
    """The tensors that can be on chip, in some order of the ops, while a nest runs."""

    def __init__(self, block: Block, bank: int, capacity: int) -> None:
        ops, self._capacity = list(block.ops), capacity
        self._bit = {op: 1 << i for i, op in enumerate(ops)}
        self._before, self._after = dict.fromkeys(ops, 0), dict.fromkeys(ops, 0)
        nests = [op for op in ops if isinstance(op, lt.NestOp)]
        edges = [
            (x.owner, op) for op in ops for x in accel.tensors_read(op) if x.owner in self._bit
        ]
        for first, second in edges:
            assert isinstance(first, Operation)
            self._before[second] |= self._before[first] | self._bit[first]
        for first, second in reversed(edges):
            assert isinstance(first, Operation)
            self._after[first] |= self._after[second] | self._bit[second]
        users: dict[SSAValue, int] = {}
        for nest in nests:
            for tensor in nest.tensors:
                users[tensor] = users.get(tensor, 0) | self._bit[nest]
        # Each with the nests that can bring it on chip, those that read it, and its room.
        self._tensors: dict[SSAValue, tuple[int, int, int]] = {}
        for x, own in users.items():
            producer = self._bit[x.owner] if isinstance(x.owner, lt.NestOp) else 0
            if _may_stay(x, capacity):
                self._tensors[x] = producer or own, own & ~producer, room_of(x, bank)

    def rooms(self, chain: Sequence[lt.NestOp]) -> dict[SSAValue, int]:
        """Beside a chain; or some of them, which fill the chip several times over."""
        own = sum(self._bit[nest] for nest in chain)
        earlier, later = ~(own | self._after[chain[-1]]), ~(own | self._before[chain[-1]])
        rooms, left = {}, (_MAX_RESIDENT + 1) * self._capacity
        for tensor, (bringers, readers, room) in self._tensors.items():
            if bringers & earlier and readers & later and left > 0:
                rooms[tensor], left = room, left - room
        return rooms


def assured_space(
    space: int, bystanders: Mapping[SSAValue, int], resident: Container[SSAValue]
) -> int:
    """What stays free of `space`, whatever else is on chip. Rounded, so that layers share it."""
    free = space - sum(room for tensor, room in bystanders.items() if tensor not in resident)
    return space if free == space else 1 << free.bit_length() >> 1 if free > 0 else 0
