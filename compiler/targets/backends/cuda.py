"""The settings of NVIDIA GPUs."""

import re
from collections.abc import Mapping
from typing import Any

from accc.runtime.cuda.device import OLDEST_CAPABILITY, PresentGpu, best_arch, present_gpu
from accc.targets.settings import Parsers, count, one_of

AUTO = "auto"
_HOPPER = PresentGpu(90, 132)


def _arch(value: object) -> str:
    match = re.fullmatch("sm_([0-9]{2,3})a?", arch := str(value).strip().lower())
    if arch != AUTO and (not match or int(match[1]) < OLDEST_CAPABILITY):
        raise ValueError(
            "expected auto, or sm_80 or later, such as sm_86 or sm_90a; "
            "--target opencl runs on older GPUs"
        )
    return arch


def _multiprocessors(value: object) -> int | str:
    return AUTO if str(value).strip().lower() == AUTO else count(1)(value)


def resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With the present GPU's figures for `auto`, or an H100's."""
    if AUTO not in (settings["arch"], settings["multiprocessors"]):
        return dict(settings)
    gpu = present_gpu()
    if gpu is None or gpu.capability < OLDEST_CAPABILITY:
        gpu = _HOPPER
    arch = best_arch(gpu.capability) if settings["arch"] == AUTO else settings["arch"]
    meant = gpu if arch.removesuffix("a") == f"sm_{gpu.capability}" else _HOPPER
    given = settings["multiprocessors"]
    return {
        **settings,
        "arch": arch,
        "multiprocessors": meant.multiprocessors if given == AUTO else given,
    }


DEFAULTS = "cuda"
SETTINGS: Parsers = {
    "arch": _arch,
    "precision": one_of("float32", "tf32", "float16", "bfloat16"),
    "sparse": one_of("auto", "never", "tiled", "blocked"),
    "multiprocessors": _multiprocessors,
    "clock_mhz": count(1),
    "bandwidth_gbps": count(1),
}
