"""The settings of NVIDIA GPUs."""

import re

from accc.targets.settings import Parsers, count, one_of


def _arch(value: object) -> str:
    match = re.fullmatch("sm_([0-9]{2,3})a?", arch := str(value).strip().lower())
    if not match or int(match[1]) < 80:
        raise ValueError("expected sm_80 or later, such as sm_86 or sm_90a")
    return arch


DEFAULTS = "cuda"
SETTINGS: Parsers = {
    "arch": _arch,
    "precision": one_of("float32", "tf32", "float16", "bfloat16"),
    "sparse": one_of("auto", "never", "tiled", "blocked"),
    "multiprocessors": count(1),
    "clock_mhz": count(1),
    "bandwidth_gbps": count(1),
}
