"""The settings of OpenCL devices."""

from dataclasses import dataclass

from accc.targets.numerics import narrow_format
from accc.targets.settings import Settings, count, one_of, setting


def _device(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected auto, gpu, cpu, or a part of a device's name")
    return value.strip().lower()


@dataclass(frozen=True)
class OpenclSettings(Settings):
    BACKEND = DEFAULTS = "opencl"

    device: str = setting(_device)
    precision: str = setting(one_of("float32", "int8"))
    weights: str = setting(narrow_format)
    weight_block: int = setting(count(0))
    max_threads: int = setting(count(1))
