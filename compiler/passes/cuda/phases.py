"""Space-to-depth for BLOCKED: a convolution with a long stride, as one of stride 1.

The positions within a stride, its phases, become channels. An 11x11 filter of stride 4 over 3
channels is then a 3x3 filter over 48, whose inputs TMA copies, and a warp reads without conflicts.
"""

from dataclasses import dataclass, replace
from math import prod

from xdsl.ir import Operation

from accc.dialects.index import Index, unflatten
from accc.dialects.looptree.contraction import Roles, own_axis
from accc.dialects.looptree.operator import Access, Operator
from accc.passes.cuda.packer import Packer
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda.sparse import MAX_TAPS

# From this stride on, bank conflicts cost a layer of few channels more than the copy does.
_LONG_STRIDE = 3


@dataclass(frozen=True)
class Phases:
    """Each of the `operator`'s inputs is a copy over its `dims`, of what one of the `reads` has."""

    operator: Operator
    reads: tuple[Access, ...]
    dims: tuple[dict[str, int], ...]

    def packed(self, packer: Packer, nest: Operation) -> Operator:
        inputs = (
            replace(view, source=packer.gathered(nest, read, dims).source)
            for view, read, dims in zip(self.operator.inputs, self.reads, self.dims, strict=True)
        )
        return replace(self.operator, inputs=tuple(inputs))


def phases_of(operator: Operator, roles: Roles) -> Phases | None:
    """None unless the layer gains by it. The operator still names the tensors to be copied."""
    (a, b), extents, depth = operator.inputs, operator.extents, roles.depth
    windows = _windows(operator, roles)
    if roles.shared or depth is None or a.format != "float32" or not windows:
        return None
    strides = {tap: min(stride, extents[tap]) for tap, (_, stride) in windows.items()}
    many = prod(extents[tap] for tap in windows) > MAX_TAPS and max(strides.values()) > 1
    if not (many or (extents[depth] % 4 and max(strides.values()) >= _LONG_STRIDE)):
        return None

    taps = {tap: ceil_div(extents[tap], windows[tap][1]) for tap in windows}
    channels = {depth: round_up(extents[depth] * prod(strides.values()), 4)}
    own, *digits = unflatten(Index.of(depth), [extents[depth], *strides.values()], channels)
    phase = {depth: own, **dict(zip(strides, digits, strict=True))}
    whole = {tap: Index.of(tap) * stride + phase[tap] for tap, (_, stride) in windows.items()}
    tap_of = {row: tap for tap, (row, _) in windows.items()}
    rows = {x: extents[x] + taps.get(tap_of.get(x, ""), 1) - 1 for x in roles.rows} | channels
    filters = {x: extents[x] for x in roles.columns} | taps | channels
    at = tuple(Index.of(x) + tap_of.get(x, 0) for x in rows)
    inputs = (
        Access(a.source, tuple(rows.values()), at),
        Access(b.source, tuple(filters.values()), tuple(map(Index.of, filters))),
    )
    # Taps and channels that only fill a copy up lie outside the weights, so they are zeros.
    reads = a.substitute(phase, rows), b.substitute(phase | whole, filters)
    return Phases(
        replace(operator, inputs=inputs, reductions=taps | channels), reads, (rows, filters)
    )


def _windows(operator: Operator, roles: Roles) -> dict[str, tuple[str, int]]:
    """The dimension of rows that each tap slides along, and its stride, if all are undilated."""
    (a, b), found = operator.inputs, dict[str, tuple[str, int]]()
    for tap in (x for x in operator.reductions if x != roles.depth):
        axis, sliding = own_axis(b, tap), [x for x in a.indices if tap in x.variables]
        if axis is None or b.shape[axis] != operator.extents[tap] or len(sliding) != 1:
            return {}
        match (sliding[0] - tap).terms:
            case ((str(row), stride),) if stride > 0 and row in roles.rows:
                found[tap] = row, stride
            case _:
                return {}
        if sum(row in x.variables for x in a.indices) != 1:
            return {}
    return found
