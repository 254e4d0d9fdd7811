"""The passes that take a scratchpad accelerator's program from `nn` to fused ops in its formats."""

import os

from xdsl.passes import ModulePass

from accc.passes.nn.assign_formats import AssignFormatsPass
from accc.passes.nn.assign_host import AssignHostPass
from accc.passes.nn.decompose import DecomposePass
from accc.passes.nn.fuse import FusePass
from accc.passes.nn.quantize.rewrite import QuantizePass
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS
from accc.targets.npu.settings import NpuSettings
from accc.targets.numerics import AUTO


def is_lossy(settings: NpuSettings) -> bool:
    exact = settings.format == "float32" and settings.accumulator in (AUTO, "float32")
    return not exact or bool(settings.formats)


def float_passes(settings: NpuSettings) -> list[ModulePass]:
    """What comes before the formats are assigned."""
    return [DecomposePass(), AssignHostPass(tuple(settings.ops)), FusePass()]


def formats_pass(
    settings: NpuSettings, capacity: int, calibrate: str | os.PathLike[str] | None
) -> ModulePass:
    format, accumulator = settings.format, settings.accumulator
    if format in FLOATS and not settings.formats:
        if accumulator not in (AUTO, *FLOATS):
            raise Error(f"{format} cannot be summed in {accumulator}; add --set format=int8")
        accumulator = "float32" if accumulator == AUTO else accumulator
        return AssignFormatsPass(format, accumulator, convert_on_host=True)
    # Unpacked weights are a tensor, which must be able to stay on chip.
    unpacks = {"elementwise", "slice", "concat"} <= set(settings.ops) and settings.residency
    data = None if calibrate is None else os.fspath(calibrate)
    return QuantizePass(format, accumulator, tuple(settings.formats), data, capacity * unpacks)
