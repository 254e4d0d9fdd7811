"""The passes that take a scratchpad accelerator's program from `nn` to fused ops in its formats."""

import os

from xdsl.passes import ModulePass

from accc.driver.pipelines import Options
from accc.passes.assign_formats import AssignFormatsPass
from accc.passes.assign_host import AssignHostPass
from accc.passes.decompose import DecomposePass
from accc.passes.fuse import FusePass
from accc.passes.quantize.rewrite import QuantizePass
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS
from accc.targets import Target
from accc.targets.numerics import AUTO


def is_lossy(target: Target) -> bool:
    settings = target.settings
    exact = settings["format"] == "float32" and settings["accumulator"] in (AUTO, "float32")
    return not exact or bool(settings["formats"])


def float_passes(target: Target) -> list[ModulePass]:
    """What comes before the formats are assigned."""
    return [DecomposePass(), AssignHostPass(tuple(target.settings["ops"])), FusePass()]


def fused_stage(target: Target, options: Options) -> list[ModulePass]:
    return [*float_passes(target), _formats_pass(target, options)]


def _formats_pass(target: Target, options: Options) -> ModulePass:
    settings = target.settings
    format, accumulator = settings["format"], settings["accumulator"]
    if format in FLOATS and not settings["formats"]:
        if accumulator not in (AUTO, *FLOATS):
            raise Error(f"{format} cannot be summed in {accumulator}; add --set format=int8")
        accumulator = "float32" if accumulator == AUTO else accumulator
        return AssignFormatsPass(format, accumulator, convert_on_host=True)
    # Unpacked weights are a tensor, which must be able to stay on chip.
    unpacks = {"elementwise", "slice", "concat"} <= set(settings["ops"]) and settings[
        "residency"
    ] == "on"
    return QuantizePass(
        format,
        accumulator,
        tuple(settings["formats"]),
        None if options.calibrate is None else os.fspath(options.calibrate),
        settings["buffer"] if unpacks else 0,
    )
