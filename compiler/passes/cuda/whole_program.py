"""What the history knows of a program's kinds of kernel when they run together."""

import hashlib
import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.dialects import program
from accc.dialects.looptree.config import task_key
from accc.dialects.looptree.operator import read_operator
from accc.dialects.weights import weights_of
from accc.passes.cuda.choose_sparse import Choices
from accc.passes.cuda.family import CYCLES_PER_SECOND
from accc.passes.cuda.shared_inputs import fastest_together
from accc.passes.cuda.tile_gpu import family
from accc.passes.looptree.configure import Budget, ConfigurePass, Variants
from accc.runtime.errors import Error
from accc.targets.cuda.notes import SPARSITY
from accc.tuning.history import Store
from accc.tuning.in_place import Kinds, Timing, search
from accc.tuning.task import Measurement, Record

# A configuration of this family lists the `kinds` of a program's pruned layers. Tuning changes the
# kernels, so only times of the same `contest` are compared, and the last one counts.
FAMILY = family("program")
# A kind is tried in place if, alone, it takes at most this factor and these microseconds more.
_RIVAL_FACTOR, _RIVAL_MICROSECONDS = 1.3, 5

_log = logging.getLogger("accc")


@dataclass(frozen=True)
class Times:
    """A layer's microseconds with each kind of kernel, alone. Some are `measured`."""

    choices: Choices
    microseconds: Mapping[str, float]
    measured: Collection[str]

    @property
    def fastest(self) -> str:
        return min(self.microseconds, key=self.microseconds.__getitem__)

    @property
    def corrected(self) -> Choices:
        cycles = {kind: us * CYCLES_PER_SECOND / 1e6 for kind, us in self.microseconds.items()}
        return replace(self.choices, cycles=cycles)

    @property
    def rivals(self) -> list[str]:
        """Not a BLOCKED kernel that lacks a measurement: there was no time to build it before."""
        limit = _RIVAL_FACTOR * self.microseconds[self.fastest] + _RIVAL_MICROSECONDS
        close = (kind for kind, us in self.microseconds.items() if us <= limit)
        return [x for x in close if x in (self.fastest, *self.measured) or x != "blocked"]

    def __str__(self) -> str:
        listed = (
            f"{kind} {us:.1f}" + " (estimated)" * (kind not in self.measured)
            for kind, us in self.microseconds.items()
        )
        return f"{'measured ' if self.measured else ''}us are {', '.join(listed)}"


@dataclass
class WholeProgram:
    """`layers` are the pruned ones, by their positions among the ops."""

    ctx: Context
    module: ModuleOp
    layers: Mapping[int, Times]
    configure: ConfigurePass
    precision: str

    @cached_property
    def _key(self) -> str:
        operators = filter(None, map(read_operator, program.main_block(self.module).ops))
        pruned = [(number, x.choices.nonzeros) for number, x in self.layers.items()]
        facts = list(map(task_key, operators)), pruned, self.precision
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]

    @cached_property
    def _by_time_alone(self) -> dict[int, str]:
        return fastest_together({number: x.corrected for number, x in self.layers.items()})

    def _trials(self) -> list[Measurement]:
        try:
            records = Store().records(FAMILY)
        except Error:
            return []  # configuring the kernels reports it
        own = (
            x for x in records if (x.device, x.key) == (self.configure.tunable.device, self._key)
        )
        return [x for each in own for x in each.measurements]

    def _ranking(self) -> list[Kinds]:
        """The mixes of the last contest, fastest first."""
        last = max(map(_contest, trials := self._trials()), default=0)
        timed = sorted(
            (each.seconds, tuple(str(each.config.get("kinds")).split()))
            for each in trials
            if _contest(each) == last and each.seconds is not None
        )
        return [kinds for _, kinds in timed if self._is_legal(kinds)]

    def _is_legal(self, kinds: Kinds) -> bool:
        pairs = zip(kinds, self.layers.values(), strict=False)
        return len(kinds) == len(self.layers) and all(k in x.microseconds for k, x in pairs)

    def notes(self) -> dict[int, dict[str, object]]:
        """The choice of each layer about which something has been measured."""
        if not (ranking := self._ranking()):
            layers, kinds = self.layers.items(), self._by_time_alone
            return {n: x.choices.note(kinds[n], str(x)) for n, x in layers if x.measured}
        verdict = f"the fastest of {len(ranking)} mixes, timed as whole programs, has"
        return {
            number: times.choices.note(kind, f"{times}; {verdict} {kind}")
            for (number, times), kind in zip(self.layers.items(), ranking[0], strict=True)
        }

    def tune(self, passes: Sequence[ModulePass], budget: Budget, share: float) -> None:
        """Time several mixes against each other, until this share of the budget is spent.

        It counts once the mix that would be built without it has been compared with another.
        """
        start, layers = time.monotonic(), self.layers.values()
        starts = [*self._ranking()[:1], tuple(self._by_time_alone.values())]
        if len(set(starts)) < 2 and all(len(x.rivals) < 2 for x in layers):
            return
        by_estimate = fastest_together({n: x.choices for n, x in self.layers.items()})
        starts.append(tuple(by_estimate.values()))
        contest = max(map(_contest, self._trials()), default=0) + 1
        deadline = start + budget.seconds * share - budget.spent
        outcomes, weights = dict[Kinds, Timing | str](), weights_of(self.ctx, self.module)
        variants = Variants(self.module, weights, SPARSITY, passes, self.precision)

        def counts() -> bool:
            timed = any(isinstance(x, Timing) for x in outcomes.values())
            return timed and starts[0] in outcomes and len(outcomes) > 1

        with budget.open_programs(self.configure.target, self.configure.tunable, variants) as bench:

            def measure(batch: Sequence[Kinds]) -> Iterator[tuple[Kinds, Timing | str]]:
                for position, outcome in bench.measure(list(map(self._noted, batch)), deadline):
                    outcomes[batch[position]] = outcome
                    if counts():
                        self._store(contest, outcomes)
                    yield batch[position], outcome

            search(starts, [x.rivals for x in layers], measure)
        budget.spent += time.monotonic() - start
        _log.info("measured %d mixes of sparse and dense kernels as whole programs", len(outcomes))
        for failure in sorted(failures := {x for x in outcomes.values() if isinstance(x, str)}):
            _log.warning("a mix of sparse and dense kernels failed: %s", failure)
        if not counts() and not failures:
            _log.warning("there was no time to compare whole programs; give --tune more")

    def _noted(self, kinds: Kinds) -> dict[int, dict[str, object]]:
        pairs = zip(self.layers.items(), kinds, strict=True)
        return {number: times.choices.note(kind, "") for (number, times), kind in pairs}

    def _store(self, contest: int, outcomes: Mapping[Kinds, Timing | str]) -> None:
        record = Record(
            self.configure.tunable.device, FAMILY, self._key, {"layers": len(self.layers)}
        )
        for kinds, found in outcomes.items():
            seconds, failure = (None, found) if isinstance(found, str) else (found.seconds, "")
            alone = sum(x.microseconds[k] for x, k in zip(self.layers.values(), kinds, strict=True))
            config = {"kinds": " ".join(kinds), "contest": contest}
            record.measurements.append(Measurement(config, seconds, alone / 1e6, failure))
        Store().add([record])


def _contest(trial: Measurement) -> int:
    number = trial.config.get("contest")
    return number if isinstance(number, int) else 0
