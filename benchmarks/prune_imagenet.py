"""Prunes ResNet-18 and MobileNet v1 to half their MACs, with and without history from ResNet-20.

    python benchmarks/prune_imagenet.py --runs FOLDER [--networks resnet18 mobilenet_v1]

250 images of the ImageNet sample serve the search, and 500 others the final score. ResNet-18 is
pretrained. MobileNet v1 has seeded weights, so only its agreement with the dense model counts.
All runs on a network share one calibration, and the best episode of all is refitted and scored.
"""

import prune_history  # first, since it sets the number of threads

# isort: split
import argparse
import io
import sys
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from prune_cifar import scores

from accc.pruning import store
from accc.pruning.execution import Stepper
from accc.pruning.loading import read_network
from accc.pruning.output import write_model
from accc.runtime.formats import Array

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import networks

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def write_data(folder: Path) -> None:
    sample = np.load(prune_history.VISION / "imagenet_sample_1000.npz")
    jpegs = np.split(sample["jpeg_bytes"], sample["offsets"][1:-1])
    for name, chosen in (("test", slice(1, None, 2)), ("search", slice(0, None, 4))):
        images = np.empty((len(jpegs[chosen]), 3, 224, 224), np.float16)
        for image, jpeg in zip(images, jpegs[chosen], strict=True):
            pixels = np.asarray(Image.open(io.BytesIO(jpeg.tobytes())).convert("RGB"), np.float32)
            image[:] = ((pixels / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)
        # The search gets no labels, so its reward is agreement with the dense model.
        labels = {"labels": sample["labels"][chosen]} if name == "test" else {}
        np.savez(folder / f"imagenet_{name}.npz", image=images, **labels)


def mobilenet_v1(images: Array) -> onnx.ModelProto:
    """Seeded weights. The statistics are those of `images`: otherwise all would get one class."""
    g = networks.Graph()
    x, channels = g.conv_bn(g.input("image", ["batch", 3, 224, 224]), "stem", "bn", 3, 32, 3, 2), 32
    for i, width in enumerate([64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]):
        stride = 2 if i and width > channels else 1
        names = f"block{i}.depthwise", f"block{i}.bn1"
        x = g.conv_bn(g.op("Relu", x), *names, channels, channels, 3, stride, channels)
        x = g.conv_bn(g.op("Relu", x), f"block{i}.pointwise", f"block{i}.bn2", channels, width, 1)
        channels = width
    network = read_network(g.model(g.classifier(g.op("Relu", x), channels)))
    stepper, constants = Stepper(network, [{"image": images}]), network.constants
    for node in network.nodes:
        if node.op_type == "BatchNormalization":
            x = stepper.compute(node.input[:1])[0][node.input[0]]
            _, _, shift, mean, variance = node.input
            constants[mean], constants[variance] = x.mean((0, 2, 3)), x.var((0, 2, 3))
            constants[shift] = constants[shift] + 1  # centred ReLUs make a random network chaotic
    features = stepper.compute(["flatten"])[0]["flatten"]
    constants["fc.bias"] = -constants["fc.weight"] @ features.mean(axis=0)
    return network.to_model()


def write_dense(name: str, folder: Path) -> None:
    if name == "resnet18":
        model = networks.resnet(18, networks.pretrained_weights(name))
    else:
        images = np.load(folder / "imagenet_search.npz")["image"][::8]
        model = mobilenet_v1(images.astype(np.float32))
    onnx.save(model, folder / f"{name}.onnx")


def finish(name: str, folder: Path) -> None:
    model, out = folder / f"{name}.onnx", folder / f"{name}-pruned.onnx"
    if not out.exists():
        records = [store.read_run(run)[1] for run in folder.glob(f"{name}-0.5-*")]
        best = max(records, key=lambda record: max(record.rewards))
        space = prune_history.problem_of(name, folder).space
        counts = np.rint(best.ratios[np.argmax(best.rewards)] * space.sizes).astype(np.int64)
        write_model(space.finish(counts), out, model)
    print(f"\n{name}: share of MACs, dense and pruned accuracy, agreement: ", end="")
    print(*scores(model, out, folder / "imagenet_test.npz"), flush=True)


def main() -> None:
    names = ["resnet18", "mobilenet_v1"]
    parser = prune_history.common_options(__doc__, seeds=1, episodes=20)
    parser.add_argument("--networks", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    folder = arguments.runs
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "imagenet_search.npz").exists():
        write_data(folder)
    for name in arguments.networks:
        if not (folder / f"{name}.onnx").exists():
            write_dense(name, folder)
        prune_history.measure(argparse.Namespace(**vars(arguments), transfers=[name], brief=True))
        finish(name, folder)
        prune_history.problem_of.cache_clear()


if __name__ == "__main__":
    main()
