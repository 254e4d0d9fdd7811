"""Walks the programs of an ILA's instructions. The NumPy and Z3 evaluators supply the writes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from accc.runtime.errors import SimulationError
from accc.runtime.formats import Array
from accc.runtime.ila import language as ila
from accc.runtime.ila.control import Scope, control

# A variable of every program. Where it is true, an ILA may do independent steps side by side.
FAST = "fast"


class Sequencer(ABC):
    """The control state of an ILA. It starts as zeros, and then `reset` runs."""

    def __init__(self, model: ila.Ila, fast: bool) -> None:
        self.model = model
        self.fast = fast
        self.registers = {m.name: np.zeros(m.size, np.uint8) for m in model.memories if m.control}
        self._walk(model.reset, self.scope({}))

    @abstractmethod
    def _write(self, writes: Sequence[ila.Write], scope: Scope) -> None:
        """Make these updates at once."""

    def scope(self, fields: Mapping[str, Any]) -> Scope:
        return Scope(fields, self.registers)

    def issue(self, fields: Mapping[str, Any]) -> None:
        """Execute one command."""
        scope = self.scope(fields)
        instruction = self.model.decode(scope)
        scope[FAST] = self.fast
        try:
            if instruction.updates:
                self._write(instruction.updates, scope)
            self._walk(instruction.program, scope)
        except SimulationError as error:
            raise SimulationError(f"{instruction.name}: {error}") from None

    def _walk(self, statements: Sequence[ila.Statement], scope: Scope) -> None:
        for each in statements:
            if isinstance(each, ila.Let):
                scope[each.name] = control(each.value, scope)
            elif isinstance(each, ila.If):
                self._walk(each.then if control(each.condition, scope) else each.otherwise, scope)
            elif isinstance(each, ila.Write):
                self._write((each,), scope)
            elif isinstance(each, ila.For):
                for index in range(control(each.count, scope)):
                    scope[each.name] = index
                    self._walk(each.body, scope)
            elif isinstance(each, ila.Set):
                data, at = self.registers[each.memory], control(each.address, scope)
                if not 0 <= at <= len(data) - each.size:
                    raise SimulationError(f"a write of {each.memory} at {at} is out of range")
                data[at : at + each.size] = low_bytes(control(each.value, scope), each.size)
            elif not control(each.condition, scope):
                raise SimulationError(each.message)


def low_bytes(value: int | str, size: int) -> Array:
    """Of a number, which may be given in hexadecimal."""
    number = int(value, 16) if isinstance(value, str) else int(value)
    return np.frombuffer((number % (1 << 8 * size)).to_bytes(size, "little"), np.uint8)
