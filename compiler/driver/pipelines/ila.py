"""Scratchpad accelerators of the `npu` family."""

from xdsl.passes import ModulePass

from accc.backends.ila.emit import emit
from accc.driver.numerics import fused_stage, options_taken
from accc.driver.pipelines import Options, Pipeline
from accc.passes.cosma import CosmaPass
from accc.passes.looptree_to_accel import LooptreeToAccelPass
from accc.passes.nn_to_looptree import NnToLooptreePass
from accc.passes.place_buffers import PlaceBuffersPass
from accc.passes.shoehorn import ShoehornPass
from accc.passes.tile import TilePass
from accc.targets import Target


def pipeline(target: Target, options: Options) -> Pipeline:
    capacity, effort = target.settings["buffer"], target.settings["effort"]
    stages: dict[str, list[ModulePass]] = {
        "fused": fused_stage(target, options),
        "untiled": [NnToLooptreePass()],
        "looptree": [ShoehornPass(capacity), CosmaPass(capacity, effort), TilePass()],
        "accel": [LooptreeToAccelPass(), PlaceBuffersPass(capacity)],
    }
    return Pipeline(stages, emit, "accelerator", options_taken(target))
