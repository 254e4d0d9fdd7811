"""Compiles CUDA source to cubins with NVRTC. It needs no GPU."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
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
            "install accc with the extra [cuda], or [cuda12] for CUDA 12"
        ) from error
    return nvrtc, f"{major}.{minor}"


def _compile(nvrtc: Any, source: str, headers: Mapping[str, str], flags: Sequence[str]) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(),
        b"kernel.cu",
        len(headers),
        [text.encode() for text in headers.values()],
        [name.encode() for name in headers],
    )
    try:
        options = [flag.encode() for flag in flags]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            message = log.rstrip(b"\0").decode(errors="replace")
            raise Error(f"NVRTC cannot compile a kernel with {flags[0]}:\n{message}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _linked(cubins: Sequence[bytes], arch: str) -> bytes:
    if len(cubins) == 1:
        return cubins[0]
    from cuda.bindings import nvjitlink

    try:
        linker = nvjitlink.create(1, [f"-arch={arch}"])
    except (RuntimeError, NotImplementedError) as error:
        raise UnavailableError(
            "sparse kernels are linked by nvJitLink, which is missing: pip install nvidia-nvjitlink"
        ) from error
    try:
        for number, cubin in enumerate(cubins):
            nvjitlink.add_data(linker, nvjitlink.InputType.CUBIN, cubin, len(cubin), f"{number}")
        nvjitlink.complete(linker)
        linked = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, linked)
        return bytes(linked)
    except nvjitlink.nvJitLinkError as error:
        raise UnavailableError(
            f"nvJitLink cannot link a sparse kernel ({error}); it must be as new as NVRTC"
        ) from error
    finally:
        nvjitlink.destroy(linker)


def files_of(kernel: Mapping[str, Any]) -> list[str]:
    return [kernel["file"], *kernel.get("parts", ())]


def flags_of(kernel: Mapping[str, Any], arch: str) -> list[str]:
    linked = ["--relocatable-device-code=true", f"--maxrregcount={kernel.get('registers')}"]
    return [f"--gpu-architecture={arch}", "--std=c++17", *(linked if "parts" in kernel else ())]


def compile_plan(plan: Mapping[str, Any], read: Callable[[str], str], arch: str) -> list[bytes]:
    """One cubin for each kernel of a launch plan, from the cache or compiled in parallel."""
    nvrtc, version = _library()
    headers = {name: read(file) for name, file in plan["headers"].items()}

    def build(source: str, flags: Sequence[str]) -> bytes:
        # The comments that open a kernel name its layers, and do not change its code.
        code = re.sub(r"\A(//.*\n)*", "", source)
        key = "\0".join([version, *flags, code, *headers.values()])
        return cached("cubins", key, lambda: _compile(nvrtc, source, headers, flags))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds = [
            [pool.submit(build, read(file), flags_of(kernel, arch)) for file in files_of(kernel)]
            for kernel in plan["kernels"]
        ]
        return [_linked([each.result() for each in parts], arch) for parts in builds]
