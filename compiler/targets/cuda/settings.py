"""The settings of NVIDIA GPUs."""

import re
from dataclasses import dataclass, replace
from typing import Self

from accc.runtime.cuda.device import OLDEST_CAPABILITY, PresentGpu, best_arch, present_gpu
from accc.runtime.formats import FLOAT8
from accc.targets.cuda.gpu import Gpu
from accc.targets.numerics import narrow_format
from accc.targets.settings import Settings, count, one_of, setting

AUTO = "auto"
# The precisions that quantise products, and the formats of their operands.
QUANTISED = {"int8": "int8", "fp8": FLOAT8}
_HOPPER = PresentGpu(90, 132)


def parse_arch(value: object) -> str:
    match = re.fullmatch("sm_([0-9]{2,3})a?", arch := str(value).strip().lower())
    if arch != AUTO and (not match or int(match[1]) < OLDEST_CAPABILITY):
        raise ValueError(
            "expected auto, or sm_80 or later, such as sm_86 or sm_90a; "
            "--target opencl runs on older GPUs"
        )
    return arch


def _multiprocessors(value: object) -> int | str:
    return AUTO if str(value).strip().lower() == AUTO else count(1)(value)


sparse_choice = one_of("auto", "never", "tiled", "blocked")


@dataclass(frozen=True)
class CudaSettings(Settings):
    BACKEND = DEFAULTS = "cuda"

    arch: str = setting(parse_arch)
    precision: str = setting(one_of("float32", "tf32", "float16", "bfloat16", *QUANTISED))
    weights: str = setting(narrow_format)
    weight_block: int = setting(count(0))
    sparse: str = setting(sparse_choice)
    multiprocessors: int | str = setting(_multiprocessors)
    clock_mhz: int = setting(count(1))
    bandwidth_gbps: int = setting(count(1))

    @property
    def gpu(self) -> Gpu:
        known = self.resolved()
        return Gpu(known.arch, int(known.multiprocessors))

    def resolved(self) -> Self:
        """With the present GPU's figures for `auto`, or an H100's."""
        if AUTO not in (self.arch, self.multiprocessors):
            return self
        gpu = present_gpu()
        if gpu is None or gpu.capability < OLDEST_CAPABILITY:
            gpu = _HOPPER
        arch = best_arch(gpu.capability) if self.arch == AUTO else self.arch
        meant = gpu if arch.removesuffix("a") == f"sm_{gpu.capability}" else _HOPPER
        given = meant.multiprocessors if self.multiprocessors == AUTO else self.multiprocessors
        return replace(self, arch=arch, multiprocessors=given)
