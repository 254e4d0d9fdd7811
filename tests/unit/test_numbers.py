import math
from fractions import Fraction

import numpy as np
import pytest
from support import data_file

import accc
from accc.runtime.numbers import (
    OVERFLOWS,
    ROUNDINGS,
    SMALL_FLOATS,
    AdaptivFloat,
    Census,
    Fixed,
    Scaled,
    SmallFloat,
    narrow,
    piecewise,
    round_to_integer,
    shift_right,
)

BYTES = np.arange(256)
FIXED = np.arange(-(2**19), 2**19)


@pytest.fixture(scope="module")
def tables():
    return np.load(data_file("ila/flexasr_numerics.npz"))


def exactly_rounded(x, mode):
    low, high = math.floor(x), math.ceil(x)
    inner, outer = sorted((low, high), key=abs)
    if mode.startswith("half") and x - low != high - x:
        return low if x - low < high - x else high
    ties = {"half_up": high, "half_down": low, "half_zero": inner, "half_away": outer}
    return {"floor": low, "zero": inner, "half_even": round(x), **ties}[mode]


@pytest.mark.parametrize("mode", ROUNDINGS)
def test_rounding_agrees_with_fractions(mode):
    x = np.arange(-70, 71)
    for shift in (-2, 0, 1, 4):
        expected = [exactly_rounded(int(i) / Fraction(2) ** shift, mode) for i in x]
        assert shift_right(x, shift, mode).tolist() == expected
        assert round_to_integer(x / 2.0**shift, mode).tolist() == expected
    near = np.array([np.nextafter(0.5, 0), np.nextafter(-0.5, 0), 2.0**52 + 1, -1e-300])
    assert round_to_integer(near, mode).tolist() == [
        exactly_rounded(Fraction(v), mode) for v in near
    ]


@pytest.mark.parametrize("dtype", ["int16", "int64", "float32"])
def test_overflow_modes(dtype):
    x = np.array([-9, -8, 7, 8, 25], dtype)
    assert {mode: narrow(x, 4, mode).tolist() for mode in OVERFLOWS} == {
        "saturate": [-8, -8, 7, 7, 7],
        "symmetric": [-7, -7, 7, 7, 7],
        "wrap": [7, -8, 7, -8, -7],
        "zero": [0, -8, 7, 0, 0],
    }
    assert narrow(x, 4, "wrap", signed=False).tolist() == [7, 8, 7, 8, 9]


@pytest.mark.parametrize("overflow", OVERFLOWS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_fixed_point_converts_codes_as_it_encodes_their_values(rounding, overflow):
    codes, format = np.arange(-3000, 3000), Fixed(8, 3, rounding, overflow)
    assert np.array_equal(format.convert(codes, 7), format.encode(codes / 128))


def test_fixed_point():
    format, x = Fixed(8, 6, "floor"), np.array([-3, -0.001, 0, 0.01, 1.99, 2, np.inf, np.nan])
    assert format.encode(x).tolist() == [-128, -1, 0, 0, 127, 127, 127, 0]
    assert format.census(x[:-1]) == Census(7, saturated=3, underflowed=1)
    assert [Fixed.covering(v, 8).fraction for v in (127 / 64, 1.99, 300)] == [6, 5, -2]


def test_scaled_integers():
    format = Scaled.covering(np.array([[1.27], [0.0]]), 8)
    assert format.encode(np.array([[0.5, -2], [0, 0]])).tolist() == [[50, -128], [0, 0]]
    shifted = Scaled(8, 0.5, zero_point=10, signed=False)
    assert shifted.quantize(np.array([-6, 0.25, 0.75])).tolist() == [-5, 0, 1]


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_small_floats_saturate(name):
    format = SmallFloat(name)
    x = np.array([1.5, 1e-60, 2 * format.largest, -np.inf])
    assert format.quantize(x).tolist() == [1.5, 0, format.largest, -format.largest]
    assert format.census(x) == Census(4, 2, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Fixed(1, 0),
        lambda: Fixed(8, 0, "up"),
        lambda: Scaled(8, 0.0),
        lambda: AdaptivFloat(0, 4, 3),
        lambda: SmallFloat("float7"),
    ],
)
def test_bad_formats_are_refused(make):
    with pytest.raises(accc.Error):
        make()


def test_recorded_conversions(tables):
    decode, to_fixed, from_fixed = (tables[k] for k in ("decode", "to_fixed", "from_fixed"))
    for b in range(8):
        format = AdaptivFloat.from_register(b)
        assert format.decode(BYTES).astype(np.float32).tobytes() == decode[b].tobytes()
        assert np.array_equal(format.to_fixed(BYTES), to_fixed[b])
        assert np.array_equal(format.from_fixed(FIXED), from_fixed[b])


def test_recorded_pairs(tables):
    format = AdaptivFloat.from_register(3)
    a, b = format.decode(BYTES)[:, None], format.decode(BYTES)
    assert np.array_equal(np.outer(*[format.integers(BYTES)] * 2), tables["product"])
    for name, value in {"max": np.maximum(a, b), "mean": (a + b) / 2, "add": a + b}.items():
        assert np.array_equal(format.encode_hardware(value), tables[f"pair_{name}"]), name


def test_recorded_functions(tables):
    assert np.array_equal(piecewise.sigmoid(FIXED), np.cumsum(tables["sigmoid_delta"]))
    assert np.array_equal(piecewise.tanh(FIXED), np.cumsum(tables["tanh_delta"]))
    assert np.array_equal(
        piecewise.inverse_sqrt(FIXED[2**19 :]), np.cumsum(tables["inv_sqrt_delta"])
    )


def test_recorded_host_quantiser():
    recorded = np.load(data_file("ila/adaptivfloat_host.npz"))
    for x, quantized, bias in zip(
        *(recorded[k] for k in ("x", "quantized", "exp_bias")), strict=True
    ):
        format = AdaptivFloat.covering(np.abs(x).max())
        assert format.bias == bias
        assert np.array_equal(format.quantize(x), quantized)
