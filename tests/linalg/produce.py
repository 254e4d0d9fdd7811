"""Writes the cnn_*.mlir files here, with torch-mlir's importer and passes as IREE ships them.

pip install iree-base-compiler && PYTHONPATH=examples python tests/linalg/produce.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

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


def produce(name, batch, *tool):
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(cnn(batch), Path(scratch, "cnn.onnx"))
        for module, *words in (
            ("import_onnx", "cnn.onnx", "-o", "cnn.mlir"),
            (*tool, "cnn.mlir", "-o", Path(__file__).resolve().with_name(f"cnn_{name}.mlir")),
        ):
            command = [sys.executable, "-m", f"iree.compiler.tools.{module}", *words]
            subprocess.run(command, cwd=scratch, check=True)


if __name__ == "__main__":
    produce("torch_mlir", 1, "scripts.iree_opt", f"--pass-pipeline={TORCH_MLIR}")
    produce("dynamic", "batch", "scripts.iree_opt", f"--pass-pipeline={TORCH_MLIR}")
    produce("iree", 1, "scripts.iree_compile", "--compile-to=input")
    produce("iree_optimised", 1, "scripts.iree_compile", "--compile-to=global-optimization")
