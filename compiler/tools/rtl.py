"""Writes the Verilog of a target, and the script that takes it to an FPGA."""

from dataclasses import asdict
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from accc.runtime import Error
from accc.runtime.chip.verilog import HARNESS, MODULE, generate
from accc.runtime.files import Output, is_signed, signed
from accc.targets import Target
from accc.targets.npu.rtl import design_of, resources
from accc.targets.npu.settings import NpuSettings

_COMMAND, _SCRIPT = "accc rtl", "ecp5.sh"


def write_rtl(target: Target[Any], folder: Path) -> dict[str, Any]:
    if not isinstance(target.settings, NpuSettings):
        raise Error(f"the chip cannot be built with backend = {target.backend!r}; it must be npu")
    design = design_of(target.settings)
    comments = {f"{MODULE}.v": "//", f"{HARNESS}.v": "//", _SCRIPT: "#"}
    outputs = [
        Output(folder / name, partial(is_signed, _COMMAND, comment=comment))
        for name, comment in comments.items()
    ]
    for output in outputs:
        output.check()
    script = files("accc.backends.npu").joinpath(_SCRIPT).read_text()
    texts = generate(design), generate(design, HARNESS), script
    for output, text, comment in zip(outputs, texts, comments.values(), strict=True):
        output.write(signed(_COMMAND, text.encode(), comment))
    return {
        "files": [str(output.path) for output in outputs],
        "design": asdict(design),
        "fpga": asdict(resources(design)),
    }
