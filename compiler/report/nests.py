"""A nest in a few readable lines: its IR without types, and a scalar body as its functions."""

from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue

from accc.dialects import accel, nn
from accc.dialects import looptree as lt
from accc.dialects.attributes import Compact, format_of
from accc.dialects.nn.scalar import ScalarOp, YieldOp
from accc.dialects.syntax import ClauseOp


def outline(nest: lt.NestOp) -> str:
    return "\n".join(_Outline().lines(nest))


_WEIGHTS = nn.WeightOp | nn.DequantizeOp


class _Outline:
    def __init__(self) -> None:
        self._names: dict[SSAValue, str] = {}

    def _name(self, value: SSAValue) -> str:
        if value not in self._names:
            stem, taken = value.name_hint or "t", set(self._names.values())
            numbered = (f"{stem}{i or ''}" for i in range(len(taken) + 1))
            self._names[value] = next(name for name in numbered if name not in taken)
        return self._names[value]

    def _clauses(self, op: Operation) -> Iterator[str]:
        for clause in op.SYNTAX.split("|") if isinstance(op, ClauseOp) and op.SYNTAX else ():
            keyword, _, field = map(str.strip, clause.partition("$"))
            value = getattr(op, field)
            if isinstance(value, UnitAttr):
                yield keyword
            elif isinstance(value, Compact) and not isinstance(value, lt.ParetoSetsAttr):
                yield f"{keyword} {value.bare()}".strip()
            elif isinstance(value, SSAValue | Sequence) and value:
                values = [value] if isinstance(value, SSAValue) else value
                yield f"{keyword} {', '.join(map(self._name, values))}".strip()

    def _head(self, op: Operation) -> str:
        if isinstance(op, lt.WindowOp):
            role = "output" if isinstance(op, lt.OutputOp) else "input"
            role = "weights" if isinstance(op.tensor.owner, _WEIGHTS) else role
            address = accel.resident_address(op.tensor)
            place = "" if address is None else f", on chip at {address}"
            element = f"{role}{op.access.bare()}"
            return f"{self._name(op.result)} = {element}  ({format_of(op.result)}{place})"
        results = [] if isinstance(op, lt.NestOp) else list(map(self._name, op.results))
        words = [op.name.partition(".")[2], *self._clauses(op)]
        return " ".join([f"{', '.join(results)} =", *words] if results else words)

    def lines(self, op: Operation) -> Iterator[str]:
        head = self._head(op)
        if any(isinstance(x, YieldOp) for region in op.regions[:1] for x in region.ops):
            functions = [x.function.data for x in op.walk() if isinstance(x, ScalarOp)]
            yield f"{head}: {', '.join(dict.fromkeys(functions)) or 'copy'}"
            return
        yield head
        for i, region in enumerate(op.regions):
            if i:
                yield getattr(op, "REGION_SEPARATOR", "and")
            for inner in region.ops:
                yield from (f"  {line}" for line in self.lines(inner))
