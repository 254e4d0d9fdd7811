"""Finds an OpenCL device, and builds kernels for it."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any

from accc.runtime.errors import Error, UnavailableError, printable

KINDS = ("gpu", "cpu")


def import_opencl() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise UnavailableError("OpenCL needs pyopencl: pip install pyopencl") from error
    return pyopencl


def all_devices() -> list[Any]:
    cl, devices = import_opencl(), []
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how the loader says that no driver is installed
        return []
    for platform in platforms:
        try:
            devices += platform.get_devices()
        except cl.Error:  # a driver whose hardware is absent
            continue
    return devices


def kind_of(device: Any) -> str:
    """Accelerators count as GPUs: they too want many work-items."""
    return "cpu" if device.type & import_opencl().device_type.CPU else "gpu"


def find_device(wanted: str, preferred_kind: str = "gpu") -> Any:
    """The device that the setting `device` means. `auto` takes the preferred kind if it can."""
    devices = all_devices()
    if not devices:
        raise UnavailableError(
            "there is no OpenCL device; install your GPU's driver, or PoCL for the CPU "
            "(Debian: pocl-opencl-icd)"
        )
    if wanted == "auto":
        return min(devices, key=lambda device: kind_of(device) != preferred_kind)
    for device in devices:
        names = f"{device.platform.name} {device.name}".lower()
        if kind_of(device) == wanted if wanted in KINDS else wanted in names:
            return device
    present = ", ".join(f"{device.name.strip()!r} ({kind_of(device)})" for device in devices)
    raise UnavailableError(f"no OpenCL device matches {wanted!r}; this machine has {present}")


@cache
def context_of(device: Any) -> Any:
    return import_opencl().Context([device])


def _dot_products(device: Any) -> list[str]:
    """The option that tells prelude.cl of an instruction which sums four products of bytes."""
    if "cl_nv_device_attribute_query" in device.extensions:
        capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
        return ["-DACCC_DP4A"] * (capability >= (6, 1))
    features = Path("/proc/cpuinfo")
    local = kind_of(device) == "cpu" and features.is_file()
    return ["-DACCC_VNNI"] * (local and "avx512_vnni" in features.read_text())


def build_program(device: Any, source: str) -> Any:
    """Compile OpenCL C. The driver, or else pyopencl, keeps the result on disk."""
    cl = import_opencl()
    exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    # Quantisation divides and then rounds, so the default error of 2.5 ulp would show.
    options = ["-w", *(["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [])]
    options += _dot_products(device)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return cl.Program(context_of(device), source).build(options)
    except cl.Error as error:
        log = "\n".join(map(printable, str(error).splitlines()[:30]))
        raise Error(f"the kernels do not compile for {device.name.strip()}:\n{log}") from error
