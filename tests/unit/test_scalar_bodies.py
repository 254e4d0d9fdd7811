"""A body gives the same bits on a large array, which it takes in pieces, as on its rows."""

import numpy as np
import pytest
from support import normal

from accc.runtime.formats import converted
from accc.runtime.scalar import BodyBuilder


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int32"])
def test_pieces_broadcast_and_follow_strides(format):
    b = BodyBuilder([format] * 3)
    body = b.finish(b.cast(b.apply("max", b.apply("mul", 0, 1), 2), "float16"))
    x, scale, least = (converted(9 * normal(*n), format) for n in [(701, 300), (701,), (300, 1)])
    rows = [body(row, scale, own) for row, own in zip(x.T, least, strict=True)]
    whole = body(x.T, scale, least)
    assert whole.dtype == np.float16 and np.array_equal(whole, rows)
