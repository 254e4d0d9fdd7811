"""Static shapes for a model's inputs, and which of them hold a batch."""

import logging
from collections.abc import Mapping, Sequence

import onnx

from accc.frontend.binding import BATCH
from accc.runtime.errors import Error, suggestion

Declared = Mapping[str, onnx.TypeProto.Tensor]

_log = logging.getLogger("accc")


def _fixed(dim: onnx.TensorShapeProto.Dimension) -> int | None:
    """Some exporters write -1 for a size that is not known."""
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None


def _symbols(tensor: onnx.TypeProto.Tensor) -> dict[int, str]:
    """By axis."""
    dims = enumerate(tensor.shape.dim)
    return {i: d.dim_param or ("" if i else BATCH) for i, d in dims if _fixed(d) is None}


def _size(symbol: str, bound: Mapping[str, int]) -> int | None:
    """Exporters name a size that follows from others as their sum."""
    terms = [
        bound.get(x, int(x) if x.isdecimal() else None)
        for x in map(str.strip, str(symbol).split("+"))
    ]
    total = None if None in terms else sum(x or 0 for x in terms)
    return bound.get(symbol, total)


def open_axes(tensor: onnx.TypeProto.Tensor, bound: Mapping[str, int]) -> list[int]:
    """Those beyond the first that have no size yet."""
    return [axis for axis, x in _symbols(tensor).items() if axis and _size(x, bound) is None]


def declared_inputs(inputs: Sequence[onnx.ValueInfoProto]) -> Declared:
    for value in inputs:
        if not value.type.HasField("tensor_type"):
            raise Error(f"the input {value.name!r} is not a tensor; export the model with tensors")
    declared = {value.name: value.type.tensor_type for value in inputs}
    if len(declared) < len(inputs):
        raise Error("two inputs have the same name; export the model again")
    return declared


def input_shapes(
    declared: Declared,
    given: Mapping[str, Sequence[int]],
    bound: Mapping[str, int],
    grown: Mapping[tuple[str, int], int],
) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """A static shape for each input, and the inputs whose first dimension was symbolic.

    `grown` has the sizes of the axes that follow a cache.
    """
    shapes, symbolic, open_shapes = {}, [], []
    for name, tensor in declared.items():
        dims, symbols = tensor.shape.dim, _symbols(tensor)
        if 0 in symbols:
            symbolic.append(name)
        if name in given:
            shapes[name] = tuple(map(int, given[name]))
            continue
        if not tensor.HasField("shape"):
            raise Error(f"the input {name!r} has no tensor shape; give it with --shape")
        sizes = [
            grown.get((name, i), _size(symbols[i], bound)) if i in symbols else _fixed(d)
            for i, d in enumerate(dims)
        ]
        if sizes and sizes[0] is None:
            sizes[0] = 1
            if not grown:
                _log.info(
                    "the first dimension of %r is symbolic; it is 1 unless --shape says so", name
                )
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
            f"fix it with --shape {name}={example}" + ", or with --dim" * bool(dims[axis].dim_param)
        )
    return shapes, symbolic


def bound_symbols(
    declared: Declared, given: Mapping[str, Sequence[int]], dims: Mapping[str, int]
) -> dict[str, int]:
    """A symbol that --dim, or one --shape, fixes holds for all inputs."""
    known = {x for tensor in declared.values() for x in _symbols(tensor).values() if x}
    for name in (x for x in dims if x not in known):
        raise Error(f"--dim: no input has a dimension {name!r}; {suggestion(name, sorted(known))}")
    bound: dict[str, int] = {}
    for name, shape in given.items():
        if name not in declared:
            raise Error(f"--shape: the model has no input {name!r}; {suggestion(name, declared)}")
        whole = hasattr(shape, "__len__") and all(hasattr(size, "__index__") for size in shape)
        if not whole or min(shape, default=0) < 0 or 0 in shape[:1]:
            raise Error(f"--shape: the sizes of {name!r} must be positive integers, not {shape}")
        own = declared[name].shape.dim
        if declared[name].HasField("shape") and len(own) != len(shape):
            raise Error(f"--shape: {name!r} has {len(own)} dimensions, not {len(shape)}")
        bound |= {d.dim_param: int(n) for d, n in zip(own, shape, strict=False) if d.dim_param}
    for name in (x for x in dims if bound.get(x, dims[x]) != dims[x]):
        raise Error(f"--dim makes {name!r} {dims[name]}, and another option makes it {bound[name]}")
    return bound | dict(dims)
