"""Describes a view to Hopper's tensor memory accelerator (TMA), which then copies whole tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from accc.dialects.index import Atom, Extents, Index, flatten, row_major_strides
from accc.dialects.looptree.contraction import CHUNK_BYTES
from accc.dialects.looptree.operator import Access
from accc.runtime.formats import width

_ZERO = Index()
_MAX_RANK = 5
_MAX_STEP = 8
# The bits that hold a corner or a tap's offset, by the number of spatial axes.
_CORNER_BITS = {1: 16, 2: 8, 3: 5}


@dataclass(frozen=True)
class TensorMap:
    """Axes from the fastest, which is the channels', to the slowest. All counts are in elements.

    `start` is where the tile at a point of the nest begins. A map with `steps` gathers the rows of
    a convolution (im2col): it walks each spatial axis from `lower` to `upper` past its end, and
    reads at `taps` from there. With `shared_channels`, the channels of other groups follow.
    """

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    start: tuple[Index, ...]
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    taps: tuple[Index, ...] = ()
    shared_channels: bool = False


@dataclass(frozen=True)
class _Digit:
    """One of the dimensions that were fused into `dim`, and its value."""

    name: str
    dim: str
    place: int
    extent: int
    value: Index


@dataclass(frozen=True)
class _Axis:
    """`count` rows of the product walk this axis, in steps of `step` from `lower`."""

    size: int
    stride: int
    count: int = 1
    position: Index = _ZERO
    step: int = 1
    lower: int = 0
    tap: Index = _ZERO


def match(access: Access, extents: Extents, row: str) -> TensorMap | None:
    """The map of a matrix over `row` and `k`, for each `g` and `t`. None if there is none."""
    digits = [d for dim in extents for d in _digits(access, dim, extents) if d.extent > 1]
    small = {digit.name: digit.extent for digit in digits}
    values = {d: Index.sum((x.name, x.place) for x in digits if x.dim == d) for d in extents}
    indices = [index.substitute(values, small) for index in access.indices]
    if access.lookups or float(access.fill or 0) or not all(x.is_linear for x in indices):
        return None
    flat = flatten(indices, access.shape, small)
    if any(flat.coefficient(d.name) != d.place for d in digits if d.dim == "k"):
        return None
    rows = [digit for digit in digits if digit.dim == row]
    pitch = flat.coefficient(rows[0].name) if rows else CHUNK_BYTES
    padded = [
        not 0 <= x.range(small)[0] <= x.range(small)[1] < size
        for x, size in zip(indices, access.shape, strict=True)
    ]
    found: TensorMap | None
    if not any(padded) and all(flat.coefficient(d.name) == pitch * d.place for d in rows):
        others = [d for d in digits if d.dim not in (row, "k") and flat.coefficient(d.name)]
        found = TensorMap(
            flat.constant,
            (extents["k"], extents[row], *(d.extent for d in others)),
            (pitch, *(flat.coefficient(d.name) for d in others)),
            (Index.of("k"), Index.of(row), *(d.value for d in others)),
        )
    else:
        found = _gathering(indices, access.shape, padded, digits, extents, row)
    chunk = CHUNK_BYTES // width(access.format)
    if found is None or len(found.sizes) > _MAX_RANK or min(found.strides) <= 0:
        return None
    aligned = [found.offset, *found.strides, (found.start[0] - "k").divisor]
    return None if any(count % chunk for count in aligned) else found


def _digits(access: Access, dim: str, extents: Extents) -> Iterator[_Digit]:
    """From the fastest to the slowest, as the access's divisions cut them."""
    cuts = {1, extents[dim]}

    def place(atom: Atom) -> int:
        if isinstance(atom, str):
            return 1
        inner = max((place(each) for each, _ in atom.operand.terms), default=1)
        cuts.add(inner * atom.divisor)
        return inner * atom.divisor if atom.kind == "floordiv" else inner

    for index in access.indices:
        for atom, _ in index.terms:
            if Index.of(atom).variables == {dim}:
                place(atom)
    chain = sorted(cuts)
    if any(high % low for low, high in pairwise(chain)):
        chain = [1, extents[dim]]  # the divisions stay, and the view is refused
    for low, high in pairwise(chain):
        value = Index.of(dim).divmod(low, extents)[0].divmod(high // low, extents)[1]
        yield _Digit(f"{dim}_{low}", dim, low, high // low, value)


def _gathering(
    indices: Sequence[Index],
    shape: Sequence[int],
    padded: Sequence[bool],
    digits: Sequence[_Digit],
    extents: Extents,
    row: str,
) -> TensorMap | None:
    named = {digit.name: digit for digit in digits}
    windows: dict[str | int, _Axis] = {}
    rest = Index()
    for number, stride in enumerate(row_major_strides(shape)):
        index = indices[number]
        terms = {named[str(name)].dim: (named[str(name)], c) for name, c in index.terms}
        if not padded[number] and "t" not in terms:
            rest += index * stride
            continue
        if terms.keys() - {row, "t"} or len(terms) < len(index.terms):
            return None
        tap = terms["t"][0].value * terms["t"][1] if "t" in terms else Index()
        walker, step = terms.get(row, (_Digit("", row, 1, 1, Index()), 1))
        if walker.name in windows:
            return None
        windows[walker.name or number] = _Axis(
            shape[number], stride, walker.extent, walker.value, step, index.constant, tap
        )
    if rest.variables & windows.keys():
        return None

    rows = [digit for digit in digits if digit.dim == row]
    axes = [axis for key, axis in windows.items() if isinstance(key, int)]
    axes += [
        windows.get(d.name) or _Axis(d.extent, rest.coefficient(d.name), d.extent, d.value)
        for d in rows
    ]
    if not rows or rows[-1].name in windows:  # the slowest axis can have no window
        axes.append(_Axis(1, max(axis.size * axis.stride for axis in axes)))
    *spatial, _ = axes
    groups = sum((d.value * rest.coefficient(d.name) for d in digits if d.dim == "g"), Index())
    upper = [x.lower + (x.count - 1) * x.step - (x.size - 1) for x in spatial]
    half = 1 << _CORNER_BITS.get(len(spatial), 1) - 1
    if not spatial or not all(
        -half <= min(x.lower, end) <= max(x.lower, end) < half
        and 0 <= x.tap.range(extents)[0] <= x.tap.range(extents)[1] < 2 * half
        and 0 < x.step <= _MAX_STEP
        for x, end in zip(spatial, upper, strict=True)
    ):
        return None
    return TensorMap(
        rest.constant,
        (extents["k"] + groups.range(extents)[1], *(x.size for x in axes)),
        tuple(x.stride for x in axes),
        (groups + "k", *(x.position * x.step + x.lower for x in axes)),
        tuple(x.lower for x in spatial),
        tuple(upper),
        tuple(x.step for x in spatial),
        tuple(x.tap for x in spatial),
        bool(groups.terms),
    )
