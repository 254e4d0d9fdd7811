"""Bad models get exit code 2, a cause and a remedy, and leave the output folder as it was."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import networks
import numpy as np
import onnx
import pytest
from onnx import helper, parser
from support import ROOT, assert_runs_right

import accc
from accc.cli.main import main
from accc.runtime.cache import cached

CASES = ROOT / "tests" / "onnx_cases"
GOOD = CASES / "asymmetric_pads" / "model.onnx"
OPSETS = '["": 18, "local": 1]'


def parse(body, functions="", inputs="float[1,2,4,4] x"):
    head = f"<ir_version: 9, opset_import: {OPSETS}> g ({inputs}) => (float y)"
    return parser.parse_model(f"{head} {{ {body} }} {functions}")


def function(text):
    return f'<domain: "local", opset_import: {OPSETS}> {text}\n'


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return accc.compile(GOOD, tmp_path_factory.mktemp("bad") / "out").path


@pytest.fixture
def refusal(out, tmp_path, capsys):
    def refuse(model, *options):
        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()
        if isinstance(model, bytes):
            (tmp_path / "model.onnx").write_bytes(model)
            model = tmp_path / "model.onnx"
        before = contents(out.parent)
        assert main([str(model), "-o", str(out), *options]) == 2
        assert contents(out.parent) == before
        message = capsys.readouterr().err
        assert "Traceback" not in message and "\x1b" not in message
        return message

    return refuse


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty or not an ONNX model"),
        (GOOD.read_bytes()[:200], "is cut short"),
        (GOOD.read_bytes()[:-6], "names no opset, so it may be cut short"),
        (b"hello, world\n", "is not an ONNX model"),
        (b"PK\x03\x04\x00\x00", "PyTorch or Keras checkpoint"),
        (b"\n<!DOCTYPE html>", "download the raw file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    ],
    ids=["empty", "truncated", "no_opset", "text", "zip", "html", "lfs"],
)
def test_files_that_are_no_models(refusal, data, message):
    assert message in refusal(data)


def test_side_files(refusal, tmp_path):
    folder = shutil.copytree(CASES / "external_data", tmp_path / "case")
    path, side = folder / "model.onnx", folder / "model.onnx.data"
    outside = side.rename(tmp_path / "elsewhere")
    assert "'model.onnx.data' is missing; copy it" in refusal(path)
    side.write_bytes(outside.read_bytes()[:100])
    assert "cut short" in refusal(path)
    side.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(path)
    side.unlink()
    side.symlink_to(outside)
    assert "outside the model's folder" in refusal(path)
    for location in ("../elsewhere", str(outside)):
        model = onnx.load(CASES / "external_data" / "model.onnx", load_external_data=False)
        for entry in (
            entry for tensor in model.graph.initializer for entry in tensor.external_data
        ):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())
        assert "outside the model's folder" in refusal(path)


def test_a_download_cache_may_link_its_files(tmp_path):
    blobs = shutil.copytree(CASES / "external_data", tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        (snapshot / name).symlink_to(blobs / name)
    assert_runs_right(accc.compile(snapshot / "model.onnx", tmp_path / "out"), blobs / "model.onnx")


_POSITIVE = "m = ReduceMax <keepdims = 0> (x) c = Cast <to = 9> (m)"
_BRANCHES = (
    "then_branch = a () => (float t) {t = Neg(x)}, else_branch = b () => (float e) {e = Size(x)}"
)


@pytest.mark.parametrize(
    ("body", "messages"),
    [
        (
            "r = Relu(x) [one] a = Det(r) [two] b = local.Odd(a) [three] y = Det(b)",
            ["'Det' in 'one', 'three'", "'local.Odd' in 'two'", "--outputs r\n"],
        ),
        (
            '[p] a = MaxPool <kernel_shape = [2, 2], auto_pad = "ODD"> (x) '
            "[d] b = Det(x) y = Add(a, b)",
            ["node 'p' (MaxPool): auto_pad='ODD' is not supported", "'Det' in 'd'"],
        ),
        ("y = Relu <sharpness = 2> (x)", ["no attribute 'sharpness'"]),
        ('y = Softmax <axis = "last"> (x)', ["'axis' must be INT"]),
        ("y = Relu(x, x)", ["takes 1 inputs, not 2"]),
        (
            f"{_POSITIVE} [choice] y = If (c) <{_BRANCHES}>",
            ["'choice'", "data-dependent control flow"],
        ),
        ("r = Relu(x) [find] y = NonZero(r)", ["'find'", "data-dependent shape", "--outputs r"]),
        ("s = Cast <to = 7> (x) y = Reshape(x, s)", ["data-dependent shape"]),
        (
            "[first] a = Add(x, b) [second] b = Neg(a) [after] y = Abs(b)",
            ["cycle through node 'first'"],
        ),
        ("y = Add(x, nowhere)", ["reads 'nowhere', which nothing defines"]),
        ("y = Relu(x) y = Neg(x)", ["defined twice"]),
        ("y = Cast <to = 8> (x)", ["STRING is not supported"]),
    ],
)
def test_graphs_that_cannot_compile(refusal, body, messages):
    text = refusal(parse(body))
    assert [message for message in messages if message not in text] == []


def test_missing_ops_are_named_beside_open_shapes(refusal):
    text = refusal(parse("y = Det(x)", inputs="float[n,rows,4] x"))
    assert "--shape x=1xrowsx4" in text and "'Det' in 'y'" in text


def test_names_in_a_refusal_stay_text(refusal):
    model = parse("r = Relu(x) y = Det(r)")
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "a,b; \x1b[2J"
    model.graph.node[1].name = model.graph.node[1].op_type = "\x1b[31m"
    assert "--outputs 'a,b; \\x1b[2J'" in refusal(model)


def test_a_detector_compiles_up_to_the_suggested_cut(refusal, tmp_path):
    text = refusal(model := networks.detector())
    assert "'NonMaxSuppression' (its result's shape depends on the data) in 'nms'" in text
    options = shlex.split(text[text.rindex("--outputs") :])
    assert options == ["--outputs", "boxes,scores"]
    program = accc.compile(model, tmp_path / "cut", outputs=options[1].split(","))
    assert_runs_right(program, model)


def doubling_functions(depth):
    texts = [
        f"F{i} (a) => (b) {{ c = local.F{i + 1}(a) b = local.F{i + 1}(c) }}" for i in range(depth)
    ]
    return "".join(map(function, [*texts, f"F{depth} (a) => (b) {{ b = Neg(a) }}"]))


def nested_branches(depth):
    body = "y = Neg(x)"
    for _ in range(depth):
        body = (
            f"y = If (c) <then_branch = a () => (y) {{ {body} }}, else_branch = b () => (x) {{}}>"
        )
    return "c = Constant <value = bool {1}> () " + body


def many_constants(count):
    parts = "".join(f"a{i + 1} = Add(a{i}, k) " for i in range(count))
    shape = "s = Constant <value_ints = [20000, 20000]> () k = Constant <value_float = 1.0> ()"
    return f"{shape} a0 = ConstantOfShape(s) {parts} f = Det(a{count}) y = Add(f, x)"


_LOOP = """go = Constant <value = bool {1}> ()
    y = Loop (n, go, x) <body = b (i, c, s) => (d, t) { d = Identity(c) t = Identity(s) }>"""


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parse("y = local.F0(x)", doubling_functions(22)), "over the limit of 200,000"),
        (parse("y = local.F(x)", function("F (a) => (b) { b = local.F(a) }")), "calls itself"),
        (parse(nested_branches(26)), "deeper than the limit of 24"),
        (
            parse("s = Constant <value_ints = [99999, 99999]> () y = ConstantOfShape(s)"),
            "exceeds the limit",
        ),
        (
            parse(
                "a = Constant <value_int = 1> () z = Constant <value_int = 9999999999> () "
                "y = Range(a, z, a)"
            ),
            "exceeds the limit",
        ),
        (
            parse("s = Constant <value_ints = [99999, 99999, 9, 9]> () y = Tile(x, s)"),
            "exceeds the limits",
        ),
        (
            parse(f"n = Constant <value_int = 9999999> () {_LOOP}"),
            "over the limit of 200,000",
        ),
        (
            parse(_LOOP.replace("(n,", "(,")),
            "limit of 1,000 rounds",
        ),
        (parse(many_constants(50)), "'Det'"),
        (
            parse(many_constants(0).replace("Det(a0)", "MatMul(a0, a0)")),
            "together exceed the limit",
        ),
    ],
    ids=[
        "functions",
        "recursion",
        "nesting",
        "constant",
        "range",
        "tensor",
        "loop",
        "endless",
        "broadcasts",
        "product",
    ],
)
def test_limits_are_refused_without_allocating(refusal, model, message):
    tracemalloc.start()
    try:
        assert message in refusal(model)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_too_many_nodes(refusal):
    model = parse("y = Neg(x)")
    model.graph.MergeFromString(
        onnx.GraphProto(node=[helper.make_node("Neg", [], [])]).SerializeToString() * 200_000
    )
    assert "over the limit of 200,000" in refusal(model)


def test_a_full_disk_and_a_kill_leave_the_output_whole(tmp_path):
    out = accc.compile(GOOD, tmp_path / "out").path
    before = contents(out)
    script = """
import os, resource, signal, sys
from accc.cli.main import main
from accc.runtime import artifact
resource.setrlimit(resource.RLIMIT_FSIZE, (500, resource.RLIM_INFINITY))
print(main(sys.argv[1:]), flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
artifact.digest = lambda path: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""
    words = [sys.executable, "-B", "-c", script, CASES / "conv1d" / "model.onnx", "-o", out]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (done.stdout, done.returncode) == ("2\n", -signal.SIGKILL)
    assert "nothing in it has changed" in done.stderr
    assert contents(out) == before and len(os.listdir(tmp_path)) == 2
    accc.compile(GOOD, out)
    assert os.listdir(tmp_path) == ["out"]


def test_writers_and_readers_share_a_cache():
    content = np.random.default_rng(0).bytes(1 << 18)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda i: cached("shared", str(i // 4), lambda: content), range(40))
        assert set(found) == {content}
    assert cached("shared", "0", lambda: b"not made again") == content


def test_an_entry_that_is_being_made_is_awaited(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCC_CACHE", str(tmp_path))
    made = []

    def make():
        made.append(time.sleep(0.1))
        return b""

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: cached("slow", "key", make), range(4))) == [b""] * 4
    assert len(made) == len(os.listdir(tmp_path / "slow")) == 1


def test_a_maker_that_is_stuck_does_not_hold_the_others_up(monkeypatch):
    monkeypatch.setattr("accc.runtime.cache._WAIT_SECONDS", 0.05)
    assert cached("stuck", "key", lambda: cached("stuck", "key", lambda: b"other")) == b"other"
