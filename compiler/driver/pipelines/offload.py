"""Accelerators that the host calls for single operations: VTA, FlexASR, HLSCNN and users' own."""

import os

from xdsl.passes import ModulePass

from accc.backends.offload.emit import emit
from accc.driver.pipelines import Options, Pipeline
from accc.passes.encode_calls import EncodeCallsPass
from accc.passes.fuse import FusePass
from accc.passes.match import MatchPass
from accc.passes.offload import accelerators
from accc.passes.schedule_calls import ScheduleCallsPass
from accc.passes.simplify import SimplifyPass
from accc.targets import Target


def pipeline(target: Target, options: Options) -> Pipeline:
    accelerators.load(target)  # a fault in a user's file is reported before any work is done
    code = tuple(f"{name}={path}" for name, path in target.code.items())
    stages: dict[str, list[ModulePass]] = {
        "matched": [MatchPass(code=code), SimplifyPass(), FusePass()],
        "encoded": [EncodeCallsPass(code=code, calibration=os.fspath(options.calibrate or ""))],
        "accel": [ScheduleCallsPass(code=code)],
    }
    return Pipeline(stages, emit, "accelerator", ("calibrate",))
