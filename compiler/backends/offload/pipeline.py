"""Accelerators that the host calls for single operations: VTA, FlexASR, HLSCNN and users' own."""

import os

from xdsl.passes import ModulePass

from accc.backends.backend import Backend, Options, Pipeline
from accc.backends.offload.emit import emit
from accc.dialects.nn.evaluation import Override
from accc.passes.nn.fuse import FusePass
from accc.passes.nn.simplify import SimplifyPass
from accc.passes.offload.encode_calls import EncodeCallsPass
from accc.passes.offload.match import MatchPass
from accc.passes.offload.schedule_calls import ScheduleCallsPass
from accc.passes.offload.simulation import CallSimulator
from accc.passes.offload.tile_calls import TileCallsPass
from accc.targets import Target
from accc.targets.offload import accelerators
from accc.targets.offload.settings import OffloadSettings


def pipeline(target: Target[OffloadSettings], options: Options) -> Pipeline:
    found = accelerators.load(target)  # a fault in a user's file is reported before any work
    code = tuple(f"{name}={path}" for name, path in target.code.items())
    data = os.fspath(options.calibrate or "")
    encode = EncodeCallsPass(code=code, calibration=data)
    stages: dict[str, list[ModulePass]] = {
        "matched": [MatchPass(code=code, calibration=data), SimplifyPass(), FusePass()],
        "encoded": [encode],
        "accel": [ScheduleCallsPass(code=code), tile := TileCallsPass(code=code)],
    }

    def calls(specified: bool) -> Override:
        return CallSimulator(found, specified).kernel

    return Pipeline(stages, emit, "accelerator", rounding=encode, calls=calls, completion=tile)


BACKEND = Backend(OffloadSettings, pipeline)
