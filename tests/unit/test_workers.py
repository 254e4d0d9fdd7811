"""Local and remote workers keep the same promises."""

import os
import socket
import sys
import time

import psutil
import pytest
from cluster import dask_cluster, task, wait_until
from support import ROOT

from accc.driver.workers import open_workers
from accc.driver.workers.cluster import check_versions
from accc.runtime.errors import Error, UnavailableError
from accc.runtime.processes import Isolated, Lost, TimedOut


def test_a_local_worker_that_dies_costs_only_its_task():
    with open_workers() as workers:
        results = dict(workers.map(task, [1, "die", 3, 4], {}, lost=str))
    assert "died" in results.pop(1)
    assert results == {0: 2, 2: 6, 3: 8}


def test_a_local_error_reaches_the_caller_and_ends_the_workers():
    before = set(psutil.Process().children())
    with open_workers() as workers, pytest.raises(Error, match="as ordered"):
        list(workers.map(task, [1, "raise", 3], {}))
    assert set(psutil.Process().children()) <= before


def test_no_tasks():
    with open_workers() as workers:
        assert not list(workers.map(task, [], {}))


@pytest.mark.slow
def test_files_results_and_errors_cross_a_cluster(tmp_path):
    model = ROOT / "tests/onnx_cases/external_data/model.onnx"
    with dask_cluster(tmp_path, 1) as (address, _), open_workers(address) as workers:
        assert workers.count == 1
        results = dict(workers.map(task, [1, "list"], {"model": model}))
        with pytest.raises(Error, match="as ordered"):
            list(workers.map(task, ["raise"], {}))
    path, names = results[1]["model"]
    assert path.startswith(str(tmp_path / "worker0"))
    assert (results[0], names) == (2, ["model.onnx", "model.onnx.data"])


def test_a_cluster_that_is_not_there(monkeypatch):
    monkeypatch.setattr("accc.driver.workers.cluster._CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # bound, and never listening
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(UnavailableError, match="no Dask scheduler"), open_workers(address):
            pass
    for address in ("", "nonsense://x"):
        with pytest.raises(Error, match="such as tcp"), open_workers(address):
            pass


@pytest.mark.parametrize("package", ["dask", "distributed", "python"])
def test_a_version_mismatch_is_named(package):
    ours = {"packages": {"dask": "2026.1.0", "distributed": "2026.1.0", "python": "3.11.4.final"}}
    patched = {"packages": ours["packages"] | {"python": "3.11.9.final"}}
    check_versions({"client": ours, "scheduler": patched, "workers": {"a": ours}})
    other = {"packages": ours["packages"] | {package: "3.12.0"}}
    with pytest.raises(UnavailableError, match="Dask version mismatch: the worker a has"):
        check_versions({"client": ours, "scheduler": ours, "workers": {"a": other}})


def test_a_child_that_exits_gives_its_own_code():
    with pytest.raises(Lost, match="exit code 3"):
        Isolated().call(60, sys.exit, 3)


def test_a_timeout_ends_what_the_child_has_started():
    child = Isolated()
    started = psutil.Process(child.call(60, os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "600"))
    with pytest.raises(TimedOut):
        child.call(0.1, time.sleep, 600)
    wait_until(lambda: not started.is_running() or started.status() == psutil.STATUS_ZOMBIE, 30)
