"""A cocotb test: the chip between cocotbext-axi's RAM and AXI4-Lite master, which both stall."""

import json
import os
import random
from pathlib import Path

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles
from cocotbext.axi import AxiBus, AxiLiteBus, AxiLiteMaster, AxiRam

from accc.runtime.npu.isa.encoding import BUSY, Register

BASE = 0x5000


@cocotb.test(timeout_time=200_000, timeout_unit="step")
async def runs_a_launch(dut):
    folder, draw = Path(os.environ["CHIP_CASE"]), random.Random(0)
    image, launch = (folder / "before").read_bytes(), json.loads((folder / "launch").read_text())
    cocotb.start_soon(Clock(dut.clk, 2).start())
    ram = AxiRam(AxiBus.from_prefix(dut, "m_axi"), dut.clk, dut.rst, size=BASE + len(image))
    host = AxiLiteMaster(AxiLiteBus.from_prefix(dut, "s_axil"), dut.clk, dut.rst)
    for peer in (ram, host):
        sides = {peer.write_if: ("aw", "w", "b"), peer.read_if: ("ar", "r")}
        for side, name in ((side, name) for side, names in sides.items() for name in names):
            pauses = iter(lambda: draw.random() < 0.3, None)
            getattr(side, f"{name}_channel").set_pause_generator(pauses)
    dut.rst.value = 1
    await ClockCycles(dut.clk, 2)
    dut.rst.value = 0

    ram.write(BASE, image)
    await host.write_dword(Register.BASE, BASE)
    await host.write_dwords(Register.QUEUE, launch["queues"])
    await host.write_dwords(Register.LENGTH, launch["lengths"])
    await host.write_dword(Register.CONTROL, BUSY)
    while await host.read_dword(Register.CONTROL):
        await ClockCycles(dut.clk, 50)
    assert await host.read_dwords(Register.DONE, 4) == launch["lengths"]
    (folder / "after").write_bytes(ram.read(BASE, len(image)))
