"""Scratchpad accelerators of the `npu` family."""

from dataclasses import replace
from typing import Any

from xdsl.passes import ModulePass

from accc.backends.ila.emit import emit
from accc.driver.numerics import fused_stage, is_lossy
from accc.driver.pipelines import Options, Pipeline
from accc.passes.chip import UNLIMITED
from accc.passes.cosma import CosmaPass
from accc.passes.looptree_to_accel import LooptreeToAccelPass
from accc.passes.nn_to_looptree import NnToLooptreePass
from accc.passes.offer_fusion import OfferFusionPass
from accc.passes.place_buffers import PlaceBuffersPass
from accc.passes.shoehorn import ShoehornPass
from accc.passes.tile import TilePass
from accc.runtime.errors import Error
from accc.targets import Target
from accc.targets.backends.ila import array_shape


def pipeline(target: Target, options: Options) -> Pipeline:
    settings = target.settings
    on = {key for key, value in settings.items() if value == "on"}
    buffer, bank = settings["buffer"], settings["bank"]
    budget, capacity = (buffer, UNLIMITED) if isinstance(buffer, str) else (None, buffer)
    if budget and "tiling" in on:
        raise Error(f"buffer={budget} is a size for whole operators; add --set tiling=off")
    if not on & {"tiling", "residency"}:
        raise Error("with tiling=off all tensors are resident, so residency cannot be off too")
    memories = {key: settings[key] for key in ("weight_buffer", "accumulator_buffer", "bank")}
    rows, columns = array_shape(settings["array"]) if "align_tiles" in on else (1, 1)
    chip: dict[str, Any] = memories | {"rows": rows, "columns": columns}
    chip |= {key: key in on for key in ("double_buffer", "tiling")}

    offers: list[ModulePass] = [ShoehornPass(capacity, "residency" in on, **chip)]
    if on >= {"tiling", "residency", "fusion"} and "double_buffer" not in on:
        offers.append(OfferFusionPass(capacity, **chip))
    fused = fused_stage(replace(target, settings={**settings, "buffer": capacity}), options)
    stages: dict[str, list[ModulePass]] = {
        "fused": fused,
        "untiled": [NnToLooptreePass()],
        "looptree": [
            *offers,
            CosmaPass(capacity, settings["effort"], bank, budget),
            TilePass(**chip),
        ],
        "accel": [LooptreeToAccelPass(), PlaceBuffersPass(buffer, **memories)],
    }
    return Pipeline(stages, emit, "accelerator", rounding=fused[-1] if is_lossy(target) else None)
