"""The algebra of views: where they lie in their tensors, their inverses, and their compositions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, pairwise
from math import prod

from xdsl.ir import Operation, SSAValue

from accc.dialects import looptree as lt
from accc.dialects.index import Division, Extents, Index, flatten, unflatten
from accc.dialects.looptree.operator import Access, Operator, read_operator


def offset(access: Access, extents: Extents) -> Index:
    """The row-major position in the tensor."""
    return flatten(access.indices, access.shape, extents)


def leaves(index: Index, size: int, extents: Extents) -> bool:
    low, high = index.range(extents)
    return low < 0 or high >= size


def is_inside(access: Access, extents: Extents) -> bool:
    pairs = zip(access.indices, access.shape, strict=True)
    return not any(leaves(index, size, extents) for index, size in pairs)


def is_contiguous(access: Access, dim: str, run: int, extents: Extents) -> bool:
    """Whether each `run` of points along `dim` has neighbouring elements, and is aligned."""
    if access.lookups or extents[dim] % run:
        return False
    finer = {**extents, dim: extents[dim] // run, "_lane": run}
    position = offset(access, extents).substitute({dim: Index.of(dim) * run + "_lane"}, finer)
    start = position - "_lane"
    return "_lane" not in start.variables and start.divisor % run == 0


def strided(source: SSAValue | None, position: Index, size: int, extents: Extents) -> Access:
    """A view at a linear position, in which each dimension has an axis of its own if it can."""
    strides = [(abs(c), abs(c) * extents[str(dim)]) for dim, c in position.terms]
    cuts = {1, size}
    for cut in [*sorted(x for x, _ in strides), *sorted(x for _, x in strides)]:
        nested = all(cut % other == 0 or other % cut == 0 for other in cuts)
        if nested and cut < size and all(x.is_linear for x in position.divmod(cut, extents)):
            cuts.add(cut)
    shape = tuple(high // low for high, low in pairwise(sorted(cuts, reverse=True))) or (1,)
    return Access(source, shape, tuple(unflatten(position, shape, extents)))


def simplified(access: Access, extents: Extents) -> Access:
    """Without divisions, if only its shape makes them necessary."""
    if access.lookups or access.fill is not None or all(x.is_linear for x in access.indices):
        return access
    position = offset(access, extents)
    if not position.is_linear:
        return access
    return strided(access.source, position, prod(access.shape), extents)


def with_own_axes(operator: Operator) -> Operator:
    """With an axis for each dimension in those views that are linear and have no padding."""

    def change(access: Access) -> Access:
        position = None if access.lookups else offset(access, operator.extents)
        if position is None or access.fill is not None or not position.is_linear:
            return access
        return strided(access.source, position, prod(access.shape), operator.extents)

    return operator.map_accesses(change)


def new_dim(operator: Operator, stem: str) -> str:
    return next(name for n in count() if (name := f"{stem}{n}") not in operator.extents)


def without_divisions(operator: Operator) -> Operator:
    """With dimensions split where views divide them, if that makes all views linear."""
    split = operator
    while divisions := [
        atom
        for access in (*split.inputs, *split.epilogue_operands, split.output)
        for index in access.indices
        for atom, _ in index.terms
        if isinstance(atom, Division)
    ]:
        atom = divisions[0]
        while isinstance(inner := atom.operand.terms[0][0], Division):
            atom = inner
        dim, size = str(inner), atom.divisor
        extent = split.extents.get(atom.operand.variable or "", 0)
        if not 1 < size < extent or extent % size:
            return operator
        low = new_dim(split, dim)
        halves = {dim: extent // size, low: size}
        dims, reductions = (
            {y: n for x in group for y, n in (halves if x == dim else {x: group[x]}).items()}
            for group in (split.dims, split.reductions)
        )
        split = split.reindexed(dims, reductions, {dim: Index.of(dim) * size + low})
    return operator if split is operator else with_own_axes(split.without_unit_dims())


def point_at(
    access: Access, dims: Mapping[str, int], position: Index, extents: Extents
) -> dict[str, Index] | None:
    """The point of `dims` that has the element at `position`, which ranges over `extents`.

    None unless points and elements are one to one, by a transposition and perhaps a roll.
    """
    if access.lookups or prod(access.shape) != prod(dims.values()):
        return None
    point: dict[str, Index] = {}
    digits = unflatten(position, access.shape, extents)
    for index, size, digit in zip(access.indices, access.shape, digits, strict=True):
        match index:
            case Index(((Division("mod", rolled, period), 1),), 0) if period == size:
                index = rolled - rolled.constant
                digit = (digit + -rolled.constant % size).divmod(size, extents)[1]
        names = [str(atom) for atom, _ in index.terms]
        if not index.is_linear or point.keys() & names or not dims.keys() >= {*names}:
            return None
        sizes = [dims[name] for name in names]
        if prod(sizes) != size or index != flatten(list(map(Index.of, names)), sizes, dims):
            return None
        point.update(zip(names, unflatten(digit, sizes, extents), strict=True))
    return dict.fromkeys(dims, Index()) | point


def through(access: Access, extents: Extents, producer: Operator, read: Access) -> Access | None:
    """`read`, an access of `producer`, at the point that writes what `access` reads.

    The result keeps the padding of `access`, so each padded axis must stay a whole axis.
    """
    if access.lookups or read.lookups:
        return None
    axes = {f"_{i}": size for i, size in enumerate(access.shape)}
    indices = dict(zip(axes, access.indices, strict=True))
    padded = [x for x, index in indices.items() if leaves(index, axes[x], extents)]

    def composed(seen: Access, ranges: Extents) -> Access | None:
        point = point_at(producer.output, producer.dims, offset(seen, ranges), ranges)
        return None if point is None else read.substitute(point, ranges)

    moving = tuple(Index.of(x if size > 1 else 0) for x, size in axes.items())
    found = composed(replace(access, indices=moving), axes)
    if found and read.fill is None and (position := offset(found, axes)).is_linear:
        found = strided(read.source, position, prod(read.shape), axes)
        whole = {x.variable: size for x, size in zip(found.indices, found.shape, strict=True)}
        if any(whole.get(x, 1) != axes[x] for x in padded):
            return None
        units = [Index.of(x) for x in padded if axes[x] == 1]
        shape, at = (*[1] * len(units), *found.shape), (*units, *found.indices)
        found = Access(read.source, shape, at, access.fill if padded else None)
        found = found.substitute(indices, extents)
    else:
        found = None if padded else composed(access, extents)
        found = found and simplified(found, extents)
    return found if found and (found.fill is not None or is_inside(found, extents)) else None


def producer_of(tensor: SSAValue | None) -> Operator | None:
    owner = tensor and tensor.owner
    return read_operator(owner) if isinstance(owner, Operation) else None


def consumers_of(tensor: SSAValue) -> dict[Operation, Operator] | None:
    """The untiled nests that read a tensor. None if anything else uses it, or it holds indices."""
    found: dict[Operation, Operator] = {}
    for use in tensor.uses:
        view = use.operation
        if not isinstance(view, lt.ViewOp) or view.lookups:
            return None
        if any(isinstance(x.operation, lt.ViewOp) for x in view.result.uses):
            return None
        if (operator := found.get(view.nest) or read_operator(view.nest)) is None:
            return None
        found[view.nest] = operator
    return found


def reads_of(operator: Operator, tensor: SSAValue) -> Sequence[Access]:
    accesses = operator.inputs + operator.prologue_operands + operator.epilogue_operands
    return [x for x in accesses if x.source is tensor]
