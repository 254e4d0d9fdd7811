"""The C library of a CUDA folder."""

import ctypes
import json
import re
import subprocess

import numpy as np
import pytest
from layers import pruned
from networks import Graph
from support import inputs_for, normal

import accc
from accc.backends.cuda.host import c_string

AWKWARD = 'im"age\\ ??/ é\n*/'


def mixed_model(width=32):
    """A dense layer, a pruned one and a pooling, with two outputs."""
    g = Graph()
    x = g.op("Conv", g.input(AWKWARD, [2, 3, 20, 20]), g.parameter([width, 3, 3, 3]), pads=[1] * 4)
    weights = pruned(np.random.default_rng(0).standard_normal((24, width, 3, 3), np.float32), 0.9)
    y = g.op("Conv", g.op("Relu", x), g.constant(weights))
    return g.model(y, g.op("GlobalAveragePool", y))


def test_a_name_stays_text_in_c(tmp_path):
    (tmp_path / "a.c").write_text(
        f"#include <stdio.h>\nint main(void) {{ fputs({c_string(AWKWARD)}, stdout); }}\n"
    )
    subprocess.run(["gcc", "-trigraphs", "a.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]).decode() == AWKWARD


@pytest.mark.parametrize(("width", "swizzle"), [(72, "NONE"), (32, "64B")])
def test_the_folder_has_its_library(width, swizzle, tmp_path):
    accc.compile(mixed_model(width), tmp_path / "out", "cuda", {"sparse": "blocked"})
    host = tmp_path / "out/host"
    assert c_string(AWKWARD) in (host / "plan.h").read_text()
    _, blocked_input = re.findall(r"CU_TENSOR_MAP_SWIZZLE_(\w+)", (host / "plan.h").read_text())
    assert blocked_input == swizzle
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


def sized(folder):
    g = Graph()
    x = g.op("Relu", g.linear(g.input("x", ["batch", 32]), "dense", 32, 16))
    return accc.compile(
        g.model(g.op("Add", x, g.input("shift", [16]))), folder, "cuda", dims={"batch": [1, 8]}
    ).path


@pytest.mark.slow
def test_sizes_share_one_arena_and_one_library(tmp_path):
    folder = sized(tmp_path / "out")
    plans = [json.loads(path.read_text()) for path in sorted(folder.glob("*/plan.json"))]
    places = [{plan["offsets"][n] for n in plan["weights"].values()} for plan in plans]
    assert places[0] & places[1] and plans[0]["arena_bytes"] == plans[1]["arena_bytes"]
    assert min(places[0] | places[1]) > max(x["offsets"][n] for x in plans for n in x["outputs"])
    listed = {line.split()[1] for line in (folder / "host/kernels.txt").read_text().splitlines()}
    assert listed == {str(path.relative_to(folder)) for path in folder.rglob("*.cu")}
    assert list(folder.rglob("host")) == [folder / "host"]


@pytest.mark.gpu
def test_the_library_serves_any_batch(tmp_path):
    import cupy

    session = accc.runtime.load(folder := sized(tmp_path / "out"))
    subprocess.run(["sh", folder / "host/build.sh", tmp_path], check=True)
    link = ["nvcc", "-shared", "-cudart", "none", "-o", "model.so", "accc_model.o", "-lcuda"]
    subprocess.run(link, cwd=tmp_path, check=True)
    library, model = ctypes.CDLL(str(tmp_path / "model.so")), ctypes.c_void_p()
    assert library.accc_create(bytes(folder), ctypes.byref(model)) == 0

    def run(*inputs):
        shapes = [np.array(x.shape, np.int64) for x in inputs]
        tensors = [*map(cupy.asarray, inputs), cupy.zeros((len(inputs[0]), 16), "float32")]
        addresses = (
            [x.ctypes.data for x in shapes],
            *([x.data.ptr for x in y] for y in (tensors[:2], tensors[2:])),
        )
        lists = [(ctypes.c_void_p * len(x))(*x) for x in addresses]
        failed = library.accc_run_shaped(model, *lists, None) or library.accc_wait(model)
        return None if failed else tensors[2].get()

    for batch in (1, 8, 3, 13, 17):
        feed = {"x": normal(batch, 32), "shift": normal(16)}
        assert np.array_equal(run(*feed.values()), session.run(None, feed)[0])
    assert run(normal(8, 31), normal(16)) is None
    library.accc_destroy(model)
