"""The tuning history, what is looked up in it, and the tuner that fills it."""

import json
import os
import sqlite3
import subprocess
import sys
import time
from dataclasses import replace

import pytest

import accc
from accc.cli.main import main
from accc.passes.cuda.tile_gpu import family
from accc.runtime.processes import Isolated, Lost, TimedOut
from accc.tuning import history
from accc.tuning.history import Store, shipped
from accc.tuning.task import Measurement, Record, Task
from accc.tuning.transfer import Knowledge
from accc.tuning.tuner import Tuner

CONFIGS = [{"tile": tile, "stages": stages} for tile in (8, 16, 32, 64) for stages in (1, 2, 3)]


def task(size):
    """Its model likes small tiles, and knows nothing of stages."""
    return Task("f", f"k{size}", {"size": size}, CONFIGS, [size + c["tile"] for c in CONFIGS])


def truth(size, config):
    return (size + config["tile"]) * (1 if config["stages"] == 2 else 2)


def record(*times, device="d", key="k100"):
    trials = [
        Measurement(c, t, 1.0, "" if t else "x") for c, t in zip(CONFIGS, times, strict=False)
    ]
    return Record(device, "f", key, {"size": 100}, trials)


def test_merging_keeps_the_best_in_any_order(tmp_path):
    a, b = Store(tmp_path / "a"), Store(tmp_path / "deep" / "b")
    records = [record(3.0, None, 5.0), record(4.0, 2.0, None), record(1.0, device="e")]
    a.add(records)
    b.add(records[::-1])
    assert a.records() == b.records()
    assert sorted(x.seconds for x in a.records()[0].measurements) == [2, 3, 5]
    assert a.add(history.read(b.path)) == 0


def test_command_exports_and_merges(tmp_path, monkeypatch, capsys):
    Store(tmp_path / "a").add([record(3.0, None, device="d\x1b[2J")])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCC_HISTORY", "a")
    assert main(["history", "--export", "a.json"]) == main(["history", "--export", "a.json"]) == 0
    assert "\x1b" not in capsys.readouterr().out
    monkeypatch.setenv("ACCC_HISTORY", "b")
    assert main(["history", "--merge", "a.json", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["merged"] == 2
    assert Store().records() == Store(tmp_path / "a").records()
    (tmp_path / "mine.json").write_text("[1]")
    assert main(["history", "--export", "mine.json"]) == 2
    assert main(["history", "--merge", "mine.json"]) == main(["history", "--merge", "none"]) == 2
    assert (tmp_path / "mine.json").read_text() == "[1]"


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 2", "upgrade accc"), ("PRAGMA application_id = 7", "another program")],
)
def test_other_databases_are_left_alone(statement, message, tmp_path):
    (store := Store(tmp_path / "h")).add([record(1.0)])
    db = sqlite3.connect(store.path)
    db.execute(statement)
    db.close()
    before = store.path.read_bytes()
    with pytest.raises(accc.Error, match=message):
        store.add([record(0.5)])
    assert store.path.read_bytes() == before


def test_two_processes_share_it_and_one_is_killed(tmp_path):
    script = """if True:
        import os, sys, pathlib
        from accc.tuning.history import Store, Record, Measurement
        def records(i):
            yield Record("d", "f", sys.argv[2], {}, [Measurement({"i": i}, 1.0, 1.0)])
            if sys.argv[2] == "dies" and i == 20:
                os._exit(9)  # within the transaction
        for i in range(30):
            Store(pathlib.Path(sys.argv[1])).add(records(i))
    """
    path = tmp_path / "h"
    writers = [subprocess.Popen([sys.executable, "-c", script, path, x]) for x in ("dies", "lives")]
    assert [writer.wait() for writer in writers] == [9, 0]
    assert [len(x.measurements) for x in Store(path).records()] == [20, 30]


def test_lookup_prefers_own_then_shipped_then_the_model():
    def choice(own, theirs):
        found = Knowledge(task(100), "d", own, theirs).choice()
        return CONFIGS.index(found.config), found.origin

    assert choice([record(9.0, 8.0)], [record(9.0, 8.0, 1.0)]) == (1, "measured")
    assert choice([], [record(9.0, 8.0, 1.0)]) == (2, "measured")
    assert choice([record(9.0, 1.0, device="other")], []) == (0, "model")
    assert choice([record(None)], [record(1.0, 2.0)]) == (1, "measured")
    assert choice([record(None)], [])[0] != 0
    assert choice([], [replace(record(9.0, 8.0, 1.0), key="another")]) == (0, "model")


def test_the_shipped_history_is_of_todays_kernels():
    assert {x.family for x in shipped()} == {family("hopper")}


def test_tuner_resumes_and_teaches_similar_layers(tmp_path):
    store, seen = Store(tmp_path / "h"), []

    def measure(batch, deadline):
        for position, (_, config) in enumerate(batch):
            seen.append(config)
            yield position, "it crashed" if config["tile"] == 64 else truth(100, config)

    tuner = Tuner("d", store, measure, batch=3)
    assert len(tuner.tune([task(100)], [1], 60, trials=5)) == 5
    assert seen[0] == CONFIGS[0]  # the untuned choice
    assert len(tuner.tune([task(100)], [1], 60)) == 7
    assert sorted(map(str, seen)) == sorted(map(str, CONFIGS))
    for size, origin in ((100, "measured"), (150, "similar layers")):
        choice = Knowledge(task(size), "d", store.records()).choice()
        assert (choice.config, choice.origin) == ({"tile": 8, "stages": 2}, origin)


def test_a_worker_survives_crashes_and_hangs():
    worker = Isolated()
    with pytest.raises(Lost, match="exit code 7"):
        worker.call(60, os._exit, 7)
    assert worker.call(60, print, "noise") is None
    with pytest.raises(TimedOut):
        worker.call(0.2, time.sleep, 60)
    with pytest.raises(Lost, match="ValueError"):
        worker.call(60, int, "x")
    worker.close()


def test_tuning_goes_on_from_an_unpromising_winner(tmp_path):
    whole = task(100)
    narrowed = replace(
        whole, configs=CONFIGS[2:], estimates=whole.estimates[2:], unpromising=CONFIGS[:2]
    )
    (store := Store(tmp_path / "h")).add([record(None, 1.0)])
    tuner = Tuner("d", store, lambda batch, _: ((i, 5.0) for i in range(len(batch))), 2)
    assert len(tuner.tune([narrowed], [1], 60, trials=4)) == 4
    choice = tuner.knowledge(narrowed).choice()
    assert (choice.config, choice.trials) == (CONFIGS[1], 6)
    assert Knowledge(narrowed, "d", [record(None)]).choice().config == CONFIGS[2]


def test_an_export_never_replaces_a_fuller_one(tmp_path, monkeypatch, capsys):
    Store(tmp_path / "full").add([record(3.0, 2.0)])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCC_HISTORY", "full")
    assert main(["history", "--export", "all.json"]) == 0
    before = (tmp_path / "all.json").read_bytes()
    monkeypatch.setenv("ACCC_HISTORY", "empty")
    assert main(["history", "--export", "all.json"]) == 2
    assert "--merge" in capsys.readouterr().err
    assert (tmp_path / "all.json").read_bytes() == before
