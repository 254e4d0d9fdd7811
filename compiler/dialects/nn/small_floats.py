"""Rounding to a float of under 16 bits, in float32 arithmetic."""

from math import log

import ml_dtypes

from accc.dialects.nn.expression import Scalar, call, clamp, select


def rounded_to(name: str, x: Scalar, saturate: bool = True) -> Scalar:
    """The nearest value of the ml_dtypes type `name`, with ties to even."""
    info = ml_dtypes.finfo(name)  # type: ignore[no-untyped-call]
    largest, has_nan = float(info.max), name != "float4_e2m1fn"
    bound = largest if saturate or not has_nan else 2 * largest
    x = clamp(x, -bound, bound)
    # Beside a power of two the exponent may be off by one. Either step rounds to that power.
    exponent = call("floor", call("log", abs(x)) / log(2))
    above = call("max", exponent - int(info.minexp), 0).to("int64")
    step = call("shl", 1, above).to("float32") * float(info.smallest_subnormal)
    y = call("round", x / step) * step
    if bound > largest:
        beyond = y * float("inf") if name == "float8_e5m2" else float("nan")
        y = select(abs(y) > largest, beyond, y)
    if not has_nan:
        return select(y.equals(y), y, -0.0)
    return y + 0.0 if name.endswith("uz") else y  # those have no negative zero
