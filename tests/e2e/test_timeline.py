"""Dependences in the `accel` IR, the timeline that follows from them, and its export."""

import json
import re
from collections import Counter
from itertools import pairwise

import pytest
from models import conv
from networks import Graph
from support import assert_runs_right, command, inputs_for

import accc
from accc.runtime.npu.contention import timeline_of
from accc.runtime.npu.footprints import Footprints
from accc.runtime.npu.hardware import ARRAY, UNITS, VECTOR, VECTOR_LATENCY


def two_convolutions():
    g = Graph()
    x = g.op("Relu", conv(g, g.input("x", [1, 16, 20, 20]), 16, 32, [3, 3], pads=[1] * 4))
    return g.model(g.op("Relu", conv(g, x, 32, 32, [3, 3], pads=[1] * 4)))


@pytest.fixture(scope="module")
def ir(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("ir"), {"buffer": "40KiB", "fusion": "off"}
    accc.compile(two_convolutions(), folder / "ir", settings=settings, emit="accel")
    return folder / "ir"


def edited(ir, tmp_path, pattern="", replacement=""):
    text, count = re.subn(pattern, replacement, (ir / "accel.mlir").read_text())
    assert count
    (ir / "edited.mlir").write_text(text)
    return accc.compile(ir / "edited.mlir", tmp_path / "out")


@pytest.mark.parametrize(
    "pattern",
    [r"(?<=as mac\d) after \[[^]]*]", r"(?<=as store\d) after \[[^]]*]", r" lagging \[[^]]*]"],
)
def test_a_missing_dependence_is_an_error(pattern, ir, tmp_path):
    program = edited(ir, tmp_path, pattern)
    with pytest.raises(accc.Error, match=r"a dependence is missing: \w+ and \w+ touch the same"):
        accc.runtime.load(program.path).run(None, inputs_for(program.path))


def test_a_stricter_dependence_takes_time(ir, tmp_path):
    cycles = edited(ir, tmp_path).report["cycles"]
    serial = edited(ir, tmp_path, r"(as load\d+) lagging", r"\1 after")
    assert assert_runs_right(serial, two_convolutions()).counters["cycles"] > cycles


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"after \[load", "after [lode", "no op that runs is named lode"),
        (r"as store\d+", "as load1", "two ops are named load1"),
        (r"(as store\d+) after", r"\1 lagging", "only an op that writes a double buffer"),
    ],
)
def test_a_dependence_that_means_nothing_is_refused(pattern, replacement, message, ir, tmp_path):
    with pytest.raises(accc.Error, match=message):
        edited(ir, tmp_path, pattern, replacement)


def test_the_exported_timeline_is_the_counted_one(ir, tmp_path):
    report, path = edited(ir, tmp_path).report, tmp_path / "timeline.json"
    done = command("run", tmp_path / "out", "--timeline", path, "--json")
    counters = json.loads(done.stdout)["counters"]
    events = [x for x in json.loads(path.read_text())["traceEvents"] if x["ph"] == "X"]
    spans = [(round(x["ts"] * 1000), x["args"]["cycles"], x) for x in events]
    assert max(at + length for at, length, _ in spans) == counters["cycles"] == report["cycles"]
    assert sum(x["args"]["dram_bytes"] for x in events) == counters["dram_bytes"]
    assert sum(x["seconds"] for x in report["layers"]) == pytest.approx(report["seconds"])
    assert [x["waits_for"] for x in report["layers"]] == ["array", "array"]
    # A unit does one thing at a time, and so does DRAM; but they work side by side.
    for own in (
        *(lambda x, i=i: x["tid"] == i for i in range(4)),
        lambda x: x["args"]["dram_bytes"],
    ):
        busy = sorted(span[:2] for span in spans if own(span[2]))
        assert all(at + length <= then for (at, length), (then, _) in pairwise(busy))
    assert sum(length for _, length, _ in spans) > 1.2 * counters["cycles"]

    path.write_text(path.read_text().replace("conv", "mine", 1))
    again = command("run", tmp_path / "out", "--timeline", path)
    assert again.returncode == 2 and "would be lost" in again.stderr


def test_the_next_layers_weights_load_while_this_one_computes(tmp_path):
    session = accc.runtime.load(accc.compile(two_convolutions(), tmp_path / "out").path)
    events = [x for x in session.trace_events() if x["ph"] == "X"]
    first, second = ([x for x in events if x["name"] == events[i]["name"]] for i in (0, -1))
    assert min(x["ts"] for x in second) < max(x["ts"] for x in first if "mac" in x["cat"])


def losses(model, path, **settings):
    """What stalls add to each kind of instruction, where nothing is left to choose."""
    found = Counter()
    for stalls, sign in (("on", 1), ("off", -1)):
        own = {"tiling": "off", "effort": 0, "stalls": stalls, **settings}
        session = accc.runtime.load(accc.compile(model, path / stalls, settings=own).path)
        for event in (x for x in session.trace_events() if x["ph"] == "X"):
            found[event["cat"]] += sign * event["args"]["cycles"]
    return dict(found)


def test_commands_come_from_dram_and_the_vector_unit_has_a_pipeline(tmp_path):
    g = Graph()
    lost = losses(g.model(g.op("Relu", g.input("x", [8, 64]))), tmp_path, burst=512)
    assert lost == {"load": 3 * 512 // 16, "vector": VECTOR_LATENCY, "store": 0}


def test_the_array_takes_the_read_port_from_the_vector_unit(tmp_path):
    """With 32 positions, 16 rows of weights leave the port free for half of the time."""
    g = Graph()
    x = g.input("x", [32, 256])
    model = g.model(g.op("MatMul", x, g.parameter([256, 256])), g.op("Relu", x))
    program = accc.compile(model, tmp_path / "out", settings={"tiling": "off", "bandwidth": 1000})
    runner = accc.runtime.load(program.path)._npu
    commands = Footprints(runner._descriptors, runner._stream, runner._hardware)
    alone = commands.cycles.copy()
    slower = timeline_of(commands, 0 * runner._waits).commands.cycles / alone
    array, vector = (slower[commands.unit == UNITS.index(x)].item() for x in (ARRAY, VECTOR))
    assert array == 1 and vector == pytest.approx(2, rel=0.05)


def test_stalls_are_refused_where_they_are_not_modelled(tmp_path):
    with pytest.raises(accc.Error, match="use --set stalls=auto"):
        accc.compile(two_convolutions(), tmp_path / "out", settings={"stalls": "on", "cores": 2})
