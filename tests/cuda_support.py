"""What the tests of CUDA kernels share."""

import numpy as np
from layers import Conv, pruned
from networks import Graph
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


def fully_connected(batch=7, inputs=300, outputs=45, zeros=0.9):
    g = Graph()
    weights = pruned(np.random.default_rng(0).standard_normal((outputs, inputs), np.float32), zeros)
    operands = g.input("x", [batch, inputs]), g.constant(weights), g.parameter([outputs])
    return g.model(g.op("Relu", g.op("Gemm", *operands, transB=1)))


# The interpreter takes a step for each thread, so its layers are tiny.
TINY = {
    "same": Conv(16, 8, 4, 3, pad=1),
    "strided_pointwise": Conv(16, 8, 5, 1, stride=2, batch=2),
    "grouped": Conv(32, 16, 3, 3, groups=2, pad=1),
    "stem": Conv(3, 8, 8, 7, stride=2, pad=3),
    "grey": Conv(1, 8, 8, 5),
}
