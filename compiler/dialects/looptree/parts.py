"""Tensors that lie within a wider one, as the parts of a concatenation do."""

from dataclasses import replace
from math import prod

from accc.dialects.index import Extents, flatten, unflatten
from accc.dialects.looptree.operator import Access
from accc.dialects.looptree.ops import Part
from accc.dialects.looptree.views import leaves, offset


def widened(access: Access, extents: Extents, part: Part) -> Access | None:
    """A view of a tensor, once that is this part of a wider one. None if it cannot stay linear."""
    if access.lookups:
        return None
    shape, indices, length = access.shape, access.indices, part.stop - part.start
    first = max((i for i in range(len(shape)) if prod(shape[i:]) == length), default=None)
    if first is None:
        shape, first = (prod(shape) // length, length), 1
        indices = tuple(unflatten(offset(access, extents), shape, extents))
        if access.fill is not None or not all(index.is_linear for index in indices):
            return None
    # The axes from `first` to `end` become one, whose stride divides the part's bounds.
    strides = {end: prod(shape[end:]) for end in range(first + 1, len(shape) + 1)}
    end = next(end for end, x in strides.items() if part.start % x == part.period % x == 0)
    if any(leaves(indices[i], shape[i], extents) for i in range(first, end)):
        return None
    index = flatten(indices[first:end], shape[first:end], extents) + part.start // strides[end]
    return replace(
        access,
        shape=(*shape[:first], part.period // strides[end], *shape[end:]),
        indices=(*indices[:first], index, *indices[end:]),
    )
