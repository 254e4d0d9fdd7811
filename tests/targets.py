"""Every target, for the tests that all of them must pass. A new target adds a line here."""

import pytest

# The target, its settings, and what its tests are marked with.
_TARGETS = {
    "npu": ("npu", {"effort": 1}, ()),
    "npu_2KiB": ("npu", {"buffer": "2KiB", "effort": 0}, pytest.mark.slow),
    "host": ("npu", {"ops": ""}, ()),
    "opencl": ("opencl", {}, pytest.mark.slow),
    "cuda": ("cuda", {}, pytest.mark.gpu),
}

every_target = pytest.mark.parametrize(
    ("target", "settings"),
    [pytest.param(*entry[:2], marks=entry[2], id=name) for name, entry in _TARGETS.items()],
)
