"""Every target, for the tests that all of them must pass. A new target adds a line here."""

from importlib.util import find_spec

import pytest

# The target, its settings, and what its tests are marked with.
_TARGETS = {
    "npu": ("npu", {"effort": 1}, ()),
    "npu_2KiB": ("npu", {"buffer": "2KiB", "residency": "off"}, pytest.mark.slow),
    "host": ("npu", {"ops": ""}, pytest.mark.slow),
    "opencl": ("opencl", {}, pytest.mark.slow),
    "cuda": ("cuda", {}, pytest.mark.gpu),
}
if find_spec("mlir"):  # as under .ci/mlir-bindings
    _TARGETS["mlir"] = ("mlir", {"buffer": "2KiB"}, ())

every_target = pytest.mark.parametrize(
    ("target", "settings"),
    [pytest.param(*entry[:2], marks=entry[2], id=name) for name, entry in _TARGETS.items()],
)
