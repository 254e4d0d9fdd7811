"""Number formats as text: `int8`, `uint8*0.02`, `fixed16.7:floor:wrap`, `adaptivfloat8@-7`."""

import math
import re
from dataclasses import dataclass, replace

from accc.runtime.errors import Error
from accc.runtime.numbers.adaptivfloat import AdaptivFloat
from accc.runtime.numbers.base import NumberFormat
from accc.runtime.numbers.integers import Fixed, Scaled
from accc.runtime.numbers.rounding import OVERFLOWS, ROUNDINGS, check_modes, holder, limits
from accc.runtime.numbers.small_floats import SMALL_FLOATS, SmallFloat

_SCALE = r"(?:\*([0-9.]+(?:e[-+]?[0-9]+)?))?"
_PATTERNS = (
    rf"(u?int)([0-9]{{1,2}}){_SCALE}",
    r"(fixed)([0-9]{1,2})(?:\.(-?[0-9]{1,2}))?",
    r"(adaptivfloat)([0-9]{1,2})(?:@(-?[0-9]{1,3}))?",
    rf"({'|'.join(SMALL_FLOATS)})(){_SCALE}",
)


@dataclass(frozen=True)
class Spec:
    """A format whose `parameter` (scale, fraction bits or exponent bias) may still be open."""

    family: str
    bits: int
    parameter: float | None = None
    rounding: str = "half_even"
    overflow: str = "saturate"

    @staticmethod
    def parse(text: str) -> "Spec":
        name, *modes = text.strip().lower().split(":")
        match = next(filter(None, (re.fullmatch(p, name) for p in _PATTERNS)), None)
        if match is None or len(modes) > 2:
            raise Error(
                f"{text!r} is not a number format; write one such as int8, int8*0.05, fixed16.8, "
                "fixed16.8:floor:wrap or float16"
            )
        try:
            parameter = None if match[3] is None else float(match[3])
        except ValueError:
            raise Error(f"the scale of {text!r} is not a number") from None
        spec = Spec(match[1], int(match[2] or SMALL_FLOATS[match[1]]), parameter)
        if modes and not spec.is_integer:
            raise Error(f"{name} has no rounding or overflow modes")
        if len(modes) == 1 and modes[0] in OVERFLOWS and modes[0] not in ROUNDINGS:
            modes.insert(0, spec.rounding)
        check_modes(*modes)
        spec = Spec(spec.family, spec.bits, parameter, *modes)
        if match[0] != "int64":  # wider than the library's arithmetic, but a fine accumulator
            spec.covering(1.0).format()
        return spec

    def __str__(self) -> str:
        name = self.family if self.is_float else f"{self.family}{self.bits}"
        if self.parameter is not None:
            mark = {"fixed": ".", "adaptivfloat": "@"}.get(self.family)
            name += f"{mark}{int(self.parameter)}" if mark else f"*{self.parameter:.9g}"
        if self.overflow != "saturate":
            return f"{name}:{self.rounding}:{self.overflow}"
        return name if self.rounding == "half_even" else f"{name}:{self.rounding}"

    @property
    def is_float(self) -> bool:
        return self.family in SMALL_FLOATS

    @property
    def is_integer(self) -> bool:
        """Whether the codes are integers with a constant step."""
        return self.family in ("int", "uint", "fixed")

    @property
    def is_open(self) -> bool:
        """Whether it takes data to complete the format."""
        return self.parameter is None and not (self.is_float and self.bits > 8)

    @property
    def signed(self) -> bool:
        return self.family != "uint"

    @property
    def holder(self) -> str:
        """The NumPy type of the stored values."""
        return self.family if self.is_float else holder(self.bits, self.signed)

    @property
    def step(self) -> float:
        """What a stored value of 1 means."""
        if self.parameter is None:
            return 1.0
        return 2.0**-self.parameter if self.family == "fixed" else self.parameter

    @property
    def largest(self) -> float:
        format = self.format()
        if isinstance(format, AdaptivFloat | SmallFloat):
            return format.largest
        return limits(self.bits, self.signed)[1] * self.step

    def covering(self, largest: float) -> "Spec":
        """With an open parameter chosen for magnitudes up to `largest`."""
        if not self.is_open:
            return self
        parameter: float
        if self.family == "fixed":
            parameter = min(max(Fixed.covering(largest, self.bits).fraction, -99), 99)
        elif self.family == "adaptivfloat":
            parameter = AdaptivFloat.covering(largest, self.bits).bias
        else:
            top = self.largest if self.is_float else (1 << max(self.bits - self.signed, 1)) - 1
            # The scale survives being written as text, and both it and its inverse as float32.
            wanted = largest / top if 0 < largest < math.inf else 1 / top
            parameter = float(f"{max(wanted, 1e-30):.6g}")
        return replace(self, parameter=parameter)

    def format(self) -> NumberFormat:
        if self.is_float:
            return SmallFloat(self.family, self.step)
        if self.parameter is None:
            raise Error(f"the format {self} has no scale or binary point yet")
        if self.family == "fixed":
            return Fixed(self.bits, int(self.parameter), self.rounding, self.overflow)
        if self.family == "adaptivfloat":
            return AdaptivFloat(int(self.parameter), self.bits)
        return Scaled(self.bits, self.parameter, 0, self.rounding, self.overflow, self.signed)


def spell(format: NumberFormat) -> str:
    """The text that `Spec.parse` reads."""
    match format:
        case Fixed(bits, fraction, rounding, overflow, True):
            return str(Spec("fixed", bits, fraction, rounding, overflow))
        case Scaled(bits, float(scale), 0, rounding, overflow, signed):
            return str(Spec("int" if signed else "uint", bits, scale, rounding, overflow))
        case AdaptivFloat(bias, bits, 3):
            return str(Spec("adaptivfloat", bits, bias))
        case SmallFloat(name, scale):
            return str(Spec(name, format.bits, None if scale == 1 else scale))
    raise ValueError(f"{format} has no spelling")
