"""The Verilog of a design. Amaranth is imported only when that is not in the cache."""

import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from accc.runtime.cache import cached
from accc.runtime.errors import UnavailableError
from accc.runtime.npu.hardware import SUM_LATENCY
from accc.runtime.npu.isa import design as designs
from accc.runtime.npu.isa import encoding
from accc.runtime.npu.isa.design import Design

MODULE = "accc_chip"
# Amaranth fills each memory with zeros, word by word. Only four-state simulators need them.
_CONTENTS = re.compile(r"^  initial begin\n(?:    (.*)\[([0-9]+)\] = .*;\n)+  end\n", re.MULTILINE)
# Amaranth leaves it to Verilog to extend operands, and assigns a default before each `case`.
_WAIVERS = "// verilator lint_off WIDTH\n// verilator lint_off CASEINCOMPLETE\n"
_CLEARING = """`ifndef SYNTHESIS
  initial begin : clear{}
    integer i;
    for (i = 0; i <= {}; i = i + 1) {}[i] = 0;
  end
`endif
"""


def generate(design: Design) -> str:
    if not find_spec("amaranth"):
        raise UnavailableError(
            "the chip's generator needs Amaranth; install accc with its extra, as in "
            "`pip install '.[rtl]'`"
        )

    def make() -> bytes:
        from amaranth.back import verilog

        from accc.runtime.chip.hdl.top import Chip

        text = _WAIVERS + verilog.convert(Chip(design), name=MODULE, emit_src=False)
        return _CONTENTS.sub(lambda x: _CLEARING.format(x.start(), x[2], x[1]), text).encode()

    sources = [*Path(__file__).with_name("hdl").glob("*.py"), Path(__file__)]
    sources += [Path(x.__file__ or "") for x in (designs, encoding)]
    texts = [source.read_text() for source in sorted(sources)]
    key = repr([version("amaranth"), design, SUM_LATENCY, texts])
    return cached("verilog", key, make).decode()
