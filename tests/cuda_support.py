"""What the tests of CUDA kernels share."""

import numpy as np
from support import assert_close, assert_runs_right, inputs_for

import accc
from accc.dialects.interpreter import interpret
from accc.driver.compile import Observer, compile_observed
from accc.passes.cuda import families
from accc.tools.reference import reference

TOLERANCES = {"float32": 1e-5, "tf32": 2e-3, "float16": 3e-3, "bfloat16": 2e-2}


def choose(monkeypatch, seed, wanted=lambda config: True):
    """Every layer takes one of its wanted configurations at random; with seed 0, the best."""
    listed, random = families.candidates, np.random.default_rng(seed)

    def one(*arguments):
        found = listed(*arguments)
        found = [x for x in found if wanted(x.config)] or found
        return [found[random.integers(len(found)) if seed else 0]]

    monkeypatch.setattr(families, "candidates", one)
    monkeypatch.setattr("accc.passes.cuda.tile_gpu.TileGpuPass.task_of", lambda *_: None)


def lowered(model, folder, settings):
    """The layers of the report, and a function that interprets the last IR."""
    last = []
    observer = Observer(after=lambda _, module, weights: last.append((module, weights)))
    program = compile_observed(observer, model, folder, "cuda", settings)
    return program.report["layers"], lambda inputs: interpret(*last[-1], list(inputs.values()))


def assert_lowers_right(model, folder, settings):
    """The last IR means the model, and its kernels compile."""
    (layers, run), inputs = lowered(model, folder, settings), inputs_for(folder)
    expected = reference(model, inputs, [output.name for output in model.graph.output])
    assert_close(run(inputs), expected, TOLERANCES[settings.get("precision", "float32")])
    return layers


def assert_gpu_is_right(model, folder, **settings):
    program = accc.compile(model, folder / "out", "cuda", settings)
    assert_runs_right(program, model, TOLERANCES[settings.get("precision", "float32")])
    return program.report["layers"]
