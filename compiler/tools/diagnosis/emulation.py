"""Runs the float model with chosen tensors rounded to number formats.

That isolates what one tensor costs, and tries formats without compiling. It is close to the
accelerator, but not bit-exact.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.evaluation import input_specs, tensor_ops, work_of
from accc.dialects.weights import Weights
from accc.runtime.formats import Array, numpy_type
from accc.runtime.host import HostOp
from accc.runtime.numbers import Fixed, NumberFormat, Scaled, narrow, round_to_integer

Values: TypeAlias = dict[SSAValue, Array]


@dataclass(frozen=True, eq=False)
class Site:
    """A place where a tensor is rounded: the `role` that it has for the op which gives `result`.

    Inputs and weights are that op's `operand`. With a `block`, a convolution rounds the sum of
    each so many channels of each tap, and a mean rounds that of each so many values, in turns.
    """

    layer: str
    role: str
    result: SSAValue
    operand: int | None = None
    block: int = 0

    @property
    def tensor(self) -> SSAValue:
        if self.operand is None:
            return self.result
        assert isinstance(self.result.owner, nn.TensorOp)
        return self.result.owner.operands[self.operand]


@dataclass(frozen=True)
class Stored:
    """A format, with the text that names it."""

    text: str
    format: NumberFormat


Formats: TypeAlias = Mapping[Site, Stored]
Watch: TypeAlias = Callable[[Site, Array], None]


class Graph:
    """A float function in the `nn` dialect."""

    def __init__(self, module: ModuleOp, weights: Weights) -> None:
        self.module, self.weights = module, weights
        block = program.main_block(module)
        self.inputs = dict(zip(list[SSAValue](block.args), input_specs(module), strict=True))
        self.outputs = list(program.returned(block))
        self.ops = {op: op.to_host() for op in tensor_ops(module)}
        self.constants: Values = {
            op.result: weights.of(op) for op in block.ops if isinstance(op, nn.WeightOp)
        }
        self.work = work_of(module)


class Trial:
    """The graph with `formats` at their sites, and floats everywhere else."""

    def __init__(self, graph: Graph, formats: Formats) -> None:
        self._graph, self._formats = graph, formats
        self._sites: dict[SSAValue, list[Site]] = defaultdict(list)
        self._weights: dict[Site, Array] = {}
        for site, stored in formats.items():
            self._sites[site.result].append(site)
            if site.tensor in graph.constants:
                self._weights[site] = rounded(graph.constants[site.tensor], stored.format)

    def run(
        self, feed: Mapping[str, Array], base: Values | None = None, watch: Watch | None = None
    ) -> Values:
        """Every tensor. What the formats do not reach is taken from `base`, the float run.

        `watch` sees what comes to each site, apart from constants.
        """

        def store(site: Site, x: Array) -> Array:
            if site in self._weights:
                return self._weights[site]
            if watch is not None:
                watch(site, x)
            format = self._formats[site].format
            if site.role == "accumulator" and not site.block:  # exact, unless it overflows
                beyond = format.overflows(x)
                return np.where(beyond, rounded(x, format), x) if beyond.any() else x
            return rounded(x, format)

        values = dict(base or self._graph.constants)
        for x, spec in self._graph.inputs.items():
            values[x] = feed[spec.name] if base is None else base[x]
            for site in self._sites.get(x, ()):
                values[x] = store(site, values[x])
        for op, host in self._graph.ops.items():
            sites = self._sites.get(op.result, [])
            if base is None or sites or any(values[x] is not base[x] for x in op.operands):
                result = _execute(op, host, [values[x] for x in op.operands], sites, store)
                if base is None or not sites or not np.array_equal(result, base[op.result]):
                    values[op.result] = result
        return values


def _execute(
    op: nn.TensorOp,
    host: HostOp,
    operands: list[Array],
    sites: list[Site],
    store: Callable[[Site, Array], Array],
) -> Array:
    for site in sites:
        if site.operand is not None:
            operands[site.operand] = store(site, operands[site.operand])
    later = sorted((s for s in sites if s.operand is None), key=lambda s: s.role == "output")
    if isinstance(op, nn.ReduceOp) and later and later[0].block:
        return _sum_by_means(op, operands[0], later[0], store)
    inner = [site for site in later if site.block or site.role == "accumulator"]
    if inner:
        assert isinstance(op, nn.AccumulatingOp)
        main, extras = operands[: op.MAIN_OPERANDS], operands[op.MAIN_OPERANDS :]
        if block := inner[0].block:
            parts = _partial_sums(host, main[0], main[1], block)
            for site in inner:
                parts = store(site, parts)
            total = parts.sum(1).reshape(host.shape)
        else:
            total = store(
                inner[0], replace(host, body=None, format=format_of(op.accumulator))(*main)
            )
        result = np.asarray(op.full_epilogue(total, *extras), numpy_type(host.format))
    else:
        result = host(*operands)
    for site in later:
        if site.role == "output":
            result = store(site, result)
    return result


def _sum_by_means(
    op: nn.ReduceOp, x: Array, site: Site, store: Callable[[Site, Array], Array]
) -> Array:
    axes = op.axes.data
    x = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*shape_of(op.result), -1)
    count = x.shape[-1]
    while x.shape[-1] > 1:
        size = x.shape[-1] if x.shape[-1] % site.block else site.block
        x = store(site, x.reshape(*x.shape[:-1], -1, size).mean(-1))
    return np.asarray(x[..., 0] * count)


def _partial_sums(conv: HostOp, x: Array, w: Array, block: int) -> Array:
    """[sample, part, filter, position]: a part is one tap of one block of channels."""
    spare = [(0, 0), (0, -x.shape[1] % block)]
    x, w = (np.pad(each, spare + [(0, 0)] * (x.ndim - 2)) for each in (x, w))
    rank, blocks, taps = x.ndim - 2, x.shape[1] // block, prod(w.shape[2:])
    pads, strides, dilations = (conv.attributes[key] for key in ("pads", "strides", "dilations"))
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    columns = []
    for tap in np.ndindex(*w.shape[2:]):
        axes = zip(tap, dilations, strides, conv.shape[2:], strict=True)
        window = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)
        columns.append(x[(slice(None), slice(None), *window)].reshape(len(x), blocks, block, -1))
    filters = w.reshape(len(w), blocks, block, taps).transpose(3, 1, 0, 2)
    parts = np.ascontiguousarray(filters) @ np.stack(columns, 1)
    return np.asarray(parts.reshape(len(x), taps * blocks, len(w), -1))


def rounded(x: Array, format: NumberFormat) -> Array:
    """As `format.quantize`, but in the type of `x`, and so faster."""
    with np.errstate(all="ignore"):
        if not isinstance(format, Fixed | Scaled) or x.dtype != np.float32:
            return format.quantize(x).astype(x.dtype)
        step = np.float32(2.0**-format.fraction if isinstance(format, Fixed) else format.scale)
        if format.rounding.startswith("half") and format.rounding != "half_even":
            codes = np.floor(x / step + np.float32(0.5))  # floats hardly ever tie
        else:
            codes = round_to_integer(x / step, format.rounding)
        return np.asarray(narrow(codes, format.bits, format.overflow, format.signed) * step)
