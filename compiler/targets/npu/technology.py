"""Energy and area at 45 nm, for whatever a target file leaves at `auto`.

Arithmetic and DRAM are from M. Horowitz, "Computing's energy problem", ISSCC 2014, as figure 15 of
arXiv 2302.14017 gives them. Memories are from CACTI 7: one bank of low-operating-power cells with
one port of 64 bits and no ECC, at 360 K. Between rows, a figure follows a power of the size.
"""

from collections.abc import Mapping
from math import exp, log

from accc.runtime.numbers.spec import Spec

DRAM_ENERGY = 160.0  # pJ a byte
# mW a square millimetre, with gate leakage: that of the memories from 32 KiB on. Logic is taken to
# leak as much.
LEAKAGE = 20.0

# By bytes: pJ a byte, and square millimetres.
_MEMORIES = {
    256: (0.0735, 0.00141),
    1 << 10: (0.0984, 0.0036),
    8 << 10: (0.395, 0.0263),
    32 << 10: (0.904, 0.112),
    128 << 10: (1.94, 0.43),
    1 << 20: (5.22, 3.26),
    8 << 20: (12.2, 24.5),
}
# By bits: pJ, and square micrometres.
_INTEGER_ADDERS = {8: (0.03, 36.0), 16: (0.05, 67.0), 32: (0.1, 137.0)}
_INTEGER_MULTIPLIERS = {8: (0.2, 282.0), 32: (3.1, 3495.0)}
_FLOAT_ADDERS = {16: (0.4, 1360.0), 32: (0.9, 4184.0)}
_FLOAT_MULTIPLIERS = {16: (1.1, 1640.0), 32: (3.7, 7700.0)}


def _at(table: Mapping[int, tuple[float, float]], size: int) -> tuple[float, float]:
    """On the line through the two nearest rows, in logarithms."""
    high = next((x for x in list(table)[1:] if x >= size), max(table))
    low = max(x for x in table if x < high)
    part = log(size / low) / log(high / low)
    energy, area = (
        a * exp(part * log(b / a)) for a, b in zip(table[low], table[high], strict=True)
    )
    return float(f"{energy:.4g}"), float(f"{area:.4g}")


def memory(size: int) -> tuple[float, float]:
    """The pJ of a byte that is read or written, and the square millimetres."""
    return _at(_MEMORIES, size)


def multiplier(format: str, accumulator: str) -> tuple[float, float]:
    """The pJ and the square micrometres of a multiplier with its adder."""
    factors = Spec.parse(format)
    bits = 32 if accumulator == "auto" else int("".join(filter(str.isdigit, accumulator)))
    if factors.is_integer:
        parts = _at(_INTEGER_MULTIPLIERS, factors.bits), _at(_INTEGER_ADDERS, bits)
    else:
        parts = _at(_FLOAT_MULTIPLIERS, int(format[-2:])), _at(_FLOAT_ADDERS, bits)
    return round(parts[0][0] + parts[1][0], 4), parts[0][1] + parts[1][1]
