"""Collects commands into descriptors and a stream. Commands arrive many at a time, as arrays."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xdsl.ir import Operation

from accc.runtime.formats import Array
from accc.runtime.npu.program import Descriptor


@dataclass(frozen=True)
class Commands:
    """Rows of a descriptor's number and addresses, padded with -1; the visit, op and core of each.

    A row of padding alone marks a visit of an op that issues nothing there.
    """

    visits: Array
    rows: Array
    ops: Array
    cores: Array

    def regrouped(self, parents: Array) -> "Commands":
        """The same commands, as issued by the visits of an enclosing op."""
        return replace(self, visits=parents[self.visits])


def interleave(parts: Sequence[Commands]) -> Commands:
    """The commands of the ops of one block, in the order in which they run."""
    visits = np.concatenate([np.zeros(0, np.int64), *(part.visits for part in parts)])
    ops = np.concatenate([np.zeros(0, np.int64), *(part.ops for part in parts)])
    cores = np.concatenate([np.zeros(0, np.int8), *(part.cores for part in parts)])
    rows = np.full((len(visits), max((part.rows.shape[1] for part in parts), default=1)), -1)
    start = 0
    for part in parts:
        rows[start : start + len(part.rows), : part.rows.shape[1]] = part.rows
        start += len(part.rows)
    order = np.argsort(visits, kind="stable")
    return Commands(visits[order], rows[order], ops[order], cores[order])


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _arrays(item)


def _at(value: Any, row: int) -> Any:
    if isinstance(value, np.ndarray):
        return int(value[row])
    return [_at(item, row) for item in value] if isinstance(value, list) else value


class StreamBuilder:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self.descriptors: list[Descriptor] = []
        self._words: list[Array] = []
        self._ops: list[Array] = []
        self._cores: list[Array] = []
        self._issued: list[Array] = []
        self.op_numbers: dict[Operation, int] = {}
        self.length = self.rows = 0

    def marks(self, op: Operation, visits: Array, cores: Any = 0) -> Commands:
        number = self.op_numbers.setdefault(op, len(self.op_numbers))
        rows, cores = np.full((len(visits), 1), -1), np.full(len(visits), cores, np.int8)
        return Commands(visits, rows, np.full(len(visits), number), cores)

    def commands(self, op: Operation, visits: Array, fields: Mapping[str, Any]) -> Commands:
        """One command for each visit. A field holds an array wherever it differs between them."""
        streamed = [name for name in fields if name.endswith(".address")]
        fixed = {name: value for name, value in fields.items() if name not in streamed}
        kinds = np.zeros(len(visits), np.int64)
        for column in _arrays(list(fixed.values())) if len(visits) else ():
            if spread := int(np.ptp(column)):
                if kinds.max() >= 1 << 31:
                    kinds = np.unique(kinds, return_inverse=True)[1]
                kinds = kinds * (spread + 1) + (column - column.min())
        _, examples, kinds = np.unique(kinds, return_index=True, return_inverse=True)
        numbers = [
            self._number(Descriptor({k: _at(v, row) for k, v in fixed.items()}, streamed))
            for row in examples
        ]
        columns = [np.array(numbers, np.int64)[kinds], *(fields[name] for name in streamed)]
        marks = self.marks(op, visits, fields.get("core", 0))
        return replace(marks, rows=np.stack(np.broadcast_arrays(*columns), axis=1))

    def _number(self, descriptor: Descriptor) -> int:
        text = json.dumps(vars(descriptor), separators=(",", ":"))
        if text not in self._numbers:
            self._numbers[text] = len(self.descriptors)
            self.descriptors.append(descriptor)
        return self._numbers[text]

    def append(self, commands: Commands) -> None:
        self._words.append(commands.rows[commands.rows != -1])
        self._ops.append(commands.ops)
        self._cores.append(commands.cores)
        self._issued.append(commands.rows[:, 0] != -1)
        self.length += len(self._words[-1])
        self.rows += len(commands.rows)

    def origins(self) -> tuple[Array, Array, Array]:
        """For each row so far, the number of its op, its core, and whether it is a command."""
        ops, cores = (np.concatenate([np.zeros(0, np.int64), *x]) for x in (self._ops, self._cores))
        return ops, cores, np.concatenate([np.zeros(0, bool), *self._issued])

    def descriptors_text(self) -> str:
        return "[\n" + ",\n".join(self._numbers) + "\n]\n"

    def stream(self) -> Array:
        words = np.concatenate([np.zeros(0, np.int64), *self._words])
        return words.astype(np.int32) if np.abs(words).max(initial=0) < 1 << 31 else words
