"""The vector unit's one form against the scalar programs that `nn-quantize` writes."""

import random

import numpy as np
import pytest

from accc.dialects.nn.expression import Scalar, call
from accc.passes.nn.quantize.arithmetic import Port, integer_body
from accc.runtime.npu.isa.requantisation import Unsupported, requantisation
from accc.runtime.numbers.spec import Spec
from accc.runtime.scalar import BodyBuilder

PORTS = [Port("int32", 2**-12, 2**12), Port("uint8", 1, 255), Port("int8", 2**-5, 128)]


def quantised(function, result):
    builder = BodyBuilder(["float32"] * len(PORTS))
    y = function(*(Scalar(builder, i) for i in range(len(PORTS))))
    return integer_body(builder.finish(y.number), PORTS, Spec.parse(result))


def evaluated(form, *arguments):
    total = form.constant
    for term, multiplier in form.terms.items():
        total += multiplier * np.prod([int(arguments[i]) for i in term], dtype=object)
    value, dropped = divmod(total, 1 << form.shift)
    value -= value % 2 * (form.to_even and not dropped)
    return min(max(value, form.low), form.high)


@pytest.mark.parametrize("result", ["int8*0.0625", "uint8*0.013", "fixed16.4:floor:saturate"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale, residual: residual,
        lambda x, scale, residual: x - residual * 0.3 + 0.7,
        lambda x, scale, residual: call("max", x * scale * 0.01 + residual, 0),
        lambda x, scale, residual: call("min", call("max", x + residual, -0.25), 1.5),
    ],
)
def test_the_form_gives_the_programs_bits(function, result):
    body, draw = quantised(function, result), random.Random(0)
    form = requantisation(body)
    for _ in range(100):  # multiples of 128 make ties
        values = draw.randint(-32, 32) * 128, draw.randint(0, 255), draw.randint(-128, 127)
        arguments = [np.array(x, port.holder) for x, port in zip(values, PORTS, strict=True)]
        assert evaluated(form, *arguments) == body(*arguments)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale, residual: call("max", x, 0) + residual,
        lambda x, scale, residual: call("max", x, residual),
        lambda x, scale, residual: x * x,
    ],
)
def test_other_programs_are_refused(function):
    with pytest.raises(Unsupported):
        requantisation(quantised(function, "int8*0.0625"))
