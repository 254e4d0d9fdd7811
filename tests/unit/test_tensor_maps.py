"""The bit of a tensor map that some drivers set wrongly for Blackwell, against a mock driver."""

from types import SimpleNamespace

import numpy as np
import pytest

from accc.runtime.cuda import launcher


@pytest.mark.parametrize(
    ("rows", "version", "cleared"),
    [(1023, 12090, True), (1023, 13010, True), (1024, 13010, False), (1023, 13020, False)],
)
def test_only_small_tensors_on_faulty_drivers_lose_the_bit(rows, version, cleared, monkeypatch):
    ones = np.full(16, 2**64 - 1, np.uint64)
    answers = {
        "cuTensorMapEncodeTiled": SimpleNamespace(getPtr=lambda: ones.ctypes.data),
        "cuDriverGetVersion": version,
    }
    monkeypatch.setattr(launcher, "_call", lambda name, *_: answers[name])
    description = {
        "format": "float16",
        "offset": 0,
        "sizes": [64, rows],
        "strides": [128],
        "steps": [],
        "box": [64, 8],
        "swizzle": 128,
    }
    words = np.frombuffer(launcher._tensor_map(description, 0), np.uint64)
    assert (words ^ ones).tolist() == [0, cleared << 21, *[0] * 14]
