"""Prunes ResNet-18 and MobileNet v1 with `accc prune`, and measures what history saves on them.

    python benchmarks/prune_imagenet.py --runs FOLDER [--networks resnet18] [--parts accuracy]

500 images of the ImageNet sample serve the search, and the 500 others the final score. ResNet-18 is
pretrained. MobileNet v1 has seeded weights, so only its agreement with the dense model counts.
The history is that of ResNet-20. Results are stored in FOLDER, so a second call resumes.
"""

import prune_history  # first, since it sets the number of threads

# isort: split
import io
import sys
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from prune_cifar import HEADING, measure

from accc.runtime.formats import Array
from accc.tools.prune.execution import Stepper
from accc.tools.prune.loading import read_network

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import networks

OPTIONS = ["--macs 0.5 --episodes 40", "--macs 0.5 --strategy uniform", "--macs 0.7 --episodes 40"]
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def write_data(folder: Path) -> None:
    sample = np.load(prune_history.VISION / "imagenet_sample_1000.npz")
    jpegs = np.split(sample["jpeg_bytes"], sample["offsets"][1:-1])
    for name, chosen in (("test", slice(1, None, 2)), ("search", slice(0, None, 2))):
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
        images = np.load(folder / "imagenet_search.npz")["image"][::16]
        model = mobilenet_v1(images.astype(np.float32))
    onnx.save(model, folder / f"{name}.onnx")


def main() -> None:
    names = ["resnet18", "mobilenet_v1"]
    parser = prune_history.common_options(__doc__, seeds=3, episodes=30)
    parser.add_argument("--networks", nargs="+", choices=names, default=names)
    parts = ["accuracy", "history"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--options", action="append", help="of one run; may be repeated")
    arguments = parser.parse_args()
    folder = arguments.runs
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "imagenet_search.npz").exists():
        write_data(folder)
    for name in arguments.networks:
        if not (folder / f"{name}.onnx").exists():
            write_dense(name, folder)
        if "accuracy" in arguments.parts:
            print(f"\n{HEADING}")
            data, test = folder / "imagenet_search.npz", folder / "imagenet_test.npz"
            for options in arguments.options or OPTIONS:
                measure(folder / f"{name}.onnx", data, test, options, folder)
        if "history" in arguments.parts:
            prune_history.measure(arguments, [name])
            prune_history.problem_of.cache_clear()


if __name__ == "__main__":
    main()
