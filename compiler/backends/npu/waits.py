"""Unrolls the dependences between ops into what each command waits for."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from xdsl.ir import Operation

from accc.backends.npu.stream import StreamBuilder
from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import Array
from accc.runtime.npu.hardware import Hardware
from accc.targets.npu.tiles import core_loop, own_cores


def resolve_waits(
    stream: StreamBuilder, pauses: Sequence[int], hardware: Hardware
) -> tuple[Array, Array]:
    """For each command, how many of each unit's must have ended before it; and its op's number.

    All units finish what comes before each row in `pauses`, before any goes on. Within a loop
    over the cores, an op waits for another of that loop only on its own core. Among fused
    nests, an op that is confined to some cores is awaited only there.
    """
    numbers, (origins, cores, issued) = stream.op_numbers, stream.origins()
    order = np.argsort(origins, kind="stable")
    cuts = np.cumsum(np.bincount(origins, minlength=len(numbers)))
    rows = dict(zip(numbers, np.split(order, cuts), strict=False))
    count, every = len(hardware.units), range(hardware.cores)
    own = {unit: [hardware.unit_number(unit, core) for core in every] for unit, _ in hardware.units}
    table = [
        own[op.unit] if isinstance(op, accel.CommandOp) else [-1] * len(every) for op in numbers
    ]
    units = np.array(table, np.int64).reshape(-1, len(every))[origins, cores]
    # Row `i + 1` counts each unit's commands up to the stream's row `i`.
    counts = np.zeros((len(units) + 1, count), np.int32)
    np.cumsum((units[:, None] == np.arange(count)) & issued[:, None], 0, out=counts[1:])
    paused = np.array([0, *pauses])
    waits = counts[paused[np.searchsorted(paused, np.arange(len(units)), "right") - 1]]

    ops = [op for op in numbers if isinstance(op, accel.CommandOp)]
    named: dict[str, accel.CommandOp] = {}
    for op in ops:
        if op.label and named.setdefault(op.label.data, op) is not op:
            raise Error(f"in {program.describe(op)}: two ops are named {op.label.data}")

    nests = {op: op.nest for op in ops if isinstance(op, lt.NestedOp)}
    lasts = (x for x in set(nests.values()) if not any(map(accel.is_band, x.outputs)))
    chains = {member: last for last in lasts for member in accel.chain_of(last)}
    groups: dict[Operation, lt.NestOp] = {op: chains[nest] for op, nest in nests.items()}

    def wait(op: accel.CommandOp, labels: Sequence[str], mine: Array, before: Array) -> None:
        """For some rows of an op, which are on one core."""
        for label in labels:
            if label not in named:
                where, advice = program.describe(op), suggestion(label, named)
                raise Error(f"in {where}: no op that runs is named {label}; {advice}")
            theirs, awaited = rows[named[label]], own[named[label].unit]
            if together(op, named[label]):
                core = cores[mine[0]]
                theirs, awaited = theirs[cores[theirs] == core], [awaited[core]]
            elif (some := own_cores(named[label])) and groups.get(op) is groups[named[label]]:
                awaited = [awaited[core] for core in some]
            last = np.append(-1, theirs)[np.searchsorted(theirs, before)]
            for unit in set(awaited):
                waits[mine, unit] = np.maximum(waits[mine, unit], counts[last + 1, unit])

    def together(op: Operation, other: Operation) -> bool:
        return hardware.cores > 1 and core_loop(op) is core_loop(other) is not None

    for op, core in product(ops, every):
        if not len(mine := rows[op][cores[rows[op]] == core]):
            continue
        wait(op, op.after.data if op.after else (), mine, mine)
        if op.lagging:
            buffer = op.operands[-1].owner
            if not isinstance(buffer, accel.BufferOp) or buffer not in rows:
                where = program.describe(op)
                raise Error(f"in {where}: only an op that writes a double buffer can be lagging")
            visits = rows[buffer]
            visits = visits[cores[visits] == core] if together(op, buffer) else visits
            wait(op, op.lagging.data, mine, np.append(0, visits)[np.searchsorted(visits, mine) - 1])
    for unit in range(count):  # a visit that issues nothing leaves its waits to the next
        waits[units == unit] = np.maximum.accumulate(waits[units == unit])
    return waits[issued], origins[issued]
