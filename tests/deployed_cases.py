"""The cases of deployed and quantised models under ACCC_DATA, and random quantised graphs.

    PYTHONPATH=examples python tests/deployed_cases.py [TARGET...]

`cuda` is compiled with NVRTC, and its last IR is interpreted. `mlir` runs through upstream's tools.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import run_with_mlir_tools as upstream
from quantised_graphs import Branches
from support import data_file

import accc
from accc.dialects.interpreter import interpret
from accc.driver.compile import Observer, compile_observed
from accc.runtime.deviation import relative_error
from accc.tools.reference import reference

KINDS = (
    *("ms_attention", "ms_multi_head_attention", "ms_group_query_attention", "ms_rotary_embedding"),
    *("ms_embed_layer_norm", "ms_skip_simplified_layer_norm", "stft", "random_normal_like"),
    *("if_on_input", "slice_at_input", "masked_assign", "fixed_input"),
    *("linalg_dynamic_batch", "linalg_ext", "linalg_scf_if", "linalg_ctlz", "linalg_apply_scale"),
    *("matmul_nbits", "matmul_bnb4", "gather_block_quantized", "qonnx_quant"),
)
TARGETS = ("npu", "systolic", "opencl", "cuda", "mlir", "fpga", "vta", "flexasr", "hlscnn")
# These round every layer that they take to about eight bits.
LOSSY = ("vta", "flexasr", "hlscnn")
SEEDS = range(20, 26)


def tensors(folder, stem):
    paths = sorted((folder / "test_data_set_0").glob(f"{stem}_*.pb"))
    return {x.name: onnx.numpy_helper.to_array(x) for x in map(onnx.load_tensor, paths)}


def case(kind):
    """Its model, its inputs and what they should give."""
    folder = data_file(f"cases/{kind}")
    if (folder / "x.npy").exists():
        inputs, expected = ([np.load(folder / f"{x}.npy")] for x in ("x", "expected"))
    else:
        inputs, expected = (list(tensors(folder, x).values()) for x in ("input", "output"))
    return min(folder.glob("model.*")), inputs, expected


def results(model, inputs, folder, target, settings=None):
    if target == "cuda" and settings is None:
        last = []
        compile_observed(Observer(after=lambda _, *x: last.append(x)), model, folder, target)
        return interpret(*last[-1], inputs)
    accc.compile(model, folder, target, settings)
    if target == "mlir" and settings is None:
        return upstream.run(folder, inputs)
    session = accc.runtime.load(folder)
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)})


def main(target, folder):
    errors, steps, refused = {}, {}, {}
    for name in (*KINDS, *SEEDS):
        try:
            if name in KINDS:
                model, inputs, expected = case(name)
                actual = results(model, inputs, folder, target)
                errors[name] = max(map(relative_error, actual, expected))
                continue
            graph = Branches(name)
            actual = results(graph.model, list(graph.feed.values()), folder, target)
            expected = reference(graph.model, graph.feed, list(graph.outputs))
            each = zip(actual, expected, graph.outputs.values(), strict=True)
            steps[name] = max(np.abs(x.astype(int) - y).max() / nodes for x, y, nodes in each)
        except accc.Error as error:
            refused[name] = str(error)
    wrong = {k: x for k, x in errors.items() if not x <= (0.25 if target in LOSSY else 1e-4)}
    wrong |= {seed: x for seed, x in steps.items() if x > 1}
    print(f"{target}: error {max(errors.values()):.1e}, {max(steps.values())} steps a node")
    for name, why in (wrong | refused).items():
        print(f"  {name}: {why}")
    return not (wrong or refused)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(int(not all([main(x, Path(scratch, x)) for x in sys.argv[1:] or TARGETS])))  # noqa: C419
