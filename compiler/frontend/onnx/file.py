"""Reads ONNX files and their tensors, with an error for each way in which that can fail."""

import os
import re
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from accc.dialects.nn.builder import check_folded_size
from accc.frontend.element_types import ElementType
from accc.frontend.limits import MAX_FILE_BYTES, MAX_NESTING
from accc.frontend.onnx.layer_table import read_layer_table
from accc.frontend.onnx.seeding import lacks_data
from accc.runtime.errors import Error
from accc.runtime.formats import Array, numpy_type


class Opened(NamedTuple):
    """A model without its side files' data, and the folder in which those are."""

    proto: onnx.ModelProto
    folder: Path | None


Model = str | os.PathLike[str] | onnx.ModelProto | Opened

_LFS_POINTER = b"version https://git-lfs"
_SEED = "; or, to cost the model without its weights, make them up with --seed-weights"
_EXPORT = "export the model to ONNX"
# How files start that people mistake for ONNX, and else how their names end.
_LOOKALIKES = {
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch or Keras checkpoint; {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file; {_EXPORT}",
    rb"\x1f\x8b": "compressed with gzip; unpack it",
    rb"(?i)\s*<(!doctype|html)": "a web page; download the raw file",
    rb"....TFL3": "a TFLite model; convert it, as with `python -m tf2onnx.convert --tflite`",
    rb"....ORTM": "in onnxruntime's own format; use the .onnx file that it was made from",
    rb"....ET\d\d": f"an ExecuTorch program; {_EXPORT}",
    rb"GGUF": f"a GGUF file, which has weights and no graph; {_EXPORT}",
    rb'....\0\0\0\0{\s*"': f"a safetensors file, which has weights and no graph; {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as an old PyTorch checkpoint; {_EXPORT}",
    rb"\x93NUMPY": "a NumPy array; an input goes to `accc run --input`",
    rb"[fp]trt": "a TensorRT engine; use the .onnx file that it was built from",
}
_SUFFIXES = {
    ".pb": "perhaps a TensorFlow graph; convert it, as with `python -m tf2onnx.convert`",
    ".mlmodel": f"a Core ML model; {_EXPORT}",
    ".xml": f"XML, such as an OpenVINO model; {_EXPORT}",
    **dict.fromkeys((".caffemodel", ".prototxt"), f"a Caffe model; {_EXPORT}"),
    **dict.fromkeys(
        (".yaml", ".yml"),
        "YAML, such as a workload of Timeloop or ZigZag; list its layers in a SCALE-Sim .csv",
    ),
}


def read_model(model: Model) -> Opened:
    if isinstance(model, Opened):
        return model
    if isinstance(model, onnx.ModelProto):
        proto, path = model, None
    elif isinstance(model, str | os.PathLike):
        path = Path(model)
        proto = read_layer_table(path) if path.suffix.lower() == ".csv" else _parse(path)
    else:
        raise Error(f"a model is a path or an onnx.ModelProto, not {type(model).__name__}")
    if not proto.graph.output:
        raise Error(
            f"{path or 'the model'} is empty or not an ONNX model: it has no outputs; "
            "export or download it again"
        )
    return Opened(proto, path and path.parent)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Error(f"{path} is over 2 GiB, which ONNX cannot be; save weights in side files")
        with path.open("rb") as file:
            data = file.read() if path.is_file() else file.read(MAX_FILE_BYTES)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"cannot read the model {path}: {cause}; give an .onnx file's path") from error
    if data.startswith(_LFS_POINTER):
        raise Error(f"{path} is a Git LFS pointer, not a model; fetch it with `git lfs pull`")
    model, fault = onnx.ModelProto(), None
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        fault = error
    if fault or not model.graph.output:
        kinds = (x for magic, x in _LOOKALIKES.items() if re.match(magic, data[:64], re.DOTALL))
        if kind := next(kinds, _SUFFIXES.get(path.suffix.lower())):
            raise Error(f"{path} is not an ONNX model: it is {kind}") from fault
    if fault:
        raise Error(
            f"{path} is not an ONNX model, is cut short, or is nested far over the limit of "
            f"{MAX_NESTING}; export or download it again"
        ) from fault
    return model


def format_name(data_type: int) -> str:
    return ElementType.of(data_type).format


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    """The values, in the format that holds their type."""
    format = format_name(tensor.data_type)
    if min(tensor.dims, default=0) < 0:
        raise _damaged(tensor.name, "a size is negative")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        tensor = with_data(tensor, folder)
    elif lacks_data(tensor, folder):
        raise Error(f"the tensor {tensor.name!r} has no data; export the model again{_SEED}")
    try:
        return numpy_helper.to_array(tensor).astype(numpy_type(format), copy=False)
    except (ValueError, TypeError, OverflowError, onnx.checker.ValidationError) as error:
        raise _damaged(tensor.name, error) from error


def with_data(tensor: onnx.TensorProto, folder: Path | None) -> onnx.TensorProto:
    """A tensor that holds the bytes which this one has in a side file."""
    whole = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    whole.raw_data = _side_data(tensor, folder)
    return whole


def read_sparse_tensor(tensor: onnx.SparseTensorProto, folder: Path | None) -> Array:
    values, indices = read_tensor(tensor.values, folder), read_tensor(tensor.indices, folder)
    check_folded_size(tensor.dims, values.dtype.name)
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
    except (ValueError, IndexError) as error:
        raise _damaged(tensor.values.name, error) from error
    return dense


def _damaged(name: str, cause: object) -> Error:
    return Error(f"the tensor {name!r} is damaged ({cause}); export the model again")


def _side_data(tensor: onnx.TensorProto, folder: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    name = entries.get("location", "")
    if folder is None:
        raise Error(f"{tensor.name!r} is in the side file {name!r}; pass the model's path")
    try:
        path = side_file(name, folder)
        offset = int(entries.get("offset") or 0)
        stored = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        most = prod(tensor.dims) * stored.itemsize
        room = path.stat().st_size - offset
        length = int(entries.get("length") or min(most, room))
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise Error(f"the side file {name!r} is a Git LFS pointer; run `git lfs pull`")
            if length > room or room < 0:
                raise Error(f"the side file {name!r} is cut short; copy or download it again")
            if offset < 0 or not 0 <= length <= most:
                raise ValueError("its place in the side file does not suit its shape")
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise Error(f"cannot read the side file {name!r}: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise _damaged(tensor.name, error) from error


def side_file(name: str, folder: Path) -> Path:
    relative = Path(name.replace("\\", "/"))
    outside = Error(f"the side file {name!r} is outside the model's folder; move it there")
    if relative.is_absolute() or ".." in relative.parts:
        raise outside
    if not (path := folder / relative).is_file():
        raise Error(f"the side file {name!r} is missing; copy it beside the model{_SEED}")
    # Download caches link a model and its side files into one store; any other link is refused.
    homes = [folder, *(x.resolve().parent for x in folder.glob("*.onnx") if x.is_symlink())]
    target = path.resolve()
    if not target.is_relative_to(folder.resolve()) and not any(
        target.parent == home and home.name == "blobs" for home in homes
    ):
        raise outside
    return path
