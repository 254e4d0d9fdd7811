"""`--tune` on `cuda`: the choice among the kinds of kernel, alone and in the whole program."""

import json
import re
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from layers import Conv
from support import assert_runs_right, two_layers

import accc
from accc.driver.tuning import candidates
from accc.driver.tuning.workers import CutShort, Workers
from accc.passes.cuda import measure_sparsity as sparsity
from accc.passes.looptree import configure
from accc.runtime.cuda.timing import Stopwatch
from accc.tuning.history import Store
from accc.tuning.in_place import Timing, search
from accc.tuning.task import Measurement, Record


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCC_HISTORY", str(tmp_path / "history.sqlite"))


def test_choosing_by_measurement_stays_within_the_time_to_tune(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(configure.ConfigurePass, "_tune", lambda *a: given.append(a[-1]))
    monkeypatch.setattr(configure, "time", SimpleNamespace(monotonic=lambda: sum(given)))
    model = Conv(64, 64, 14, 3, pad=1, zeros=0.9).model()
    accc.compile(model, tmp_path / "out", "cuda", tune=40)
    assert len(given) > 2, "several kinds of kernel, and then the program"
    assert sum(given) == pytest.approx(40)


def measured_as(nanoseconds, monkeypatch):
    """As if the history held these times of some kinds of kernel."""
    monkeypatch.setattr(sparsity, "_has_sparse_history", lambda: True)
    monkeypatch.setattr(
        sparsity.MeasureSparsityPass,
        "_times",
        lambda _, ctx, module, layers, kernel: (
            dict.fromkeys(layers, nanoseconds[kernel]) if kernel in nanoseconds else {}
        ),
    )


def test_measurements_count_although_a_kind_of_kernel_has_none(tmp_path, monkeypatch):
    """As in a history from before that kind was added."""
    measured_as({"dense": 100, "tiled": 9000, "blocked": 9000}, monkeypatch)
    model = Conv(64, 64, 7, 3, pad=1, zeros=0.9).model(channels_last=True)
    (layer,) = accc.compile(model, tmp_path / "out", "cuda").report["layers"]
    assert layer["sparse"] == "dense"
    assert re.search(r"measured us are dense 0.1, .*few_rows [\d.]+ \(estimated\)", layer["reason"])


@pytest.mark.parametrize(("zeros", "kind"), [(0.15, "dense"), (0.95, "blocked")])
def test_on_a_slow_gpu_no_kind_wins_for_want_of_a_measurement(zeros, kind, tmp_path, monkeypatch):
    measured_as({kind: 10_000_000}, monkeypatch)
    model = Conv(64, 64, 28, 3, pad=1, batch=32, zeros=zeros).model(channels_last=True)
    (layer,) = accc.compile(model, tmp_path / "out", "cuda").report["layers"]
    assert layer["sparse"] == kind
    assert f"{kind} 10000.0" in layer["reason"]


def test_a_measurement_counts_however_poor_its_estimate_has_become(tmp_path, monkeypatch):
    listed = []

    def tune(self, budget, layers, weights, store, seconds):
        task = layers[0].task
        listed.extend([task.configs[0], task.unpromising[-1]])
        times = [Measurement(x, t, 1.0) for x, t in zip(listed, (2e-5, 1e-5), strict=True)]
        store.add([Record(self.tunable.device, task.family, task.key, task.features, times)])

    monkeypatch.setattr(configure.ConfigurePass, "_tune", tune)
    model = Conv(64, 64, 14, 3, pad=1).model(channels_last=True)
    for seconds in (5, None):
        (layer,) = accc.compile(model, tmp_path / "out", "cuda", tune=seconds).report["layers"]
        assert (layer["config"], layer["trials"]) == (listed[1], 2)


@pytest.mark.slow
def test_a_later_build_repeats_the_measured_kinds(tmp_path, monkeypatch):
    """Every TILED configuration is made to look fast, in the layouts that it is measured in."""

    @contextmanager
    def bench(target, tunable, nests, weights):
        def measure(batch, deadline):
            for position, (_, config) in enumerate(batch):
                yield position, 1e-7 if config["kernel"] == "tiled" else 1e-3

        yield SimpleNamespace(measure=measure, batch=50, cut_short=False)

    monkeypatch.setattr("accc.driver.tuning.bench.open_bench", bench)
    model = two_layers(Conv(32, 32, 14, 3, pad=1, zeros=0.6))
    for tune in (4, None):
        layers = accc.compile(model, tmp_path / "out", "cuda", tune=tune).report["layers"]
        assert [x["sparse"] for x in layers] == ["tiled", "tiled"]
        assert all("measured us are dense 100" in x["reason"] for x in layers)


def searched(start, rivals, layer_seconds):
    """The programs that a search measures, with their times."""
    seen = {}

    def measure(batch):
        for kinds in batch:
            assert kinds not in seen
            seen[kinds] = sum(layers := layer_seconds(kinds))
            yield kinds, Timing(seen[kinds], layers)

    search([tuple(start)], rivals, measure)
    return seen


def test_a_mix_takes_each_layers_fastest_kind():
    costs = [{"d": 5, "t": 3}, {"d": 5, "t": 9, "b": 7}, {"d": 5, "t": 4, "b": 2}, {"t": 1}]
    seen = searched("dttt", costs, lambda kinds: [c[k] for c, k in zip(costs, kinds, strict=True)])
    assert min(seen, key=seen.get) == tuple("tdbt")
    assert list(seen)[4] == tuple("tdbt"), "after the start, and one program for each kind"
    assert sorted(map("".join, list(seen)[5:])) == ["ddbt", "tbbt", "tddt", "tdtt", "ttbt"]


def test_a_kind_that_is_fast_at_another_layers_cost_is_given_up():
    """As dense weights that evict the last layer's."""

    def seconds(kinds):
        first, second = {"d": 10, "t": 14}[kinds[0]], {"d": 5, "t": 6}[kinds[1]]
        return [first, second, 30 + 3 * (kinds[1] == "d")]

    seen = searched("ddt", ["dt", "dt", "t"], seconds)
    assert min(seen, key=seen.get) == tuple("dtt")


def test_a_search_goes_on_after_a_mix_fails():
    costs, seen = [{"d": 5, "t": 3}, {"d": 2, "t": 9}, {"d": 5, "t": 4}], []

    def measure(batch):
        for kinds in batch:
            seen.append("".join(kinds))
            layers = [c[k] for c, k in zip(costs, kinds, strict=True)]
            yield kinds, "it crashed" if seen[-1] == "tdt" else Timing(sum(layers), layers)

    search([tuple("ddd")], ["dt"] * 3, measure)
    assert seen[:3] == ["ddd", "ttt", "tdt"] and "tdd" in seen


def test_small_layers_are_not_changed_one_at_a_time():
    seen = searched("d" * 40, ["dt"] * 40, lambda kinds: [{"d": 1, "t": 2}[k] for k in kinds])
    assert list(seen) == [("d",) * 40, ("t",) * 40]


def test_a_change_that_fails_beside_its_neighbour_is_taken_back():
    def seconds(kinds):
        second = 9 if kinds[:2] == ("d", "t") else {"d": 5, "t": 4}[kinds[1]]
        return [{"d": 2, "t": 8}[kinds[0]], second, {"d": 5, "t": 4}[kinds[2]]]

    seen = searched("ddd", ["dt"] * 3, seconds)
    assert seen[tuple("dtt")] > seen[tuple("ddd")]
    assert min(seen, key=seen.get) == tuple("ddt")


def test_a_search_ends_when_nothing_can_be_timed():
    batches = []
    search([("d",)], ["dt"], lambda batch: batches.append(batch) or [(batch[0], "it crashed")])
    assert batches == [[("d",), ("t",)]]


def timed_in_place(monkeypatch, outcome):
    """TILED is the faster kind alone. Programs are really built, and `outcome` times them."""
    measured_as({"dense": 6000, "tiled": 4000}, monkeypatch)
    monkeypatch.setattr(configure.ConfigurePass, "_tune", lambda *_: None)

    def run(self, seconds, deadline, function, source, folder, *_):
        plan = json.loads((folder / "plan.json").read_bytes())
        products = json.loads((folder / candidates.PRODUCTS).read_bytes())
        files = [plan["kernels"][x["kernel"]]["file"] for x in plan["launches"]]
        texts = [(folder / x).read_text() for x, own in zip(files, products, strict=True) if own]
        return outcome(["dense" if "wgmma" in text else "tiled" for text in texts])

    monkeypatch.setattr(Workers, "run", run)


def kinds_of(model, folder, tune=None):
    layers = accc.compile(model, folder, "cuda", tune=tune).report["layers"]
    return [x["sparse"] for x in layers if "sparse" in x], layers[-1]["reason"]


@pytest.mark.slow
def test_the_whole_programs_time_overrules_the_kernels_alone(tmp_path, monkeypatch):
    def outcome(kinds):
        layers = [{"dense": 6e-6, "tiled": t}[k] for k, t in zip(kinds, (4e-6, 9e-6), strict=True)]
        return Timing(sum(layers), layers)

    timed_in_place(monkeypatch, outcome)
    model = two_layers(Conv(16, 16, 14, 3, pad=1, zeros=0.8))
    assert kinds_of(model, tmp_path / "out")[0] == ["tiled", "tiled"]
    kinds, reason = kinds_of(model, tmp_path / "out", tune=900)
    assert kinds == ["tiled", "dense"] and reason.endswith("timed as whole programs, has dense")
    assert kinds_of(model, tmp_path / "out") == (kinds, reason), "a later build repeats it"
    other = two_layers(Conv(16, 16, 15, 3, pad=1, zeros=0.8))
    assert kinds_of(other, tmp_path / "out")[0] == ["tiled", "tiled"]

    (record,) = Store().records()
    record.measurements[:] = [
        Measurement({"kinds": x, "contest": 1}, 1e-9, 1) for x in ("dense", "new dense")
    ]
    Store().add([record])
    assert kinds_of(model, tmp_path / "out") == (kinds, reason), "unknown kinds are passed over"


@pytest.mark.slow
def test_a_mix_that_crashes_is_reported_and_not_built(tmp_path, monkeypatch, caplog):
    timed_in_place(monkeypatch, lambda x: "it crashed" if "tiled" in x else Timing(2, [1, 1]))
    model = two_layers(Conv(16, 16, 14, 3, pad=1, zeros=0.8))
    assert kinds_of(model, tmp_path / "out", tune=900)[0] == ["dense", "dense"]
    assert "failed: it crashed" in caplog.text


@pytest.mark.slow
def test_the_last_comparison_that_has_the_present_choice_counts(tmp_path, monkeypatch, caplog):
    model, seconds = two_layers(Conv(16, 16, 14, 3, pad=1, zeros=0.8)), {}

    def outcome(kinds):
        if kinds[0] not in seconds:
            raise CutShort
        return Timing(2 * seconds[kinds[0]], [seconds[kinds[0]]] * 2)

    def tuned(**times):
        seconds.clear()
        seconds.update(times)
        return kinds_of(model, tmp_path / "out", tune=900)[0][0]

    timed_in_place(monkeypatch, outcome)
    assert tuned(dense=1) == "tiled" and "no time to compare" in caplog.text
    assert tuned(dense=2, tiled=3) == "dense"
    assert tuned(tiled=1) == "dense"
    measured_as({"dense": 60_000, "tiled": 4000, "few_rows": 60_000}, monkeypatch)  # no rivals
    assert tuned(dense=9, tiled=8) == "tiled"


def test_a_program_is_checked_and_its_launches_count_for_the_next_layer(tmp_path, monkeypatch):
    scores, classes = np.linspace(0, 1, 200, dtype=np.float32), np.arange(200)
    session = SimpleNamespace(
        get_inputs=list,
        get_outputs=lambda: [SimpleNamespace(dtype=x) for x in ("float32", "int64")],
        run=lambda *_: [scores, classes],
        _added_seconds=lambda: [1, 2, 4, 8, 16, 32],
        _program_seconds=lambda: 60,
    )
    monkeypatch.setattr(candidates, "load", lambda _: session)
    (tmp_path / candidates.PRODUCTS).write_text(json.dumps([0, 1, 1, 0, 1, 0]))

    def outcome(is_reference=False):
        return candidates.check_and_time_program(tmp_path, tmp_path, 1e-2, is_reference)

    assert outcome(is_reference=True) == Timing(60, [3, 4, 56])
    scores[0], classes[0] = 0.005, 150
    assert outcome() == Timing(60, [3, 4, 56])
    classes[1:4] = 150
    assert "differ" in outcome()
    scores[0], classes[:] = 0.02, np.arange(200)
    assert "differ" in outcome()


@pytest.mark.parametrize("count", [1, 2, 5, 6, 7, 13])
def test_windows_give_what_each_launch_adds(count, monkeypatch):
    def windows(self, launches, cuts):  # an event takes 100
        return {(a, b): 100 + sum(launches[a:b]) for a, b in pairwise(cuts)}

    monkeypatch.setattr(Stopwatch, "_windows", windows)
    launches = [2**i for i in range(count)]
    assert Stopwatch(None, None, None).added_seconds(launches) == [101, *launches[1:]]


def test_without_time_for_the_whole_program_the_kernels_decide(tmp_path, monkeypatch, caplog):
    timed_in_place(monkeypatch, lambda _: pytest.fail("nothing can be built so soon"))
    model = two_layers(Conv(16, 16, 14, 3, pad=1, zeros=0.8))
    assert kinds_of(model, tmp_path / "out", tune=0.01)[0] == ["tiled", "tiled"]
    assert "no time to compare whole programs" in caplog.text


@pytest.mark.gpu
def test_a_pruned_network_is_tuned_as_a_whole(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(configure.ConfigurePass, "_tune", lambda *_: None)
    model = two_layers(Conv(32, 32, 14, 3, pad=1, zeros=0.8))
    program = accc.compile(model, tmp_path / "out", "cuda", tune=900)
    assert_runs_right(program, model, 1e-5)
    (record,) = Store().records()
    assert len(record.measurements) >= 2 and "failed" not in caplog.text
    fastest = min(record.measurements, key=lambda x: x.seconds).config["kinds"].split()
    assert [x["sparse"] for x in program.report["layers"] if "sparse" in x] == fastest
