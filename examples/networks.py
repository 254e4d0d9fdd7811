"""Builds well-known networks as ONNX, without PyTorch.

python examples/networks.py resnet18 resnet18.onnx
"""

import sys
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

Array = npt.NDArray[Any]

PRETRAINED = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}


class Graph:
    """An ONNX graph under construction. Parameters come from `state`, or else from a seed."""

    def __init__(self, state: Mapping[str, Array] | None = None, seed: int = 0) -> None:
        self.state = state
        self.random = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def input(self, name: str, shape: Sequence[int | str], dtype: str = "float32") -> str:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value: npt.ArrayLike, name: str = "") -> str:
        name = name or f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def parameter(self, shape: Sequence[int], name: str = "", mean: float = 0.0) -> str:
        if self.state is not None:
            return self.constant(self.state[name], name)
        spread = (1.5 / prod(shape[1:])) ** 0.5 if len(shape) > 1 else 0.1
        return self.constant(self.random.normal(mean, spread, shape).astype(np.float32), name)

    def op(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def batch_norm(self, x: str, channels: int, name: str) -> str:
        means = {"weight": 0.8, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
        parameters = [self.parameter([channels], f"{name}.{k}", mean) for k, mean in means.items()]
        return self.op("BatchNormalization", x, *parameters, name=name)

    def conv_bn(
        self,
        x: str,
        conv: str,
        norm: str,
        c: int,
        k: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
    ) -> str:
        w = self.parameter([k, c // groups, size, size], f"{conv}.weight")
        y = self.op(
            "Conv", x, w, name=conv, strides=[stride] * 2, pads=[size // 2] * 4, group=groups
        )
        return self.batch_norm(y, k, norm)

    def classifier(self, x: str, channels: int) -> str:
        x = self.op("Flatten", self.op("GlobalAveragePool", x, name="pool"), name="flatten")
        w, b = self.parameter([1000, channels], "fc.weight"), self.parameter([1000], "fc.bias")
        return self.op("Gemm", x, w, b, name="logits", transB=1)

    def model(self, *outputs: str, opset: int = 17) -> onnx.ModelProto:
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", self.inputs, results, self.initializers)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9
        )
        return onnx.shape_inference.infer_shapes(model)


def resnet(depth: int, state: Mapping[str, Array] | None = None) -> onnx.ModelProto:
    """ResNet-18 or ResNet-50, with the parameter names of timm and torchvision."""
    g = Graph(state)
    x = g.conv_bn(g.input("image", ["batch", 3, 224, 224]), "conv1", "bn1", 3, 64, 7, 2)
    x = g.op("Relu", x, name="relu")
    x = g.op("MaxPool", x, name="maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        for block in range(blocks):
            at, width = f"layer{stage + 1}.{block}", 64 << stage
            stride = 2 if stage and not block else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            layers = (
                basic if depth == 18 else [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            )
            y, c = x, channels
            if stride > 1 or channels != layers[-1][0]:
                names = f"{at}.downsample.0", f"{at}.downsample.1"
                x = g.conv_bn(x, *names, channels, layers[-1][0], 1, stride)
            for i, (k, size, step) in enumerate(layers, 1):
                y, c = g.conv_bn(y, f"{at}.conv{i}", f"{at}.bn{i}", c, k, size, step), k
                if i == len(layers):
                    y = g.op("Add", y, x, name=f"{at}.add")
                y = g.op("Relu", y, name=f"{at}.relu{i}")
            x, channels = y, c
    return g.model(g.classifier(x, channels))


def mobilenet_v2(size: int = 224) -> onnx.ModelProto:
    """MobileNetV2, with seeded weights."""
    g = Graph()
    limits = g.constant(np.float32(0)), g.constant(np.float32(6))

    def unit(x: str, name: str, *shape: int) -> str:
        return g.op("Clip", g.conv_bn(x, name, f"{name}.bn", *shape), *limits, name=f"{name}.clip")

    x, channels = unit(g.input("image", ["batch", 3, size, size]), "stem", 3, 32, 3, 2), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (k, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            at, wide = f"block{stage}.{block}", channels * (6 if stage else 1)
            y = unit(x, f"{at}.expand", channels, wide, 1) if stage else x
            y = unit(y, f"{at}.depthwise", wide, wide, 3, 1 if block else stride, wide)
            y = g.conv_bn(y, f"{at}.project", f"{at}.project.bn", wide, k, 1)
            x, channels = g.op("Add", x, y, name=f"{at}.add") if block else y, k
    return g.model(g.classifier(unit(x, "head", channels, 1280, 1), 1280))


def pretrained_weights(name: str) -> dict[str, Array]:
    """From Hugging Face, or from its local cache."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(PRETRAINED[name], "model.safetensors"))


def build(name: str) -> onnx.ModelProto:
    """A network by name: pretrained where that can be had, and otherwise with a notice."""
    if name == "mobilenet_v2":
        print("mobilenet_v2 has SEEDED RANDOM weights", file=sys.stderr)
        return mobilenet_v2()
    try:
        state = pretrained_weights(name)
        print(f"{name} has the pretrained weights of {PRETRAINED[name]}", file=sys.stderr)
    except Exception as error:  # being offline takes as many forms as there are HTTP clients
        print(
            f"cannot fetch {PRETRAINED[name]} ({type(error).__name__}), so {name} has "
            "SEEDED RANDOM weights: its outputs can be checked, but they classify nothing",
            file=sys.stderr,
        )
        state = None
    return resnet(int(name.removeprefix("resnet")), state)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in (*PRETRAINED, "mobilenet_v2"):
        sys.exit(f"usage: {sys.argv[0]} resnet18|resnet50|mobilenet_v2 OUT.onnx")
    onnx.save(build(sys.argv[1]), sys.argv[2])
