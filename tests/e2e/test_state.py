"""State between runs, and a decoder's cache."""

import json
import re

import generate
import numpy as np
import onnx
import pytest
from networks import Graph
from support import assert_close, expected_of, normal
from transformer_graphs import decoder, fused, ints

import accc
from accc.cli.main import main
from accc.dialects.interpreter import interpret
from accc.dialects.text import from_text, new_context
from accc.dialects.weights import Weights
from accc.driver.sizes import capacities
from accc.runtime.cuda.stores import store_kernel

SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
TARGETS = ["npu", pytest.param("opencl", marks=SLOW), pytest.param("cuda", marks=GPU)]
# The host computes what the vector unit lacks, and scheduling is not what is tested.
SETTINGS = {"npu": {"effort": 1, "residency": "off"}}


def compiled(model, folder, target="npu", settings=None, **options):
    return accc.compile(
        model, folder, target, SETTINGS.get(target, {}) | (settings or {}), **options
    )


class Peer:
    """onnxruntime, which is handed its own past."""

    def __init__(self, model, batch=1):
        self.model, self.mask = model, np.ones((batch, 0), np.int64)
        names = [x.name for x in model.graph.input[2:]]
        self.past = {name: np.zeros((batch, 2, 0, 16), np.float32) for name in names}

    def check(self, session, ids, seen=1, tolerance=1e-4):
        ids = np.array(ids, ndmin=2)
        self.mask = np.hstack([self.mask, np.broadcast_to(seen, ids.shape)])
        feed = {"input_ids": ids, "attention_mask": self.mask}
        logits, *present = expected_of(self.model, feed | self.past)
        self.past = dict(zip(self.past, present, strict=True))
        given = {x.name: feed[x.name] for x in session.get_inputs()}
        assert_close(session.run(None, given), [logits], tolerance)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = decoder(layers=1)
    return model, compiled(model, tmp_path_factory.mktemp("small") / "out", cache=4).path


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        pytest.param("npu", {"grouped": True}, marks=SLOW),
        pytest.param("opencl", {"window": 5}, marks=SLOW),
        *(pytest.param("cuda", kind, marks=GPU) for kind in ({"window": 5}, {"grouped": True})),
    ],
    ids=str,
)
def test_prompts_and_steps_share_a_cache(target, kind, tmp_path):
    model = decoder(**kind, layers=1 + (target == "cuda"))
    batch = 1 if "grouped" in kind else 2  # onnxruntime's takes no batch of later prompts
    folder = compiled(
        model, tmp_path / "out", target, dims={"batch": batch, "tokens": [1, 9]}, cache=24
    )
    session, peer = accc.runtime.load(folder.path), Peer(model, batch)
    ids = np.random.default_rng(0).integers(50, size=(batch, 9))
    # The first sample is padded on the left, so its first queries see no key.
    peer.check(session, ids, np.arange(9) >= [[2], [0]][-batch:])
    for count in (1, 1, 9, 1):
        peer.check(session, ids[:, -count:])
    assert_close(list(session.get_state().values()), list(peer.past.values()))
    twin = session.fork()
    twin.run(None, {"input_ids": ids[:, :1], "attention_mask": np.ones((batch, 22), np.int64)})
    peer.check(session, ids[:, 1:2])


@pytest.mark.parametrize("target", [pytest.param("npu", marks=SLOW), TARGETS[2]])
def test_a_cache_grows_through_smaller_ones(target, tmp_path):
    model = decoder(layers=1)
    step = 32 if target == "npu" else 128
    program = compiled(model, tmp_path / "out", target, cache=2 * step, fixed={"attention_mask": 1})
    assert [x["cache"] for x in program.report["programs"]] == [step, 2 * step]
    session, peer = accc.runtime.load(program.path), Peer(model)
    peer.past = {name: normal(1, 2, step - 1, 16, seed=i) for i, name in enumerate(peer.past)}
    peer.mask = np.ones((1, step - 1), np.int64)
    session.reset(peer.past)
    counters = []
    for token in (3, 4, 5):
        peer.check(session, token)
        counters.append(session.counters)
    if target == "npu":
        assert counters[0]["dram_bytes"] < counters[1]["dram_bytes"] == counters[2]["dram_bytes"]
    onnx.save(model, tmp_path / "model.onnx")
    assert main(["check", str(program.path), "--model", str(tmp_path / "model.onnx")]) == 0


@pytest.mark.parametrize(("most", "weights"), [(8192, 11_680), (1024, 700), (4096, 1e6)])
def test_a_step_reads_little_that_is_unfilled(most, weights):
    found = capacities(most, weights, 32, 16)
    for filled, capacity in zip([0, *found], found, strict=False):
        assert 0 < capacity - filled <= 0.09 * (weights + filled)
    assert (
        found[-1] == most
        and len(capacities(most, 0, 32, 3)) <= 3
        and capacities(most, 0, 32, 1) == [most]
    )


@GPU
def test_a_cache_in_float16(tmp_path):
    model = decoder()
    folder = compiled(model, tmp_path / "out", "cuda", {"precision": "float16"}, cache=100).path
    session, peer = accc.runtime.load(folder), Peer(model)
    for token in range(5):
        peer.check(session, token, tolerance=1e-2)


def test_conversations_stay_apart_until_the_cache_is_full(small):
    model, folder = small
    first = accc.runtime.load(folder)
    assert [x.name for x in first.get_outputs()] == ["logits"]
    second, peers = first.fork(), (Peer(model), Peer(model))
    for token in range(4):
        peers[0].check(first, token)
        peers[1].check(second, 9 + token)
    with pytest.raises(accc.Error, match="the cache is full: it holds 4 of 4 tokens"):
        peers[0].check(first, 1)
    first.reset()
    Peer(model).check(first, 7)
    assert (first.length, second.length, first.capacity) == (1, 4, 4)


def test_the_example_generates_onnxruntimes_tokens(small, tmp_path, monkeypatch, capsys):
    model, folder = small
    peer, tokens = Peer(model), [7, 3]
    for _ in range(3):
        feed = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), int)}
        tokens.append(int(expected_of(model, feed | peer.past)[0][0, -1].argmax()))
    words = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(50)}, "unk_token": "w0"}
    described = {"version": "1.0", "model": words, "pre_tokenizer": {"type": "Whitespace"}}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(described))
    monkeypatch.setattr("sys.argv", ["generate", str(folder), str(path), "w7 w3", "--tokens=3"])
    generate.main()
    assert re.findall(r"w(\d+)", capsys.readouterr().out) == list(map(str, tokens))


def test_a_run_that_fails_leaves_the_state(small):
    model, folder = small
    session, peer = accc.runtime.load(folder), Peer(model)
    peer.check(session, 1)
    with pytest.raises(accc.Error, match="index"):
        session.run(None, {"input_ids": [[99]], "attention_mask": [[1, 1]]})
    with pytest.raises(accc.Error, match="programs for 'attention_mask' 1x2, with 1 tokens"):
        session.run(None, {"input_ids": [[2]], "attention_mask": [[1]]})
    with pytest.raises(accc.Error, match="no program keeps a state of these shapes"):
        session.reset({name: normal(1, 2, 5, 16) for name in peer.past})
    peer.check(session, 2)


def test_the_commands_take_state(small, tmp_path, capsys):
    onnx.save(small[0], model := tmp_path / "model.onnx")
    assert main(["run", str(small[1])]) == 0
    capsys.readouterr()
    assert main(["bench", str(small[1]), "--model", str(model), "--repeats", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cached_tokens"] == 3
    assert main(["check", str(small[1]), "--model", str(model)]) == 0
    changed = decoder(layers=1, window=2)
    onnx.save(changed, model)
    assert main(["check", str(small[1]), "--model", str(model)]) == 1


def fibonacci():
    """One state is the other's old value, and an output is an old value too."""
    g = Graph()
    a, b = (g.input(name, [2, 3]) for name in "ab")
    total = g.op(
        "Add", g.op("Add", a, b), g.op("Gather", g.parameter([4, 3]), g.input("i", [], "int64"))
    )
    copies = (g.op("Identity", x, name=name) for x, name in ((a, "old"), (b, "a2"), (total, "b2")))
    return g.model(*copies)


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_become_the_next_inputs(target, tmp_path):
    model, pairs = fibonacci(), {"b": "b2", "a": "a2"}
    session = accc.runtime.load(compiled(model, tmp_path / "out", target, state=pairs).path)
    state = {name: np.zeros((2, 3), np.float32) for name in "ab"}
    for i in map(np.array, range(4)):
        old, state["a"], state["b"] = expected_of(model, state | {"i": i})
        assert np.allclose(session.run(["old"], {"i": i})[0], old)
        with pytest.raises(accc.Error, match="index"):
            session.run(None, {"i": 9})
    assert np.allclose([session.get_state()[name] for name in "ab"], [state["a"], state["b"]])


@SLOW
def test_cuda_computes_new_entries_beside_a_narrow_cache(tmp_path):
    model, options = decoder(layers=1), {"cache": 8, "dims": {"tokens": 2}}
    half = {"precision": "float16"}
    folder = compiled(model, tmp_path / "ir", "cuda", half, emit="untiled", **options).path
    module = from_text(new_context(), (folder / "untiled.mlir").read_text())
    feed = {"input_ids": np.array([[3, 4]]), "attention_mask": np.ones((1, 7), np.int64)}
    past = {x.name: normal(1, 2, 5, 16, seed=i) for i, x in enumerate(model.graph.input[2:])}
    ends = ((0, 0), (0, 0), (0, 3), (0, 0)), ((0, 0), (0, 0), (0, 2), (0, 0))
    caches = [np.pad(np.pad(x, ends[0]), ends[1], constant_values=np.nan) for x in past.values()]
    mask = np.pad(feed["attention_mask"], ((0, 0), (0, 3)))
    inputs = [np.int32(5), feed["input_ids"], mask, *(x.astype(np.float16) for x in caches)]
    logits, *whole = interpret(module, Weights.open(module, folder), list(map(np.asarray, inputs)))
    expected, *present = expected_of(model, feed | past)
    assert_close([logits], [expected], 1e-2)
    assert_close([x[:, :, 8:].astype("f") for x in whole], [x[:, :, 5:] for x in present], 1e-2)
    folder = accc.compile(folder / "untiled.mlir", tmp_path / "out").path
    plan = json.loads((folder / "plan.json").read_text())
    assert plan["inputs"][3:] == plan["outputs"][1:]


def test_the_storing_kernel_compiles():
    entry, cubin = store_kernel([100_000, 12], 2, "sm_80")
    assert entry["blocks"] == 14 and cubin.startswith(b"\x7fELF")


def overwritten(g, x):
    """x[:, :length] = -x, as PyTorch exports it."""
    sizes, coordinates = g.op("Shape", x), []
    for axis, along in enumerate(([-1, 1, 1], [1, -1, 1], [1, 1, -1])):
        size = g.op("Gather", sizes, g.constant(np.int64(axis)))
        line = g.op("Range", g.constant(np.int64(0)), size, g.constant(np.int64(1)))
        grid = g.op("Expand", g.op("Reshape", line, ints(g, *along)), sizes)
        coordinates.append(g.op("Unsqueeze", grid, ints(g, 3)))
    y = g.op("ScatterND", x, g.op("Concat", *coordinates, axis=3), g.op("Neg", x))
    return g.op("ReduceMin", y, axes=[1])


def test_multi_head_attention_takes_a_cache(tmp_path):
    new, past = (1, 2, 8), (1, 2, 0, 4)
    inputs = [new, new, new, None, [np.ones((1, 2), np.int32)], None, past, past]
    model, feed = fused("MultiHeadAttention", inputs, 3, num_heads=2, unidirectional=1)
    for value, axis in zip(model.graph.input[3:], (1, 2, 2), strict=True):
        value.type.tensor_type.shape.dim[axis].dim_param = f"length{axis}"
    options = {"cache": 7, "state": {"x6": "y1", "x7": "y2"}}
    session = accc.runtime.load(compiled(model, tmp_path / "out", **options).path)
    for turn in range(3):
        feed |= {
            "x1": normal(*new, seed=turn),
            "x4": np.int32([[0, 1, 1, 0, 1, 1][: 2 * turn + 2]]),
        }
        y, feed["x6"], feed["x7"] = expected_of(model, feed)
        assert_close(session.run(None, {x.name: feed[x.name] for x in session.get_inputs()}), [y])


def growing(body):
    g = Graph()
    x, past = g.input("x", [1, 1, 4]), g.input("past", [1, "length", 4])
    present = g.op("Concat", past, x, axis=1, name="joined")
    y, present = body(g, present)
    return g.model(y, g.op("Cast", present, name="present", to=1))


@pytest.mark.parametrize(
    "body",
    [
        lambda g, x: g.op("ReduceMax", x, axes=[1]),
        lambda g, x: g.part(g.op("CumSum", x, g.constant(np.int64(1))), 1, -1, 99),
        lambda g, x: g.op("Gather", g.op("Exp", x), ints(g, -1, 0), axis=1),
        lambda g, x: g.op(
            "MatMul", g.op("Transpose", g.op("Log", g.op("Abs", x)), perm=[0, 2, 1]), x
        ),
        lambda g, x: g.op("Cast", g.op("Shape", x), to=1),
        overwritten,
    ],
)
def test_any_use_of_the_past_sees_only_what_is_filled(body, tmp_path):
    model = growing(lambda g, x: (body(g, x), x))
    session = accc.runtime.load(compiled(model, tmp_path / "out", cache=3).path)
    past = np.zeros((1, 0, 4), np.float32)
    for seed in range(3):
        y, past = expected_of(model, {"x": (x := normal(1, 1, 4, seed=seed) - 1), "past": past})
        assert_close(session.run(None, {"x": x}), [y])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: growing(lambda g, x: (g.op("ReduceMean", x), x)), {"cache": 8}, "ReduceMean"),
        (lambda: growing(lambda g, x: (g.op("Neg", x), x)), {"cache": 8}, "length of the cache"),
        (
            lambda: growing(lambda g, x: (g.op("ReduceMax", x), g.op("Neg", x))),
            {"cache": 8},
            "not 'past' followed by 1 new tokens",
        ),
        (decoder, {"cache": 4, "dims": {"tokens": 5}}, "5 new tokens do not fit"),
        (decoder, {"cache": 0}, "--cache takes from 2"),
        (fibonacci, {"cache": 8}, "no input named past"),
        (fibonacci, {"state": {"a": "b3"}}, "no output 'b3'"),
        (fibonacci, {"state": {"i": "old"}}, "cannot be the next 'i'"),
    ],
)
def test_what_cannot_be_state(model, options, message, tmp_path):
    with pytest.raises(accc.Error, match=message):
        accc.compile(model(), tmp_path / "out", **options)
