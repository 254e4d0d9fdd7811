"""Bodies on codes, against real arithmetic and the number-format library."""

import numpy as np
import pytest

from accc.dialects.nn.expression import call, clamp, trace
from accc.passes.nn.quantize.arithmetic import Port, float_body, integer_body
from accc.passes.nn.quantize.constants import weight_format
from accc.runtime.numbers import OVERFLOWS, ROUNDINGS
from accc.runtime.numbers.spec import Spec, spell
from accc.targets.distribution import Distribution

RANDOM = np.random.default_rng(0)
SUMS, BYTES = RANDOM.integers(-40_000, 40_000, 4000, np.int32), RANDOM.integers(-128, 128, 4000)
PORTS = [Port("int32", 1.3e-4, 2.0**26), Port("int8", 0.031, 128)]


@pytest.mark.parametrize("overflow", OVERFLOWS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_fixed_point_results_are_those_of_the_library(rounding, overflow):
    result, codes = Spec("fixed", 6, 2, rounding, overflow), np.arange(-600, 600, dtype=np.int16)
    body, ports = trace(lambda x: x * 3 + 0.5, ["float32"]), [Port("int16", 2.0**-6, 2.0**15)]
    expected = result.format().encode(codes / 64 * 3 + 0.5)
    for make in (integer_body, float_body):
        assert np.array_equal(make(body, ports, result)(codes), expected)


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: call("max", a + b + 0.25, 0),
        lambda a, b: a * clamp(a + 3, 0, 6) / 6 - b,
        lambda a, b: clamp(a - b, -np.inf, 1.5),
        lambda a, b: abs(a) * (b - 0.1) * b / 10,
        lambda a, b: call("min", -a, b * 2),
        lambda a, b: (a + b) * 1e-9,
        lambda a, b: b - b + 1,
    ],
)
def test_integer_arithmetic_gives_the_nearest_code(expression):
    body, result = trace(expression, ["float64"] * 2), Spec.parse("int8*0.043")
    exact = integer_body(body, PORTS, result)
    assert not any("float" in format for format in exact.formats)
    real = np.clip(body(SUMS * PORTS[0].step, BYTES * PORTS[1].step) / result.step, -128, 127)
    assert np.abs(exact(SUMS, BYTES.astype(np.int8)) - real).max() <= 0.501


@pytest.mark.parametrize("expression", [lambda a, b: call("exp", a) + b, lambda a, b: a + b * 1e30])
def test_other_bodies_have_no_integer_form(expression):
    assert integer_body(trace(expression, ["float32"] * 2), PORTS, Spec.parse("int8*0.1")) is None


def test_nan_becomes_zero():
    body = float_body(trace(lambda x: call("sqrt", x), ["float32"]), PORTS[1:], Spec("int", 8, 0.1))
    assert body(np.array([-5, 127], np.int8)).tolist() == [0, 20]


def test_only_uneven_channels_get_scales_of_their_own():
    w, spec = RANDOM.normal(size=(16, 64)), Spec.parse("int8")
    assert weight_format(spec, w, 0).multipliers is None
    w[0] *= 50
    kept = weight_format(spec, w, 0).format().quantize(w)
    assert (np.linalg.norm(kept - w, axis=1) / np.linalg.norm(w, axis=1)).max() < 0.01


def test_fewer_levels_clip_harder():
    values = Distribution.of(np.append(RANDOM.laplace(size=100_000), np.nan))
    assert values.clip(7) < values.clip(127) <= values.clip(32767) == values.largest


@pytest.mark.parametrize(
    "text", ["fixed16.7:floor:wrap", "fixed8.-2:zero", "uint4*0.25", "adaptivfloat8@-7", "float16"]
)
def test_formats_keep_their_spelling(text):
    assert spell(Spec.parse(text).format()) == text
