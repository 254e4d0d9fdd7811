"""The passes of each back end, in the stages at which the IR can be emitted and resumed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.backends.cuda import emit as cuda
from accc.backends.emitted import Emitted
from accc.backends.ila import emit as ila
from accc.passes.assign_formats import AssignFormatsPass
from accc.passes.assign_host import AssignHostPass
from accc.passes.assign_layouts import AssignLayoutsPass
from accc.passes.cosma import CosmaPass
from accc.passes.decompose import DecomposePass
from accc.passes.fold_scales import FoldScalesPass
from accc.passes.fuse import FusePass
from accc.passes.looptree_to_accel import LooptreeToAccelPass
from accc.passes.nn_to_looptree import NnToLooptreePass
from accc.passes.pack_operands import PackOperandsPass
from accc.passes.place_buffers import PlaceBuffersPass
from accc.passes.shoehorn import ShoehornPass
from accc.passes.simplify import SimplifyPass
from accc.passes.tile import TilePass
from accc.passes.tile_gpu import TileGpuPass
from accc.targets import Target

# The one stage whose IR is the same for every target.
PORTABLE_STAGE = "nn"


@dataclass(frozen=True)
class Pipeline:
    """`stages` maps each stage, in order, to the passes that lead to it from the one before."""

    stages: Mapping[str, list[ModulePass]]
    emit: Callable[[ModuleOp, Target], Emitted]


def _ila(settings: Mapping[str, Any]) -> dict[str, list[ModulePass]]:
    capacity = settings["buffer"]
    return {
        "fused": [
            DecomposePass(),
            AssignHostPass(tuple(settings["ops"])),
            FusePass(),
            AssignFormatsPass(settings["format"], settings["accumulator"], convert_on_host=True),
        ],
        "untiled": [NnToLooptreePass()],
        "looptree": [ShoehornPass(capacity), CosmaPass(capacity, settings["effort"]), TilePass()],
        "accel": [LooptreeToAccelPass(), PlaceBuffersPass(capacity)],
    }


def _cuda(settings: Mapping[str, Any]) -> dict[str, list[ModulePass]]:
    tf32 = settings["precision"] == "tf32"
    format = "float32" if tf32 else settings["precision"]
    return {
        "fused": [DecomposePass(), FusePass(), AssignFormatsPass(format), FusePass()],
        "untiled": [NnToLooptreePass(), AssignLayoutsPass(), PackOperandsPass()],
        "looptree": [TileGpuPass(settings["arch"], settings["multiprocessors"], tf32)],
    }


_BACKENDS = {"ila": (_ila, ila.emit), "cuda": (_cuda, cuda.emit)}


def pipeline_for(target: Target) -> Pipeline:
    stages, emit = _BACKENDS[target.backend]
    portable: list[ModulePass] = [SimplifyPass(), FoldScalesPass()]
    return Pipeline({PORTABLE_STAGE: portable, **stages(target.settings)}, emit)
