"""Steps through a trace, one command at a time, and compares what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from accc.runtime.errors import Error, SimulationError
from accc.runtime.ila.datapath import ANSWER, WORD, dense
from accc.runtime.ila.language import Ila
from accc.runtime.ila.machine import Machine
from accc.runtime.ila.traces import Case


@dataclass(frozen=True)
class Difference:
    """The first byte that differs. `expected` and `actual` are the words that hold it."""

    where: str
    address: int
    byte: int
    expected: str
    actual: str


@dataclass
class Outcome:
    cases: int = 0
    commands: int = 0
    checked_bytes: int = 0
    difference: Difference | None = None


def off_chip_memory(model: Ila) -> str:
    names = [memory.name for memory in model.memories if memory.off_chip]
    if len(names) != 1:
        raise Error(f"{model.name} takes instruction words, so it needs one off-chip memory")
    return names[0]


def with_off_chip_size(model: Ila, size: int) -> Ila:
    memories = tuple(replace(m, size=size) if m.off_chip else m for m in model.memories)
    return replace(model, memories=memories)


def replay(model: Ila, cases: Sequence[Case]) -> Outcome:
    """Stops at the first difference. A command that breaks a rule raises SimulationError."""
    outcome = Outcome()
    for case in cases:
        takes_words = model.trace == "words"
        if case.accesses if takes_words else case.words:
            kinds = ("bus accesses", "instruction words")
            raise Error(
                f"{model.name} takes {kinds[takes_words]}, but the trace has "
                f"{kinds[not takes_words]}; check --target"
            )
        outcome.cases += 1
        (_program if takes_words else _accesses)(Machine(model, fast=False), case, outcome)
        if outcome.difference:
            break
    return outcome


def _compare(outcome: Outcome, where: str, address: int, expected: bytes, actual: bytes) -> None:
    outcome.checked_bytes += len(expected)
    if expected != actual and not outcome.difference:
        first = next(i for i, (a, b) in enumerate(zip(expected, actual, strict=True)) if a != b)
        start = first - first % WORD
        words = (f"0x{x[start : start + WORD][::-1].hex()}" for x in (expected, actual))
        outcome.difference = Difference(where, address + start, first - start, *words)


def _accesses(machine: Machine, case: Case, outcome: Outcome) -> None:
    for mode, address, data, line in case.accesses:
        try:
            machine.issue({"mode": mode, "address": address, "data": data or 0})
        except SimulationError as error:
            raise SimulationError(f"line {line}: {error}") from None
        outcome.commands += 1
        if mode == "R" and data is not None:
            answer = machine.view(ANSWER).tobytes()
            _compare(outcome, f"line {line}", address, data.to_bytes(WORD, "little"), answer)
            if outcome.difference:
                return


def _program(machine: Machine, case: Case, outcome: Outcome) -> None:
    dram = off_chip_memory(machine.model)
    try:
        for image in filter(lambda image: image.content, case.before):
            place = machine.view(dense(dram, "uint8", image.address, len(image.content)))
            place[0] = np.frombuffer(image.content, np.uint8)
        for number, word in enumerate(case.words):
            try:
                machine.issue({"word": word})
            except SimulationError as error:
                raise SimulationError(f"instruction {number}: {error}") from None
            outcome.commands += 1
        for image in filter(lambda image: image.content, case.after):
            actual = machine.view(dense(dram, "uint8", image.address, len(image.content))).tobytes()
            _compare(outcome, case.name, image.address, image.content, actual)
    except SimulationError as error:
        raise SimulationError(f"{case.name}: {error}") from None
