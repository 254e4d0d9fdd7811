"""Builds well-known networks as ONNX, without PyTorch.

python examples/networks.py resnet18 resnet18.onnx
"""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from math import pi, prod
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

Array = npt.NDArray[Any]

PRETRAINED = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "dinov2": "facebook/dinov2-small",
    "distilgpt2": "distilbert/distilgpt2",
}
LIGHT = (
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
)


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

    def number(self, value: float) -> str:
        return self.constant(np.float32(value))

    def part(self, x: str, axis: int, start: int, end: int) -> str:
        return self.op("Slice", x, *(self.constant([each]) for each in (start, end, axis)))

    def linear(self, x: str, name: str, c: int, k: int, by_rows: bool = True) -> str:
        """PyTorch stores the weight as [k, c], `by_rows`; GPT-2 has it the other way round."""
        w = self.parameter([k, c] if by_rows else [c, k], f"{name}.weight")
        y = self.op("MatMul", x, self.op("Transpose", w) if by_rows else w, name=name)
        return self.op("Add", y, self.parameter([k], f"{name}.bias"), name=f"{name}.add")

    def layer_norm(self, x: str, name: str, width: int, epsilon: float = 1e-5) -> str:
        scale = self.parameter([width], f"{name}.weight", 1.0)
        shift = self.parameter([width], f"{name}.bias")
        return self.op("LayerNormalization", x, scale, shift, name=name, epsilon=epsilon)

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


def light(name: str, seed: int = 0) -> onnx.ModelProto:
    """One of `LIGHT`, the topologies in the onnx wheel, up to its last Softmax.

    Weights are seeded and scaled by their fan-in, and variances are positive.
    """
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, random = model.graph, np.random.default_rng(seed)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {key: x.shape for key, x in stored.items() if x.dtype == np.float32}
    nodes = []
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shapes[node.output[0]] = tuple(stored.pop(node.input[0]))
        else:
            nodes.append(node)
    output = nodes.pop().input[0] if nodes[-1].op_type == "Softmax" else graph.output[0].name
    origins = {n.output[0]: n.input[0] for n in nodes if n.op_type in ("Unsqueeze", "Reshape")}
    factors = {origins.get(n.input[1]) for n in nodes if n.op_type == "Mul"}
    factors |= {n.input[i] for n in nodes if n.op_type == "BatchNormalization" for i in (1, 4)}
    for key, shape in shapes.items():
        # Uniform values are the quickest to draw. These have a variance of 1/12.
        values = random.random(shape, np.float32) - np.float32(0.5)
        fan_in = shape[-1] if key in origins.values() else prod(shape[1:])
        values *= np.float32((18 / fan_in) ** 0.5 if len(shape) > 1 else 0.4)
        stored[key] = values + np.float32(1) if key in factors else values
    read = {key for node in nodes for key in node.input}
    inputs = [x for x in graph.input if x.name in read and x.name not in stored]
    result = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
    seeded = helper.make_model(
        helper.make_graph(nodes, name, inputs, [result]),
        opset_imports=model.opset_import,
        ir_version=4,
    )
    for key in sorted(read & stored.keys()):
        seeded.graph.initializer.append(numpy_helper.from_array(stored.pop(key), key))
    return seeded


def densenet121() -> onnx.ModelProto:
    """DenseNet-121, with seeded weights."""
    return light("densenet121")


def unet(size: int = 128, width: int = 16, depth: int = 4) -> onnx.ModelProto:
    """A U-Net that goes up by transposed convolutions, with seeded weights."""
    g = Graph()

    def block(x: str, name: str, c: int, k: int) -> str:
        for i in (1, 2):
            y = g.conv_bn(x, f"{name}.conv{i}", f"{name}.bn{i}", c, k, 3)
            x, c = g.op("Relu", y, name=f"{name}.relu{i}"), k
        return x

    x, skips = block(g.input("image", ["batch", 3, size, size]), "down0", 3, width), []
    for level in range(1, depth + 1):
        skips.append(x)
        x = g.op("MaxPool", x, name=f"pool{level}", kernel_shape=[2, 2], strides=[2, 2])
        x = block(x, f"down{level}", width << level - 1, width << level)
    for level in reversed(range(depth)):
        k, at = width << level, f"up{level}"
        w, b = g.parameter([2 * k, k, 2, 2]), g.parameter([k])
        x = g.op("ConvTranspose", x, w, b, name=f"{at}.grow", strides=[2, 2])
        x = block(g.op("Concat", skips[level], x, name=f"{at}.join", axis=1), at, 2 * k, k)
    return g.model(g.op("Conv", x, g.parameter([2, width, 1, 1]), g.parameter([2]), name="mask"))


def lstm(steps: int = 35, size: int = 200, layers: int = 2, words: int = 2000) -> onnx.ModelProto:
    """A word-level language model, as PyTorch exports one, with seeded weights."""
    g = Graph()

    def gates(*shape: int) -> str:
        return g.constant(g.random.uniform(-1, 1, shape).astype(np.float32) * (3 / size) ** 0.5)

    table = g.constant(g.random.standard_normal((words, size), np.float32), "embedding")
    x = g.op("Gather", table, g.input("tokens", ["batch", steps], "int64"), name="embed")
    x = g.op("Transpose", x, perm=[1, 0, 2])
    for layer in range(layers):
        parameters = gates(1, 4 * size, size), gates(1, 4 * size, size), gates(1, 8 * size)
        x = g.op("LSTM", x, *parameters, name=f"lstm{layer}", hidden_size=size)
        x = g.op("Squeeze", x, g.constant([1]))
    x = g.op("MatMul", g.op("Transpose", x, perm=[1, 0, 2]), gates(size, words), name="decoder")
    return g.model(g.op("Add", x, g.parameter([words]), name="logits"))


def detector(size: int = 64, classes: int = 3) -> onnx.ModelProto:
    """A small one-stage detector with seeded weights. Its tail, from `nms` on, does not compile."""
    g = Graph()
    x, channels = g.input("image", [1, 3, size, size]), 3
    for level, k in enumerate((8, 16, 32)):
        y = g.conv_bn(x, f"conv{level}", f"bn{level}", channels, k, 3, 2)
        x, channels = g.op("Mul", y, g.op("Sigmoid", y)), k
    x = g.op("Conv", x, g.parameter([4 + classes, channels, 1, 1]), name="head")
    x = g.op("Reshape", g.op("Sigmoid", x), g.constant([1, 4 + classes, -1]))
    cells = np.indices((size // 8,) * 2, np.float32).reshape(1, 2, -1)[:, ::-1]
    places = g.op("Add", g.part(x, 1, 0, 4), g.constant(np.concatenate([cells, 0 * cells + 1], 1)))
    boxes = g.op("Transpose", places, name="boxes", perm=[0, 2, 1])
    scores = g.op("Identity", g.part(x, 1, 4, 4 + classes), name="scores")
    limits = g.constant([10]), g.constant(np.float32([0.5])), g.constant(np.float32([0.25]))
    chosen = g.op("NonMaxSuppression", boxes, scores, *limits, name="nms", center_point_box=1)
    which = g.op("Gather", chosen, g.constant(2), axis=1)
    return g.model(g.op("Gather", boxes, which, name="detections", axis=1))


def _attention(g: Graph, projected: Sequence[str], heads: int, width: int, mask: str = "") -> str:
    """Of the queries, keys and values, each [batch, tokens, width]."""
    apart = g.constant([0, 0, heads, width // heads])
    q, k, v = (
        g.op("Transpose", g.op("Reshape", x, apart), perm=order)
        for x, order in zip(projected, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    scores = g.op("Div", g.op("MatMul", q, k), g.number((width // heads) ** 0.5))
    if mask:
        scores = g.op("Where", mask, scores, g.number(np.finfo(np.float32).min))
    mixed = g.op(
        "Transpose", g.op("MatMul", g.op("Softmax", scores, axis=-1), v), perm=[0, 2, 1, 3]
    )
    return g.op("Reshape", mixed, g.constant([0, 0, width]))


def _gelu(g: Graph, x: str) -> str:
    gate = g.op("Add", g.op("Erf", g.op("Div", x, g.number(2**0.5))), g.number(1))
    return g.op("Mul", g.op("Mul", x, gate), g.number(0.5))


def dinov2(
    state: Mapping[str, Array] | None = None, size: int = 224, layers: int = 12
) -> onnx.ModelProto:
    """DINOv2-small, with the parameter names of Hugging Face's transformers."""
    g, width, side = Graph(state), 384, size // 14
    at = "embeddings.patch_embeddings.projection"
    w, b = g.parameter([width, 3, 14, 14], f"{at}.weight"), g.parameter([width], f"{at}.bias")
    x = g.op(
        "Conv", g.input("pixel_values", ["batch", 3, size, size]), w, b, name=at, strides=[14] * 2
    )
    x = g.op("Transpose", g.op("Reshape", x, g.constant([0, width, -1])), perm=[0, 2, 1])
    batch = g.op("Concat", g.op("Shape", x, end=1), g.constant([1, 1]), axis=0)
    x = g.op(
        "Concat",
        g.op("Expand", g.parameter([1, 1, width], "embeddings.cls_token"), batch),
        x,
        axis=1,
    )
    places = g.parameter([1, 1 + 37 * 37, width], "embeddings.position_embeddings")
    grid = g.op("Reshape", g.part(places, 1, 1, 1 + 37 * 37), g.constant([1, 37, 37, width]))
    grid = g.op("Transpose", grid, perm=[0, 3, 1, 2])
    grid = g.op("Resize", grid, "", "", g.constant([1, width, side, side]), mode="cubic")
    grid = g.op("Transpose", g.op("Reshape", grid, g.constant([1, width, -1])), perm=[0, 2, 1])
    x = g.op("Add", x, g.op("Concat", g.part(places, 1, 0, 1), grid, axis=1))
    for layer in range(layers):
        at = f"encoder.layer.{layer}"
        y = g.layer_norm(x, f"{at}.norm1", width, 1e-6)
        roles = ("query", "key", "value")
        y = _attention(
            g, [g.linear(y, f"{at}.attention.attention.{r}", width, width) for r in roles], 6, width
        )
        y = g.linear(y, f"{at}.attention.output.dense", width, width)
        x = g.op("Add", x, g.op("Mul", y, g.parameter([width], f"{at}.layer_scale1.lambda1", 0.5)))
        y = g.linear(g.layer_norm(x, f"{at}.norm2", width, 1e-6), f"{at}.mlp.fc1", width, 4 * width)
        y = g.linear(_gelu(g, y), f"{at}.mlp.fc2", 4 * width, width)
        x = g.op("Add", x, g.op("Mul", y, g.parameter([width], f"{at}.layer_scale2.lambda1", 0.5)))
    return g.model(
        g.op("Identity", g.layer_norm(x, "layernorm", width, 1e-6), name="last_hidden_state")
    )


def distilgpt2(
    state: Mapping[str, Array] | None = None, tokens: int = 64, layers: int = 6, words: int = 50257
) -> onnx.ModelProto:
    """distilgpt2 without a cache, with the parameter names of Hugging Face's transformers."""
    g, width = Graph(state), 768
    table = g.parameter([words, width], "transformer.wte.weight")
    x = g.op("Gather", table, g.input("input_ids", ["batch", tokens], "int64"), name="wte")
    x = g.op("Add", x, g.part(g.parameter([1024, width], "transformer.wpe.weight"), 0, 0, tokens))
    causal = g.constant(np.tri(tokens, dtype=bool))
    for layer in range(layers):
        at = f"transformer.h.{layer}"
        y = g.linear(
            g.layer_norm(x, f"{at}.ln_1", width), f"{at}.attn.c_attn", width, 3 * width, False
        )
        y = _attention(
            g, [g.part(y, 2, i * width, (i + 1) * width) for i in range(3)], 12, width, causal
        )
        x = g.op("Add", x, g.linear(y, f"{at}.attn.c_proj", width, width, False))
        y = g.linear(
            g.layer_norm(x, f"{at}.ln_2", width), f"{at}.mlp.c_fc", width, 4 * width, False
        )
        inner = g.op("Add", y, g.op("Mul", g.op("Pow", y, g.number(3)), g.number(0.044715)))
        gate = g.op("Add", g.op("Tanh", g.op("Mul", inner, g.number((2 / pi) ** 0.5))), g.number(1))
        y = g.op("Mul", g.op("Mul", y, g.number(0.5)), gate)
        x = g.op("Add", x, g.linear(y, f"{at}.mlp.c_proj", 4 * width, width, False))
    x = g.layer_norm(x, "transformer.ln_f", width)
    return g.model(g.op("MatMul", x, g.op("Transpose", table), name="logits"))


def whisper_encoder(frames: int = 3000, layers: int = 4, width: int = 384) -> onnx.ModelProto:
    """The encoder of Whisper-tiny."""
    g = Graph()
    x, channels = g.input("input_features", [1, 80, frames]), 80
    for stride in (1, 2):
        w, b = g.parameter([width, channels, 3]), g.parameter([width])
        x, channels = _gelu(g, g.op("Conv", x, w, b, strides=[stride], pads=[1, 1])), width
    x = g.op("Add", g.op("Transpose", x, perm=[0, 2, 1]), g.parameter([frames // 2, width]))
    for layer in range(layers):
        at = f"layers.{layer}"
        y = g.layer_norm(x, f"{at}.attention_norm", width)
        y = _attention(g, [g.linear(y, f"{at}.{r}_proj", width, width) for r in "qkv"], 6, width)
        x = g.op("Add", x, g.linear(y, f"{at}.out_proj", width, width))
        y = g.linear(g.layer_norm(x, f"{at}.final_norm", width), f"{at}.fc1", width, 4 * width)
        x = g.op("Add", x, g.linear(_gelu(g, y), f"{at}.fc2", 4 * width, width))
    return g.model(g.layer_norm(x, "last_hidden_state", width))


def minilm(quantised: bool = False, tokens: int = 128) -> onnx.ModelProto:
    """The published ONNX export of all-MiniLM-L6-v2, for sequences of `tokens`."""
    from huggingface_hub import hf_hub_download

    file = "onnx/model_quantized.onnx" if quantised else "onnx/model.onnx"
    model = onnx.load_from_string(
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", file)).read_bytes()
    )
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[1].dim_value = tokens
    return model


def pretrained_weights(name: str) -> dict[str, Array]:
    """From Hugging Face, or from its local cache."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(PRETRAINED[name], "model.safetensors"))


_FROM_STATE = {
    "resnet18": partial(resnet, 18),
    "resnet50": partial(resnet, 50),
    "dinov2": dinov2,
    "distilgpt2": distilgpt2,
}
_SEEDED = {
    **{each.__name__: each for each in (mobilenet_v2, densenet121, unet, lstm, detector)},
    "whisper_encoder": whisper_encoder,
    **{f"light_{name}": partial(light, name) for name in LIGHT},
}
_PUBLISHED = {"minilm": minilm, "minilm_quantised": partial(minilm, True)}
NAMES = (*_FROM_STATE, *_PUBLISHED, *_SEEDED)


def build(name: str) -> onnx.ModelProto:
    """A network by name: pretrained where that can be had, and otherwise with a notice."""
    if name in _PUBLISHED:
        return _PUBLISHED[name]()
    if name in _SEEDED:
        print(f"{name} has SEEDED RANDOM weights", file=sys.stderr)
        return _SEEDED[name]()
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
    return _FROM_STATE[name](state)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in NAMES:
        sys.exit(f"usage: {sys.argv[0]} NAME OUT.onnx\nnames: {', '.join(NAMES)}")
    onnx.save(build(sys.argv[1]), sys.argv[2])
