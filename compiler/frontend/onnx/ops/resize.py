"""Resize, one axis at a time: each output is a weighted sum of a few gathered inputs."""

from dataclasses import dataclass, replace
from math import ceil, floor

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, check_folded_size, format, shape
from accc.frontend.onnx.ops.entries import Dequantised, Entry
from accc.frontend.onnx.ops.movement import repeated
from accc.frontend.onnx.ops.node import Node, axis_of, imports, on_axis
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, Array, numpy_type, working_format

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_crop_and_resize", "tf_half_pixel_for_nn"),
)
# With more taps than this, they get an axis of their own, which is then summed.
_MAX_SEPARATE_TAPS = 4
_F = np.float32


@dataclass(frozen=True)
class _Axis:
    """`size` elements become `count`. `crop` is the region of interest, as fractions."""

    size: int
    count: int
    scale: np.float32
    crop: tuple[np.float32, np.float32]

    def coordinates(self, transform: str) -> Array:
        """Where each output lies in the input. In float32, whose rounding picks the nearest."""
        check_folded_size([self.count], "float64")
        at, last, (start, end) = np.arange(self.count, dtype=_F), _F(self.size - 1), self.crop
        centres = (at + _F(0.5)) / self.scale - _F(0.5)
        match transform:
            case "asymmetric":
                return at / self.scale
            case "tf_half_pixel_for_nn":
                return (at + _F(0.5)) / self.scale
            case "half_pixel_symmetric":
                return centres + _F(self.size / 2 * (1 - self.count / (self.scale * _F(self.size))))
            case "align_corners" | "pytorch_half_pixel" if self.count == 1:
                return at
            case "align_corners":
                return at * last / _F(self.count - 1)
            case "tf_crop_and_resize" if self.count == 1:
                return at + _F(0.5) * (start + end) * last
            case "tf_crop_and_resize":
                return start * last + at * (end - start) * last / _F(self.count - 1)
        return centres


def _axes(node: Node, crops: bool) -> dict[int, _Axis]:
    sizes, old = node.shape(0), node.op_type == "Upsample" or node.opset < 11
    axes = [axis_of(a, len(sizes)) for a in node.attribute("axes", None) or range(len(sizes))]

    def given(position: int) -> Array:
        present = node.has(position) and 0 not in node.shape(position)
        return node.constant(position).ravel() if present else np.empty(0)

    scales = np.asarray(node.attribute("scales", None) or given(1 if old else 2), _F)
    counts, own = given(3), np.array([sizes[axis] for axis in axes], _F)
    roi = given(1).astype(_F) if crops else np.empty(0)
    roi = roi if roi.size else np.repeat(np.array([0, 1], _F), len(axes))
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if sorted([len(scales), len(counts)]) != [0, len(axes)] or len(roi) != 2 * len(axes):
        raise Error(f"it needs either {len(axes)} scales or {len(axes)} sizes")
    if not counts.size:
        counts = np.floor(own * scales)
    elif policy == "stretch":
        scales = counts.astype(_F) / own
    else:
        ratios = counts.astype(_F) / own
        scales = np.full_like(own, ratios.min() if policy == "not_larger" else ratios.max())
        counts = np.floor(own * scales + 0.5)
    if not (counts > 0).all() or not np.isfinite(counts).all():
        raise Error("its scales or sizes leave no output")
    return {
        axis: _Axis(sizes[axis], int(counts[i]), scales[i], (roi[i], roi[len(axes) + i]))
        for i, axis in enumerate(axes)
    }


def _nearest(axis: _Axis, at: Array, rounding: str) -> Array:
    if rounding == "old":
        rounding = "ceil" if axis.scale < 1 else "floor"
    exact = at.astype(np.float64)
    if rounding.startswith("round"):  # float32 may just miss a tie
        tie = np.abs(exact - np.floor(exact) - 0.5) <= 1e-6
        up = np.floor(exact) + (rounding == "round_prefer_ceil")
        exact = np.where(tie, up, np.rint(exact))
    picked = np.ceil(exact) if rounding == "ceil" else np.floor(exact)
    return np.asarray(np.clip(picked, 0, axis.size - 1), np.int64)


def _cubic_weights(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@dataclass(frozen=True)
class _Filter:
    """Linear without `cubic`, which is otherwise the coefficient of the cubic filter."""

    cubic: float | None
    antialias: bool
    inside_only: bool

    def taps(self, axis: _Axis, at: Array) -> tuple[Array, Array]:
        """The indices and the weights, each [count, taps]."""
        squeeze = min(float(axis.scale), 1) if self.antialias else 1
        radius = (1 if self.cubic is None else 2) / squeeze
        check_folded_size([axis.count, 2 * ceil(radius)], "float64")
        exact = at.astype(np.float64)[:, None]
        indices = np.floor(exact) + np.arange(floor(-radius) + 1, ceil(radius) + 1)
        distance = np.abs(indices - exact) * squeeze
        if self.cubic is None:
            weights = np.maximum(1 - distance, 0)
        else:
            weights = _cubic_weights(distance, self.cubic)
        if self.inside_only:
            weights = weights * ((indices >= 0) & (indices < axis.size))
        totals = weights.sum(1, keepdims=True)
        weights = weights / np.where(totals == 0, 1, totals)
        return np.clip(indices, 0, axis.size - 1).astype(np.int64), weights


def _interpolated(b: NnBuilder, x: Value, axis: int, indices: Array, weights: Array) -> Value:
    rank, weights = len(shape(x)), weights.astype(numpy_type(format(x)))
    used = np.flatnonzero(weights.any(0))
    if len(used) > _MAX_SEPARATE_TAPS:
        factors = weights.reshape(*weights.shape, *[1] * (rank - axis - 1))
        total = b.reduce("add", b.apply("mul", b.gather(x, indices, axis), factors), [axis + 1])
        return b.reshape(total, [len(indices) if i == axis else n for i, n in enumerate(shape(x))])
    terms = []
    for tap in used if used.size else [0]:
        term, factors = b.gather(x, indices[:, tap], axis), weights[:, tap]
        same = (factors == factors[0]).all()
        if not (factors == 1).all():
            term = b.apply("mul", term, on_axis(b, factors[:1] if same else factors, axis, rank))
        terms.append(term)
    while len(terms) > 1:
        terms.append(b.apply("add", terms.pop(), terms.pop()))
    return terms[0]


def _picked(b: NnBuilder, x: Value, picks: dict[int, Array]) -> Value:
    """Whole multiples are a broadcast, which needs no gather."""
    counts = [1] * len(shape(x))
    for axis, indices in picks.items():
        count, size = len(indices) // shape(x)[axis], shape(x)[axis]
        if np.array_equal(indices, np.repeat(np.arange(size), count)):
            counts[axis] = count
        else:
            x = b.gather(x, indices, axis)
    return repeated(b, x, counts, whole=False)


@imports("Resize", "Upsample")
def _resize(b: NnBuilder, node: Node) -> Entry:
    old = node.op_type == "Upsample" or node.opset < 11
    mode = node.choice("mode", "nearest", "linear", *(["bilinear"] if old else ["cubic"]))
    transform = "asymmetric" if old else node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    rounding = node.choice(
        "nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    )
    cubic, outside = (
        node.attribute("cubic_coeff_a", -0.75),
        node.attribute("extrapolation_value", 0.0),
    )
    filter = _Filter(
        cubic if mode == "cubic" else None, node.flag("antialias"), node.flag("exclude_outside")
    )
    crops = transform == "tf_crop_and_resize"
    axes = {
        i: axis
        for i, axis in _axes(node, crops).items()
        if axis.scale != 1 or axis.crop != (_F(0), _F(1))
    }
    if not crops and all(axis.size == axis.count for axis in axes.values()):
        return node.entry(0)  # as onnxruntime has it
    places = {i: axis.coordinates(transform) for i, axis in axes.items()}
    if mode == "nearest":
        picks = {i: _nearest(axes[i], at, "old" if old else rounding) for i, at in places.items()}
        first = node.entry(0)
        if isinstance(first, Dequantised) and first.is_per_tensor and not crops:
            names = (*first.names, node.place.name)
            return replace(first, value=_picked(b, first.value, picks), names=names)
        y = _picked(b, node[0], picks)
    else:
        own = format(node[0])
        y = b.cast(node[0], working_format(own) if own in FLOATS else "float32")
        for i in sorted(axes, key=lambda i: axes[i].count / axes[i].size):
            y = _interpolated(b, y, i, *filter.taps(axes[i], places[i]))
        y = b.cast(b.apply("round", y) if own not in FLOATS and filter.antialias else y, own)
    for i, at in places.items() if crops else ():
        if (beyond := (at < 0) | (at > axes[i].size - 1)).any():
            y = b.apply("select", on_axis(b, beyond, i, len(shape(y))), outside, y)
    return y
