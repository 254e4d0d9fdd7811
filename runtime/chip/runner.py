"""Runs a program on the Verilog, and checks each command's result against the ILA's."""

import os
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.chip.bench import Bench, Dram, Hung, require_verilator
from accc.runtime.errors import Error, SimulationError
from accc.runtime.formats import Array
from accc.runtime.npu import program
from accc.runtime.npu.hardware import DRAM, SCRATCHPAD, UNITS
from accc.runtime.npu.isa.assembler import Launch
from accc.runtime.npu.isa.design import Design
from accc.runtime.npu.isa.encoding import Register
from accc.runtime.npu.session import NpuRunner, NpuSession
from accc.runtime.npu.simulator import Simulator

# The chip hangs if no command ends within so many times the longest one's cycles.
_PATIENCE = 20


class RtlRunner(NpuRunner):
    """The chip runs a launch first, and each command's result is noted as a checksum when it ends.
    The ILA then follows in the program's order, so the first that differs is a cause.

    `ends` has the cycle in which each command of the last run ended.
    """

    def __init__(self, artifact: Artifact, stalls: float, seed: int, verilog: str | None) -> None:
        super().__init__(artifact)
        chip, hardware = self.plan["chip"], self._hardware
        self._design, self._verilog = Design(**chip["design"]), verilog
        self._launches = {x["step"]: Launch(x["queues"], x["lengths"]) for x in chip["launches"]}
        self._image = artifact.path(program.IMAGE).read_bytes()
        self._dram = Dram(hardware.transfer_cycles, hardware.burst_cycles, stalls, seed)
        self._commands = self.timeline.commands

    def open(self, runs: int) -> int:
        self._bench = Bench(self._design, self._image, self._dram, self._verilog)
        self._queues = [
            iter(np.flatnonzero(self._commands.unit == i).tolist()) for i in range(len(UNITS))
        ]
        self._checksums: dict[int, int] = {}
        self._counts, self.ends = Counter[str](), np.zeros(len(self._commands.unit), np.int64)
        self._hang: Hung | None = None
        super().open(1)
        self._simulator = _Compared(self, self._model, self._descriptors, 1, self._simulator.levels)
        return 1

    def accelerate(self, number: int, watched: bool) -> dict[int, Array]:
        if number in self._launches:
            self._launch(self._launches[number])
        results = super().accelerate(number, watched)
        if number + 1 == len(self.steps) or number + 1 in self.hosts:
            expected = self._simulator.memories[DRAM].data[: self._size]
            if len(wrong := np.flatnonzero(self._bench.dram[: self._size] != expected)):
                raise SimulationError(f"the Verilog's DRAM differs from the ILA's at {wrong[0]}")
        return results

    @property
    def _size(self) -> int:
        return self._simulator.memories[DRAM].memory.size

    def _launch(self, launch: Launch) -> None:
        """The host's tensors come from the ILA's DRAM, and the weights from the image."""
        bench, tensors = self._bench, self.plan["chip"]["weights_address"]
        bench.dram[:tensors] = self._simulator.memories[DRAM].data[:tensors]
        longest = int(self._commands.cycles.max(initial=0)) + 10 * self._dram.latency + 1000
        try:
            for unit, now in bench.run(launch, int(_PATIENCE * longest / (1 - self._dram.stalls))):
                if (command := next(self._queues[unit], None)) is None:
                    raise SimulationError(f"the {UNITS[unit]} unit ends more commands than it has")
                self._checksums[command] = self._checksum(command, bench.dram, bench.on_chip)
                self.ends[command] = self._counts["rtl_cycles"] + now
        except Hung as hang:  # it is told at the first command that never ended
            self._hang = hang
        self._counts["rtl_cycles"] += bench.read(Register.CYCLES)
        self._counts["rtl_array_cycles"] += bench.read(Register.ARRAY_CYCLES)

    def _checksum(self, command: int, dram: Array, on_chip: Array) -> int:
        (port,) = (x for x in self._commands.ports[self._commands.kind[command]] if x.writes)
        memory, at = (
            dram if port.memory == DRAM else on_chip,
            self._commands.addresses(command, port),
        )
        tile: Array = np.ndarray(port.shape, f"u{port.width}", memory, at, port.strides)
        return zlib.crc32(tile.tobytes())

    def compare(self, command: int) -> None:
        memories = self._simulator.memories
        expected = self._checksum(command, memories[DRAM].data, memories[SCRATCHPAD].data)
        if self._checksums.get(command) != expected:
            op = self._descriptors[self._commands.kind[command]].fields["op"]
            name = f"command {command}, the {op} {self.plan['ops'][self._ops[command]]['label']!r}"
            if command in self._checksums:
                raise SimulationError(f"the Verilog first differs from the ILA in {name}")
            raise SimulationError(f"{self._hang or 'the chip stops'}; {name}, never ends")

    def counted(self, runs: int) -> Counter[str]:
        return Counter({**super().counted(runs), **self._counts})


class _Compared(Simulator):
    """Has the runner compare after each command."""

    def __init__(self, runner: RtlRunner, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._compare, self._count = runner.compare, 0

    def execute(self, stream: Array) -> None:
        position = 0
        for _, words in program.commands(self._descriptors, stream):
            super().execute(stream[position : (position := position + 1 + len(words))])
            self._compare(self._count)
            self._count += 1


class RtlSession(NpuSession):
    def __init__(
        self,
        folder: str | os.PathLike[str],
        stalls: float = 0.0,
        seed: int = 0,
        verilog: str | None = None,
    ) -> None:
        """DRAM `stalls` each handshake with this probability. `verilog` replaces the design's."""
        artifact = Artifact(Path(folder))
        plan: Mapping[str, Any] = artifact.json(PLAN) if PLAN in artifact.manifest["files"] else {}
        if "chip" not in plan:
            raise Error(f"{folder} is not a program for the chip; compile with --target chip")
        if not 0 <= stalls < 1:
            raise Error(f"stalls is a probability below 1, not {stalls}")
        require_verilator()
        self.runner = RtlRunner(artifact, stalls, seed, verilog)
        super().__init__(artifact, self.runner)
