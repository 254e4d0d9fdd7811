"""Recognises a concatenation: the sum of tensors that are each padded to the whole."""

from dataclasses import dataclass
from itertools import accumulate

from accc.dialects.index import Index
from accc.dialects.looptree.operator import Access, Operator
from accc.dialects.looptree.views import leaves
from accc.runtime.formats import FLOATS
from accc.runtime.scalar import Body, BodyBuilder


@dataclass(frozen=True)
class Concatenation:
    """The `parts` lie end to end along `dim`."""

    dim: str
    parts: tuple[Access, ...]
    lengths: tuple[int, ...]

    @property
    def starts(self) -> list[int]:
        return list(accumulate(self.lengths[:-1], initial=0))


def padding(format: str) -> str:
    """Adding -0.0 changes no float, not even 0."""
    return "-0.0" if format in FLOATS else "0"


def sum_of_parts(format: str, count: int) -> Body:
    builder, total = BodyBuilder([format] * count), 0
    for part in range(1, count):
        total = builder.apply("add" if format in FLOATS else "or", total, part)
    return builder.finish(total)


def concatenation(operator: Operator) -> Concatenation | None:
    parts, extents = operator.epilogue_operands, operator.extents
    if operator.function or len(parts) < 2:
        return None
    format = parts[0].format
    if any(x.lookups or x.fill != padding(format) for x in parts):
        return None
    dims, lengths = set(), list[int]()
    for part in parts:
        axes = zip(part.indices, part.shape, strict=True)
        match [(index, size) for index, size in axes if leaves(index, size, extents)]:
            case [(Index(((str(dim), 1),), first), size)] if first == -sum(lengths):
                dims.add(dim)
                lengths.append(size)
            case _:
                return None
    if len(dims) > 1 or extents[dim] != sum(lengths):
        return None
    is_sum = operator.body == sum_of_parts(format, len(parts))
    return Concatenation(dim, parts, tuple(lengths)) if is_sum else None
