"""What a nest may name on a back end: its memory levels, its units and its kinds of loop."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.runtime.errors import suggestion


@dataclass(frozen=True)
class Level:
    """A memory level. Its buffers may have `banks`, or be `circular` or `double`."""

    name: str
    banks: bool = False
    circular: bool = False
    double: bool = False


@dataclass(frozen=True)
class Resources:
    """With `masks`, the back end has code for `looptree.mask` and for loops that skip tiles.

    With `records`, its contractions can widen narrow weights. With `cores`, a nest can name those
    that it runs on.
    """

    levels: Sequence[Level]
    loop_kinds: Collection[str]
    units: Collection[str] = ()
    masks: bool = False
    records: bool = False
    cores: bool = False

    def check(self, module: ModuleOp) -> None:
        for op in module.walk():
            for problem in self._problems(op):
                raise PassFailedException(f"in {program.describe(op)}: {problem}")

    def _problems(self, op: Operation) -> Iterator[str]:
        if isinstance(op, lt.BufferOp):
            levels, name = {x.name: x for x in self.levels}, op.level.data
            if name not in levels:
                yield f"the target has no memory level {name!r}; {suggestion(name, levels)}"
            if op.banks and not levels[name].banks:
                yield f"a buffer in {name} has no banks on this target"
            if op.circular and not levels[name].circular:
                yield f"a buffer in {name} cannot be circular on this target"
            if op.double and not levels[name].double:
                yield f"a buffer in {name} cannot be double on this target"
        elif isinstance(op, lt.ForOp) and (kind := op.kind_name) not in self.loop_kinds:
            yield f"the target has no {kind} loops; {suggestion(kind, self.loop_kinds)}"
        elif isinstance(op, lt.ForOp | lt.MaskOp) and op.conditions and not self.masks:
            yield "the target has no masks, and no loops that skip tiles"
        elif isinstance(op, lt.ContractOp) and op.widens and not self.records:
            yield "the target does not widen records"
        elif isinstance(op, lt.NestOp) and op.cores and not self.cores:
            yield "the target does not place nests on cores; remove `cores`"
        elif isinstance(op, lt.AttendOp):
            yield "looptree.attend stands only in an untiled nest"
        elif isinstance(op, lt.ContractOp) and op.unit and (unit := op.unit.data) not in self.units:
            advice = suggestion(unit, self.units) if self.units else "remove `on`"
            yield f"the target has no unit {unit!r}; {advice}"
