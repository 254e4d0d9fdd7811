"""The export to upstream MLIR."""

from xdsl.passes import ModulePass

from accc.backends.mlir.emit import emit
from accc.driver.pipelines import Options, Pipeline
from accc.passes.allot_space import AllotSpacePass
from accc.passes.decompose import DecomposePass
from accc.passes.fuse import FusePass
from accc.passes.nn_to_looptree import NnToLooptreePass
from accc.passes.split_sums import SplitSumsPass
from accc.passes.tile import TilePass
from accc.targets import Target


def pipeline(target: Target, options: Options) -> Pipeline:
    stages: dict[str, list[ModulePass]] = {
        "fused": [DecomposePass(), SplitSumsPass(), FusePass()],
        "untiled": [NnToLooptreePass()],
        "looptree": [AllotSpacePass(target.settings["buffer"]), TilePass()],
    }
    return Pipeline(stages, emit, "cpu")
