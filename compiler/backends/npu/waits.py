"""Unrolls the dependences between ops into what each command waits for."""

from collections.abc import Sequence

import numpy as np

from accc.backends.npu.stream import StreamBuilder
from accc.dialects import accel, program
from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import Array
from accc.runtime.npu.hardware import UNITS


def resolve_waits(stream: StreamBuilder, pauses: Sequence[int]) -> tuple[Array, Array]:
    """For each command, how many of each unit's must have ended before it; and its op's number.

    All units finish what comes before each row in `pauses`, before any goes on.
    """
    numbers, (origins, issued) = stream.op_numbers, stream.origins()
    order = np.argsort(origins, kind="stable")
    cuts = np.cumsum(np.bincount(origins, minlength=len(numbers)))
    rows = dict(zip(numbers, np.split(order, cuts), strict=False))
    own = [UNITS.index(op.unit) if isinstance(op, accel.CommandOp) else -1 for op in numbers]
    units = np.array(own, np.int64)[origins]
    # Row `i + 1` counts each unit's commands up to the stream's row `i`.
    counts = np.zeros((len(units) + 1, len(UNITS)), np.int32)
    np.cumsum((units[:, None] == np.arange(len(UNITS))) & issued[:, None], 0, out=counts[1:])
    paused = np.array([0, *pauses])
    waits = counts[paused[np.searchsorted(paused, np.arange(len(units)), "right") - 1]]

    ops = [op for op in numbers if isinstance(op, accel.CommandOp)]
    named: dict[str, accel.CommandOp] = {}
    for op in ops:
        if op.label and named.setdefault(op.label.data, op) is not op:
            raise Error(f"in {program.describe(op)}: two ops are named {op.label.data}")

    def wait(op: accel.CommandOp, labels: Sequence[str], before: Array) -> None:
        for label in labels:
            if label not in named:
                where, advice = program.describe(op), suggestion(label, named)
                raise Error(f"in {where}: no op that runs is named {label}; {advice}")
            theirs, unit = rows[named[label]], UNITS.index(named[label].unit)
            last = np.append(-1, theirs)[np.searchsorted(theirs, before)]
            waits[rows[op], unit] = np.maximum(waits[rows[op], unit], counts[last + 1, unit])

    for op in ops:
        wait(op, op.after.data if op.after else (), rows[op])
        if op.lagging:
            buffer = op.operands[-1].owner
            if not isinstance(buffer, accel.BufferOp) or buffer not in rows:
                where = program.describe(op)
                raise Error(f"in {where}: only an op that writes a double buffer can be lagging")
            visits = rows[buffer]
            wait(op, op.lagging.data, np.append(0, visits)[np.searchsorted(visits, rows[op]) - 1])
    for unit in range(len(UNITS)):  # a visit that issues nothing leaves its waits to the next
        waits[units == unit] = np.maximum.accumulate(waits[units == unit])
    return waits[issued], origins[issued]
