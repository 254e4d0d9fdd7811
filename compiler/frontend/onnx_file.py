"""Reads ONNX files and their tensors, with an error for each way in which that can fail."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from accc.runtime.errors import Error
from accc.runtime.formats import FORMATS, Array

Model = str | os.PathLike[str] | onnx.ModelProto


def read_model(model: Model) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its side files' data, and the folder in which those are."""
    if isinstance(model, onnx.ModelProto):
        proto, path = model, None
    else:
        path = Path(model)
        try:
            data = path.read_bytes()
        except OSError as error:
            raise Error(f"cannot read the model {path}: {error.strerror}") from error
        if data.startswith(b"version https://git-lfs"):
            raise Error(f"{path} is a Git LFS pointer, not a model; fetch it with `git lfs pull`")
        try:
            proto = onnx.ModelProto.FromString(data)
        except DecodeError as error:
            raise Error(f"{path} is not an ONNX model, or is cut short; export it again") from error
    if not proto.graph.output:
        raise Error(f"{path or 'the model'} is empty or not an ONNX model: it has no outputs")
    return proto, path and path.parent


def format_name(data_type: int) -> str:
    try:
        name = onnx.helper.tensor_dtype_to_np_dtype(data_type).name
    except KeyError:
        raise Error(f"{data_type} is not an ONNX element type") from None
    if name not in FORMATS:
        raise Error(
            f"the element type {onnx.TensorProto.DataType.Name(data_type)} is not supported"
        )
    return str(name)


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    format_name(tensor.data_type)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        name = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        if folder is None:
            raise Error(f"{tensor.name!r} is in the side file {name!r}; pass the model's path")
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise Error(f"the side file {name!r} is outside the model's folder; move it there")
        if not (folder / name).is_file():
            raise Error(f"the side file {name!r} is missing; copy it beside the model")
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)  # loading would leave the data in the caller's model
        tensor = copy
    try:
        return numpy_helper.to_array(tensor, str(folder or ""))
    except (ValueError, TypeError, OSError, onnx.checker.ValidationError) as error:
        raise Error(f"the tensor {tensor.name!r} is damaged: {error}") from error
