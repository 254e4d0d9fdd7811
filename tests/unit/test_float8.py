import numpy as np

from accc.runtime.artifact import read_weights, write_weights
from accc.runtime.formats import FLOAT8, converted, numpy_type
from accc.runtime.host import HostOp
from accc.runtime.scalar import Body

CODES = np.arange(256, dtype=np.uint8).view(numpy_type(FLOAT8))


def test_a_cast_saturates_and_rounds_to_the_nearest_even():
    x = np.array([17, 19, 449, 1e9, -np.inf, 2**-10, 3 * 2**-10, np.nan], np.float32)
    y = Body(("float32",)).cast_to(FLOAT8)(x)
    assert y.dtype.name == FLOAT8
    np.testing.assert_array_equal(y.astype(np.float32), [16, 20, 448, 448, -448, 0, 2**-8, np.nan])


def test_products_are_summed_in_float32():
    a = converted(np.full((2, 100), 448), FLOAT8)
    product = HostOp("matmul", (2, 2), "float32", {"accumulator": "float32"})(a, a.T)
    assert (product == 100 * 448 * 448).all()


def test_weights_keep_every_code(tmp_path):
    write_weights(tmp_path / "w", {"codes": CODES.reshape(16, 16), "other": np.ones(2, np.int8)})
    read = read_weights(tmp_path / "w")
    assert (read["codes"].dtype, read["codes"].shape) == (CODES.dtype, (16, 16))
    assert read["codes"].tobytes() == CODES.tobytes()
    assert read["other"].tolist() == [1, 1]
