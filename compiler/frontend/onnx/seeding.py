"""Makes up the weights of a model that has only their shapes, as those of architects often do."""

import zlib
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from accc.frontend.element_types import ElementType
from accc.frontend.limits import MAX_FILE_BYTES
from accc.frontend.onnx.graph import messages_in
from accc.runtime.errors import Error
from accc.runtime.formats import Array, numpy_type

# The key of a model's metadata that says how many of its tensors are made up.
_MADE_UP = "accc.seeded_weights"
_DATA = {
    "raw_data",
    *(f"{x}_data" for x in ("float", "double", "int32", "int64", "uint64", "string")),
}
# The operands that are added to a sum, and those that scale quantised values.
_BIASES = {("Conv", 2), ("ConvTranspose", 2), ("Gemm", 2), ("Add", 0), ("Add", 1)}
_SCALED = ("QuantizeLinear", "DequantizeLinear", "QLinearConv", "QLinearMatMul")


def lacks_data(tensor: TensorProto, folder: Path | None) -> bool:
    if tensor.data_location == TensorProto.EXTERNAL:
        name = next((x.value for x in tensor.external_data if x.key == "location"), "")
        return folder is not None and not (folder / name.replace("\\", "/")).exists()
    sized = min(tensor.dims, default=1) > 0
    return sized and not any(len(getattr(tensor, field)) for field in _DATA)


def made_up_count(proto: onnx.ModelProto) -> int:
    counts = (x.value for x in proto.metadata_props if x.key == _MADE_UP)
    return next((int(x) for x in counts if x.isdecimal()), 0)


def _values(tensor: TensorProto, user: onnx.NodeProto, position: int) -> Array:
    """Activations keep about their size from layer to layer."""
    shape, dtype = tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    random = np.random.default_rng(zlib.crc32(str(tensor.name).encode(errors="replace")))
    quantised = user.op_type in _SCALED or user.op_type.endswith("Integer")
    if "float" not in ElementType.of(tensor.data_type).format:
        if dtype.itemsize > 1 and not (quantised and dtype.itemsize < 8):
            raise Error(
                f"{tensor.name!r} has no data, and cannot be made up: its integers may be sizes "
                "or indices; export the model with them"
            )
        return np.asarray(random.integers(0, 8, shape, np.int8) * (len(shape) > 1), dtype)
    if quantised and len(shape) < 2:
        return np.full(shape, 0.02, dtype)
    values = random.standard_normal(shape, np.float32)
    if (user.op_type, position) in _BIASES:
        return np.asarray(values / 10).astype(dtype)
    if sum(n > 1 for n in shape) < 2 and user.op_type not in ("Conv", "Gemm", "MatMul"):
        return np.asarray(1 + np.tanh(values) / 4).astype(dtype)  # such as a variance
    by_rows = user.op_type not in ("MatMul", "Gemm") or any(
        x.name == "transB" and x.i for x in user.attribute
    )
    values /= np.float32((prod(shape[1:]) if by_rows else prod(shape[-2:][:1])) ** 0.5)
    return values.astype(dtype, copy=False)


def seeded(original: onnx.ModelProto, folder: Path | None) -> onnx.ModelProto:
    """The model, with values for each tensor that lacks them. They depend only on its name."""
    if not any(lacks_data(x, folder) for x in messages_in(original, "TensorProto")):
        return original
    (proto := onnx.ModelProto()).CopyFrom(original)
    nodes = list(messages_in(proto, "NodeProto"))
    users = {name: (node, i) for node in nodes[::-1] for i, name in enumerate(node.input)}
    for node in (x for x in nodes if x.op_type == "Constant" and x.output):
        for attribute in (x for x in node.attribute if x.HasField("t")):
            attribute.t.name = node.output[0]
    missing = [x for x in messages_in(proto, "TensorProto") if lacks_data(x, folder)]
    missing = [x for x in missing if x.name in users and min(x.dims, default=0) >= 0]
    types = (numpy_type(ElementType.of(x.data_type).format) for x in missing)
    if sum(prod(x.dims) * t.itemsize for x, t in zip(missing, types, strict=True)) > MAX_FILE_BYTES:
        raise Error("the made-up weights would take over 2 GiB; cut the model, or use fewer layers")
    for tensor in missing:
        tensor.CopyFrom(numpy_helper.from_array(_values(tensor, *users[tensor.name]), tensor.name))
    proto.metadata_props.add(key=_MADE_UP, value=str(len(missing)))
    return proto
