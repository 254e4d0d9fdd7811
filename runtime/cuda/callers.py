"""The array library of a caller who passes device tensors: its stream, and its allocator."""

import sys
from collections.abc import Sequence
from typing import Any

from accc.runtime.formats import numpy_type

_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged


def on_device(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_CUDA


class CupyCaller:
    """Any producer of DLPack tensors. Work goes on CuPy's current stream; results are CuPy's."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def stream(self) -> Any:
        return self._cupy.cuda.get_current_stream()

    def adopt(self, value: Any, format: str) -> tuple[Any, str]:
        """A contiguous tensor with the same content, and its format."""
        array = self._cupy.from_dlpack(value)
        if array.dtype.kind == "f" and "float" in format:
            array = array.astype(numpy_type(format), copy=False)
        return self._cupy.asarray(array, order="C"), array.dtype.name

    def empty(self, shape: Sequence[int], format: str) -> Any:
        return self._cupy.empty(shape, numpy_type(format))

    def pointer(self, tensor: Any) -> int:
        return int(tensor.data.ptr)


class TorchCaller(CupyCaller):
    """DLPack does not tell a producer's current stream, so PyTorch is asked for its own."""

    def __init__(self, cupy: Any) -> None:
        super().__init__(cupy)
        self._torch = sys.modules["torch"]

    def stream(self) -> Any:
        return self._cupy.cuda.Stream.from_external(self._torch.cuda.current_stream())

    def adopt(self, value: Any, format: str) -> tuple[Any, str]:
        if value.is_floating_point() and "float" in format:
            value = value.to(getattr(self._torch, format))
        return value.contiguous(), str(value.dtype).removeprefix("torch.")

    def empty(self, shape: Sequence[int], format: str) -> Any:
        return self._torch.empty(tuple(shape), dtype=getattr(self._torch, format), device="cuda")

    def pointer(self, tensor: Any) -> int:
        return int(tensor.data_ptr())


def caller_of(cupy: Any, tensors: Sequence[Any]) -> CupyCaller:
    torch = sys.modules.get("torch")
    if torch is not None and all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        return TorchCaller(cupy)
    return CupyCaller(cupy)
