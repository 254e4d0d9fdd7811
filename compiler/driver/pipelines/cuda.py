"""NVIDIA GPUs."""

import json
import logging

from xdsl.passes import ModulePass

from accc.backends.cuda.emit import emit
from accc.backends.emitted import Emitted
from accc.driver.pipelines import Options, Pipeline
from accc.driver.tuning.configure import ConfigurePass, Tunable
from accc.driver.tuning.sparsity import MeasureSparsityPass
from accc.passes.assign_formats import AssignFormatsPass
from accc.passes.assign_layouts import AssignLayoutsPass
from accc.passes.choose_sparse import ChooseSparsePass
from accc.passes.decompose import DecomposePass
from accc.passes.fold_transposes import FoldTransposesPass
from accc.passes.fuse import FusePass
from accc.passes.index_slices import IndexSlicesPass
from accc.passes.nn_to_looptree import NnToLooptreePass
from accc.passes.pack_operands import PackOperandsPass
from accc.passes.split_sums import SplitSumsPass
from accc.passes.tile_gpu import TileGpuPass
from accc.runtime import artifact
from accc.runtime.cuda.nvrtc import compile_plan
from accc.runtime.errors import UnavailableError
from accc.targets import Target
from accc.targets.gpu import Gpu

_log = logging.getLogger("accc")

# The lanes of a warp share a long sum.
_LONGEST_SUM = 65536


def pipeline(target: Target, options: Options) -> Pipeline:
    settings = target.settings
    tf32 = settings["precision"] == "tf32"
    format = "float32" if tf32 else settings["precision"]
    gpu = Gpu(settings["arch"], settings["multiprocessors"])
    tile = TileGpuPass(gpu.arch, gpu.multiprocessors, tf32)
    tuning = Tunable(
        f"CUDA {gpu.arch} x{gpu.multiprocessors}", tile.task_of, None, 1e-3 + 4e-3 * tf32
    )
    choose = ChooseSparsePass(settings["sparse"], gpu.arch, gpu.multiprocessors, tf32)
    layouts: list[ModulePass] = [AssignLayoutsPass(), PackOperandsPass(gpu.has_wgmma)]
    configure = ConfigurePass(target, tuning, options.tune)
    measure = MeasureSparsityPass(choose, layouts, configure)
    stages: dict[str, list[ModulePass]] = {
        "fused": [
            DecomposePass(),
            SplitSumsPass(_LONGEST_SUM),
            IndexSlicesPass(),
            FusePass(),
            rounding := AssignFormatsPass(format),
            FusePass(),
        ],
        "untiled": [
            NnToLooptreePass(),
            FoldTransposesPass(),
            *[measure] * (settings["sparse"] == "auto"),
            choose,
            *layouts,
        ],
        "looptree": [tile],
    }
    return Pipeline(
        stages,
        emit,
        "gpu",
        ("tune",),
        _build_kernels,
        tuning,
        configure.spent,
        None if format == "float32" else rounding,
    )


def _build_kernels(emitted: Emitted) -> None:
    """Compile now, into the cache, so that loading is quick and a bad kernel is found early."""
    plan = json.loads(emitted.files[artifact.PLAN])
    try:
        compile_plan(plan, lambda name: str(emitted.files[name]), plan["arch"])
    except UnavailableError:
        _log.info("NVRTC is not installed, so the kernels will be compiled where they run")
