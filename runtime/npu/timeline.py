"""When each command of a stream runs.

A unit runs its commands in order. Command `i` also waits until unit `u` has finished `waits[i, u]`
of its own. Loads and stores share the DRAM channel, which serves whichever is ready first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accc.runtime.errors import SimulationError
from accc.runtime.formats import Array
from accc.runtime.npu.footprints import Footprints
from accc.runtime.npu.hardware import FLASH, Hardware


@dataclass(frozen=True)
class Timeline:
    """Each command's `start` in cycles, and the command whose end it waited for last, or -1."""

    commands: Footprints
    start: Array
    cause: Array

    @property
    def end(self) -> Array:
        end: Array = self.start + self.commands.cycles
        return end

    @property
    def cycles(self) -> int:
        return int(self.end.max(initial=0))

    def critical_path(self) -> Array:
        """Commands that follow each other without a pause, from the start to the end."""
        causes, path = self.cause.tolist(), []
        command = int(self.end.argmax()) if causes else -1
        while command >= 0:
            path.append(command)
            command = causes[command]
        return np.array(path[::-1], np.int64)

    def trace_events(
        self, hardware: Hardware, layers: Array, names: Sequence[str]
    ) -> Iterator[dict[str, Any]]:
        """In Chrome's trace format, which counts microseconds. Each unit is a thread."""
        for number, unit in enumerate(hardware.unit_names):
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": 0,
                "tid": number,
                "args": {"name": unit},
            }
        own = self.commands
        columns = own.kind, own.unit, self.start, own.cycles, own.dram_bytes, layers
        for kind, unit, start, cycles, moved, layer in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            op = own.descriptors[kind].fields["op"]
            yield {
                "ph": "X",
                "name": names[layer],
                "cat": op,
                "pid": 0,
                "tid": unit,
                "ts": start / hardware.clock,
                "dur": cycles / hardware.clock,
                "args": {"instruction": op, "cycles": cycles, "dram_bytes": moved},
            }


def count_cycles(commands: Footprints, waits: Array) -> Timeline:
    count, units = len(commands.unit), commands.hardware.unit_names
    queues = [np.flatnonzero(commands.unit == unit) for unit in range(len(units))]
    # What each command waits for, by number. The entry -1 of `end` stands for nothing.
    awaited = np.empty((count, len(units)), np.int64)
    for unit, queue in enumerate(queues):
        if not ((waits[:, unit] >= 0) & (waits[:, unit] <= len(queue))).all():
            raise SimulationError(f"a command waits for more than the {units[unit]} unit ever runs")
        awaited[:, unit] = np.append(-1, queue)[waits[:, unit]]
        awaited[queue, unit] = np.append(-1, queue)[:-1]
    needs: list[list[int]] = awaited.tolist()
    in_dram = (commands.bursts > 0) & (np.array(units)[commands.unit] != FLASH)
    cycles, far = commands.cycles.tolist(), in_dram.tolist()
    end, cause = [-1] * count + [0], [-1] * count
    pending = [queue[::-1].tolist() for queue in queues]
    channel = -1  # the last command that had the DRAM channel

    while any(pending):
        moved, ready = False, []
        for own in pending:
            while own:
                command, last, time = own[-1], -1, 0
                for other in needs[command]:
                    if (ended := end[other]) < 0:
                        break
                    if ended > time:
                        last, time = other, ended
                else:
                    cause[command] = last
                    if not far[command]:
                        end[own.pop()], moved = time + cycles[command], True
                        continue
                    ready.append((time, command, own))
                break
        if moved:  # that may have made an earlier transfer ready
            continue
        if not ready:
            raise SimulationError("the units wait for each other")
        time, command, own = min(ready)
        if end[channel] > time:
            time, cause[command] = end[channel], channel
        channel = own.pop()
        end[channel] = time + cycles[channel]
    return Timeline(commands, np.array(end[:-1], np.int64) - commands.cycles, np.array(cause))
