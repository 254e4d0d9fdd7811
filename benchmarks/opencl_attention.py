"""Times fused attention on an OpenCL device, beside the same model as separate kernels.

python benchmarks/opencl_attention.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import accc
from accc.runtime.deviation import relative_error
from accc.tools.reference import reference

# Heads, tokens, width, and whether it is causal.
SHAPES = ((12, 197, 64, False), (8, 512, 64, False), (8, 1024, 64, True), (4, 1024, 128, True))


def attention(heads: int, tokens: int, width: int, causal: bool) -> onnx.ModelProto:
    q, k, v, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, heads, tokens, width])
        for name in "qkvy"
    )
    node = helper.make_node("Attention", ["q", "k", "v"], ["y"], is_causal=int(causal))
    graph = helper.make_graph([node], "attention", [q, k, v], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)


def apart(model: onnx.ModelProto, folder: Path) -> Path:
    """IR that has passed the stage in which attention is found, from a target that keeps none."""
    accc.compile(model, folder, "mlir", emit="fused")
    text = folder / "fused.mlir"
    text.write_text(text.read_text().replace('accc.stage = "fused"', 'accc.stage = "nn"'))
    return text


def main() -> None:
    print("| Heads | Tokens | Width | Causal | Fused, ms | Apart, ms | Speed-up | Error |")
    for shape in SHAPES:
        model, random = attention(*shape), np.random.default_rng(0)
        feed = {name: random.standard_normal((1, *shape[:3]), np.float32) for name in "qkv"}
        with tempfile.TemporaryDirectory() as scratch:
            sources = model, apart(model, Path(scratch, "ir"))
            sessions = [
                accc.runtime.load(accc.compile(x, Path(scratch, str(i)), "opencl").path)
                for i, x in enumerate(sources)
            ]
        results = [session.run(None, feed)[0] for session in sessions]
        error = relative_error(results[0], reference(model, feed, ["y"])[0])
        rounds = [[sum(session._kernel_seconds()) for session in sessions] for _ in range(15)]
        fused, separate = np.median(rounds, axis=0) * 1e3
        figures = f"{fused:.1f} | {separate:.1f} | {separate / fused:.1f} | {error:.0e}"
        print(f"| {' | '.join(map(str, shape))} | {figures} |")


if __name__ == "__main__":
    main()
