"""One data file calibrates every size of a folder, and programs with state."""

import numpy as np
import pytest
from networks import Graph
from support import assert_close, expected_of, normal
from transformer_graphs import decoder

import accc
from accc.frontend.binding import Binding
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.feeds import Feeds
from accc.runtime.artifact import CACHE_LENGTH

IDS = np.random.default_rng(0).integers(50, size=(6, 7))
LOSSY = [{"weights": "int4"}, {"format": "int8"}]


def saved(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def weight_bytes(program):
    return (program.path / "weights.safetensors").stat().st_size


def test_a_decoder_is_fed_its_own_past(tmp_path):
    model, binding = decoder(layers=1), Binding({"tokens": 2}, capacity=8)
    data = saved(tmp_path, input_ids=IDS[:1], attention_mask=IDS[:1] * 0 + 1)
    feeds = Feeds(*import_onnx(model, binding=binding), data, 64)
    *_, last = steps = list(feeds)
    assert [int(x[CACHE_LENGTH]) for x in steps] == [0, 2, 4] and len(feeds) == 3
    assert last["input_ids"].tolist() == IDS[:1, 4:6].tolist()
    assert last["attention_mask"].tolist() == [[1] * 6 + [0] * 4]
    pasts = {x.name: np.zeros((1, 2, 0, 16), np.float32) for x in model.graph.input[2:]}
    prompt = {"input_ids": IDS[:1, :4], "attention_mask": np.ones((1, 4), np.int64)}
    assert_close([last[name][:, :, :4] for name in pasts], expected_of(model, prompt | pasts)[1:])


def test_state_is_carried_through_the_samples_in_order(tmp_path):
    g = Graph()
    model = g.model(g.op("Add", g.input("total", [1, 3]), g.input("x", [1, 3]), name="next"))
    imported = import_onnx(model, binding=Binding(state={"total": "next"}))
    feeds = Feeds(*imported, saved(tmp_path, x=(x := normal(9, 3))), 4)
    assert np.allclose([feed["total"][0] for feed in feeds], x.cumsum(0)[:4] - x[:4], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("settings", LOSSY, ids=str)
def test_sizes_share_calibrated_weights(settings, tmp_path):
    g, gains = Graph(), np.float32([30, *[1] * 63])
    x = g.op("Mul", g.op("Tanh", g.input("x", ["batch", "tokens", 64])), g.constant(gains))
    model = g.model(g.linear(g.op("Relu", g.linear(x, "a", 64, 256)), "b", 256, 64))
    options = {"settings": settings | {"effort": 0}}
    options["calibrate"] = saved(tmp_path, x=normal(20, 9, 64))
    one = accc.compile(model, tmp_path / "one", dims={"tokens": 8}, **options)
    both = accc.compile(model, tmp_path / "both", dims={"tokens": [2, 8]}, **options)
    assert weight_bytes(both) < 1.1 * weight_bytes(one)
    feed = {"x": normal(1, 2, 64, seed=1)}
    assert_close(accc.runtime.load(both.path).run(None, feed), expected_of(model, feed), 0.15)
    with pytest.raises(accc.Error, match="has shape 20x9x64, but the model takes Nx10x64"):
        accc.compile(model, tmp_path / "long", dims={"tokens": [2, 10]}, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "tolerance"), [(LOSSY[0], 0.15), (LOSSY[1], 0.06)], ids=str)
def test_a_decoder_is_calibrated_on_whole_sequences(settings, tolerance, tmp_path):
    model = decoder(layers=1)
    data = saved(tmp_path, input_ids=IDS, attention_mask=IDS * 0 + 1)
    settings = settings | {"effort": 0}
    program = accc.compile(model, tmp_path / "out", "npu", settings, cache=8, calibrate=data)
    session = accc.runtime.load(program.path)
    for length, token in enumerate(tokens := [3, 1, 4], 1):
        feed = {"input_ids": [[token]], "attention_mask": np.ones((1, length), np.int64)}
        (logits,) = session.run(None, feed)
    pasts = {x.name: np.zeros((1, 2, 0, 16), np.float32) for x in model.graph.input[2:]}
    expected = expected_of(model, feed | pasts | {"input_ids": np.array([tokens])})[0]
    assert_close([logits], [expected[:, -1:]], tolerance)
