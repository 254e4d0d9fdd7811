"""accc's dialects and passes by name, for `accc-opt` and the `xdsl.universe` entry point."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from xdsl.universe import Universe


def _lazy(module: str, name: str) -> Callable[[], Any]:
    return lambda: getattr(import_module(f"accc.{module}"), name)


DIALECTS = {name: _lazy(f"dialects.{name}", name.upper()) for name in ("nn", "looptree", "accel")}

PASSES = {
    "nn-decompose": _lazy("passes.decompose", "DecomposePass"),
    "nn-simplify": _lazy("passes.simplify", "SimplifyPass"),
    "nn-fold-scales": _lazy("passes.fold_scales", "FoldScalesPass"),
    "nn-fuse": _lazy("passes.fuse", "FusePass"),
    "nn-assign-host": _lazy("passes.assign_host", "AssignHostPass"),
    "nn-assign-formats": _lazy("passes.assign_formats", "AssignFormatsPass"),
    "convert-nn-to-looptree": _lazy("passes.nn_to_looptree", "NnToLooptreePass"),
    "looptree-shoehorn": _lazy("passes.shoehorn", "ShoehornPass"),
    "accel-cosma": _lazy("passes.cosma", "CosmaPass"),
    "looptree-tile": _lazy("passes.tile", "TilePass"),
    "convert-looptree-to-accel": _lazy("passes.looptree_to_accel", "LooptreeToAccelPass"),
    "accel-place-buffers": _lazy("passes.place_buffers", "PlaceBuffersPass"),
    "looptree-assign-layouts": _lazy("passes.assign_layouts", "AssignLayoutsPass"),
    "looptree-pack-operands": _lazy("passes.pack_operands", "PackOperandsPass"),
    "looptree-tile-gpu": _lazy("passes.tile_gpu", "TileGpuPass"),
}

UNIVERSE = Universe(all_dialects=DIALECTS, all_passes=PASSES)
