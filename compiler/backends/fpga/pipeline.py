"""Intel FPGAs."""

from xdsl.passes import ModulePass

from accc.backends.backend import Backend, Options, Pipeline
from accc.backends.fpga.emit import emit
from accc.passes.fpga.explore import ExploreFpgaPass
from accc.passes.fpga.lay_out import LayOutFpgaPass
from accc.passes.looptree.assign_layouts import AssignLayoutsPass
from accc.passes.looptree.nn_to_looptree import NnToLooptreePass
from accc.passes.nn.decompose import DecomposePass
from accc.passes.nn.fuse import FusePass
from accc.passes.nn.index_slices import IndexSlicesPass
from accc.passes.nn.quantize.rewrite import QuantizePass
from accc.passes.nn.split_sums import SplitSumsPass
from accc.targets import Target
from accc.targets.fpga.engine_nest import LOCAL, SYSTOLIC
from accc.targets.fpga.settings import FpgaSettings
from accc.targets.resources import Level, Resources

_RESOURCES = Resources(
    (Level("registers"), Level(LOCAL, banks=True)),
    ("sequential", "pipelined", "unrolled", "simd", "unit"),
    (SYSTOLIC,),
)


def pipeline(target: Target[FpgaSettings], options: Options) -> Pipeline:
    fused: list[ModulePass] = [DecomposePass(), SplitSumsPass(), IndexSlicesPass(), FusePass()]
    rounding = None
    if target.settings.format == "int8":
        fused.append(rounding := QuantizePass("int8", calibrate=options.data))
    stages: dict[str, list[ModulePass]] = {
        "fused": fused,
        "untiled": [NnToLooptreePass(), AssignLayoutsPass(), LayOutFpgaPass()],
        "looptree": [ExploreFpgaPass()],
    }
    return Pipeline(stages, emit, "fpga", _RESOURCES, rounding=rounding)


BACKEND = Backend(FpgaSettings, pipeline, shares_weights=False)
