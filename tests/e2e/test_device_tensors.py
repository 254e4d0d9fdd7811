"""CUDA sessions with tensors that are already on the GPU."""

from importlib import import_module

import numpy as np
import pytest
from models import SMALL
from support import inputs_for

import accc

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = accc.compile(SMALL["residual_block"](), tmp_path_factory.mktemp("out"), "cuda").path
    session, x = accc.runtime.load(folder), inputs_for(folder)["x"]
    return session, x, session.run(None, {"x": x})[0]


@pytest.fixture
def torch():
    return import_module("torch")


def test_pytorch_tensors_stay_on_the_device(loaded, torch):
    session, x, expected = loaded
    (first,) = session.run(None, {"x": torch.tensor(x).cuda()})
    session.run(None, {"x": torch.zeros(x.shape).cuda()})  # must not disturb the first result
    assert first.is_cuda
    np.testing.assert_array_equal(torch.from_dlpack(first).cpu(), expected)


def test_work_goes_on_the_callers_stream(loaded, torch):
    session, x, expected = loaded
    source, late = torch.tensor(x).cuda(), torch.zeros(x.shape).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        late.copy_(source)
        (y,) = session.run(None, {"x": late})
    stream.synchronize()
    np.testing.assert_array_equal(y.cpu(), expected)


def test_strided_input_and_several_batches(loaded, torch):
    session, x, expected = loaded
    doubled = torch.tensor(np.concatenate([x, x])).cuda().to(memory_format=torch.channels_last)
    (y,) = session.run(None, {"x": doubled.double()})
    np.testing.assert_array_equal(y.cpu(), np.concatenate([expected, expected]))


def test_a_run_can_be_captured_in_the_callers_graph(loaded, torch):
    session, x, expected = loaded
    given = torch.zeros(x.shape).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (y,) = session.run(None, {"x": given})
    given.copy_(torch.tensor(x))
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), expected)


def test_cupy_arrays(loaded):
    session, x, expected = loaded
    cupy = import_module("cupy")
    (y,) = session.run(None, {"x": cupy.asarray(x)})
    assert isinstance(y, cupy.ndarray)
    np.testing.assert_array_equal(y.get(), expected)


def test_wrong_device_tensors_are_refused(loaded, torch):
    session, x, _ = loaded
    with pytest.raises(accc.Error, match="takes float32, not int32"):
        session.run(None, {"x": torch.zeros(x.shape, dtype=torch.int32).cuda()})
    with pytest.raises(accc.Error, match="has shape 2x3"):
        session.run(None, {"x": torch.zeros(2, 3).cuda()})
