"""The settings of OpenCL devices."""

from accc.targets.settings import Parsers, count


def _device(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected auto, gpu, cpu, or a part of a device's name")
    return value.strip().lower()


DEFAULTS = "opencl"
SETTINGS: Parsers = {"device": _device, "max_threads": count(1)}
