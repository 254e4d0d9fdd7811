"""One module for each back end, whose `pipeline(target, options)` gives its passes and emitter."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.backends.emitted import Emitted
from accc.dialects.weights import Weights
from accc.driver.tuning.configure import ConfigurePass, Spent, Tunable
from accc.passes.evaluation import Override
from accc.passes.fold_scales import FoldScalesPass
from accc.passes.simplify import SimplifyPass
from accc.runtime.errors import Error
from accc.targets import Target

# The one stage whose IR is the same for every target.
PORTABLE_STAGE = "nn"


@dataclass(frozen=True)
class Options:
    """What the user asked of this one compilation, apart from the target."""

    calibrate: str | os.PathLike[str] | None = None
    tune: float | None = None


@dataclass(frozen=True)
class Pipeline:
    """`stages` maps each stage, in order, to the passes that lead to it from the one before.

    `device` is what the report calls the place where offloaded layers run. `takes` names the
    options that the pipeline acts on; any other is refused. `build` does what can be done with the
    emitted files ahead of loading, such as compiling kernels into the cache. With `tuning`, nests
    get their configurations at the start of the last stage, in the time that is not yet `spent`.
    `rounding` is the pass that gives tensors lossy formats, and `calls` makes the `Override` that
    computes accelerators' calls after it: by their commands, or else by their specifications.
    """

    stages: Mapping[str, list[ModulePass]]
    emit: Callable[[ModuleOp, Target, Weights], Emitted]
    device: str
    takes: tuple[str, ...] = ()
    build: Callable[[Emitted], None] | None = None
    tuning: Tunable | None = None
    spent: Spent = field(default_factory=Spent)
    rounding: ModulePass | None = None
    calls: Callable[[bool], Override] = lambda specified: lambda op: None


def pipeline_for(target: Target, options: Options) -> Pipeline:
    own: Pipeline = import_module(f"{__name__}.{target.backend}").pipeline(target, options)
    takes = (*own.takes, *["calibrate"] * bool(own.rounding))
    for name, value in vars(options).items():
        if value is not None and name not in takes:
            raise Error(f"--{name} has no effect on the target {target.name!r} as it is set")
    if own.tuning:
        last = list(own.stages)[-1]
        configure = ConfigurePass(target, own.tuning, options.tune, own.spent)
        own = replace(own, stages={**own.stages, last: [configure, *own.stages[last]]})
    portable: list[ModulePass] = [SimplifyPass(), FoldScalesPass()]
    return replace(own, stages={PORTABLE_STAGE: portable, **own.stages}, takes=takes)
