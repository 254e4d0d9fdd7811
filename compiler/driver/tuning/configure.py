"""Gives each nest of a tunable back end its configuration, after measuring if the user asks."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.weights import Weights, weights_of
from accc.passes.configured import CHOICE, CONFIG
from accc.runtime.errors import Error
from accc.targets import Target
from accc.tuning.history import Store, shipped
from accc.tuning.space import Config
from accc.tuning.task import Record, Task
from accc.tuning.transfer import Knowledge

_log = logging.getLogger("accc")


@dataclass(frozen=True)
class Tunable:
    """All that a back end supplies to be tuned, beside two things that it must do.

    The passes of its last stage follow each nest's `config_of`, and its session has a method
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


@dataclass
class Spent:
    """For how long the passes of one compilation have tuned."""

    seconds: float = 0.0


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

    `seconds` includes what earlier passes have spent from the same `spent`.
    """

    name = "configure-kernels"
    target: Target
    tunable: Tunable
    seconds: float | None
    spent: Spent = field(default_factory=Spent)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        layers, store = layers_of(op, self.tunable), Store()
        if self.seconds is not None:
            start, left = time.monotonic(), self.seconds - self.spent.seconds
            if left > 0:
                self._tune(layers, weights_of(ctx, op), store, left)
            else:
                _log.warning("no time was left for some kernels; give --tune more")
            self.spent.seconds += time.monotonic() - start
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
        self, layers: Sequence[Layer], weights: Weights, store: Store, seconds: float
    ) -> None:
        from accc.driver.tuning.bench import open_bench
        from accc.tuning.tuner import Tuner

        if not layers:
            return _log.warning("this program has no kernel to tune")
        with open_bench(self.target, self.tunable, [x.nests[0] for x in layers], weights) as bench:
            tuner = Tuner(self.tunable.device, store, bench.measure, bench.batch, shipped())
            results = tuner.tune([x.task for x in layers], [len(x.nests) for x in layers], seconds)
        _log.info(
            "measured %d candidates of %d kernels into %s", len(results), len(layers), store.path
        )
        for failure, count in Counter(x.failure for x in results if x.failure).most_common(3):
            _log.warning("%d of the candidates failed: %s", count, failure)
        if not results and bench.cut_short:
            _log.warning("no candidate was measured in %g s; give --tune more time", seconds)
