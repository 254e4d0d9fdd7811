"""The mapping rule, with the rewrites that fit a call to an array: padding and cutting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from accc.dialects import nn
from accc.dialects.accel.calls import CallOp
from accc.dialects.nn.builder import Value, format, shape
from accc.passes.offload.matching.matcher import Matcher, Origin
from accc.runtime.formats import numpy_type
from accc.runtime.integers import ceil_div
from accc.runtime.offload.operations import OPERATIONS
from accc.targets.offload.accelerators import layer_of, misfit
from accc.targets.offload.mapping import Layer, Mapping
from accc.targets.offload.tiles import pieces


def _resized(layer: Layer, dim: str, size: int) -> Layer:
    shapes = (
        tuple(size if name == dim else n for name, n in zip(names.split(), sizes, strict=True))
        for names, sizes in zip(OPERATIONS[layer.operation].operands, layer.shapes, strict=True)
    )
    return replace(layer, shapes=tuple(shapes))


def _cuts(mapping: Mapping, layer: Layer, dim: str) -> list[range]:
    """Parts of about equal length that are within the limit, even once they are padded."""
    size, multiple = layer[dim], mapping.multiples.get(dim, 1)
    if dim not in mapping.limits or dim not in OPERATIONS[layer.operation].splits:
        return [range(size)]
    blocks, most = ceil_div(size, multiple), max(mapping.limits[dim] // multiple, 1)
    return pieces(range(size), ceil_div(blocks, ceil_div(blocks, most)) * multiple)


def _spare(mapping: Mapping, layer: Layer, dim: str) -> int:
    paddable = dim in OPERATIONS[layer.operation].pads
    return -layer[dim] % mapping.multiples.get(dim, 1) if paddable else 0


def refusal(mapping: Mapping, layer: Layer, flexible: bool) -> str | None:
    """Why a layer cannot run, even with the rewrites if they are allowed."""
    layers = [layer]
    for dim in dict.fromkeys([*mapping.limits, *mapping.multiples] if flexible else ()):
        sizes = sorted({len(cut) for cut in _cuts(mapping, layer, dim)})
        parts = [_resized(each, dim, size) for each in layers for size in sizes]
        layers = [_resized(x, dim, x[dim] + _spare(mapping, x, dim)) for x in parts]
    return next(filter(None, (misfit(mapping, each) for each in layers)), None)


def to_accelerators(m: Matcher, op: nn.TensorOp) -> Iterator[Value]:
    if not isinstance(op, CallOp) or op.accelerator is not None:
        return
    layer, origin = layer_of(op), Origin.of(op)
    for name, accelerator in m.accelerators.items():
        if (mapping := accelerator.mapping(layer.operation)) is None:
            continue
        if problem := refusal(mapping, layer, m.flexible):
            for node in origin.nodes:
                m.refusals.setdefault(node, {})[name] = problem
        else:
            yield _Fitter(m, name, mapping).fit(list(op.inputs), dict(layer.options), origin)


class _Fitter:
    def __init__(self, m: Matcher, accelerator: str, mapping: Mapping) -> None:
        self._m, self._accelerator, self._mapping = m, accelerator, mapping
        self._operation = OPERATIONS[mapping.operation]
        self._dims = [names.split() for names in self._operation.operands]

    def fit(self, operands: Sequence[Value], options: dict[str, Any], origin: Origin) -> Value:
        m, mapping = self._m, self._mapping
        layer = Layer(mapping.operation, tuple(map(shape, operands)), options)
        for dim in mapping.limits:
            if len(cuts := _cuts(mapping, layer, dim)) > 1:
                return self._cut(operands, options, origin, dim, cuts)
        spare = {dim: _spare(mapping, layer, dim) for dim in mapping.multiples}
        padded = [
            m.b.pad(self._known(x), [0] * len(dims) + [spare.get(dim, 0) for dim in dims], 0)
            if any(spare.get(dim) for dim in dims)
            else x
            for x, dims in zip(operands, self._dims, strict=True)
        ]
        y = m.call(mapping.operation, padded, origin, self._accelerator, **options)
        return m.b.slice(y, [range(size) for size in layer.result])

    def _known(self, x: Value) -> Value:
        return x if isinstance(x, np.ndarray) else self._m.b.known(x)

    def _cut(
        self,
        operands: Sequence[Value],
        options: dict[str, Any],
        origin: Origin,
        dim: str,
        cuts: Sequence[range],
    ) -> Value:
        """Parts of the result are joined. Parts of a sum are added by the host, before any ReLU."""
        b, result = self._m.b, self._operation.result.split()
        summed, parts = dim not in result, []
        for cut, share in zip(cuts, origin.split([len(cut) for cut in cuts]), strict=True):
            own = [
                b.along(self._known(x), dims.index(dim), cut)
                if dim in dims
                else np.zeros(shape(x), numpy_type(format(x)))  # a bias, which the first part has
                if summed and cut.start
                else x
                for x, dims in zip(operands, self._dims, strict=True)
            ]
            rectified = {"relu": False} if summed and "relu" in options else {}
            parts.append(self.fit(own, options | rectified, share))
        if not summed:
            return b.concat(parts, result.index(dim))
        total = reduce(lambda x, y: b.apply("add", x, y), parts)
        return b.apply("max", total, 0) if options.get("relu") else total
