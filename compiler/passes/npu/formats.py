"""The passes that take a scratchpad accelerator's program from `nn` to fused ops in its formats."""

import os
from collections.abc import Sequence

from xdsl.passes import ModulePass

from accc.passes.nn.assign_formats import AssignFormatsPass
from accc.passes.nn.assign_host import AssignHostPass
from accc.passes.nn.decompose import DecomposePass
from accc.passes.nn.fuse import FusePass
from accc.passes.nn.quantize.rewrite import QuantizePass
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS
from accc.targets.npu.settings import NpuSettings
from accc.targets.numerics import AUTO, weights_entry


def is_lossy(settings: NpuSettings) -> bool:
    exact = settings.format == "float32" and settings.accumulator in (AUTO, "float32")
    return not exact or bool(settings.formats) or settings.weights != AUTO


def is_in_floats(settings: NpuSettings) -> bool:
    return settings.format in FLOATS and not settings.formats


def float_passes(settings: NpuSettings, narrowing: Sequence[ModulePass] = ()) -> list[ModulePass]:
    """What comes before the formats are assigned. Integer formats round narrow weights anew."""
    decompose = DecomposePass(("dequantize",) * is_in_floats(settings))
    return [decompose, *narrowing, AssignHostPass(tuple(settings.ops)), FusePass()]


def formats_pass(settings: NpuSettings, calibrate: str | os.PathLike[str] | None) -> ModulePass:
    format, accumulator = settings.format, settings.accumulator
    if is_in_floats(settings):
        if accumulator not in (AUTO, *FLOATS):
            raise Error(f"{format} cannot be summed in {accumulator}; add --set format=int8")
        accumulator = "float32" if accumulator == AUTO else accumulator
        return AssignFormatsPass(format, accumulator, convert_on_host=True)
    data = None if calibrate is None else os.fspath(calibrate)
    entries = *weights_entry(vars(settings)), *settings.formats
    return QuantizePass(format, accumulator, entries, data, settings.weight_block)
