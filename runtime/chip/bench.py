"""Builds a design with Verilator, once, and drives it."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from accc.runtime.cache import cached
from accc.runtime.chip.verilog import MODULE, generate
from accc.runtime.errors import Error, SimulationError, UnavailableError
from accc.runtime.formats import Array
from accc.runtime.npu.hardware import UNITS
from accc.runtime.npu.isa.assembler import Launch
from accc.runtime.npu.isa.design import Design
from accc.runtime.npu.isa.encoding import BUS_ERROR, BUSY, Register

_SOURCE = Path(__file__).with_name("bench.cpp")
_HUNG, _BAD_BURST = -1, -2
# Where the image lies on the bus. It is not 0, so that the chip's own sum is tested.
BASE = 0x3000


class Hung(SimulationError):
    pass


@dataclass(frozen=True)
class Dram:
    """`latency` is from an address to its first beat, and from a last beat to its answer. Each
    handshake also `stalls` with this probability in every cycle."""

    latency: int
    beat_cycles: float
    stalls: float = 0.0
    seed: int = 0


def _build(design: Design, verilog: str) -> bytes:
    sizes = {
        "BUS": design.bus,
        "SCRATCHPAD": design.scratchpad,
        "ACCUMULATORS": design.accumulators,
    }
    flags = " ".join(["-fPIC", *(f"-D{name}={n}" for name, n in sizes.items())])
    command = ["verilator", "--cc", "--exe", "--build", "-O3", "-Wno-fatal", "--x-assign", "fast"]
    command += ["--top-module", MODULE, "-CFLAGS", flags, "-LDFLAGS", "-shared", "-o", "bench.so"]
    command += ["-MAKEFLAGS", "OPT_FAST=-O1 OPT_GLOBAL=-O0", "-j", str(os.cpu_count() or 1)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chip.v").write_text(verilog)
        shutil.copy(_SOURCE, folder)
        done = subprocess.run(
            [*command, "chip.v", _SOURCE.name], cwd=folder, capture_output=True, text=True
        )
        if done.returncode:
            raise Error(f"Verilator cannot build the design: {done.stderr[-2000:]}")
        return Path(folder, "obj_dir", "bench.so").read_bytes()


def require_verilator() -> None:
    if missing := [x for x in ("verilator", "make", "c++") if not shutil.which(x)]:
        raise UnavailableError(
            f"--rtl needs {' and '.join(missing)}; on Debian or Ubuntu, "
            "`apt install verilator make g++`"
        )


@cache
def library(design: Design, verilog: str | None = None) -> ctypes.CDLL:
    """Of the generated design, or of other `verilog` with its ports."""
    require_verilator()
    text = verilog or generate(design)
    version = subprocess.run(["verilator", "--version"], capture_output=True, text=True).stdout
    key = f"{sys.platform} {os.uname().machine} {version} {design} {_SOURCE.read_text()} {text}"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "bench.so")).write_bytes(
            cached("rtl", key, lambda: _build(design, text))
        )
        loaded = ctypes.CDLL(str(path))
    pointer, word, long = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint64
    opening = [pointer, pointer, long, long, long, ctypes.c_double, ctypes.c_double, ctypes.c_int]
    for name, result, arguments in (
        ("open", pointer, opening),
        ("close", None, [pointer]),
        ("now", long, [pointer]),
        ("write", None, [pointer, word, word]),
        ("read", word, [pointer, word]),
        ("run", ctypes.c_int, [pointer, long]),
    ):
        function = getattr(loaded, f"bench_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


class Bench:
    """A chip just after its reset, with `image` as its DRAM. `on_chip` follows its memories."""

    def __init__(
        self, design: Design, image: bytes, dram: Dram, verilog: str | None = None
    ) -> None:
        self.library = library(design, verilog)
        self.dram: Array = np.frombuffer(image, np.uint8).copy()
        self.on_chip: Array = np.zeros(design.scratchpad + design.accumulators, np.uint8)
        memories = self.dram.ctypes.data, self.on_chip.ctypes.data, BASE, len(image)
        self.handle = self.library.bench_open(
            *memories, dram.latency, dram.beat_cycles, dram.stalls, dram.seed
        )
        weakref.finalize(self, self.library.bench_close, self.handle)

    def read(self, register: int) -> int:
        return int(self.library.bench_read(self.handle, register))

    def run(self, launch: Launch, patience: int) -> Iterator[tuple[int, int]]:
        """Each command's unit and its cycle, as it ends. One must end within `patience` cycles."""
        registers: dict[int, int] = {Register.BASE: BASE}
        for i, (queue, length) in enumerate(zip(launch.queues, launch.lengths, strict=True)):
            registers |= {Register.QUEUE + 4 * i: queue, Register.LENGTH + 4 * i: length}
        for register, value in (registers | {Register.CONTROL: BUSY}).items():
            self.library.bench_write(self.handle, register, value)
        start = self.library.bench_now(self.handle)
        while finished := self.library.bench_run(self.handle, patience):
            if finished == _HUNG:
                raise Hung(f"the chip hangs: no command has ended for {patience:,} cycles")
            if finished == _BAD_BURST:
                raise SimulationError("the chip broke AXI's rules for a burst")
            now = self.library.bench_now(self.handle) - start
            yield from ((unit, now) for unit in range(len(UNITS)) if finished >> unit & 1)
        if self.read(Register.CONTROL) & BUS_ERROR:
            raise SimulationError("the chip reached beyond its memory image")
