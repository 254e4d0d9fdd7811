"""The `opencl` target, on whichever device is present: PoCL in CI."""

import pytest
from models import SMALL
from support import assert_runs_right

import accc


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_small_models(name, tmp_path):
    model = SMALL[name]()
    assert_runs_right(accc.compile(model, tmp_path / "out", "opencl"), model)
