"""What users see when the GPU's memory is exhausted.

No test fills the GPU, which others may be using. They ask for more than it has, or mock it.
"""

import gc
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from cuda.bindings import driver
from layers import Conv
from networks import Graph
from support import two_layers

import accc
from accc.cli.main import main
from accc.runtime.cuda import launcher
from accc.runtime.errors import UnavailableError

WIDTH = 1 << 24  # a row of 64 MiB


def broadcasts(rows, count):
    """A few numbers become `count` outputs of a row each."""
    g = Graph()
    x = g.op("Expand", g.input("x", [rows, 1]), g.constant(np.array([rows, WIDTH])))
    return g.model(*(g.op("Add", x, g.constant(np.float32(i + 1))) for i in range(count)))


def rows_beyond_the_gpu():
    return import_module("cupy").cuda.Device().mem_info[1] // (4 * WIDTH) + 1


@pytest.mark.gpu
def test_a_program_that_outgrows_the_gpu_is_refused(tmp_path, capsys):
    count, folder = rows_beyond_the_gpu() // 100 + 1, tmp_path / "out"
    accc.compile(broadcasts(100, count), folder, "cuda")
    with pytest.raises(UnavailableError, match=r"out of memory: the program needs [\d,]+ bytes"):
        accc.runtime.load(folder)
    assert main(["run", str(folder)]) == 3
    assert "the GPU is out of memory" in capsys.readouterr().err

    subprocess.run(["sh", folder / "host/build.sh", tmp_path / "build"], check=True)
    command = [tmp_path / "build/example", folder, *map(str, range(count + 1))]
    failure = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert failure.returncode == 1 and "out of memory" in failure.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_session_outlives_results_that_do_not_fit(library, tmp_path):
    session = accc.runtime.load(accc.compile(broadcasts(1, 1), tmp_path / "out", "cuda").path)
    arrays = import_module(library)
    where = {"device": "cuda"} if library == "torch" else {}
    x = arrays.ones((rows_beyond_the_gpu(), 1), dtype=arrays.float32, **where)
    expected = arrays.OutOfMemoryError if library == "torch" else UnavailableError
    with pytest.raises(expected, match="out of memory"):
        session.run(None, {"x": x})
    (y,) = session.run(None, {"x": x[:2]})
    assert y.shape == (2, WIDTH) and bool((y == 2).all())


class RuntimeFailure(RuntimeError):
    def __init__(self, status):
        self.status = status


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = two_layers(Conv(8, 8, 6, 3, pad=1))
    return accc.compile(model, tmp_path_factory.mktemp("out"), "cuda").path


@pytest.fixture
def gpu(monkeypatch):
    """A CuPy and a driver on which everything succeeds."""
    cupy, calls = mock.MagicMock(), mock.MagicMock()
    cupy.cuda.Device.return_value = mock.MagicMock(id=0, compute_capability="90")
    cupy.cuda.runtime.getDevice.return_value = 0
    cupy.cuda.alloc_pinned_memory = type("Pinned", (bytearray,), {"ptr": 0})
    cupy.cuda.runtime.CUDARuntimeError = cupy.cuda.driver.CUDADriverError = RuntimeFailure
    cupy.cuda.memory.OutOfMemoryError = type("OutOfMemoryError", (MemoryError,), {})
    for name in ("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"):
        getattr(calls, name).return_value = driver.CUresult.CUDA_SUCCESS, 1
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(launcher, "_driver", lambda: calls)
    return SimpleNamespace(cuda=cupy.cuda, driver=calls)


@pytest.mark.parametrize(
    ("call", "status", "message", "loaded"),
    [
        ("cuModuleLoadData", "OUT_OF_MEMORY", "the GPU is out of memory", 1),
        ("cuModuleGetFunction", "OUT_OF_MEMORY", "the GPU is out of memory", 2),
        ("cuFuncSetAttribute", "OUT_OF_MEMORY", "the GPU is out of memory", 2),
        ("cuFuncSetAttribute", "INVALID_VALUE", "bytes of shared memory", 2),
        ("cuModuleLoadData", "INVALID_IMAGE", "refused cuModuleLoadData", 1),
    ],
)
def test_a_kernel_that_cannot_be_loaded_leaves_none_behind(
    call, status, message, loaded, gpu, folder
):
    failing = getattr(gpu.driver, call)
    refusal = getattr(driver.CUresult, f"CUDA_ERROR_{status}"), None
    failing.side_effect = [failing.return_value, refusal]
    with pytest.raises(UnavailableError, match=message):
        accc.runtime.load(folder)
    gc.collect()
    assert gpu.driver.cuModuleUnload.call_count == loaded


def test_a_gpu_without_room_for_a_context_is_out_of_memory(gpu, folder):
    device, full = gpu.cuda.Device(), RuntimeFailure(2)
    device.use.side_effect = gpu.cuda.runtime.setDevice.side_effect = full
    type(device).compute_capability = mock.PropertyMock(side_effect=full)
    with pytest.raises(UnavailableError, match="the GPU is out of memory"):
        accc.runtime.load(folder)


def test_a_full_gpu_to_go_back_to_is_out_of_memory(gpu, folder):
    gpu.cuda.runtime.getDevice.return_value = 1
    gpu.cuda.runtime.setDevice.side_effect = RuntimeFailure(2)
    with pytest.raises(UnavailableError, match="the GPU is out of memory"):
        accc.runtime.load(folder)
    gpu.cuda.runtime.setDevice.assert_called_once_with(1)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeFailure(700)])
def test_other_failures_are_not_blamed_on_the_gpus_memory(error, gpu, folder):
    gpu.cuda.Memory.side_effect = error
    with pytest.raises(type(error)):
        accc.runtime.load(folder)
