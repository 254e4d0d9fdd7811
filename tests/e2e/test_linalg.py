"""Upstream linalg as input. Its oracles are onnxruntime, and upstream MLIR itself."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import run_with_mlir_tools as upstream
from linalg.produce import cnn, extensions
from support import ROOT, assert_close, expected_of, inputs_for, normal

import accc
from accc.dialects import program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.interpreter import interpret
from accc.dialects.nn.evaluation import Evaluator
from accc.frontend.linalg import import_linalg
from accc.runtime.artifact import TensorSpec
from accc.tools.reference import reference

FOLDER = ROOT / "tests/linalg"
TO_LOOPS = (
    "--one-shot-bufferize=bufferize-function-boundaries"
    " function-boundary-type-conversion=identity-layout-map",
    "--buffer-results-to-out-params=modify-public-functions",
    "--convert-linalg-to-loops",
)


def opt(text, *options):
    words = [upstream.tool("mlir-opt"), *options]
    return subprocess.run(words, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("producer", ["torch_mlir", "dynamic", "iree", "iree_optimised"])
def test_a_producers_cnn_runs_on_the_npu(producer, tmp_path):
    shapes = {"input0": (2, 3, 12, 12)} if producer == "dynamic" else None
    path, model = FOLDER / f"cnn_{producer}.mlir", cnn("batch")
    compiled = accc.compile(path, tmp_path / "out", settings={"buffer": "4KiB"}, shapes=shapes)
    session, inputs = accc.runtime.load(compiled.path), inputs_for(compiled.path)
    expected = reference(model, {"image": inputs["input0"]}, [model.graph.output[0].name])
    assert_close(session.run(None, inputs), expected, 1e-5)
    assert session.counters["dram_bytes"] == compiled.report["dram_bytes"]
    layers = compiled.report["layers"]
    assert {layer["device"] for layer in layers} == {"accelerator"}
    assert not {"pad", "transpose"} & {layer["op"] for layer in layers}
    assert compiled.report["macs"] == len(inputs["input0"]) * (15552 + 1296 + 576 + 432 + 30)


def test_irees_own_ops_with_a_dynamic_batch():
    """The rounding leaves ties, which each op must break as ONNX's does."""
    text, model = (FOLDER / "extensions.mlir").read_text(), extensions()
    inputs = {"x": normal(5, 9), "table": normal(4, 2), "new": normal(2, 2, seed=1)}
    module, weights = import_linalg(text, "extensions", {"input0": (5, 9)})
    actual = Evaluator(module, weights).outputs(list(inputs.values()))
    assert_close(actual, expected_of(model, inputs), 1e-6)


def structured(name, *shapes, attributes="", inputs="f32", result="f32"):
    """A function of one named op. The last shape is its result's, which starts as an input."""
    *ins, out = (
        f"tensor<{shape}{'x' * bool(shape)}{result if i == len(shapes) - 1 else inputs}>"
        for i, shape in enumerate(shapes)
    )
    names = ", ".join(f"%x{i}" for i in range(len(ins)))
    parameters = "".join(f"%x{i}: {type}, " for i, type in enumerate(ins))
    op = f"linalg.{name} {attributes} ins({names} : {', '.join(ins)}) outs(%y : {out}) -> {out}"
    return f"func.func @model({parameters}%y: {out}) -> {out} {{ %0 = {op}\n return %0 : {out} }}"


WINDOW = "{strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<[1, 2]> : tensor<2xi64>}"
NAMED = {
    name: structured(name, *shapes.split(" "), attributes=WINDOW if windowed else "")
    for windowed, table in enumerate(
        (
            {
                "dot": "5 5 ",
                "matvec": "3x5 5 3",
                "vecmat": "5 5x3 3",
                "batch_matmul": "2x3x5 2x5x4 2x3x4",
                "batch_reduce_matmul": "2x3x5 2x5x4 3x4",
                "mmt4d": "2x3x4x2 3x3x5x2 2x3x4x5",
                "conv_2d": "5x6 2x3 4x4",
                "conv_1d_nwc_wcf": "2x7x3 3x3x4 2x5x4",
                "conv_3d_ndhwc_dhwcf": "1x3x4x5x2 2x2x3x2x3 1x2x3x3x3",
                "pooling_ncw_sum": "2x3x7 3 2x3x5",
                "div": "3x4 3x4 3x4",
                "square": "3x4 3x4",
                "round": "3x4 3x4",
            },
            {
                "conv_2d_nhwc_hwcf": "2x9x8x3 3x2x3x4 2x3x6x4",
                "conv_2d_nhwc_fhwc": "1x7x8x3 4x3x2x3 1x3x6x4",
                "conv_2d_ngchw_fgchw": "1x2x3x7x8 4x2x3x3x2 1x2x4x3x6",
                "conv_2d_nhwgc_gfhwc": "1x7x8x2x3 2x4x3x2x3 1x3x6x2x4",
                "depthwise_conv_2d_nhwc_hwc": "2x7x8x3 3x2x3 2x3x6x3",
                "depthwise_conv_2d_nhwc_hwcm": "1x7x8x3 3x2x3x2 1x3x6x3x2",
                "pooling_nhwc_max": "2x7x8x3 3x2 2x3x6x3",
                "pooling_nhwc_min": "1x9x9x3 3x2 1x3x6x3",
            },
        )
    )
    for name, shapes in table.items()
}
NAMED["int8"] = structured("matmul", "3x5", "5x4", "3x4", inputs="i8", result="i32")
NAMED["unsigned"] = structured(
    "matmul", "3x5", "5x4", "3x4", inputs="i8", attributes="{cast = #linalg.type_fn<cast_unsigned>}"
)
CASES = NAMED | {
    match[1]: match[2]
    for match in re.finditer(
        r"// CASE (\w+)\n(.*?)(?=// CASE|\Z)", (FOLDER / "cases.mlir").read_text(), re.S
    )
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_meaning_is_upstreams(name):
    text, random = CASES[name], np.random.default_rng(0)
    block = program.main_block(import_linalg(text, name)[0])
    inputs = [
        (random.normal(size=shape_of(x)) * (1 if "float" in format_of(x) else 30)).astype(
            format_of(x)
        )
        for x in block.args
    ]
    specs = [TensorSpec("", shape_of(x), format_of(x)) for x in program.returned(block)]
    loops = re.sub(r"^(module \{|\})$", "", opt(text, *TO_LOOPS), flags=re.MULTILINE)
    runner = Path(upstream.tool("mlir-runner")).resolve()
    library = next(runner.parent.parent.glob("lib/libmlir_c_runner_utils.*"))
    expected = upstream.execute(loops, inputs, specs, f"--shared-libs={library}")
    for form in (text, opt(text, "--mlir-print-op-generic", "--mlir-print-debuginfo")):
        module, weights = import_linalg(form, name)
        module.verify()
        assert_close(interpret(module, weights, inputs), expected, 1e-5)


@pytest.mark.slow
def test_what_upstream_lowers_tosa_to(monkeypatch):
    passes = "tosa-to-linalg-named,tosa-to-linalg,tosa-to-arith,tosa-to-tensor,canonicalize"
    text = opt((FOLDER / "tosa.mlir").read_text(), f"--pass-pipeline=any(func.func({passes}))")
    monkeypatch.setitem(CASES, "tosa", text)
    test_the_meaning_is_upstreams("tosa")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["SINGLE_ROUND", "DOUBLE_ROUND"])
def test_rescaling_is_upstreams(mode, monkeypatch):
    text = f"""func.func @model(%x: tensor<999xi32>) -> tensor<999xi32> {{
      %y = linalg.map ins(%x : tensor<999xi32>) outs(%x : tensor<999xi32>) (%v: i32, %o: i32) {{
        %m = arith.constant 1288490189 : i32
        %s = arith.constant 32 : i8
        %t = tosa.apply_scale %v, %m, %s {{rounding_mode = {mode}}} : (i32, i32, i8) -> i32
        linalg.yield %t : i32
      }}
      return %y : tensor<999xi32>
    }}"""
    x = np.arange(-499, 500, dtype=np.int32)
    lowered = opt(text, "--tosa-to-arith=include-apply-rescale")
    ours, theirs = (Evaluator(*import_linalg(y, mode)).outputs([x]) for y in (text, lowered))
    assert "apply_scale" not in lowered
    assert_close(ours, theirs, 0)


def test_globals_aliases_and_names(tmp_path):
    (path := tmp_path / "model.mlir").write_text("""
    !t = tensor<2xf32>
    module attributes {torch.debug_module_name = "nn.linear"} {
      ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
      util.global private @w {noinline} = dense<[1.5, -2.0]> : !t
      func.func @forward(%x: !t {iree.abi.name = "x"}) -> (!t {iree.abi.name = "y"}) {
        %w = util.global.load immutable @w : !t
        %y = arith.mulf %x, %w : !t
        return %y : !t
      }
    }""")
    session = accc.runtime.load(accc.compile(path, tmp_path / "out").path)
    assert session.run(["y"], {"x": [2, 3]})[0].tolist() == [3, -6]


def test_channels_last_is_transposed_once_each_way_and_names_survive(tmp_path):
    (path := tmp_path / "model.mlir").write_text(CASES["channels_last"])
    layers = accc.compile(path, tmp_path / "out").report["layers"]
    assert [layer["op"] for layer in layers] == ["transpose", "conv", "pool", "transpose"]
    assert layers[1]["name"] == "première"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("linalg.matvec", "tosa.matmul", r"unsupported ops: tosa.matmul \(line 1\)"),
        ("tensor<5xf32>", "tensor<6xf32>", r"line 1 \(linalg.matvec\): sizes 5 and 6 clash"),
        ("3x5xf32", "3x?xf32", r"--shape input0=3x\?"),
        ("f32", "f8E5M2", "the type tensor<3x5xf8E5M2> is not supported"),
        ("ins(%x0", "ins(%z", "malformed"),
        ("outs(", "outs((", "is not valid IR: line 2"),
        ("func.func", "func.func private", "has 0 public functions"),
        ("func.func", "ML\xefR", "bytecode"),
    ],
)
def test_refusals(old, new, message, tmp_path):
    (path := tmp_path / "model.mlir").write_bytes(
        NAMED["matvec"].replace(old, new).encode("latin1")
    )
    with pytest.raises(accc.Error, match=message):
        accc.compile(path, tmp_path / "out")


def test_damaged_text_is_refused_or_read_but_never_crashes():
    words = re.findall(r"[\w.%#]+|\s+|.", CASES["channels_last"])
    refused = 0
    for i in range(0, len(words), 7):
        try:
            import_linalg("".join(words[:i] + words[i + 1 :]), "damaged")
        except accc.Error:
            refused += 1
    assert refused > 20
