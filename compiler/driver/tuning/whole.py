"""What the history knows of a program's kinds of kernel when they run together."""

import hashlib
import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.dialects import program
from accc.dialects.looptree.operator import read_operator
from accc.dialects.weights import weights_of
from accc.driver.tuning.configure import ConfigurePass
from accc.driver.tuning.in_place import Kinds, Timing, search
from accc.passes.choose_sparse import Choices
from accc.passes.configured import task_key
from accc.passes.tile_gpu import family
from accc.runtime.errors import Error
from accc.tuning.history import Store
from accc.tuning.task import Measurement, Record

# A configuration of this family lists the kinds of a program's pruned layers.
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

    @cached_property
    def _key(self) -> str:
        operators = filter(None, map(read_operator, program.main_block(self.module).ops))
        pruned = [(number, x.choices.nonzeros) for number, x in self.layers.items()]
        facts = list(map(task_key, operators)), pruned, self.configure.target.settings["precision"]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]

    def _known(self) -> list[tuple[float, Kinds]]:
        """The history's times of this program, fastest first."""
        try:
            records = Store().records(FAMILY)
        except Error:
            return []  # configuring the kernels reports it
        timed = [
            (each.seconds, tuple(str(each.config.get("kinds")).split()))
            for record in records
            if (record.device, record.key) == (self.configure.tunable.device, self._key)
            for each in record.measurements
            if each.seconds is not None
        ]
        return sorted(x for x in timed if self._is_legal(x[1]))

    def _is_legal(self, kinds: Kinds) -> bool:
        pairs = zip(kinds, self.layers.values(), strict=False)
        return len(kinds) == len(self.layers) and all(k in x.microseconds for k, x in pairs)

    def notes(self) -> dict[int, dict[str, object]]:
        """The choice of each layer about which something has been measured."""
        if not (known := self._known()):
            layers = self.layers.items()
            return {n: x.choices.note(x.fastest, str(x)) for n, x in layers if x.measured}
        verdict = f"the fastest of {len(known)} mixes, timed as whole programs, has"
        return {
            number: times.choices.note(kind, f"{times}; {verdict} {kind}")
            for (number, times), kind in zip(self.layers.items(), known[0][1], strict=True)
        }

    def tune(self, passes: Sequence[ModulePass], until: float) -> None:
        """Measure into the history, `until` so many seconds of the tuning are spent."""
        start, spent, layers = time.monotonic(), self.configure.spent, self.layers.values()
        if all(len(x.rivals) < 2 for x in layers):
            return
        from accc.driver.tuning.programs import open_programs

        deadline, outcomes = start + until - spent.seconds, list[Timing | str]()
        untuned = (min(x.choices.cycles, key=x.choices.cycles.__getitem__) for x in layers)
        starts = [x[1] for x in self._known()[:1]] + [tuple(x.fastest for x in layers)]
        weights = weights_of(self.ctx, self.module)
        with open_programs(self.configure, passes, self.module, weights) as bench:

            def measure(batch: Sequence[Kinds]) -> Iterator[tuple[Kinds, Timing | str]]:
                for position, outcome in bench.measure(list(map(self._noted, batch)), deadline):
                    self._store(batch[position], outcome)
                    outcomes.append(outcome)
                    yield batch[position], outcome

            search([*starts, tuple(untuned)], [x.rivals for x in layers], measure)
        spent.seconds += time.monotonic() - start
        _log.info("measured %d mixes of sparse and dense kernels as whole programs", len(outcomes))
        for failure in sorted({x for x in outcomes if isinstance(x, str)}):
            _log.warning("a mix of sparse and dense kernels failed: %s", failure)
        if not outcomes:
            _log.warning("there was no time to measure the whole program; give --tune more")

    def _noted(self, kinds: Kinds) -> dict[int, dict[str, object]]:
        pairs = zip(self.layers.items(), kinds, strict=True)
        return {number: times.choices.note(kind, "") for (number, times), kind in pairs}

    def _store(self, kinds: Kinds, outcome: Timing | str) -> None:
        seconds, failure = (None, outcome) if isinstance(outcome, str) else (outcome.seconds, "")
        alone = sum(x.microseconds[k] for x, k in zip(self.layers.values(), kinds, strict=True))
        trial = Measurement({"kinds": " ".join(kinds)}, seconds, alone / 1e6, failure)
        features = {"layers": len(kinds)}
        Store().add([Record(self.configure.tunable.device, FAMILY, self._key, features, [trial])])
