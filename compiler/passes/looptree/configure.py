"""Gives each nest of a tunable back end its configuration, after measuring if the user asks."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.config import CHOICE, CONFIG
from accc.dialects.weights import Weights, weights_of
from accc.runtime.errors import Error
from accc.targets import Target
from accc.tuning.history import Store, shipped
from accc.tuning.in_place import Timing
from accc.tuning.space import Config
from accc.tuning.task import Record, Task
from accc.tuning.transfer import Knowledge

_log = logging.getLogger("accc")


@dataclass(frozen=True)
class Tunable:
    """All that a back end supplies to be tuned, beside two things that it must do.

    Its tiling passes follow each nest's `config_of`, and its session has a method
    `_kernel_seconds()`, which runs again on the last inputs and gives times that add up to the
    device's. `device` names the measurements in the history. `task_of` takes an untiled nest.

    Candidates must agree, to `tolerance` of the largest result, with the `reference` configuration;
    None is the back end's default. If kernels are `compiled_at_run`, each candidate is also run
    once where it is built, and nothing is timed while anything is being built.
    """

    device: str
    task_of: Callable[[Operation], Task | None]
    reference: Config | None = None
    tolerance: float = 1e-3
    compiled_at_run: bool = False


class Bench(Protocol):
    """Measures configurations of some nests. `batch` of them keep all its builders busy."""

    batch: int
    cut_short: bool

    def measure(
        self, batch: Sequence[tuple[int, Config]], deadline: float
    ) -> Iterator[tuple[int, float | str]]: ...


class ProgramBench(Protocol):
    """Measures whole programs. Each is given by an attribute's value for some of its ops."""

    def measure(
        self, batch: Sequence[Mapping[int, Any]], deadline: float
    ) -> Iterator[tuple[int, Timing | str]]: ...


@dataclass(frozen=True)
class Variants:
    """Programs that differ in the attribute `key` of some ops, and then take `passes`.

    Their outputs are in `format`.
    """

    module: ModuleOp
    weights: Weights
    key: str
    passes: Sequence[ModulePass]
    format: str


@dataclass
class Budget:
    """The `seconds` of `--tune`, how many are `spent`, and the driver's ways to measure."""

    seconds: float
    open_bench: Callable[
        [Target[Any], Tunable, Sequence[lt.NestOp], Weights], AbstractContextManager[Bench]
    ]
    open_programs: Callable[[Target[Any], Tunable, Variants], AbstractContextManager[ProgramBench]]
    spent: float = 0.0


@dataclass
class Layer:
    """A task, and the nests that share it."""

    task: Task
    nests: list[lt.NestOp] = field(default_factory=list)


def layers_of(module: ModuleOp, tunable: Tunable) -> list[Layer]:
    """The distinct tasks of the nests that have no configuration yet."""
    layers: dict[tuple[str, str], Layer] = {}
    for op in program.main_block(module).ops:
        unset = isinstance(op, lt.NestOp) and CONFIG not in op.attributes
        if unset and (task := tunable.task_of(op)) is not None and task.configs:
            assert isinstance(op, lt.NestOp)
            layers.setdefault((task.family, task.key), Layer(task)).nests.append(op)
    return list(layers.values())


@dataclass(frozen=True)
class ConfigurePass(ModulePass):
    """Tuned and untuned builds both choose from the history, so a later build repeats this one.

    It measures until this `share` of the budget is spent, by it and by the passes before it.
    """

    name = "configure-kernels"
    TEXTUAL: ClassVar[bool] = False
    target: Target[Any]
    tunable: Tunable
    budget: Budget | None
    share: float = 1.0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        layers, store = layers_of(op, self.tunable), Store()
        if budget := self.budget:
            start, left = time.monotonic(), budget.seconds * self.share - budget.spent
            if left > 0:
                self._tune(budget, layers, weights_of(ctx, op), store, left)
            else:
                _log.warning("no time was left for some kernels; give --tune more")
            budget.spent += time.monotonic() - start
        own: list[Record] = []
        try:
            own = [x for f in {layer.task.family for layer in layers} for x in store.records(f)]
        except Error as error:
            _log.warning("compiling without your measurements: %s", error)
        for layer in layers:
            choice = Knowledge(layer.task, self.tunable.device, own, shipped()).choice()
            nanoseconds = round(choice.seconds * 1e9)
            notes = {"origin": choice.origin, "nanoseconds": nanoseconds, "trials": choice.trials}
            for nest in layer.nests:
                nest.attributes[CONFIG] = program.to_attribute(dict(sorted(choice.config.items())))
                nest.attributes[CHOICE] = program.to_attribute(notes)

    def _tune(
        self,
        budget: Budget,
        layers: Sequence[Layer],
        weights: Weights,
        store: Store,
        seconds: float,
    ) -> None:
        from accc.tuning.tuner import Tuner

        if not layers:
            return _log.warning("this program has no kernel to tune")
        nests = [x.nests[0] for x in layers]
        with budget.open_bench(self.target, self.tunable, nests, weights) as bench:
            tuner = Tuner(self.tunable.device, store, bench.measure, bench.batch, shipped())
            results = tuner.tune([x.task for x in layers], [len(x.nests) for x in layers], seconds)
        _log.info(
            "measured %d candidates of %d kernels into %s", len(results), len(layers), store.path
        )
        for failure, count in Counter(x.failure for x in results if x.failure).most_common(3):
            _log.warning("%d of the candidates failed: %s", count, failure)
        if not results and bench.cut_short:
            _log.warning("no candidate was measured in %g s; give --tune more time", seconds)
