"""Writes the two files that the manual's commands use, into the working folder.

python examples/tutorial_files.py

model.onnx is a tiny CNN with seeded weights. data.npz holds 64 seeded images, which the model
itself has labelled, so accuracy on them means agreement with the float model.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from networks import Array, Graph


def tiny_cnn(offsets: Array) -> onnx.ModelProto:
    g = Graph()

    def conv(x: str, name: str, c: int, k: int, stride: int = 1) -> str:
        w, b = g.parameter([k, c, 3, 3], f"{name}.weight"), g.parameter([k], f"{name}.bias")
        return g.op("Conv", x, w, b, name=name, pads=[1] * 4, strides=[stride] * 2)

    x = g.op("Relu", conv(g.input("image", ["batch", 3, 16, 16]), "conv1", 3, 16), name="relu1")
    x = g.op("Relu", conv(x, "conv2", 16, 32, 2), name="relu2")
    x = g.op("Relu", g.op("Add", x, conv(x, "conv3", 32, 32), name="add"), name="relu3")
    x = g.op("Flatten", g.op("GlobalAveragePool", x, name="pool"), name="flatten")
    w, b = g.parameter([10, 32], "fc.weight"), g.constant(offsets, "fc.bias")
    g.nodes.append(onnx.helper.make_node("Gemm", [x, w, b], ["logits"], "fc", transB=1))
    return g.model("logits")


def logits(model: onnx.ModelProto, images: Array) -> Array:
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"image": images})[0]


def write(folder: Path) -> None:
    random = np.random.default_rng(0)
    images = random.normal(random.normal(0, 1, (64, 3, 1, 1)), 0.5, (64, 3, 16, 16))
    images = images.astype(np.float32)
    # Centred logits spread the labels over the classes.
    model = tiny_cnn(-logits(tiny_cnn(np.zeros(10, np.float32)), images).mean(0))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", image=images, labels=logits(model, images).argmax(1))


if __name__ == "__main__":
    if present := [name for name in ("model.onnx", "data.npz") if Path(name).exists()]:
        sys.exit(f"{present[0]} exists; run this in another folder")
    write(Path())
