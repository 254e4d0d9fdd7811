"""Intel FPGAs."""

import os

from xdsl.passes import ModulePass

from accc.backends.fpga.emit import emit
from accc.driver.pipelines import Options, Pipeline
from accc.passes.assign_layouts import AssignLayoutsPass
from accc.passes.decompose import DecomposePass
from accc.passes.fpga.explore import ExploreFpgaPass
from accc.passes.fpga.keep_on_device import KeepOnDevicePass
from accc.passes.fpga.lay_out import LayOutFpgaPass
from accc.passes.fuse import FusePass
from accc.passes.index_slices import IndexSlicesPass
from accc.passes.nn_to_looptree import NnToLooptreePass
from accc.passes.quantize.rewrite import QuantizePass
from accc.passes.split_sums import SplitSumsPass
from accc.targets import Target


def pipeline(target: Target, options: Options) -> Pipeline:
    fused: list[ModulePass] = [DecomposePass(), SplitSumsPass(), IndexSlicesPass(), FusePass()]
    rounding = None
    if target.settings["format"] == "int8":
        data = None if options.calibrate is None else os.fspath(options.calibrate)
        fused += [rounding := QuantizePass("int8", calibrate=data), KeepOnDevicePass()]
    stages: dict[str, list[ModulePass]] = {
        "fused": fused,
        "untiled": [NnToLooptreePass(), AssignLayoutsPass(), LayOutFpgaPass()],
        "looptree": [ExploreFpgaPass()],
    }
    return Pipeline(stages, emit, "fpga", rounding=rounding)
