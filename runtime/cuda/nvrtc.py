"""Compiles CUDA source to cubins with NVRTC. It needs no GPU."""

import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from accc.runtime.cache import cached
from accc.runtime.errors import Error, UnavailableError


def _library() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(
            "CUDA kernels compile with NVRTC, which is missing: "
            "pip install cuda-bindings nvidia-cuda-nvrtc"
        ) from error
    return nvrtc, f"{major}.{minor}"


def _compile(nvrtc: Any, source: str, headers: Mapping[str, str], arch: str) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(),
        b"kernel.cu",
        len(headers),
        [text.encode() for text in headers.values()],
        [name.encode() for name in headers],
    )
    try:
        options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            message = log.rstrip(b"\0").decode(errors="replace")
            raise Error(f"NVRTC cannot compile a kernel for {arch}:\n{message}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_plan(plan: Mapping[str, Any], read: Callable[[str], str], arch: str) -> list[bytes]:
    """One cubin for each kernel of a launch plan, from the cache or compiled in parallel."""
    nvrtc, version = _library()
    headers = {name: read(file) for name, file in plan["headers"].items()}
    sources = [read(kernel["file"]) for kernel in plan["kernels"]]

    def build(source: str) -> bytes:
        # The comments that open a kernel name its layers, and do not change its code.
        code = re.sub(r"\A(//.*\n)*", "", source)
        key = "\0".join([version, arch, code, *headers.values()])
        return cached("cubins", key, lambda: _compile(nvrtc, source, headers, arch))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(build, sources))
