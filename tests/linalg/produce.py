"""Writes cnn_*.mlir and extensions.mlir, with torch-mlir's importer and passes as IREE ships them.

pip install iree-base-compiler && PYTHONPATH=examples python tests/linalg/produce.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from networks import Graph

TORCH_MLIR = (
    "builtin.module(torch-onnx-to-torch-backend-pipeline,"
    "torch-backend-to-linalg-on-tensors-backend-pipeline)"
)


def cnn(batch=1):
    g = Graph()
    x = g.op("Relu", g.conv_bn(g.input("image", [batch, 3, 12, 12]), "stem", "bn1", 3, 4, 3))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = g.op("Relu", g.conv_bn(x, "depthwise", "bn2", 4, 4, 3, groups=4))
    x = g.op("Relu", g.op("Add", x, g.conv_bn(y, "pointwise", "bn3", 4, 4, 1)))
    x = g.op("Conv", x, g.parameter([6, 2, 3, 3]), g.parameter([6]), group=2, strides=[2, 2])
    x = g.op("Flatten", g.op("GlobalAveragePool", g.op("Relu", x)))
    return g.model(
        g.op("Softmax", g.op("Gemm", x, g.parameter([5, 6]), g.parameter([5]), transB=1))
    )


def extensions():
    """What IREE keeps as ops of `iree_linalg_ext`, with a dynamic batch."""
    g = Graph()
    x, scale, zero = g.input("x", ["batch", 9]), g.number(0.3), g.constant(np.uint8(120))
    x = g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)
    g.nodes.append(onnx.helper.make_node("TopK", [x, g.constant([3])], ["top", "at"]))
    return g.model(
        "top",
        "at",
        g.op("ArgMin", x, axis=1),
        g.op("ArgMax", x, axis=1, select_last_index=1),
        g.op("CumSum", x, g.constant(np.int64(1))),
        g.op("ScatterND", g.input("table", [4, 2]), g.constant([[3], [1]]), g.input("new", [2, 2])),
    )


def produce(name, model, *tool):
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, Path(scratch, "cnn.onnx"))
        for module, *words in (
            ("import_onnx", "cnn.onnx", "-o", "cnn.mlir"),
            (*tool, "cnn.mlir", "-o", Path(__file__).resolve().with_name(f"{name}.mlir")),
        ):
            command = [sys.executable, "-m", f"iree.compiler.tools.{module}", *words]
            subprocess.run(command, cwd=scratch, check=True)


if __name__ == "__main__":
    produce("cnn_torch_mlir", cnn(), "scripts.iree_opt", f"--pass-pipeline={TORCH_MLIR}")
    produce("cnn_dynamic", cnn("batch"), "scripts.iree_opt", f"--pass-pipeline={TORCH_MLIR}")
    produce("cnn_iree", cnn(), "scripts.iree_compile", "--compile-to=input")
    produce("cnn_iree_optimised", cnn(), "scripts.iree_compile", "--compile-to=global-optimization")
    produce("extensions", extensions(), "scripts.iree_compile", "--compile-to=input")
