"""Loads and launches kernels through the CUDA driver, with tensor maps and overlapped starts."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from accc.runtime.errors import UnavailableError
from accc.runtime.formats import width

_MAP_BYTES = 128
# Drivers up to CUDA 13.1 set this bit of a map's second word for small tensors too, and Blackwell
# then computes wrong addresses out of bounds. Hopper ignores the bit.
_FAULTY_BIT, _LAST_FAULTY_DRIVER = 21, 13010
# The status of the driver, and of the runtime.
OUT_OF_MEMORY = 2


class DriverError(UnavailableError):
    """The driver refused a call."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if int(status):
        raise DriverError(f"the GPU's driver refused {name}: {status.name}", int(status))
    return results[0] if results else None


def captured(stream: Any, enqueue: Callable[[], None]) -> Any:
    """The graph of what `enqueue` puts on CuPy's `stream`."""
    stream.begin_capture()
    try:
        enqueue()
    finally:
        graph = stream.end_capture()
    return graph


def record_in_graph(event: Any, stream: Any) -> None:
    """Make an event a node of the graph that `stream` is capturing, so that it can be timed."""
    flag = _driver().CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
    _call("cuEventRecordWithFlags", event.ptr, stream.ptr, int(flag))


class Kernel:
    """A kernel of a plan, loaded into the current context."""

    def __init__(self, entry: Mapping[str, Any], cubin: bytes) -> None:
        driver = _driver()
        self._module = _call("cuModuleLoadData", cubin)
        try:
            self._function = _function(self._module, entry)
        except UnavailableError:
            self.unload()
            raise

        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = entry["blocks"], 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = entry["threads"], 1, 1
        config.sharedMemBytes = entry["shared_bytes"]
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], int(entry["overlap"])

    def launch(self, addresses: Sequence[int], maps: Sequence[Any], stream: int) -> None:
        """The first arguments are passed as the tensor `maps`, and the others as pointers."""
        values = [np.array([address], np.uint64) for address in addresses]
        for i, description in enumerate(maps):
            values[i] = np.frombuffer(_tensor_map(description, addresses[i]), np.uint64)
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        self._config.hStream = _driver().CUstream(stream)
        _call("cuLaunchKernelEx", self._config, self._function, pointers.ctypes.data, 0)

    def unload(self) -> None:
        _driver().cuModuleUnload(self._module)


def _function(module: Any, entry: Mapping[str, Any]) -> Any:
    function = _call("cuModuleGetFunction", module, entry["entry"].encode())
    shared = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    try:
        _call("cuFuncSetAttribute", function, shared, entry["shared_bytes"])
    except DriverError as error:
        if error.status == OUT_OF_MEMORY:
            raise
        raise UnavailableError(
            f"this GPU cannot give {entry['file']} {entry['shared_bytes']:,} bytes of shared "
            "memory; compile with --set arch= for this GPU"
        ) from error
    return function


def _tensor_map(description: Mapping[str, Any], address: int) -> bytes:
    driver, rank = _driver(), len(description["sizes"])
    format = description["format"].upper()
    tensor = (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{format}"),
        rank,
        address + description["offset"],
        [driver.cuuint64_t(size) for size in description["sizes"]],
        [driver.cuuint64_t(stride) for stride in description["strides"]],
    )
    steps = [driver.cuuint32_t(n) for n in [1, *description["steps"], *[1] * rank][:rank]]
    swizzle = f"{description['swizzle']}B" if description["swizzle"] else "NONE"
    layout = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if description["steps"]:
        walk = description["lower"], description["upper"], *description["box"]
        encoded = _call("cuTensorMapEncodeIm2col", *tensor, *walk, steps, *layout)
    else:
        box = [driver.cuuint32_t(n) for n in [*description["box"], *[1] * rank][:rank]]
        encoded = _call("cuTensorMapEncodeTiled", *tensor, box, steps, *layout)
    words = np.frombuffer(ctypes.string_at(encoded.getPtr(), _MAP_BYTES), np.uint64).copy()
    if is_small(description) and _call("cuDriverGetVersion") <= _LAST_FAULTY_DRIVER:
        words[1] &= ~np.uint64(1 << _FAULTY_BIT)
    return words.tobytes()


def is_small(description: Mapping[str, Any]) -> bool:
    """Whether the tensor of a map spans under 128 KiB."""
    first, *others = description["sizes"]
    reach = sum((n - 1) * step for n, step in zip(others, description["strides"], strict=True))
    return bool(reach + first * width(description["format"].removeprefix("t")) < 128 << 10)
