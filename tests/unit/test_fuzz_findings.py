"""What tests/fuzz.py has found."""

import json

import numpy as np
import pytest
from networks import Graph

import accc


@pytest.mark.parametrize(
    ("key", "shape"), [("inputs", [0, 3, 6]), ("inputs", [1, 3, 5]), ("outputs", [2, 3, 6])]
)
def test_a_changed_signature_is_a_damaged_folder(key, shape, tmp_path):
    g = Graph()
    folder = accc.compile(g.model(g.op("Relu", g.input("x", [1, 3, 6]))), tmp_path / "out").path
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest[key][0]["shape"] = shape
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(accc.Error, match=r"is damaged .*; compile into a new folder"):
        accc.runtime.load(folder).run(None, {"x": np.zeros((1, 3, 6), np.float32)})
