"""Integer formats on `npu`."""

import numpy as np
import pytest
from models import SMALL, conv
from networks import Graph
from support import ROOT, assert_runs_right, inputs_for

import accc
from accc.dialects.interpreter import interpret
from accc.driver.compile import Observer, compile_observed
from accc.runtime.artifact import read_weights
from accc.runtime.deviation import relative_error
from accc.targets.numerics import NodeFormats
from accc.tools.reference import reference

QUICK = ("inverted_residual", "attention", "data_movement", "lookup", "integers")


def one_layer(c=24, k=40):
    g = Graph()
    return g.model(conv(g, g.input("x", [1, c, 6, 6]), c, k, [3, 3], False, pads=[1] * 4))


def formats_file(tmp_path, default=None, **nodes):
    (tmp_path / "formats.toml").write_text(NodeFormats(default or {}, nodes).to_toml())
    return tmp_path / "formats.toml"


def formats_of(program):
    return {layer["name"]: layer.get("formats") for layer in program.report["layers"]}


def assert_bit_exact(model, folder, settings):
    """The tiled program gives the bits of the whole tensors' integer computation."""
    untiled = []

    def after(name, module, weights):
        if name == "nn-quantize":
            untiled.extend(interpret(module, weights, list(inputs.values())))

    inputs = inputs_for(accc.compile(model, folder, emit="nn").path)
    program = compile_observed(Observer(after=after), model, folder, None, settings)
    outputs = accc.runtime.load(folder).run(None, inputs)
    assert [x.tobytes() for x in outputs] == [x.tobytes() for x in untiled]
    return program


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in SMALL]
)
def test_int8(name, tmp_path):
    model, settings = SMALL[name](), {"format": "int8", "buffer": "2KiB", "effort": 0}
    assert_runs_right(assert_bit_exact(model, tmp_path / "out", settings), model, 0.125)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", sorted(p.parent.name for p in ROOT.glob("tests/onnx_cases/*/*.onnx"))
)
def test_ordinary_files_in_16_bits(case, tmp_path):
    model = ROOT / "tests" / "onnx_cases" / case / "model.onnx"
    program = accc.compile(model, tmp_path / "out", settings={"format": "int16", "effort": 0})
    assert_runs_right(program, model, 0.05)


@pytest.mark.parametrize("accumulator", ["auto", "int8", "int12", "float32"])
def test_everything_crosses_in_one_byte(accumulator, tmp_path, caplog):
    settings = {"format": "int8", "accumulator": accumulator}
    report = assert_bit_exact(one_layer(), tmp_path / "out", settings).report
    assert report["dram_bytes"] == report["floor_bytes"] == 24 * 36 + 40 * 24 * 9 + 40 * 36
    assert "seeded random inputs" in caplog.text
    assert ("can wrap around" in caplog.text) == (accumulator in ("int8", "int12"))


def test_calibration_gives_the_scales(tmp_path, caplog):
    model, x = one_layer(), np.random.default_rng(0).normal(0, 50, (9, 24, 6, 6)).astype("f4")
    np.savez(tmp_path / "data.npz", x=x[1:])

    def error(calibrate):
        accc.compile(model, tmp_path / "out", settings={"format": "int8"}, calibrate=calibrate)
        session = accc.runtime.load(tmp_path / "out")
        expected = reference(model, {"x": x[:1]}, [session.get_outputs()[0].name])
        return relative_error(session.run(None, {"x": x[:1]})[0], expected[0])

    assert error(tmp_path / "data.npz") < 0.03
    assert "seeded" not in caplog.text
    with pytest.raises(accc.Error, match=r"scales were guessed.*--calibrate"):
        error(None)


def test_a_mask_does_not_take_the_range_of_the_scores(tmp_path):
    g = Graph()
    mask = g.op("Cast", g.input("mask", [4, 16], "int64"), to=1)
    scores = g.op("MatMul", g.input("x", [4, 16]), g.parameter([16, 16]))
    masked = g.op("Add", scores, g.op("Mul", mask, g.constant(np.finfo(np.float32).min)))
    model = g.model(g.op("Softmax", masked))
    assert_runs_right(
        accc.compile(model, tmp_path / "out", settings={"format": "int8"}), model, 0.1
    )


@pytest.mark.parametrize("buffer", ["512KiB", "8KiB"])
def test_int4_weights_are_packed(buffer, tmp_path):
    model, formats = one_layer(23, 25), formats_file(tmp_path, {"weights": "int4"})
    settings = {"format": "int8", "formats": formats, "buffer": buffer, "objective": "traffic"}
    program = assert_bit_exact(model, tmp_path / "out", settings)
    assert_runs_right(program, model, 0.2)
    half = 23 * 25 * 9 / 2
    stored = sum(w.nbytes for w in read_weights(program.path / "weights.safetensors").values())
    assert half <= stored < half + 16
    assert program.report["dram_bytes"] == stored + (23 + 25) * 36


def test_each_node_has_its_own_formats(tmp_path):
    model = SMALL["residual_block"]()
    plain = accc.compile(model, tmp_path / "out", settings={"format": "int8", "residency": "off"})
    first, second, third = [x["name"] for x in plain.report["layers"] if x["op"] == "conv"][:3]
    nodes = {
        "x": {"activations": "fixed12.8:floor"},
        first: {"weights": "int16", "activations": "int16", "accumulator": "int64"},
        second: {"weights": "float16", "activations": "bfloat16"},
        third: {"weights": "fixed8"},
    }
    settings = {"format": "int8", "formats": formats_file(tmp_path, **nodes), "residency": "off"}
    emitted = accc.compile(model, tmp_path / "ir", settings=settings, emit="nn")
    (tmp_path / "formats.toml").unlink()  # the IR has the content
    program = accc.compile(emitted.path / "nn.mlir", tmp_path / "out")
    assert_runs_right(program, model, 0.05)
    formats = formats_of(program)
    assert program.report["layers"][0]["formats"]["output"] == "fixed12.8:floor"
    assert (formats[first]["accumulator"], formats[first]["output"][:6]) == ("int64", "uint16")
    assert (formats[second]["accumulator"], formats[second]["output"]) == ("float32", "bfloat16")
    assert formats[third]["weights"].startswith("fixed8.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "reads format_version = 1; it has none"),
        ("format_version = 2", "it has 2"),
        ("format_version = ", "cannot read it as TOML"),
        ("format_version = 1\nnodes = 3", "expected only the tables"),
        ("format_version = 1\n[default]\nweight = 'int4'", "did you mean 'weights'"),
        ("format_version = 1\n[nodes.a]\nweights = 'int99'", "a.weights: a format has 2 to"),
        ("format_version = 1\n[nodes.a]\nweights = 'int4:up'", "no rounding mode"),
        ("format_version = 1\n[nodes.a]\nweights = 'int4'", "'a', which is no input or node"),
    ],
)
def test_bad_formats_files_are_refused(text, message, tmp_path):
    (tmp_path / "formats.toml").write_text(text)
    with pytest.raises(accc.Error, match=message):
        accc.compile(one_layer(), tmp_path / "out", settings={"formats": tmp_path / "formats.toml"})


def test_any_name_survives_the_formats_file(tmp_path):
    formats = NodeFormats(
        {}, {'a."b"\n=\\\x7f\U0001f600.weights': {"weights": "int4"}, "": {"weights": "int5"}}
    )
    assert NodeFormats.read(formats_file(tmp_path, **formats.nodes)) == formats


def test_floats_are_not_summed_in_integers(tmp_path):
    with pytest.raises(accc.Error, match="float32 cannot be summed in int8"):
        accc.compile(one_layer(), tmp_path / "out", settings={"accumulator": "int8"})
