"""GPUs and CPUs, through OpenCL."""

from xdsl.passes import ModulePass

from accc.backends.opencl.emit import emit
from accc.driver.pipelines import Options, Pipeline
from accc.passes.assign_layouts import AssignLayoutsPass
from accc.passes.decompose import DecomposePass
from accc.passes.fuse import FusePass
from accc.passes.nn_to_looptree import NnToLooptreePass
from accc.passes.tile_opencl import TileOpenclPass
from accc.targets import Target


def pipeline(target: Target, options: Options) -> Pipeline:
    stages: dict[str, list[ModulePass]] = {
        "fused": [DecomposePass(), FusePass()],
        "untiled": [NnToLooptreePass(), AssignLayoutsPass()],
        "looptree": [TileOpenclPass()],
    }
    return Pipeline(stages, emit, "opencl")
