"""NVIDIA GPUs."""

import json
import logging

from xdsl.passes import ModulePass

from accc.backends.cuda.emit import emit
from accc.backends.emitted import Emitted
from accc.driver.pipelines import Options, Pipeline
from accc.passes.assign_formats import AssignFormatsPass
from accc.passes.assign_layouts import AssignLayoutsPass
from accc.passes.decompose import DecomposePass
from accc.passes.fuse import FusePass
from accc.passes.nn_to_looptree import NnToLooptreePass
from accc.passes.pack_operands import PackOperandsPass
from accc.passes.tile_gpu import TileGpuPass
from accc.runtime import artifact
from accc.runtime.cuda.nvrtc import compile_plan
from accc.runtime.errors import UnavailableError
from accc.targets import Target

_log = logging.getLogger("accc")


def pipeline(target: Target, options: Options) -> Pipeline:
    settings = target.settings
    tf32 = settings["precision"] == "tf32"
    format = "float32" if tf32 else settings["precision"]
    stages: dict[str, list[ModulePass]] = {
        "fused": [DecomposePass(), FusePass(), AssignFormatsPass(format), FusePass()],
        "untiled": [NnToLooptreePass(), AssignLayoutsPass(), PackOperandsPass()],
        "looptree": [TileGpuPass(settings["arch"], settings["multiprocessors"], tf32)],
    }
    return Pipeline(stages, emit, "gpu", build=_build_kernels)


def _build_kernels(emitted: Emitted) -> None:
    """Compile now, into the cache, so that loading is quick and a bad kernel is found early."""
    plan = json.loads(emitted.files[artifact.PLAN])
    try:
        compile_plan(plan, lambda name: str(emitted.files[name]), plan["arch"])
    except UnavailableError:
        _log.info("NVRTC is not installed, so the kernels will be compiled where they run")
