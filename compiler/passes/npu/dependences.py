"""accel-add-dependences"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import WordAttr, WordsAttr, bytes_of
from accc.dialects.looptree.geometry import buffer_bytes
from accc.runtime.npu.hardware import CORE_UNITS, LOAD, MOVERS, STORE, UNITS
from accc.targets.npu.bands import band_bytes, band_loop, lockstep_depth
from accc.targets.npu.tiles import core_loop, own_cores

# An op that conflicts with none of so many layers before it waits for the one before those.
_HORIZON = 8


@dataclass(frozen=True)
class AddDependencesPass(ModulePass):
    """Name each op that issues commands, and make it wait for those of other units that touch the
    same memory, where one of the two writes. A band gets the shift that keeps its rows.

    Nothing else is ordered, so a layer's loads start as soon as their buffers are free, while the
    layer before still computes. A function that has dependences already is left as it is.
    """

    name = "accel-add-dependences"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        if any(isinstance(x, accel.CommandOp) and x.label for x in block.walk()):
            return
        numbers, history = count(1), list[list[_Command]]()
        every = [x for x in block.walk() if isinstance(x, accel.CommandOp)]
        units = [
            unit for unit in UNITS + MOVERS if unit in UNITS or any(x.unit == unit for x in every)
        ]
        split = {x.unit for x in every if core_loop(x) or own_cores(x)}.intersection(CORE_UNITS)
        for each in block.ops:
            if any(map(accel.is_band, each.results)):
                continue
            members = accel.chain_of(each) if isinstance(each, lt.NestOp) else [each]
            for member in members[1:]:
                _add_shift(member)
            ops = [x for member in members for x in member.walk() if isinstance(x, accel.CommandOp)]
            for x in ops:
                kind = x.instruction.data if isinstance(x, accel.InvokeOp) else x.unit
                x.label = WordAttr(
                    f"{'shift' if isinstance(x, accel.ShiftOp) else kind}{next(numbers)}"
                )
            if commands := [_Command(x, x.unit, tuple(_accesses(x)), core_loop(x)) for x in ops]:
                _order(commands, history, units, split)
                history.append(commands)


@dataclass(frozen=True)
class _Access:
    """Bytes of a memory on chip. In DRAM, where nothing has an address yet, `memory` is a value."""

    memory: str | SSAValue
    low: int
    high: int
    writes: bool
    buffer: accel.BufferOp | None = None
    cores: frozenset[int] | None = None  # whose copies of a level, if not all

    def conflicts(self, other: "_Access") -> bool:
        if self.cores and other.cores and self.cores.isdisjoint(other.cores):
            return False
        overlap = self.memory == other.memory and self.low < other.high and other.low < self.high
        return overlap and (self.writes or other.writes)


@dataclass(frozen=True)
class _Command:
    op: accel.CommandOp
    unit: str
    accesses: tuple[_Access, ...]
    cores: lt.ForOp | None

    def follows_in_order(self, other: "_Command") -> bool:
        """Whether one unit runs the commands of both that can conflict."""
        if self.unit != other.unit or self.unit not in CORE_UNITS:
            return self.unit == other.unit
        return self.cores is other.cores and own_cores(self.op) == own_cores(other.op)

    def conflicts(self, other: "_Command") -> list[tuple[_Access, _Access]]:
        return [(a, b) for a in self.accesses for b in other.accesses if a.conflicts(b)]


def _add_shift(nest: Operation) -> None:
    assert isinstance(nest, lt.NestOp)
    body = band_loop(nest).body.block
    for view in (x for x in nest.views if accel.is_band(x.source) and not lockstep_depth(nest)):
        if not isinstance(body.last_op, accel.ShiftOp):
            body.add_op(accel.ShiftOp.make(rows=view.result))


def _accesses(op: accel.CommandOp) -> Iterator[_Access]:
    if isinstance(op, accel.MoveOp):
        yield from (_of_tensor(op.source, False), _of_tensor(op.result, True))
        return
    for i, tile in enumerate(op.operands):
        owner, writes = lt.tile_op(tile), i == len(op.operands) - 1
        if isinstance(owner, lt.WindowOp):
            yield _of_tensor(owner.tensor, writes)
        elif not isinstance(owner, accel.BufferOp):
            yield _Access(owner.result, 0, 1, writes)
        elif owner.offset is None:
            where = program.describe(op)
            raise PassFailedException(
                f"in {where}: a buffer has no address; run accel-place-buffers"
            )
        else:
            size, cores = buffer_bytes(owner), own_cores(owner)
            copies = frozenset(cores) if cores and owner.level not in accel.LEVELS else None
            for at in filter(None, (owner.offset, owner.twin)):
                yield _Access(owner.level, at.data, at.data + size, writes, owner, copies)


def _of_tensor(tensor: SSAValue, writes: bool) -> _Access:
    address, size = accel.resident_address(tensor), bytes_of(tensor)
    if encoding := accel.band_of(tensor):
        address, size = encoding.address or 0, band_bytes(tensor)
    if address is not None:
        return _Access(accel.SCRATCHPAD, address, address + size, writes)
    home, start = accel.home_of(tensor)
    return _Access(home, start, start + size, writes)


def _order(
    commands: Sequence[_Command],
    history: Sequence[Sequence[_Command]],
    units: Sequence[str],
    split: Container[str],
) -> None:
    """Give their dependences to the ops of a layer, or of fused layers. The work of some `units`
    is `split` among cores, so that it is not in order by itself."""
    waited: dict[accel.CommandOp, list[accel.CommandOp]] = {}
    for i, command in enumerate(commands):
        op = command.op
        others = [unit for unit in units if unit != command.unit or unit in split]
        waited[op] = list(_in_earlier_layers(command, history, others))
        # What an op of the same unit has waited for on the way here is over.
        ahead = (x.op for x in commands[:i] if command.follows_in_order(x) and _dominates(x.op, op))
        over = {x for earlier in ahead for x in waited[earlier]}
        after, lagging = [x for x in waited[op] if x not in over], []
        for j, other in enumerate(commands):
            conflicts = [] if command.follows_in_order(other) else command.conflicts(other)
            if j < i or not _in_one_nest(op, other.op):
                after += [other.op] * bool(conflicts)
            elif conflicts and (loops := _common_loops(op, other.op)):
                if not all(_alternates(a, b, loops) for a, b in conflicts):
                    after.append(other.op)
                elif any(own.writes for own, _ in conflicts):  # a reader follows such a writer
                    lagging.append(other.op)
        op.after, op.lagging = _labels(after), _labels(lagging)


def _labels(ops: Sequence[accel.CommandOp]) -> WordsAttr | None:
    return WordsAttr(tuple(op.label.data for op in ops if op.label)) if ops else None


def _in_one_nest(a: Operation, b: Operation) -> bool:
    return isinstance(a, lt.NestedOp) and isinstance(b, lt.NestedOp) and a.nest is b.nest


def _common_loops(a: Operation, b: Operation) -> list[lt.ForOp]:
    assert isinstance(a, lt.NestedOp)
    return [loop for loop in a.loops if loop.is_ancestor(b)]


def _alternates(a: _Access, b: _Access, loops: Sequence[lt.ForOp]) -> bool:
    """Whether both use a double buffer that changes copies in each iteration of these loops."""
    buffer = a.buffer
    if buffer is None or buffer is not b.buffer or buffer.twin is None or buffer.offset is None:
        return False
    apart = abs(buffer.twin.data - buffer.offset.data) >= a.high - a.low
    return apart and len(buffer.loops) == len(loops)


def _dominates(earlier: Operation, later: Operation) -> bool:
    return earlier.parent is not None and earlier.parent.is_ancestor(later)


def _in_earlier_layers(
    command: _Command, history: Sequence[Sequence[_Command]], units: Sequence[str]
) -> Iterator[accel.CommandOp]:
    """For each of some units, the conflicting ops of the last layer that has any."""
    for unit in units:
        for age, layer in enumerate(reversed(history)):
            own = [x for x in layer if x.unit == unit]
            # The room of a tensor in DRAM goes to later ones once it has been read.
            if age < _HORIZON and (command.unit, unit) != (STORE, LOAD):
                own = [x for x in own if command.conflicts(x)]
            if own:
                yield from (x.op for x in own)
                break
