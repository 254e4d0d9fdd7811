"""The passes that take a scratchpad accelerator's program from `nn` to fused ops in its formats."""

from xdsl.passes import ModulePass

from accc.driver.pipelines import Options
from accc.passes.assign_formats import AssignFormatsPass
from accc.passes.assign_host import AssignHostPass
from accc.passes.decompose import DecomposePass
from accc.passes.fuse import FusePass
from accc.targets import Target


def options_taken(target: Target) -> tuple[str, ...]:
    return ()


def fused_stage(target: Target, options: Options) -> list[ModulePass]:
    settings = target.settings
    return [
        DecomposePass(),
        AssignHostPass(tuple(settings["ops"])),
        FusePass(),
        AssignFormatsPass(settings["format"], settings["accumulator"], convert_on_host=True),
    ]
