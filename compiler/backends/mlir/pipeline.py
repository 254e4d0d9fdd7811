"""The export to upstream MLIR."""

from xdsl.passes import ModulePass

from accc.backends.backend import Backend, Options, Pipeline
from accc.backends.mlir.emit import emit
from accc.dialects import accel
from accc.passes.looptree.allot_space import AllotSpacePass
from accc.passes.looptree.nn_to_looptree import NnToLooptreePass
from accc.passes.looptree.tile import TilePass
from accc.passes.nn.decompose import DecomposePass
from accc.passes.nn.fuse import FusePass
from accc.passes.nn.split_sums import SplitSumsPass
from accc.targets import Target
from accc.targets.mlir.settings import MlirSettings
from accc.targets.resources import Level, Resources

_RESOURCES = Resources([Level(accel.SCRATCHPAD, circular=True)], ("sequential",))


def pipeline(target: Target[MlirSettings], options: Options) -> Pipeline:
    stages: dict[str, list[ModulePass]] = {
        "fused": [DecomposePass(), SplitSumsPass(), FusePass()],
        "untiled": [NnToLooptreePass()],
        "looptree": [AllotSpacePass(target.settings.buffer), TilePass()],
    }
    return Pipeline(
        stages,
        emit,
        "cpu",
        _RESOURCES,
    )


BACKEND = Backend(MlirSettings, pipeline)
