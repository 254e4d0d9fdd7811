"""No command loses a user's edits, sends a user's files away, or trusts a stale result."""

import csv
import shutil

import numpy as np
import onnx
import pytest
from cluster import dask_cluster, task
from networks import Graph
from support import ROOT, command

import accc
from accc.driver.workers import open_workers


def product():
    g = Graph()
    return g.model(g.linear(g.input("x", [4, 32]), "fc", 32, 16))


@pytest.mark.parametrize(
    ("target", "settings", "name"),
    [
        ("fpga", {"design": "2x2x2"}, "build.sh"),
        ("fpga", {"design": "2x2x2"}, "host.c"),
        ("cuda", {}, "host/example.c"),
        ("cuda", {}, "host/build.sh"),
        ("vta", {}, "traces/*"),
    ],
)
def test_a_recompile_never_discards_an_edit(target, settings, name, tmp_path):
    folder = accc.compile(product(), tmp_path / "out", target, settings).path
    path = min(folder.glob(name))
    path.write_text(edited := path.read_text() + "\n\n")
    with pytest.raises(accc.Error, match=path.name):
        accc.compile(product(), folder, target, settings)
    accc.compile(product(), folder, "npu")
    assert path.read_text() == edited


@pytest.mark.slow
def test_a_cluster_gets_only_what_the_manifest_lists(tmp_path):
    folder = accc.compile(product(), tmp_path / "out").path
    own = sorted(path.name for path in folder.iterdir())
    (tmp_path / "secret").write_text("mine")
    (folder / "notes.txt").write_text("mine")
    (folder / "link").symlink_to(tmp_path / "secret")
    with dask_cluster(tmp_path, 1) as (address, _), open_workers(address) as workers:
        ((_, listing),) = workers.map(task, ["list"], {"folder": folder})
    assert listing["folder"][1] == own


@pytest.mark.slow
def test_a_sweep_notices_new_code_outside_the_targets_folder(tmp_path):
    example, code = ROOT / "examples/custom_target", tmp_path / "rowdot.py"
    shutil.copy(example / "rowdot.py", code)
    (target := tmp_path / "targets/t.toml").parent.mkdir()
    target.write_text((example / "rowdot.toml").read_text().replace("rowdot.py", "../rowdot.py"))
    onnx.save(product(), tmp_path / "m.onnx")

    def statuses():
        grid = "--set", "input_buffer=8KiB,16KiB"
        command("sweep", "m.onnx", "--target", target, *grid, "-o", "out", cwd=tmp_path)
        rows = csv.DictReader((tmp_path / "out/sweep.csv").read_text().splitlines())
        return {row["offloaded_macs"] for row in rows}

    assert statuses() == {"2048"}
    code.write_text(code.read_text() + "\nLinear.refusal = lambda self, layer: 'no longer'\n")
    assert statuses() == {"0"}


def test_a_run_replaces_only_its_own_outputs(tmp_path):
    accc.compile(product(), tmp_path / "out")
    for _ in range(2):
        assert command("run", "out", "-o", "y.npz", cwd=tmp_path).returncode == 0
    np.savez(tmp_path / "y.npz", **np.load(tmp_path / "y.npz"), mine=np.ones(2))
    assert command("run", "out", "-o", "y.npz", cwd=tmp_path).returncode == 2
    assert "mine" in np.load(tmp_path / "y.npz")
