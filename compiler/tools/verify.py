"""Proves mappings against an ILA's own definition, for all data at fixed shapes.

A mapping gives two routines: the commands that the compiler emits, and a specification that uses no
accelerator. Both run on the same free variables, and whatever else is in memory is free as well.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accc.runtime.errors import Error, SimulationError
from accc.runtime.formats import Array
from accc.runtime.ila.language import Command, Ila
from accc.runtime.ila.machine import Machine
from accc.runtime.numbers.spec import Spec
from accc.runtime.offload.routine import Routine, geometry, with_host
from accc.targets.offload.accelerators import blaming_users, misfit
from accc.targets.offload.mapping import Accelerator, Driver, Layer, Placement

PROVED, COUNTEREXAMPLE, UNKNOWN = "proved", "counterexample", "unknown"
_TRIALS = 32


@dataclass(frozen=True)
class Verdict:
    """`abstracted` are functions that the proof treats as any function at all."""

    status: str
    abstracted: list[str] = field(default_factory=list)
    counterexample: dict[str, Any] | None = None
    reason: str = ""


@dataclass(frozen=True)
class Claim:
    """That two routines give the same result on the ILA `model`."""

    layer: Layer
    model: Ila
    emitted: Routine
    specified: Routine

    @staticmethod
    @blaming_users()
    def of(accelerator: Accelerator, layer: Layer, placement: Placement | None = None) -> "Claim":
        mapping = accelerator.mapping(layer.operation)
        assert mapping is not None
        if len(layer.numbers) != len(layer.shapes) + 1:
            raise Error(f"an example of {layer.operation} needs a format for each of its tensors")
        if problem := misfit(mapping, layer):
            raise Error(f"an example of {layer.operation} does not suit the target: {problem}")
        lowered = accelerator.drive(layer, placement)
        mapping.specify(layer, specified := Driver(accelerator.ila, layer, Placement()))
        if any(isinstance(action, Command) for action in specified.routine().actions):
            raise Error(f"the specification of {layer.operation} must not use the accelerator")
        model = with_host(accelerator.ila, lowered.sizes | specified.sizes)
        return Claim(layer, model, lowered.routine(), specified.routine())

    def random_operands(self, lanes: int, seed: int = 0) -> list[Array]:
        """Codes of every size, so that some sums saturate and others do not."""
        generator, operands = np.random.default_rng(seed), []
        for tile, number in zip(self.specified.operands, self.layer.numbers, strict=False):
            assert tile is not None
            shape, spec = geometry(tile)[1], Spec.parse(number)
            bits = generator.integers(1, spec.bits + 1, (lanes, *[1] * len(shape)))
            if spec.is_integer:
                codes = generator.integers(0, 1 << bits, (lanes, *shape)) - (
                    spec.signed << bits - 1
                )
            else:
                codes = generator.integers(0, 1 << spec.bits, (lanes, *shape))
            operands.append(codes.astype(str(tile.format)))
        return operands

    def simulate(self, operands: list[Array], fast: bool = False) -> tuple[Array, Array]:
        """The emitted and the specified result, in as many lanes as the operands have."""
        results = []
        for routine in (self.emitted, self.specified):
            routine.put(machine := Machine(self.model, len(operands[0]), fast), operands)
            routine.run(machine)
            assert routine.result is not None
            results.append(machine.view(routine.result))
        return results[0], results[1]


def verify(claim: Claim, seconds: float) -> Verdict:
    """Most faults show on random data, so that goes first. Then Z3 compares the results with the
    declared functions left uninterpreted, and looks inside them only if it has to."""
    try:
        if found := _difference(claim, claim.random_operands(_TRIALS)):
            return Verdict(COUNTEREXAMPLE, [], found, "found by simulation")
    except SimulationError as error:
        return Verdict(COUNTEREXAMPLE, reason=f"on any input it breaks a rule: {error}")
    verdict = _prove(claim, True, seconds / 4)
    if verdict.status == PROVED or verdict.counterexample:
        return verdict
    return _prove(claim, False, seconds)


def _difference(claim: Claim, operands: list[Array]) -> dict[str, Any] | None:
    actual, expected = claim.simulate(operands)
    if not len(wrong := np.argwhere(actual != expected)):
        return None
    lane, *index = wrong[0].tolist()
    values = {"expected": expected[lane, *index].item(), "actual": actual[lane, *index].item()}
    return {"operands": [x[lane].tolist() for x in operands], "index": index, **values}


def _prove(claim: Claim, abstract: bool, seconds: float) -> Verdict:
    from accc.runtime.ila.symbolic import SymbolicMachine, z3  # type: ignore[attr-defined]

    results, abstracted = [], set[str]()
    for routine in (claim.emitted, claim.specified):
        machine = SymbolicMachine(claim.model, abstract)
        operands = [machine.read(tile) for tile in routine.operands if tile is not None]
        routine.run(machine)
        assert routine.result is not None
        results.append(machine.read(routine.result))
        abstracted |= machine.state.abstracted
    actual: Any
    actual, expected = results
    assumed = []  # a narrow format's codes leave the top bits of their holders alone
    for codes, spec in zip(operands, map(Spec.parse, claim.layer.numbers), strict=False):
        extend = z3.SignExt if spec.is_integer and spec.signed else z3.ZeroExt
        if spare := codes.flat[0].size() - spec.bits:
            assumed += [x == extend(spare, z3.Extract(spec.bits - 1, 0, x)) for x in codes.flat]
    # Results share most of their terms, so they are simplified together.
    indices = [i for i in np.ndindex(actual.shape) if not actual[i].eq(expected[i])]
    bundle = z3.Function("bundle", *[z3.BoolSort()] * (len(indices) + 2))
    terms = bundle(False, *(actual[i] != expected[i] for i in indices))
    _, *simplified = z3.simplify(terms, bv_sort_ac=True).children()
    for index, differs in zip(indices, simplified, strict=True):
        if z3.is_false(differs):
            continue
        solver = z3.Solver()
        solver.set(timeout=max(int(seconds * 1000), 1))
        solver.add(differs, *assumed)
        if (answer := solver.check()) == z3.unknown:
            reason = f"Z3 gave up on the result at {list(index)}: {solver.reason_unknown()}"
            return Verdict(UNKNOWN, sorted(abstracted), reason=reason)
        if answer == z3.sat:
            pair = actual[index], expected[index]
            return _refuted(claim, solver.model(), operands, index, pair, sorted(abstracted))
    return Verdict(PROVED, sorted(abstracted))


def _refuted(
    claim: Claim,
    model: Any,
    symbols: list[Array],
    index: tuple[int, ...],
    pair: tuple[Any, Any],
    abstracted: list[str],
) -> Verdict:
    def values(terms: Array, tile: Any) -> Array:
        patterns = [model.eval(term, model_completion=True).as_long() for term in terms.flat]
        return np.array(patterns, np.uint64).astype(tile.format).reshape(terms.shape)

    operands = [values(x, tile) for x, tile in zip(symbols, claim.specified.operands, strict=True)]
    if found := _difference(claim, [x[None] for x in operands]):
        return Verdict(COUNTEREXAMPLE, [], found, "found by Z3, and confirmed by simulation")
    if abstracted:
        reason = "they differ for some meaning of what was abstracted, but not in simulation"
        return Verdict(UNKNOWN, abstracted, reason=reason)
    actual, expected = values(np.array(pair, object), claim.specified.result).tolist()
    found = {"operands": [x.tolist() for x in operands], "index": list(index)}
    reason = "found by Z3; it depends on what earlier layers left in the accelerator's memory"
    return Verdict(COUNTEREXAMPLE, [], found | {"expected": expected, "actual": actual}, reason)
