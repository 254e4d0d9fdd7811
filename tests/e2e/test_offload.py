"""VTA, FlexASR, HLSCNN and an accelerator of one's own, from a model to its traces."""

import json
import shutil
import sys

import numpy as np
import pytest
from models import SMALL
from networks import Graph, lstm
from support import ROOT, assert_runs_right, command, data_file, inputs_for

import accc
from accc.cli.main import main
from accc.targets import load_target
from accc.targets.offload.accelerators import load

FINE = {"weights": "fixed16.12", "activations": "fixed16.9:half_up"}
CUSTOM = ROOT / "examples" / "custom_target"


@pytest.fixture
def accc_json(capsys):
    def run(*words):
        code = main([*map(str, words), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


def network():
    g = Graph()
    x = g.op("Relu", g.conv_bn(g.input("x", ["n", 3, 6, 6]), "conv1", "bn1", 3, 8, 3))
    x = g.op("Relu", g.op("Add", g.conv_bn(x, "conv2", "bn2", 8, 8, 3), x))
    x = g.op("Flatten", g.op("MaxPool", x, kernel_shape=[3, 3], strides=[3, 3]))
    return g.model(g.linear(g.layer_norm(x, "norm", 32), "fc", 32, 10))


def batch(folder, count):
    feeds = [inputs_for(folder, seed) for seed in range(count)]
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


@pytest.mark.parametrize(
    ("target", "offloads"),
    [
        ("vta", {"vta": 3}),
        pytest.param("flexasr", {"flexasr": 5}, marks=pytest.mark.slow),
        ("hlscnn", {"hlscnn": 2}),
        ("flexasr,hlscnn", {"flexasr": 3, "hlscnn": 2}),
        (CUSTOM / "rowdot.toml", {"rowdot": 3}),
    ],
    ids=str,
)
def test_the_fast_path_gives_the_bits_of_the_trace(
    tmp_path, accc_json, monkeypatch, target, offloads
):
    program = accc.compile(network(), tmp_path / "out", target)
    assert program.report["offloads"] == offloads
    session = assert_runs_right(program, network(), 0.25)
    assert session.counters["instructions"] == program.report["instructions"]

    # Three lanes, and a tape that is played for the later batches, against each sample alone.
    monkeypatch.setattr("accc.runtime.offload.executor._MOST_LANES", 3)
    feed = batch(program.path, 8)
    (together,) = session.run(None, feed)
    alone = [session.run(None, {"x": x[None]})[0] for x in feed["x"]]
    assert np.array_equal(together, np.concatenate(alone))

    np.save(tmp_path / "x.npy", feed["x"][7:])
    options = "--input", tmp_path / "x.npy", "-o", tmp_path / "y.npz", "--trace", tmp_path / "t"
    assert accc_json("run", program.path, *options)[0] == 0
    assert np.array_equal(*np.load(tmp_path / "y.npz").values(), together[7:])
    traces = [*(tmp_path / "t").iterdir(), *(program.path / "traces").iterdir()]
    assert {path.stem for path in traces} == set(offloads)
    for path in traces:
        code, outcome = accc_json(
            "replay", "--target", target if len(offloads) == 1 else path.stem, path
        )
        assert code == 0
        assert outcome["checked_bytes"] > 0 or "command inputs" in path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "settings"), [("vta", {}), ("flexasr,hlscnn", FINE)])
@pytest.mark.parametrize("name", SMALL)
def test_small_models(tmp_path, name, target, settings):
    model = SMALL[name]()
    assert_runs_right(accc.compile(model, tmp_path / "out", target, settings), model, 0.2)


@pytest.mark.slow
def test_a_language_model_runs_its_lstms_on_flexasr(tmp_path):
    model = lstm(steps=4, size=20, layers=2, words=30)
    program = accc.compile(model, tmp_path / "out", "flexasr", {"trace_limit": 0})
    offloaded = [x["mapping"] for x in program.report["layers"] if x["device"] != "host"]
    assert offloaded == ["lstm", "lstm", "linear"]
    assert_runs_right(program, model, 0.15)


@pytest.mark.parametrize("size", ["1MiB", "6KiB"])
def test_cosma_keeps_tensors_in_the_global_buffer(tmp_path, size):
    g = Graph(seed=1)
    hidden = g.op("Relu", g.linear(g.input("x", [20, 64]), "a", 64, 64))
    model = g.model(
        g.linear(g.linear(hidden, "b", 64, 64), "c", 64, 64), g.linear(hidden, "d", 64, 64)
    )
    program = accc.compile(model, tmp_path / "out", "flexasr", {"global_buffer": size})
    assert_runs_right(program, model, 0.1)
    assert "output on chip" in program.report["layers"][0]["schedule"]
    if size == "1MiB":
        assert program.report["dram_bytes"] == program.report["floor_bytes"]


def test_the_report_says_where_each_node_ran_and_why(tmp_path):
    settings = {"host": "conv2", "matching": "exact", "trace_limit": 0}
    report = accc.compile(network(), tmp_path / "out", "hlscnn,vta", settings).report
    layers = {node: layer for layer in report["layers"] for node in layer["nodes"]}
    assert (layers["conv1"]["device"], layers["conv1"]["macs"]) == ("hlscnn", 8 * 36 * 27)
    assert "`host` keeps it" in layers["conv2"]["reason"]
    assert layers["fc"]["reason"] == "vta: it takes outputs in multiples of 16, not 10"
    assert report["macs"] == 8 * 36 * (27 + 72) + 320


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["matched", "encoded", "accel"])
def test_compilation_resumes_from_each_stage(tmp_path, stage):
    settings = {"trace_limit": 0}
    whole = accc.compile(network(), tmp_path / "whole", "flexasr,hlscnn", settings)
    accc.compile(network(), tmp_path / "ir", "flexasr,hlscnn", settings, emit=stage)
    resumed = accc.compile(tmp_path / "ir" / f"{stage}.mlir", tmp_path / "resumed")
    assert resumed.report == whole.report
    feed = inputs_for(whole.path)
    assert np.array_equal(*(accc.runtime.load(x.path).run(None, feed)[0] for x in (whole, resumed)))


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("vta,npu", {}, "'npu' runs whole models"),
        ("vta,vta", {}, "has an accelerator twice"),
        ("vta,flexsar", {}, "did you mean 'flexasr'"),
        ("vta", {"weights": "fixed8.6"}, "has no setting 'weights'"),
        ("vta", {"input_buffer": "64KiB"}, "from 16 to 32768"),
        ("hlscnn", {"weights": "int8"}, "expected fixed point"),
        ("hlscnn", {"host": "conv3"}, "has no node 'conv3'"),
    ],
)
def test_bad_targets(tmp_path, target, settings, message):
    with pytest.raises(accc.Error, match=message):
        accc.compile(network(), tmp_path / "out", target, settings)


def test_replay_names_the_first_value_that_differs(tmp_path, accc_json):
    lines = ["2,W,0x33500010,0x1122", "2,R,0x33500010,0x1122", "2,R,0x33500010,0x3322"]
    (trace := tmp_path / "t.csv").write_text("\r\n".join([*lines, "2,R,0x33500020,0x1"]))
    code, outcome = accc_json("replay", "--target", "flexasr", trace)
    difference = outcome["difference"]
    assert (code, difference["where"], difference["byte"]) == (1, "line 3", 1)
    assert (int(difference["expected"], 16), int(difference["actual"], 16)) == (0x3322, 0x1122)


def test_replay_names_the_vta_program_that_differs(tmp_path, accc_json):
    recorded = json.loads(data_file("ila/vta_programs.json").read_text())
    image = recorded["cases"][3]["dram_out"]
    image["hex"] = image["hex"][:38] + f"{int(image['hex'][38:40], 16) ^ 1:02x}" + image["hex"][40:]
    (trace := tmp_path / "t.json").write_text(json.dumps(recorded))
    code, outcome = accc_json("replay", "--target", "vta", trace)
    found = [outcome["difference"][key] for key in ("where", "address", "byte")]
    assert (code, found) == (1, [recorded["cases"][3]["name"], image["addr"] + 16, 3])


@pytest.mark.parametrize(
    ("target", "text", "code", "message"),
    [
        ("flexasr", "", 2, "needs lines of"),
        ("flexasr", "[]", 2, "holds no commands"),
        ("flexasr", "2,W,0x33500000", 2, "line 1 should be"),
        ("flexasr", '{"cases": [{"instructions": []}]}', 2, "lacks 'dram_in'"),
        ("vta", "2,W,0x33500000,0x0", 2, "vta takes instruction words"),
        ("npu", "2,W,0x33500000,0x0", 2, "has no instruction set with mappings"),
        ("flexasr", "2,W,0x10,0x0", 1, "line 1: 0 instructions of flexasr decode"),
    ],
)
def test_bad_traces(tmp_path, accc_json, target, text, code, message):
    (tmp_path / "trace").write_text(text)
    actual, outcome = accc_json("replay", "--target", target, tmp_path / "trace")
    assert actual == code
    assert message in outcome["error"]


@pytest.fixture
def custom(tmp_path):
    return shutil.copytree(CUSTOM, tmp_path / "rowdot") / "rowdot.toml"


def edit(target, old, new):
    source = target.with_suffix(".py")
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))


@pytest.mark.slow
def test_a_folder_runs_without_the_python_that_made_it(tmp_path, custom):
    assert len(custom.with_suffix(".py").read_text().splitlines()) < 200
    program = accc.compile(network(), tmp_path / "out", f"hlscnn,{custom}", {"weight_buffer": 256})
    accc.compile(network(), tmp_path / "ir", custom, emit="matched")
    assert program.report["offloads"] == {"hlscnn": 2, "rowdot": 2}
    assert not any(b"rowdot.py" in path.read_bytes() for path in tmp_path.glob("[io]*/*.*"))
    shutil.rmtree(custom.parent)
    assert command("run", program.path).returncode == 0
    resumed = command(tmp_path / "ir" / "matched.mlir", "-o", tmp_path / "again")
    assert (resumed.returncode, "give its target file" in resumed.stderr) == (2, True)


def test_two_files_may_share_a_name(custom):
    edit(custom, '"outputs": OUTPUTS}', '"outputs": 2 * OUTPUTS}')
    first, second = load_target(CUSTOM / "rowdot.toml"), load_target(custom)
    multiples = [load(x)["rowdot"].mappings[0].multiples["outputs"] for x in (first, second)]
    assert multiples == [16, 32]


def test_a_package_registers_a_target(tmp_path, custom, monkeypatch):
    (tmp_path / "my_chips.py").write_text(f"ROWDOT = {str(custom)!r}")
    (record := tmp_path / "my_chips-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: my-chips\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[accc.targets]\nrowdot = my_chips:ROWDOT\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert accc.compile(network(), tmp_path / "out", "rowdot").report["offloads"] == {"rowdot": 3}
    del sys.modules["my_chips"]


def test_verify_proves_a_custom_mapping_and_finds_its_bug(custom, accc_json):
    code, result = accc_json("verify", "--target", custom)
    assert (code, result["status"], len(result["proofs"])) == (0, "proved", 2)
    edit(custom, "ila.part(bias, block)", "ila.part(bias, range(OUTPUTS))")
    code, result = accc_json("verify", "--target", custom)
    assert (code, result["status"]) == (1, "counterexample")
    assert result["proofs"][0]["counterexample"]["index"][1] >= 16


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def accelerator(", "def other(", "must define `accelerator"),
        ("def accelerator(", "def (", r"rowdot.py:\d+: SyntaxError"),
        ('length = layer["inputs"]', 'length = layer["depth"]', r"rowdot.py:\d+: KeyError"),
        ('operation = "linear"', 'operation = "lineal"', "did you mean 'linear'"),
        ('"bias", "int32", 0, OUTPUTS)', '"bias", "int32", 4, OUTPUTS)', "whole words"),
    ],
)
def test_faults_in_a_users_file_are_theirs(tmp_path, custom, old, new, message):
    edit(custom, old, new)
    with pytest.raises(accc.Error, match=message):
        accc.compile(network(), tmp_path / "out", custom)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "settings", "classifier"),
    [("vta", {}, "vta"), ("flexasr", {}, "flexasr"), ("hlscnn", FINE, "host")],
)
def test_resnet20(tmp_path, target, settings, classifier):
    train, test = (
        np.load(data_file(f"vision/cifar10_{x}.npz")) for x in ("train_1000", "test_2000")
    )
    np.savez(tmp_path / "calibration.npz", images=train["images"][:30])
    program = accc.compile(
        data_file("vision/resnet20_cifar10.onnx"),
        tmp_path / "out",
        target,
        settings | {"trace_limit": 0},
        calibrate=tmp_path / "calibration.npz",
    )
    devices = [(x["op"], x["device"]) for x in program.report["layers"] if x["macs"]]
    assert devices == [("conv", target)] * 19 + [("matmul", classifier)]
    (logits,) = accc.runtime.load(program.path).run(None, {"images": test["images"][:40]})
    assert (logits.argmax(1) == test["labels"][:40]).mean() >= 0.85


@pytest.mark.slow
def test_resnet20_steps_through_its_vta_trace(tmp_path, accc_json):
    program = accc.compile(data_file("vision/resnet20_cifar10.onnx"), tmp_path / "out", "vta")
    code, outcome = accc_json("replay", "--target", "vta", program.path / "traces" / "vta.json")
    assert (code, outcome["cases"], outcome["checked_bytes"]) == (0, 20, 188432)
