"""Turns the hardware into Verilog that passes Verilator's lint."""

import re
from typing import Any
from unittest.mock import patch

from amaranth.back import rtlil, verilog

# Amaranth fills each memory with zeros, word by word. Only four-state simulators need them.
_CONTENTS = re.compile(r"^  initial begin\n(?:    (.*)\[([0-9]+)\] = .*;\n)+  end\n", re.MULTILINE)
_CLEARING = """`ifndef SYNTHESIS
  initial begin : clear{}
    integer i;
    for (i = 0; i <= {}; i = i + 1) {}[i] = 0;
  end
`endif
"""


class _FullWidths(rtlil.ModuleEmitter):
    """Amaranth trims operands, and leaves it to Verilog to extend them again. Only those of
    products stay trimmed here, since they decide how many multipliers synthesis takes."""

    def emit_operator(self, cell_idx: int, cell: Any) -> None:
        self._trims = cell.operator == "*"
        super().emit_operator(cell_idx, cell)

    def shorten_operand(self, value: Any, *, signed: bool) -> Any:
        return super().shorten_operand(value, signed=signed) if self._trims else value


def exported(component: Any, module: str) -> str:
    with patch.object(rtlil, "ModuleEmitter", _FullWidths):
        text = verilog.convert(component, name=module, emit_src=False)
    return _CONTENTS.sub(lambda x: _CLEARING.format(x.start(), x[2], x[1]), text)
