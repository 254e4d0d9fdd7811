"""Scratchpad accelerators of the `npu` family."""

import json
import logging
from math import gcd
from typing import Any

from xdsl.passes import ModulePass

from accc.backends.backend import Backend, Options, Pipeline, narrowing_of
from accc.backends.npu.emit import emit
from accc.dialects import accel
from accc.passes.looptree.nn_to_looptree import NnToLooptreePass
from accc.passes.looptree.tile import TilePass
from accc.passes.npu.cosma import CosmaPass
from accc.passes.npu.dependences import AddDependencesPass
from accc.passes.npu.fit_chip import FitChipPass
from accc.passes.npu.fold_copies import FoldCopiesPass
from accc.passes.npu.formats import float_passes, formats_pass, host_pass, is_in_floats, is_lossy
from accc.passes.npu.fusion_candidates import FusionCandidatesPass
from accc.passes.npu.looptree_to_accel import LooptreeToAccelPass
from accc.passes.npu.map_leaves import MapLeavesPass
from accc.passes.npu.narrow_records import NarrowRecordsPass
from accc.passes.npu.order_axes import OrderAxesPass
from accc.passes.npu.place_buffers import PlaceBuffersPass
from accc.passes.npu.rotate_tensors import RotateTensorsPass
from accc.passes.npu.shoehorn import ShoehornPass
from accc.runtime.errors import Error
from accc.targets import Target
from accc.targets.npu.chip import UNLIMITED
from accc.targets.npu.levels import inversions
from accc.targets.npu.rtl import design_of
from accc.targets.npu.settings import NpuSettings, array_shape
from accc.targets.resources import Level, Resources

_LARGEST_STEP = 16

_RESOURCES = Resources(
    [Level(name, circular=True, double=True) for name in accel.LEVELS],
    ("sequential", "pipelined", "unit"),
    records=True,
    masks=True,
    cores=True,
)


def pipeline(target: Target[NpuSettings], options: Options) -> Pipeline:
    settings = target.settings
    if settings.rtl:
        design_of(settings)
    buffer, bank = settings.buffer, settings.bank
    budget, capacity = (buffer, UNLIMITED) if isinstance(buffer, str) else (None, buffer)
    if budget and settings.tiling:
        raise Error(f"buffer={budget} is a size for whole operators; add --set tiling=off")
    if not (settings.tiling or settings.residency):
        raise Error("with tiling=off all tensors are resident, so residency cannot be off too")
    memories = {
        "weight_buffer": settings.weight_buffer,
        "accumulator_buffer": settings.accumulator_buffer,
        "bank": bank,
    }
    hardware = settings.hardware
    for warning in inversions(hardware.levels):
        logging.getLogger("accc").warning(warning)
    if hardware.needs_mapping and settings.weights != "auto":
        raise Error(
            f"weights={settings.weights} needs a decoder between the scratchpad and the array, "
            "which a machine with further levels or a mapped array lacks; use --set weights=auto"
        )
    rows, columns = hardware.shape[:2] if settings.align_tiles else (1, 1)
    machine = {key: value for key, value in settings.as_dict().items() if key != "formats"}
    costs: dict[str, Any] = {"objective": settings.objective, "machine": json.dumps(machine)}
    double = None if settings.double_buffer == "auto" else settings.double_buffer
    chip: dict[str, Any] = memories | costs | {"rows": rows, "columns": columns}
    chip |= {"double_buffer": double, "tiling": settings.tiling}

    candidates: list[ModulePass] = [ShoehornPass(capacity, settings.residency, **chip)]
    if settings.tiling and settings.residency and settings.fusion:
        candidates.append(FusionCandidatesPass(capacity, effort=settings.effort, **chip))
    rounding = formats_pass(settings, options.calibrate)
    narrowing = narrowing_of(settings, options) if is_in_floats(settings) else []
    stages: dict[str, list[ModulePass]] = {
        "fused": [
            *float_passes(settings, narrowing),
            rounding,
            host_pass(settings),
            *[FitChipPass()] * settings.rtl,
        ],
        "untiled": [
            NnToLooptreePass(),
            *[FoldCopiesPass()] * (settings.tiling and not settings.rtl),
            NarrowRecordsPass(capacity),
        ],
        "looptree": [
            RotateTensorsPass() if settings.rtl else OrderAxesPass(),
            *candidates,
            CosmaPass(capacity, settings.effort, bank, budget, **costs),
            TilePass(**chip),
        ],
        "accel": [
            LooptreeToAccelPass(),
            PlaceBuffersPass(buffer, **memories),
            *[MapLeavesPass(**costs)] * (not hardware.is_plain or bool(settings.mappings)),
            AddDependencesPass(),
        ],
    }
    return Pipeline(
        stages,
        emit,
        "accelerator",
        _RESOURCES,
        completion=AddDependencesPass(),
        rounding=rounding if is_lossy(settings) else None,
    )


def _channel_step(settings: NpuSettings, timed: bool) -> int:
    """An array takes as long for part of its width as for all."""
    return gcd(*array_shape(settings.array)[:2], _LARGEST_STEP) if timed else 1


BACKEND = Backend(NpuSettings, pipeline, _channel_step, cache_step=32)
