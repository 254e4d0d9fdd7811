"""`--target mlir`, verified and executed by upstream's tools. `.ci/mlir-bindings` tries its JIT."""

import importlib.util
import re
import subprocess

import numpy as np
import pytest
import run_with_mlir_tools as upstream
from models import SMALL
from networks import Graph
from support import ROOT, assert_close, command, data_file, inputs_for

import accc
from accc.backends.mlir import scalars
from accc.backends.mlir.emit import emit
from accc.backends.mlir.writer import Writer
from accc.dialects import program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.interpreter import interpret
from accc.dialects.text import from_text, new_context
from accc.dialects.weights import Weights
from accc.runtime.artifact import TensorSpec, read_manifest
from accc.runtime.formats import FLOAT8, FORMATS, numpy_type
from accc.runtime.mlir.lowering import memref_type
from accc.runtime.scalar import FUNCTIONS, Body, Step
from accc.targets import load_target
from accc.tools.reference import reference


def assert_upstream_agrees(folder, model):
    inputs, names = inputs_for(folder), [x["name"] for x in read_manifest(folder)["outputs"]]
    assert_close(upstream.run(folder, list(inputs.values())), reference(model, inputs, names))


@pytest.mark.slow
def test_resnet20(tmp_path):
    model = data_file("vision/resnet20_cifar10.onnx")
    folder = accc.compile(model, tmp_path / "out", "mlir", {"buffer": "32KiB"}).path
    words = [upstream.tool("mlir-opt"), "--mlir-print-op-generic", folder / "model.mlir"]
    generic = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    dialects = set(re.findall(r'"(\w+)\.\w+"\(', generic))
    assert dialects <= {"builtin", "func", "scf", "affine", "memref", "arith", "math"}
    assert_upstream_agrees(folder, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_small_models_in_small_tiles(name, tmp_path):
    accc.compile(model := SMALL[name](), tmp_path / "out", "mlir", {"buffer": "700"})
    assert_upstream_agrees(tmp_path / "out", model)


def test_an_edited_schedule_changes_the_text_but_not_the_answer(tmp_path):
    model = SMALL["deep_reduction"]()
    accc.compile(model, tmp_path / "ir", "mlir", {"buffer": "2KiB"}, emit="looptree")
    path = tmp_path / "ir/looptree.mlir"
    # Around the accumulator, a loop of the reduction makes partial sums wait.
    lines = path.read_text().splitlines()
    first = next(i for i, line in enumerate(lines) if "looptree.buffer" in line or ".for" in line)
    last = next(i for i, line in enumerate(lines) if line.startswith("    }"))
    edited = [*lines[:first], "looptree.for c step 70 {", *lines[first:last], "}", *lines[last:]]
    path.write_text("\n".join(edited))
    accc.compile(path, tmp_path / "out")
    assert "%partials" in (tmp_path / "out/model.mlir").read_text()
    assert_upstream_agrees(tmp_path / "out", model)


@pytest.mark.parametrize("name", ["halo", "sparse_row"])
def test_nests_written_by_hand(name):
    module = from_text(new_context(), (ROOT / f"tests/lit/examples/{name}.mlir").read_text())
    function, weights = program.main_function(module), Weights(seeded=True)
    results = program.returned(function.body.block)
    for key, values in ((program.INPUTS, function.args), (program.OUTPUTS, results)):
        function.attributes[key] = program.to_attribute(["x"] * len(values))
    random = np.random.default_rng(0)
    inputs = [
        np.sort(random.uniform(0, 4, shape_of(x))).astype(format_of(x)) for x in function.args
    ]
    text = emit(module, load_target("mlir"), weights).files["model.mlir"]
    specs = [TensorSpec("", shape_of(x), format_of(x)) for x in results]
    assert_close(upstream.execute(text, inputs, specs), interpret(module, weights, inputs))


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16", "int8", "uint16", "bool"])
def test_every_scalar_function(format):
    steps = [Step("cast", to, (0,)) for to in FORMATS if to != FLOAT8] + [
        Step(name, "bool" if f.predicate else format, tuple(range(f.arity)))
        for name, f in FUNCTIONS.items()
        if format in f.formats and name not in ("cast", "select")
    ]
    pair = [0, 1, 2.5, 0.3, 100, -0.7, -128, 9], [0, 3, 2.5, 7, 0, 2, -1, 40]
    inputs = [
        np.array(x).astype(format if format != "uint16" else int).astype(format) for x in pair
    ]
    if "float" in format:  # beyond the range of an unsigned integer, the result is undefined
        steps = [step for step in steps if not step.format.startswith("uint")]
    w, types = Writer(), [memref_type([8], x) for x in (format, format, *(s.format for s in steps))]
    with w.region(f"scf.for %i = {w.index(0)} to {w.index(8)} step {w.index(1)}"):
        values = [w.define(f"memref.load %m{i}[%i] : {types[i]}") for i in range(2)]
        for i, step in enumerate(steps, 2):
            result = scalars.inline(w, Body((format, format), (step,)), values)
            w.line(f"memref.store {result}, %m{i}[%i] : {types[i]}")
    head = f"func.func @model({', '.join(f'%m{i}: {x}' for i, x in enumerate(types))}) {{"
    specs = [TensorSpec("", (8,), step.format) for step in steps]
    results = upstream.execute("\n".join([head, *w.lines, "return }"]), inputs, specs)
    for step, result in zip(steps, results, strict=True):
        expected = Body((format, format), (step,))(*inputs)
        assert result.dtype == numpy_type(step.format)
        tolerance = 1e-2 if "float16" in format else 1e-5
        np.testing.assert_allclose(
            result.astype(float), expected.astype(float), tolerance, err_msg=str(step)
        )


def test_float8_is_never_taken_for_an_integer():
    with pytest.raises(accc.Error, match="nn-widen-float8"):
        scalars.cast(Writer(), "%x", "int8", FLOAT8)


def test_names_stay_text_and_missing_bindings_are_exit_code_3(tmp_path):
    g = Graph()
    model = g.model(g.op("Relu", g.input('x")\n', [3]), name='é"\\\n{-# #-}'))
    accc.compile(model, tmp_path / "out", "mlir")
    assert_upstream_agrees(tmp_path / "out", model)
    result = command("run", tmp_path / "out")
    assert result.returncode == (0 if importlib.util.find_spec("mlir") else 3)
    assert not result.returncode or "mlir-python-bindings" in result.stderr
