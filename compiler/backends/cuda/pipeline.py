"""NVIDIA GPUs."""

import json
import logging

from xdsl.passes import ModulePass

from accc.backends.backend import Backend, Options, Pipeline, narrowing_of
from accc.backends.cuda.emit import emit
from accc.backends.cuda.joining import join
from accc.backends.emitted import Emitted
from accc.passes.cuda.choose_sparse import ChooseSparsePass
from accc.passes.cuda.distribute import DistributePass
from accc.passes.cuda.fuse_prologues import FuseProloguesPass
from accc.passes.cuda.measure_sparsity import MeasureSparsityPass
from accc.passes.cuda.pack_operands import PackOperandsPass
from accc.passes.cuda.pad_results import PadResultsPass
from accc.passes.cuda.pad_with_zeros import PadWithZerosPass
from accc.passes.cuda.plan_launch import PlanLaunchPass
from accc.passes.cuda.specialise_warps import SpecialiseWarpsPass
from accc.passes.cuda.split_reductions import EVEN_LENGTH, LONGEST_SUM, SplitReductionsPass
from accc.passes.cuda.tile_gpu import TileGpuPass
from accc.passes.cuda.winograd import WinogradPass
from accc.passes.looptree.assign_layouts import AssignLayoutsPass
from accc.passes.looptree.cache_in_place import CacheInPlacePass
from accc.passes.looptree.concatenate_in_place import ConcatenateInPlacePass
from accc.passes.looptree.configure import ConfigurePass, Tunable
from accc.passes.looptree.fold_transposes import FoldTransposesPass
from accc.passes.looptree.fuse_epilogues import FuseEpiloguesPass
from accc.passes.looptree.join_maps import JoinMapsPass
from accc.passes.looptree.join_products import JoinProductsPass
from accc.passes.looptree.nn_to_looptree import NnToLooptreePass
from accc.passes.looptree.widen_weights import WidenWeightsPass
from accc.passes.nn.assign_formats import AssignFormatsPass
from accc.passes.nn.attention.recognise import RecogniseAttentionPass
from accc.passes.nn.decompose import DecomposePass
from accc.passes.nn.fuse import FusePass
from accc.passes.nn.index_slices import IndexSlicesPass
from accc.passes.nn.merge_shortcuts import MergeShortcutsPass
from accc.passes.nn.place_state import PlaceStatePass
from accc.passes.nn.pool_first import PoolFirstPass
from accc.passes.nn.quantize.fold import FoldQuantisationPass
from accc.passes.nn.quantize.only_products import QuantizeProductsPass
from accc.passes.nn.share_concatenations import ShareConcatenationsPass
from accc.passes.nn.split_gates import SplitGatesPass
from accc.passes.nn.split_sums import SplitSumsPass
from accc.runtime import artifact
from accc.runtime.cuda.nvrtc import compile_plan
from accc.runtime.errors import Error, UnavailableError
from accc.targets import Target
from accc.targets.cuda.product import FRAGMENTS
from accc.targets.cuda.settings import QUANTISED, CudaSettings
from accc.targets.cuda.units import MMA_FP8, UNITS
from accc.targets.resources import Level, Resources

_log = logging.getLogger("accc")

_RESOURCES = Resources(
    (Level("registers"), Level("shared"), Level(FRAGMENTS)),
    ("sequential", "pipelined", "unrolled", "grid", "thread"),
    UNITS,
    masks=True,
)


def pipeline(target: Target[CudaSettings], options: Options) -> Pipeline:
    settings = target.settings
    tf32 = settings.precision == "tf32"
    format = "float32" if tf32 else settings.precision
    gpu = settings.gpu
    tile = TileGpuPass(gpu.arch, gpu.multiprocessors, tf32)
    tuning = Tunable(
        f"CUDA {gpu.arch} x{gpu.multiprocessors}", tile.task_of, None, 1e-3 + 4e-3 * tf32
    )
    choose = ChooseSparsePass(settings.sparse, gpu.arch, gpu.multiprocessors, tf32)
    layouts: list[ModulePass] = [AssignLayoutsPass(), PackOperandsPass(gpu.has_wgmma)]
    layouts += [WinogradPass(gpu.arch, gpu.multiprocessors, tf32)]
    layouts += [PadResultsPass(), ConcatenateInPlacePass(), CacheInPlacePass()]
    layouts += [JoinProductsPass(), JoinMapsPass()]
    layouts += [SplitReductionsPass(gpu.multiprocessors), FuseProloguesPass(gpu.has_wgmma)]
    configure = ConfigurePass(target, tuning, options.tune)
    measure = MeasureSparsityPass(choose, layouts, configure, settings.precision)
    narrowing = narrowing_of(settings, options)
    if narrowing and format in QUANTISED:
        raise Error(f"narrow weights meet float activations; use precision=float16, not {format}")
    stages: dict[str, list[ModulePass]] = {
        "fused": [
            RecogniseAttentionPass(float64=False),
            DecomposePass(("attention", "dequantize")),
            *narrowing,
            SplitSumsPass(LONGEST_SUM, EVEN_LENGTH),
            IndexSlicesPass(),
            *[MergeShortcutsPass()] * (format not in QUANTISED),  # its inputs would share a scale
            PoolFirstPass(),
            ShareConcatenationsPass(),
            FusePass(),
            SplitGatesPass(),
            FusePass(),
            FoldQuantisationPass(),
            rounding := _rounding(settings, format, options),
            PlaceStatePass(whole=True),
            FusePass(),
        ],
        "untiled": [
            NnToLooptreePass(),
            FoldTransposesPass(),
            FuseEpiloguesPass(),
            PadWithZerosPass(),
            *[measure] * (settings.sparse == "auto"),
            choose,
            *layouts,
        ],
        "looptree": [tile, WidenWeightsPass()],
        "kernel": [
            DistributePass(),
            SpecialiseWarpsPass(gpu.arch, gpu.multiprocessors),
            PlanLaunchPass(gpu.arch, gpu.multiprocessors),
        ],
    }
    return Pipeline(
        stages,
        emit,
        "gpu",
        _RESOURCES,
        _build_kernels,
        tuning,
        multiplies_float8=MMA_FP8.runs_on(gpu),
        rounding=None if format == "float32" and not narrowing else rounding,
    )


def _rounding(settings: CudaSettings, format: str, options: Options) -> ModulePass:
    if format not in QUANTISED:
        return AssignFormatsPass(format)
    if format == "fp8" and not MMA_FP8.runs_on(settings.gpu):
        raise Error(f"{settings.gpu.arch} has no fp8 tensor cores; use precision=int8")
    return QuantizeProductsPass(QUANTISED[format], options.data)


def _build_kernels(emitted: Emitted) -> None:
    """Compile now, into the cache, so that loading is quick and a bad kernel is found early."""
    plan = json.loads(emitted.files[artifact.PLAN])
    try:
        compile_plan(plan, lambda name: str(emitted.files[name]), plan["arch"])
    except UnavailableError:
        _log.info("NVRTC is not installed, so the kernels will be compiled where they run")


BACKEND = Backend(
    CudaSettings,
    pipeline,
    lambda settings, timed: 8,
    fills_machine=True,
    aligned_channels=32,
    join=join,
)
