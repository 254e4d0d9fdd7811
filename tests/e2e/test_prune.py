"""`accc prune`, as a user runs it."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tutorial_files
from networks import Graph
from support import data_file

import accc
from accc.cli.main import main
from accc.report.totals import seconds_of
from accc.runtime.errors import UnavailableError
from accc.tools.prune.channels import ChannelSpace
from accc.tools.prune.compiling import Compiler, Measurement
from accc.tools.prune.history import WAYS
from accc.tools.prune.store import Run


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tutorial_files.write(tmp_path)
    monkeypatch.setattr("accc.tools.prune.job.plot", lambda *_: b"")  # most of a small run's time


@pytest.fixture
def prune(capsys):
    def prune(options, code=0, model="model.onnx"):
        words = ["prune", str(model), "--data", "data.npz", "-o", "out.onnx", "--episodes", "8"]
        assert main([*words, *options.split(), "--json"]) == code
        return json.loads(capsys.readouterr().out)

    return prune


def weights(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    return [onnx.numpy_helper.to_array(t) for t in model.graph.initializer if len(t.dims) > 1]


def test_half_the_macs(prune, monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    result = prune("--macs 0.5 --test-data data.npz")
    macs = [accc.compile(x, "program").report["macs"] for x in ("model.onnx", "out.onnx")]
    assert list(result["macs"].values()) == macs
    assert 0.47 < macs[1] / macs[0] <= 0.5
    data = np.load("data.npz")
    logits = onnxruntime.InferenceSession("out.onnx").run(None, {"image": data["image"]})[0]
    accuracy = (logits.argmax(1) == data["labels"]).mean()
    assert result["test_data"]["pruned"]["accuracy"] == accuracy > 0.8
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")


def test_the_summary(capsys):
    words = "prune model.onnx --data data.npz -o out.onnx --macs 0.5 --strategy uniform"
    assert main(words.split()) == 0
    out, err = capsys.readouterr()
    assert "conv2 +1" in out and "Accuracy, 16 reward samples" in out and "episode 1 of 1" in err


def test_the_seed_fixes_the_search_and_test_data_does_not_steer_it(prune):
    np.savez("other.npz", image=np.load("data.npz")["image"][:5] + 1)
    first = prune("--macs 0.5")
    second = prune("--macs 0.5 -o again.onnx --test-data other.npz")
    assert second["resumed_episodes"] == 0 and second["test_data"]["pruned"]["accuracy"] is None
    assert Path("out.onnx").read_bytes() == Path("again.onnx").read_bytes()
    assert first["rewards"] == second["rewards"] != prune("--macs 0.5 --seed 1")["rewards"]


@pytest.mark.parametrize(("episodes", "finalists"), [(8, 1), (20, 2), (50, 4)])
def test_the_best_episodes_compete_after_their_refit(prune, monkeypatch, episodes, finalists):
    finish, refitted = ChannelSpace.finish, []

    def spoil_all_but_the_last(self, counts):
        refitted.append(counts.tolist())
        return finish(self, counts if len(refitted) == finalists else np.ones_like(counts))

    monkeypatch.setattr(ChannelSpace, "finish", spoil_all_but_the_last)
    result = prune(f"--macs 0.5 --episodes {episodes} --reward-samples 33")  # one fold
    lines = Path(result["run"], "episodes.jsonl").read_text().splitlines()
    rewards = {tuple(x["counts"]): x["reward"] for x in map(json.loads, lines)}
    best = sorted(rewards.values(), reverse=True)[:finalists]
    assert [rewards[tuple(counts)] for counts in refitted] == best
    assert [layer["kept"] for layer in result["layers"]] == refitted[-1]


def test_equal_finalists_are_refitted_once(prune, monkeypatch):
    finish, calls = ChannelSpace.finish, []
    monkeypatch.setattr(ChannelSpace, "finish", lambda *a: calls.append(a) or finish(*a))
    monkeypatch.setattr("accc.tools.prune.job._finalists", lambda *a: a[-1].uniform()[:1] * 3)
    prune("--macs 0.5")
    assert len(calls) == 1


def test_the_user_says_whether_unlabelled_outputs_are_classes(prune):
    np.savez("bare.npz", image=np.load("data.npz")["image"])
    yes, no = (prune(f"--macs 0.5 --data bare.npz --{x}classifier") for x in ("", "no-"))
    assert (yes["classifier"], no["classifier"]) == (True, False)
    assert yes["run"] != no["run"] and yes["rewards"][0] != no["rewards"][0]
    assert prune("--macs 0.5 --no-classifier")["classifier"], "labels settle it"


def test_an_interrupted_run_resumes(prune, monkeypatch):
    prune("--macs 0.7")
    options = "--macs 0.5 --history out.runs"  # which will hold the run itself
    whole = prune(f"{options} -o whole.onnx")
    append = Run.append

    def interrupted(self, episode):
        if len(self.episodes) == 6:
            raise KeyboardInterrupt
        append(self, episode)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "append", interrupted)
        prune(options, 130)
    with (Path("out.runs", Path(whole["run"]).name) / "episodes.jsonl").open("a") as file:
        file.write('{"episode": 7, "cou')
    resumed = prune(options)
    assert (resumed["resumed_episodes"], resumed["rewards"]) == (6, whole["rewards"])
    assert Path("out.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def test_history_can_be_switched_off(prune):
    earlier = prune("--macs 0.7 -o earlier.onnx")
    cold, warm = prune("--macs 0.5"), prune("--macs 0.5 --history earlier.onnx")
    off = prune("--macs 0.5 --history earlier.runs" + " --no-history-".join(["", *WAYS]))
    assert warm["history"] == [earlier["run"]]
    assert off["rewards"] == cold["rewards"] != warm["rewards"]
    Path(earlier["run"], "agent.safetensors").write_bytes(b"x")
    assert "damaged" in prune("--macs 0.5 --history earlier.runs", 2)["error"]
    Path(earlier["run"], "run.json").write_text('{"format_version": 3}')
    assert "format 3" in prune("--macs 0.5 --history earlier.runs", 2)["error"]


def test_the_agents_samples_rotate_and_those_of_a_blind_search_do_not(prune, monkeypatch):
    def folds(strategy):
        run = prune(f"--macs 0.5 --episodes 11 --strategy {strategy}")["run"]
        return [json.loads(x)["fold"] for x in Path(run, "episodes.jsonl").read_text().splitlines()]

    monkeypatch.setattr("accc.tools.prune.samples._CALIBRATION_SAMPLES", 16)
    assert folds("ddpg") == [0] * 5 + [1] * 5 + [2] and folds("random") == [0] * 11


def test_data_may_not_override_an_initializer(prune):
    model, data = onnx.load("model.onnx"), dict(np.load("data.npz"))
    bias = next(x for x in model.graph.initializer if x.name == "fc.bias")
    model.graph.input.append(onnx.helper.make_tensor_value_info(bias.name, 1, bias.dims))
    onnx.save(model, "model.onnx")
    for name, shift in (("same.npz", 0), ("other.npz", 1)):
        np.savez(name, **data, **{bias.name: onnx.numpy_helper.to_array(bias) + shift})
    for option in ("--data", "--test-data"):
        assert "'fc.bias' another value" in prune(f"--pattern 2:4 {option} other.npz", 2)["error"]
    assert prune("--pattern 2:4 --data same.npz")["nonzero_weights"]["pruned"]


@pytest.mark.parametrize("budget", ["--macs 0.4", "--sparsity 0.9", "--pattern 2:4"])
def test_recovery_gains_on_unseen_samples_and_keeps_the_zeros(prune, budget):
    pytest.importorskip("torch")
    image = np.load("data.npz")["image"]
    np.savez("data.npz", image=image[:48])
    np.savez("test.npz", image=image[48:])
    options = f"{budget} --strategy uniform --test-data test.npz"
    plain, trained = prune(f"{options} -o plain.onnx"), prune(f"{options} --recover 60")
    assert plain["recovery"] is None and trained["recovery"]["kept"]
    before, after = (x["test_data"]["pruned"]["relative_error"] for x in (plain, trained))
    assert after < 0.95 * before
    for old, new in zip(weights("plain.onnx"), weights("out.onnx"), strict=True):
        np.testing.assert_array_equal(old == 0, new == 0)


def test_recovery_that_does_harm_is_undone(prune, monkeypatch, caplog):
    pytest.importorskip("torch")
    monkeypatch.setattr("accc.tools.prune.recovery._RATE", 100.0)
    prune("--pattern 2:4 -o plain.onnx")
    assert not prune("--pattern 2:4 --recover 2")["recovery"]["kept"]
    assert Path("out.onnx").read_bytes() == Path("plain.onnx").read_bytes()


@pytest.mark.parametrize("winner", [0, 1])
def test_a_trial_chooses_the_counts_to_recover(prune, monkeypatch, winner):
    """Training is faked: it gives the dense model for one candidate, and leaves the other."""
    pytest.importorskip("torch")
    calls = []

    def train(self, pruned, counts, steps, report):
        calls.append((counts.tolist(), steps))
        return self._problem.network if len(calls) in (winner + 1, 3) else pruned

    monkeypatch.setattr("accc.tools.prune.recovery.Recovery.__call__", train)
    result = prune("--macs 0.4 --recover 500")
    (searched, rival, final), steps = zip(*calls, strict=True)
    assert steps == (50, 50, 500) and searched != rival
    assert final == (searched, rival)[winner] == [x["kept"] for x in result["layers"]]
    assert result["macs"]["pruned"] <= 0.4 * result["macs"]["dense"]


def test_only_recovery_needs_pytorch(prune, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "accc.tools.prune.recovery", raising=False)
    assert (
        "extra [recover]" in prune("--pattern 2:4 --recover 5", UnavailableError.exit_code)["error"]
    )
    assert not Path("out.runs").exists()
    assert prune("--pattern 2:4")["recovery"] is None


def test_a_result_that_is_slower_on_the_target_is_not_written(prune, monkeypatch):
    def measure(self, network, samples):
        zeros = sum(int((x == 0).sum()) for x in network.constants.values())
        return {"latency": Measurement(1 + zeros * slope, {})}

    monkeypatch.setattr(Compiler, "measure", measure)
    slope = 1e-4
    assert "not written" in prune("--pattern 2:4 --target cuda", 2)["error"]
    assert not Path("out.onnx").exists()
    slope = -1e-5
    assert prune("--pattern 2:4 --target cuda")["latency"]["pruned"] < 1


@pytest.mark.slow
def test_zeros_meet_a_latency_budget_on_the_gpu(prune):
    g = Graph()
    x = g.input("image", ["batch", 3, 16, 16])
    for c, k in ((3, 64), (64, 64), (64, 64)):
        x = g.op("Relu", g.op("Conv", x, g.parameter([k, c, 3, 3]), pads=[1] * 4))
    onnx.save(g.model(x), "wide.onnx")
    np.savez("data.npz", image=np.load("data.npz")["image"])
    options = "--latency 0.7 --pattern unstructured --episodes 3"
    on_gpu = "--target cuda --set arch=sm_90a --shape image=256x3x16x16"
    result = prune(f"{options} {on_gpu}", model="wide.onnx")
    assert 0.6 < result["latency"]["pruned"] / result["latency"]["dense"] <= 0.7
    stem, *others = weights("out.onnx")
    assert stem.all() and all(np.count_nonzero(w) < w.size / 2 for w in others)
    assert "leave out --pattern" in prune(f"{options} --set effort=0", 2)["error"]


def test_a_stored_run_with_other_groups_is_left_alone(prune):
    old = Path(prune("--macs 0.5 --episodes 2")["run"])
    header = json.loads((old / "run.json").read_text())
    (old / "run.json").write_text(json.dumps(header | {"names": header["names"][::-1]}))
    before = {path: path.read_bytes() for path in old.iterdir()}
    assert [prune("--macs 0.5 --episodes 2")["resumed_episodes"] for _ in range(2)] == [0, 2]
    assert {path: path.read_bytes() for path in old.iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize("case", ["chunk", "convtranspose", "groupnorm", "resize_sizes"])
def test_exported_patterns_meet_the_budget_and_compile(prune, case):
    model = data_file(f"cases/prune_{case}/model.onnx")
    macs = prune(f"--macs 0.7 --episodes 2 --data {model.parent}/data.npz", model=model)["macs"]
    assert 0.6 < macs["pruned"] / macs["dense"] <= 0.7
    shapes = [{w.shape for w in weights(path)} for path in (model, "out.onnx")]
    assert shapes[0] != shapes[1]
    accc.compile("out.onnx", "program", settings={"effort": 0})


@pytest.mark.parametrize("strategy", ["ddpg", "uniform"])
def test_unstructured(prune, strategy):
    result = prune(f"--sparsity 0.8 --strategy {strategy} --test-data data.npz")
    zeros = np.concatenate([w.ravel() == 0 for w in weights("out.onnx")])
    assert 0.8 <= zeros.mean() < 0.802
    assert result["test_data"]["pruned"]["agreement"] > 0.7


def test_two_of_four(prune):
    result = prune("--pattern 2:4 --test-data data.npz")
    stem, *others = weights("out.onnx")
    assert stem.all() and len(others) == 3
    for w in others:
        assert (np.count_nonzero(w.reshape(len(w), -1, 4, w[0, 0].size), axis=2) == 2).all()
    assert result["test_data"]["pruned"]["agreement"] > 0.9


@pytest.mark.slow
def test_dram_bytes_are_the_compilers(prune):
    result = prune("--dram-bytes 0.6 --set buffer=8KiB --set effort=0")
    settings = {"buffer": "8KiB", "effort": 0}
    moved = [
        accc.compile(model, "program", settings=settings).report["dram_bytes"]
        for model in ("model.onnx", "out.onnx")
    ]
    assert list(result["dram_bytes"].values()) == moved
    assert 0.54 < moved[1] / moved[0] <= 0.6


@pytest.mark.slow
def test_latency_is_the_compilers(prune):
    result = prune("--latency 0.7 --set format=int8 --set array=8x8 --set effort=0")
    assert all(layer["kept"] % 8 == 0 for layer in result["layers"])
    settings, calibrate = {"format": "int8", "array": "8x8", "effort": 0}, "data.npz"
    seconds = [
        seconds_of(accc.compile(model, "program", settings=settings, calibrate=calibrate).report)
        for model in ("model.onnx", "out.onnx")
    ]
    assert list(result["latency"].values()) == seconds
    assert 0.5 < seconds[1] / seconds[0] <= 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give one budget"),
        ("--macs 0.5 --sparsity 0.5", "give one budget"),
        ("--macs 50", "between 0 and 1"),
        ("--macs nan", "between 0 and 1"),
        ("--macs 0.0001", "out of reach"),
        ("--pattern 2:4 --sparsity 0.9", "half of the weights"),
        ("--macs 0.5 --episodes 0", "1 or more"),
        ("--macs 0.5 --recover -1", "0 or more"),
        ("--macs 0.5 --pattern unstructured", "--sparsity or --latency"),
        ("--macs 0.5 --set array=8x8", "go with --target"),
        ("--macs 0.5 --reward-samples 64", "none for calibration"),
        ("--macs 0.5 --history nowhere", "nowhere is missing"),
        ("--macs 0.5 --target nothing", "neither a built-in target"),
        ("--macs 0.5 --test-data small.npz", "the model takes Nx3x16x16"),
        ("--macs 0.5 --test-data labels.npz", "from 0 to 9"),
        ("--macs 0.5 --data nan.npz", "NaN"),
        ("--macs 0.5 -o model.onnx", "would be lost"),
        ("--macs 0.5 -o data.npz", "not as accc wrote it"),
        ("--macs 0.5 -o data.npz/out.onnx", "not a folder"),
    ],
)
def test_bad_input_changes_nothing(prune, options, message):
    image = np.load("data.npz")["image"]
    np.savez("small.npz", image=image[..., :8])
    np.savez("labels.npz", image=image, labels=np.arange(64))
    np.savez("nan.npz", image=image * np.nan)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in prune(options, 2)["error"]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_edited_output_is_not_replaced(prune):
    prune("--pattern 2:4")
    model = onnx.load("out.onnx")
    model.graph.node[0].name = "mine"
    onnx.save(model, "out.onnx")
    assert "move it" in prune("--pattern 2:4", 2)["error"]


@pytest.mark.slow
def test_resnet20_keeps_its_accuracy(prune):
    pytest.importorskip("torch")
    test = np.load(data_file("vision/cifar10_test_2000.npz"))
    np.savez("test.npz", images=test["images"][1000:], labels=test["labels"][1000:])
    options = f"--macs 0.5 --data {data_file('vision/cifar10_train_1000.npz')} --test-data test.npz"
    model = data_file("vision/resnet20_cifar10.onnx")
    result = prune(f"{options} --episodes 40 --reward-samples 64 --recover 200", model=model)
    assert result["macs"]["pruned"] <= result["macs"]["dense"] / 2
    assert max(result["rewards"]) > result["uniform_reward"] + 0.02
    assert result["recovery"]["kept"]
    assert result["test_data"]["pruned"]["accuracy"] >= 0.86
