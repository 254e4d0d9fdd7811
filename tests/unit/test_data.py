import tracemalloc

import numpy as np
import pytest

import accc
from accc.runtime.artifact import TensorSpec
from accc.runtime.data import drawn, first, read_data, value_digest

X = TensorSpec("x", (2, 3), "float32")


def written(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return tmp_path / "data.npz"


def test_samples_fill_batches_and_other_arrays_are_ignored(tmp_path):
    x = np.arange(15).reshape(5, 3)
    path = written(tmp_path, x=x, labels=np.arange(5), other=np.array([{}], object))
    data = read_data(path, [X], first(3))
    assert (len(data), data.labels.tolist(), data.inputs["x"].dtype) == (3, [0, 1, 2], np.float32)
    assert [feed["x"][:, 0].tolist() for feed in data.feeds([X])] == [[0, 3], [6, 6]]
    assert [len(batch) for batch in read_data(path, ["x"]).batches(2)] == [2, 2, 1]


def test_a_sample_may_be_a_whole_input(tmp_path):
    data = read_data(written(tmp_path, x=np.ones((4, 2, 3))), [X])
    assert [feed["x"].shape for feed in data.feeds([X])] == [(2, 3)] * 4
    assert data.labels is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": np.ones((2, 3))}, "no array for the input 'x'; it holds 'y'"),
        ({"x": np.ones((2, 4))}, "has shape 2x4, but the model takes Nx3"),
        ({"x": np.ones((0, 3))}, "has no samples"),
        ({"x": np.full((2, 3), "a")}, "not numbers"),
        ({"x": np.full((2, 3), 0.5)}, "takes uint8, which cannot hold"),
        ({"x": np.ones((2, 3)), "labels": np.ones(3)}, "'x' has 2, 'labels' has 3"),
        ({"x": np.array([{}], object)}, "not numbers"),
    ],
)
def test_bad_data_is_refused(tmp_path, arrays, message):
    with pytest.raises(accc.Error, match=message):
        read_data(written(tmp_path, **arrays), [TensorSpec("x", (1, 3), "uint8")])


def test_other_files_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2, 3)))
    with pytest.raises(accc.Error, match="not an NPZ file"):
        read_data(tmp_path / "x.npy", [X])
    with pytest.raises(accc.Error, match="cannot read"):
        read_data(tmp_path / "none.npz", [X])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_only_the_chosen_samples_are_held(save, order, tmp_path):
    x = np.zeros((1000, 30_000), np.float32, order)
    x[:, 7] = np.arange(1000)
    save(path := tmp_path / "large.npz", x=x)
    tracemalloc.start()
    found = [read_data(path, ["x"], choice).inputs["x"] for choice in (first(8), drawn(8))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * x.nbytes
    np.testing.assert_array_equal(found, [x[:8], x[drawn(8)(1000)]])


def test_samples_may_repeat_a_constant_input(tmp_path):
    defaults = {"shape": value_digest(np.array([3, -1])), "mask": value_digest(np.ones(9, int))}
    arrays = {"x": np.ones((2, 3)), "shape": [[3, -1]] * 2, "mask": np.ones((2, 4), int)}
    assert len(read_data(written(tmp_path, **arrays), ["x"], None, defaults)) == 2
    for name, other in (("shape", [[3, -1], [4, -1]]), ("mask", [[1, 1], [1, 0]])):
        with pytest.raises(accc.Error, match=f"gives '{name}' another value"):
            read_data(written(tmp_path, **arrays | {name: other}), ["x"], None, defaults)
