"""accc as an `onnx.backend`, which is how ONNX's own conformance cases reach it.

A model is compiled when it is run, since only then are the values known of the inputs that decide
shapes. Those are bound as constants.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.base import Backend, BackendRep

from accc.driver.compile import compile
from accc.frontend.element_types import PLAIN_TYPES
from accc.frontend.onnx.refusal import RefusedModelError
from accc.runtime import Error, load
from accc.runtime.formats import Array


class Prepared(BackendRep):
    def __init__(self, model: onnx.ModelProto, target: str, settings: Mapping[str, Any]) -> None:
        self._model, self._target, self._settings = model, target, settings

    def run(self, inputs: Sequence[Any] | Mapping[str, Any], **kwargs: Any) -> tuple[Array, ...]:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        stored = {tensor.name for tensor in graph.initializer}
        declared = [value for value in graph.input if value.name not in stored]
        if not isinstance(inputs, Mapping):
            inputs = {value.name: x for value, x in zip(declared, inputs, strict=True)}
        tensors = [value.name for value in declared if value.type.HasField("tensor_type")]
        feed = {name: _array(inputs[name]) for name in tensors}
        with tempfile.TemporaryDirectory(prefix="accc-") as scratch:
            self._compile(model, feed, Path(scratch, "out"))
            held = {
                k: x if x.dtype.name in PLAIN_TYPES else x.astype(np.float32)
                for k, x in feed.items()
            }
            results = load(Path(scratch, "out")).run(None, held)
        return tuple(map(_as_declared, results, graph.output))

    def _compile(self, model: onnx.ModelProto, feed: dict[str, Array], folder: Path) -> None:
        """Inputs that have to be constants move from `feed` into the model."""
        bound = [name for name, x in feed.items() if not x.size]
        while True:
            model.graph.initializer.extend(numpy_helper.from_array(feed.pop(n), n) for n in bound)
            shapes = {name: x.shape for name, x in feed.items()}
            try:
                compile(model, folder, self._target, self._settings, shapes)
                return
            except RefusedModelError as error:
                if not (bound := sorted(error.deciding_inputs)):
                    raise


def _array(value: Any) -> Array:
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def _as_declared(result: Array, output: onnx.ValueInfoProto) -> Array:
    """A program gives 4-bit integers and 8-bit floats in the wider formats that hold them."""
    element = output.type.tensor_type.elem_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element) if element else result.dtype
    return result if dtype.name in PLAIN_TYPES else result.astype(dtype)


class AcccBackend(Backend):
    """`prepare` takes accc's `target` and `settings` as keywords."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise Error(f"the device {device!r} is not known; choose with target=...")
        return Prepared(model, kwargs.get("target", "npu"), kwargs.get("settings", {}))

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"
