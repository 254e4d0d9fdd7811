"""The C library of a CUDA folder."""

import subprocess

import numpy as np
import pytest
from layers import pruned
from networks import Graph
from support import inputs_for

import accc
from accc.backends.cuda.host import c_string

AWKWARD = 'im"age\\ ??/ é\n*/'


def mixed_model():
    """A dense layer, a pruned one and a pooling, with two outputs."""
    g = Graph()
    x = g.op("Conv", g.input(AWKWARD, [2, 3, 20, 20]), g.parameter([32, 3, 3, 3]), pads=[1] * 4)
    weights = pruned(np.random.default_rng(0).standard_normal((24, 32, 3, 3), np.float32), 0.9)
    y = g.op("Conv", g.op("Relu", x), g.constant(weights))
    return g.model(y, g.op("GlobalAveragePool", y))


def test_a_name_stays_text_in_c(tmp_path):
    (tmp_path / "a.c").write_text(
        f"#include <stdio.h>\nint main(void) {{ fputs({c_string(AWKWARD)}, stdout); }}\n"
    )
    subprocess.run(["gcc", "-trigraphs", "a.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]).decode() == AWKWARD


def test_the_folder_has_its_library(tmp_path):
    accc.compile(mixed_model(), tmp_path / "out", "cuda", {"sparse": "blocked"})
    host = tmp_path / "out/host"
    assert c_string(AWKWARD) in (host / "plan.h").read_text()
    assert "CU_TENSOR_MAP_SWIZZLE_NONE" in (host / "plan.h").read_text()  # BLOCKED's input
    listed = {line.split()[0] for line in (host / "kernels.txt").read_text().splitlines()}
    assert listed == {path.stem for path in (tmp_path / "out/kernels").glob("*.cu")}


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", ["blocked", "never"])
def test_the_c_example_gives_the_sessions_outputs(sparse, tmp_path):
    folder = tmp_path / "out dir"
    accc.compile(mixed_model(), folder, "cuda", {"sparse": sparse})
    subprocess.run(["sh", folder / "host/build.sh", tmp_path / "build"], check=True)
    inputs = inputs_for(folder)
    inputs[AWKWARD].tofile(tmp_path / "x")
    command = [tmp_path / "build/example", folder, "x", "y0", "y1"]
    subprocess.run(command, cwd=tmp_path, check=True)
    for number, expected in enumerate(accc.runtime.load(folder).run(None, inputs)):
        assert (tmp_path / f"y{number}").read_bytes() == expected.tobytes()

    (folder / "weights.safetensors").write_bytes(b"short")
    failure = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert failure.returncode == 1 and "damaged" in failure.stderr
