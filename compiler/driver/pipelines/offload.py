"""Accelerators that the host calls for single operations: VTA, FlexASR, HLSCNN and users' own."""

import os

from xdsl.passes import ModulePass

from accc.backends.offload.emit import emit
from accc.driver.pipelines import Options, Pipeline
from accc.passes.encode_calls import EncodeCallsPass
from accc.passes.evaluation import Override
from accc.passes.fuse import FusePass
from accc.passes.match import MatchPass
from accc.passes.offload import accelerators
from accc.passes.offload.simulation import CallSimulator
from accc.passes.schedule_calls import ScheduleCallsPass
from accc.passes.simplify import SimplifyPass
from accc.targets import Target


def pipeline(target: Target, options: Options) -> Pipeline:
    found = accelerators.load(target)  # a fault in a user's file is reported before any work
    code = tuple(f"{name}={path}" for name, path in target.code.items())
    data = os.fspath(options.calibrate or "")
    encode = EncodeCallsPass(code=code, calibration=data)
    stages: dict[str, list[ModulePass]] = {
        "matched": [MatchPass(code=code, calibration=data), SimplifyPass(), FusePass()],
        "encoded": [encode],
        "accel": [ScheduleCallsPass(code=code)],
    }

    def calls(specified: bool) -> Override:
        return CallSimulator(found, specified).kernel

    return Pipeline(stages, emit, "accelerator", rounding=encode, calls=calls)
