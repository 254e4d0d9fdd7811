"""Several sizes in one folder, inputs that are held constant, and `accc bench`."""

import json
import shutil

import numpy as np
import onnx
import pytest
from networks import Graph
from support import assert_close, expected_of, normal

import accc
from accc.backends.cuda.packed_weights import tensor_core_tiles
from accc.cli.main import main
from accc.runtime.artifact import read_weights
from accc.runtime.reordered import restored, shortened
from accc.runtime.sizes import pieces
from accc.targets.cuda.units import WGMMA

SLOW, GPU = pytest.mark.slow, pytest.mark.gpu


def layers(mixing=False):
    g = Graph()
    x = g.linear(g.op("Relu", g.linear(g.input("x", ["n", "tokens", 32]), "a", 32, 64)), "b", 64, 8)
    return g.model(g.op("Softmax", x, axis=0 if mixing else 1), g.op("ReduceMax", x, axes=[1, 2]))


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sized")
    onnx.save(layers(), model := folder / "model.onnx")
    assert main([str(model), "-o", str(folder / "out"), "--dim", "n=4,2", "--dim=tokens=3,5"]) == 0
    return model, folder / "out"


def agrees(session, model, *shape):
    assert_close(
        session.run(None, {"x": normal(*shape)}), expected_of(model, {"x": normal(*shape)})
    )


@SLOW
def test_any_batch_is_served_and_no_other_length(sized):
    session = accc.runtime.load(sized[1])
    for batch, tokens in ((2, 3), (4, 5), (1, 3), (3, 5), (11, 3)):
        agrees(session, layers(), batch, tokens, 32)
    with pytest.raises(accc.Error, match=r"no program takes 'x' 2x4x32; .* 'x' 2x3x32; 'x' 2x5x32"):
        agrees(session, layers(), 2, 4, 32)


@SLOW
def test_the_weights_are_stored_once(sized, tmp_path):
    one = accc.compile(sized[0], tmp_path / "one", dims={"n": 2, "tokens": 3}).path
    assert [x.name for x in sized[1].rglob("*.safetensors")] == ["weights.safetensors"]
    stored = (read_weights(x / "weights.safetensors").values() for x in (sized[1], one))
    assert len({sum(x.nbytes for x in each) for each in stored}) == 1
    versions = [
        json.loads((x / "manifest.json").read_text())["format_version"] for x in (one, sized[1])
    ]
    assert versions == [1, 2]


@SLOW
def test_the_commands_take_such_a_folder(sized, tmp_path, capsys):
    model, out = str(sized[0]), str(shutil.copytree(sized[1], tmp_path / "moved"))
    np.savez(tmp_path / "data.npz", x=normal(4, 5, 32))
    data = str(tmp_path / "data.npz")

    def result(*words, code=0):
        capsys.readouterr()
        assert main([*words, "--json"]) == code
        return json.loads(capsys.readouterr().out)

    assert result("run", out, "--input", data)["outputs"]["softmax7"]["shape"] == [4, 5, 8]
    assert len(result("check", out, "--model", model)["programs"]) == 4
    assert list(result("check", out, "--model", model, "--input", data)["programs"]) == [
        "program_3"
    ]
    assert "program_3" in result("eval", out, "--model", model, "--data", data, code=2)["error"]
    assert (
        result("eval", f"{out}/program_3", "--model", model, "--data", data)["relative_error"]
        < 1e-5
    )
    timed = result("bench", out, "--repeats", "2", "--warmup", "0", "--report")["programs"]
    assert [x["dims"]["tokens"] for x in timed] == [3, 5, 3, 5]
    assert result("bench", out, "--input", data, "--repeats", "1")["programs"][0]["dims"]["n"] == 4
    (tmp_path / "moved/program_1/notes.txt").write_text("mine")
    result(model, "-o", out, "--dim", "tokens=3")
    assert [x.name for x in (tmp_path / "moved").glob("program_*/*")] == ["notes.txt"]


@SLOW
def test_samples_that_mix_are_never_padded(tmp_path):
    model = layers(mixing=True)
    program = accc.compile(model, tmp_path / "out", dims={"n": [2, 4], "tokens": 3})
    agrees(session := accc.runtime.load(program.path), model, 4, 3, 32)
    with pytest.raises(accc.Error, match="only if they are independent, and 'softmax7' may mix"):
        agrees(session, model, 3, 3, 32)


@pytest.mark.parametrize(
    "target",
    [pytest.param(x, marks=SLOW) for x in ("opencl", "fpga")] + [pytest.param("cuda", marks=GPU)],
)
def test_other_targets(target, tmp_path):
    program = accc.compile(layers(), tmp_path / "out", target, dims={"n": [1, 16], "tokens": 3})
    session = accc.runtime.load(program.path)
    for batch in (16, 1, 18, 13):
        feed = {"x": normal(batch, 3, 32)}
        assert_close(session.run(None, feed), expected_of(layers(), feed))
    if target == "cuda":
        import cupy

        outputs = session.run(None, {"x": cupy.asarray(feed["x"])})
        assert_close([x.get() for x in outputs], expected_of(layers(), feed))


def test_a_batch_is_cut_into_few_runs():
    runs = {total: [size for _, size in pieces(total, [1, 8, 64])] for total in (3, 5, 9, 63, 130)}
    assert runs == {3: [1, 1, 1], 5: [8], 9: [8, 1], 63: [64], 130: [64, 64, 1, 1]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dim", "token=3"], "did you mean 'tokens'"),
        (["--dim", "n=0"], "must be positive"),
        (["--dim", "n=1,"], "--dim takes NAME=1,8,64"),
        (["--dim", "n=1,2", "--emit", "nn"], "one program"),
        (["--dim", "n=2", "--shape", "x=3x3x32"], "another option makes it 3"),
        (["--dim", f"n={','.join(map(str, range(1, 66)))}"], "limit of 64"),
        (["--fix", "y=1"], "no input 'y'"),
        (["--fix", "x=one"], "neither numbers nor a file"),
        (["--fix", "x=[[1],[2,3]]"], "not an array"),
    ],
)
def test_bad_options(options, message, tmp_path, capsys):
    onnx.save(layers(), tmp_path / "model.onnx")
    assert main([str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out"), *options]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("value", ["3,-1", "[3, -1]", "shape.npy"])
def test_a_fixed_input_is_a_constant_to_every_command(value, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    x = g.op("Reshape", g.op("Relu", g.input("x", [2, 6])), g.input("shape", [2], "int64"))
    onnx.save(g.model(x), "model.onnx")
    np.save("shape.npy", [3, -1])
    assert main(["model.onnx", "-o", "out"]) == 2
    assert "--fix shape=VALUE" in capsys.readouterr().err
    assert main(["model.onnx", "-o", "out", "--fix", f"shape={value}"]) == 0
    assert main(["check", "out", "--model", "model.onnx", "--layers"]) == 0
    for shape, code in (([3, -1], 0), ([4, -1], 2)):
        np.savez("data.npz", x=normal(2, 6), shape=shape)
        assert main(["run", "out", "--input", "data.npz"]) == code


@pytest.mark.parametrize(
    "target", ["npu", pytest.param("opencl", marks=SLOW), pytest.param("cuda", marks=GPU)]
)
def test_bench(target, tmp_path, capsys):
    g = Graph()
    model = g.model(g.op("Softmax", g.linear(g.input("x", [4, 300]), "dense", 300, 300)))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True)
    out = accc.compile(path, tmp_path / "out", target).path
    words = ["bench", str(out), "--model", str(path), "--warmup", "1", "--repeats", "3"]
    assert main([*words, "--report", "--json"]) == 0
    result, report = (
        json.loads(capsys.readouterr().out),
        json.loads((out / "report.json").read_text()),
    )
    assert result["least_seconds"] <= result["median_seconds"] <= result["p99_seconds"]
    assert result["samples_per_second"] == 4 / result["median_seconds"]
    assert (result["repeats"], result["onnxruntime"]["repeats"]) == (3, 3)
    assert result["simulated"] == (target == "npu") == ("layers" not in result)
    assert all(x["bound_seconds"] > 0 for x in result.get("layers", ()))
    assert report["bench"]["median_seconds"] == result["median_seconds"]
    assert all(("bench_seconds" in x) != result["simulated"] for x in report["layers"])
    assert "99th percentile" in (out / "report.html").read_text()
    assert main(words) == 0
    assert ("the simulator: median" in capsys.readouterr().out) == result["simulated"]


@pytest.mark.parametrize("columns", [32, 96])
def test_another_packing_of_a_weight_is_stored_as_an_order(columns):
    table = normal(200, 128).astype(np.float16)
    table[7] = 0
    packed = (table[None, :, None], WGMMA)
    weights = {
        "table": table,
        "tiles": tensor_core_tiles(*packed, 64, 64, 8),
        "others": tensor_core_tiles(*packed, columns, 64, 2),
        "transposed": table.T.copy(),
        "panels": table.reshape(25, 8, 128).swapaxes(1, 2).copy(),
        "changed": np.vstack([table[:-1], table[-1:] + 1]),
    }
    stored = shortened(weights)
    assert len([name for name in stored if "=" not in name]) == 2
    assert sum(x.nbytes for x in stored.values()) < 2.1 * table.nbytes
    assert_close(list(map(restored(stored).get, weights)), list(weights.values()), 0)
