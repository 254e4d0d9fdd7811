"""What a back end is to the rest of the compiler. Each package here exports one `BACKEND`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Generic, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.backends.emitted import Emitted
from accc.dialects import program
from accc.dialects.nn.evaluation import Override
from accc.dialects.text import new_context
from accc.dialects.weights import Weights, attach_weights
from accc.passes.looptree.configure import Budget, ConfigurePass, Tunable
from accc.passes.nn.fold_scales import FoldScalesPass
from accc.passes.nn.quantize.narrowing import NarrowWeightsPass
from accc.passes.nn.simplify import SimplifyPass
from accc.passes.nn.widen_float8 import WidenFloat8Pass
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.numbers.spec import Spec
from accc.targets import Target
from accc.targets.loader import SETTINGS
from accc.targets.numerics import AUTO
from accc.targets.resources import Resources
from accc.targets.settings import Settings

# The one stage whose IR is the same for every target.
PORTABLE_STAGE = "nn"
# The stage whose passes tile the nests. A tunable back end's follow each nest's configuration.
TILED_STAGE = "looptree"

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Options:
    """What the user asked of this one compilation, apart from the target."""

    calibrate: str | os.PathLike[str] | None = None
    tune: Budget | None = None

    @property
    def data(self) -> str | None:
        """`calibrate`, as the option of a pass."""
        return None if self.calibrate is None else os.fspath(self.calibrate)


@dataclass(frozen=True)
class Pipeline:
    """`stages` maps each stage, in order, to the passes that lead to it from the one before.

    `device` is what the report calls the place where offloaded layers run. From `TILED_STAGE` on,
    nests must keep to the `resources`. `build` does what can be done with the emitted files ahead
    of loading, such as compiling kernels into the cache. `completion` fills in what the last
    stage's IR leaves open, if a compilation resumes from there.

    With `tuning`, nests get their configurations at the start of `TILED_STAGE`. `rounding` is the
    pass that gives tensors lossy formats. `calls` makes the `Override` that computes calls after
    it: by their commands, or else by their specifications.
    """

    stages: Mapping[str, list[ModulePass]]
    emit: Callable[[ModuleOp, Target[Any], Weights], Emitted]
    device: str
    resources: Resources | None = None
    build: Callable[[Emitted], None] | None = None
    tuning: Tunable | None = None
    completion: ModulePass | None = None
    rounding: ModulePass | None = None
    calls: Callable[[bool], Override] = lambda specified: lambda op: None
    multiplies_float8: bool = False

    def is_lossy(self, step: ModulePass) -> bool:
        """Weights may be narrowed some passes before the `rounding`, which comes last."""
        return step is self.rounding or isinstance(step, NarrowWeightsPass)

    def round(self, module: ModuleOp, target: Target[Any], weights: Weights) -> None:
        """Take a module that was just imported through the `rounding`, and no further."""
        module.attributes[program.TARGET] = program.to_attribute(target.describe())
        attach_weights(ctx := new_context(), weights)
        for step in (step for passes in self.stages.values() for step in passes):
            step.apply(ctx, module)
            weights.drop_unused(module)
            if step is self.rounding:
                break


@dataclass(frozen=True)
class Backend(Generic[S]):
    """`channel_step` gives the multiple of channels that its kernels use fully, for `accc prune`.

    It takes whether time is the measure. Wide layers meet their estimated time only with a multiple
    of `aligned_channels`. A back end that `fills_machine` gains nothing from running several
    sessions side by side. In a folder of several sizes, programs read one weights file if the back
    end `shares_weights`, and `join` may change the files, given each program's manifest. The
    capacities of a decoder's programs lie about `cache_step` tokens apart, or more.
    """

    settings: type[S]
    pipeline: Callable[[Target[S], Options], Pipeline]
    channel_step: Callable[[S, bool], int] = field(default=lambda settings, timed: 1)
    fills_machine: bool = False
    shares_weights: bool = True
    cache_step: int = 128
    aligned_channels: int = 1
    join: (
        Callable[[Mapping[str, Any], dict[str, str | bytes], Mapping[str, Array]], None] | None
    ) = None


def narrowing_of(settings: Any, options: Options) -> list[ModulePass]:
    """The pass, if any, that the settings `weights` and `weight_block` ask for."""
    if settings.weights == AUTO:
        return []
    bits = Spec.parse(settings.weights).bits
    return [NarrowWeightsPass(bits, settings.weight_block, options.data)]


def backend_of(name: str) -> Backend[Any]:
    """Imported on demand, so that a compilation loads only its own back end."""
    if name not in SETTINGS:
        raise Error(f"this version of accc has no back end {name!r}")
    backend: Backend[Any] = import_module(f"{__package__}.{name}.pipeline").BACKEND
    return backend


def pipeline_for(target: Target[Any], options: Options) -> Pipeline:
    own = backend_of(target.backend).pipeline(target, options)
    for name, used in (("calibrate", own.rounding), ("tune", own.tuning)):
        if getattr(options, name) is not None and used is None:
            raise Error(f"--{name} has no effect on the target {target.name!r} as it is set")
    stages = {PORTABLE_STAGE: [SimplifyPass(), FoldScalesPass()], **own.stages}
    first = next(iter(own.stages))
    stages[first] = [WidenFloat8Pass(own.multiplies_float8), *stages[first]]
    if own.tuning:
        stages[TILED_STAGE] = [
            ConfigurePass(target, own.tuning, options.tune),
            *stages[TILED_STAGE],
        ]
    return replace(own, stages=stages)
