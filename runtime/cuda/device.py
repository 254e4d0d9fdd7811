"""Asks the driver which GPU is there. It needs no Python package, and makes no context."""

import ctypes
import sys
from dataclasses import dataclass

OLDEST_CAPABILITY = 80

_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76  # of CUdevice_attribute


@dataclass(frozen=True)
class PresentGpu:
    capability: int
    multiprocessors: int


def best_arch(capability: int) -> str:
    """Hopper's fastest instructions exist only under its own suffix."""
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def present_gpu() -> PresentGpu | None:
    """The GPU of this thread's context, or else the first."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    if driver.cuInit(0) or (
        driver.cuCtxGetDevice(ctypes.byref(device)) and driver.cuDeviceGet(ctypes.byref(device), 0)
    ):
        return None

    def attribute(number: int) -> int:
        driver.cuDeviceGetAttribute(ctypes.byref(value := ctypes.c_int()), number, device)
        return value.value

    return PresentGpu(attribute(_MAJOR) * 10 + attribute(_MINOR), attribute(_MULTIPROCESSORS))
