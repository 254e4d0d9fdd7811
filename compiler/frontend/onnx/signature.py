"""Static shapes for a model's inputs, and which of them hold a batch."""

import logging
from collections.abc import Mapping, Sequence

import onnx

from accc.runtime.errors import Error, suggestion

_log = logging.getLogger("accc")


def _fixed(dim: onnx.TensorShapeProto.Dimension) -> int | None:
    """Some exporters write -1 for a size that is not known."""
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None


def input_shapes(
    inputs: Sequence[onnx.ValueInfoProto], given: Mapping[str, Sequence[int]]
) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """A static shape for each input, and the inputs whose first dimension was symbolic."""
    for value in inputs:
        if not value.type.HasField("tensor_type"):
            raise Error(f"the input {value.name!r} is not a tensor; export the model with tensors")
    declared = {value.name: value.type.tensor_type for value in inputs}
    if len(declared) < len(inputs):
        raise Error("two inputs have the same name; export the model again")
    bound = _bound_symbols(declared, given)
    shapes, symbolic, open_shapes = {}, [], []
    for name, tensor in declared.items():
        dims = tensor.shape.dim
        if dims and _fixed(dims[0]) is None:
            symbolic.append(name)
        if name in given:
            shapes[name] = tuple(map(int, given[name]))
            continue
        if not tensor.HasField("shape"):
            raise Error(f"the input {name!r} has no tensor shape; give it with --shape")
        sizes = [bound.get(d.dim_param) if _fixed(d) is None else _fixed(d) for d in dims]
        if sizes and sizes[0] is None:
            _log.info("the first dimension of %r is symbolic; it is 1 unless --shape says so", name)
            sizes[0] = 1
        if None in sizes:
            open_shapes.append((name, sizes))
        shapes[name] = tuple(size or 0 for size in sizes)
    if open_shapes:
        name, sizes = open_shapes[0]
        dims, axis = declared[name].shape.dim, sizes.index(None)
        example = "x".join(
            str(d.dim_param or "?" if n is None else n) for n, d in zip(sizes, dims, strict=True)
        )
        raise Error(
            f"dimension {axis} ({dims[axis].dim_param!r}) of the input {name!r} is symbolic; "
            f"fix it with --shape {name}={example}"
        )
    return shapes, symbolic


def _bound_symbols(
    declared: Mapping[str, onnx.TypeProto.Tensor], given: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """A symbol that one --shape fixes holds for all inputs."""
    bound: dict[str, int] = {}
    for name, shape in given.items():
        if name not in declared:
            raise Error(f"--shape: the model has no input {name!r}; {suggestion(name, declared)}")
        whole = hasattr(shape, "__len__") and all(hasattr(size, "__index__") for size in shape)
        if not whole or min(shape, default=0) < 0 or 0 in shape[:1]:
            raise Error(f"--shape: the sizes of {name!r} must be positive integers, not {shape}")
        dims = declared[name].shape.dim
        if declared[name].HasField("shape") and len(dims) != len(shape):
            raise Error(f"--shape: {name!r} has {len(dims)} dimensions, not {len(shape)}")
        bound |= {d.dim_param: int(n) for d, n in zip(dims, shape, strict=False) if d.dim_param}
    return bound
