"""Prunes ResNet-20 and ResNet-56 with `accc prune`, and scores the files in onnxruntime.

    python benchmarks/prune_cifar.py --runs FOLDER [--networks resnet20] [--options "--macs 0.5"]

It gets the 1,000 training images and the first 1,000 test images, and the score uses the last 1,000
test images. Results are stored in FOLDER, so a second call resumes.
"""

import argparse
import json
import os
import subprocess
import sys
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

VISION = Path(os.environ.get("ACCC_DATA", Path(__file__).parents[2] / "shared" / "data"), "vision")
OPTIONS = ["--macs 0.5 --strategy uniform", "--macs 0.5", "--macs 0.5 --recover 2000"]
HEADING = (
    "| Network | Options | Zeros | MACs | Dense, % | Pruned, % | Agreement, % | Processor, s |\n"
    + "|---" * 8
    + "|"
)


def macs(model: onnx.ModelProto) -> int:
    """Counted from ONNX's own shape inference, apart from accc."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    weights = {tensor.name: prod(tensor.dims) for tensor in graph.initializer}
    shapes = {x.name: x.type.tensor_type.shape.dim for x in (*graph.value_info, *graph.output)}
    return sum(
        weights[node.input[1]] * prod(dim.dim_value for dim in shapes[node.output[0]][2:])
        for node in graph.node
        if node.op_type in ("Conv", "Gemm")
    )


def classes(model: Path, test: Path) -> np.ndarray:
    """Stored beside the test data, since the dense model is asked again and again."""
    if not (stored := test.with_name(f"{model.stem}.classes.npy")).exists():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
        session = onnxruntime.InferenceSession(model, options)
        (given,) = session.get_inputs()
        images = np.load(test)[given.name].astype("uint8" if "uint8" in given.type else "float32")
        logits = [session.run(None, {given.name: x})[0] for x in np.array_split(images, 125)]
        np.save(stored, np.concatenate(logits).argmax(axis=1))
    return np.load(stored)


def scores(model: Path, out: Path, test: Path) -> list[str]:
    """The share of MACs; the dense and the pruned model's accuracy and their agreement, in %."""
    onnx.checker.check_model(cut := onnx.load(out), full_check=True)
    labels, before, after = np.load(test)["labels"], classes(model, test), classes(out, test)
    percents = [
        f"{100 * x.mean():.1f}" for x in (before == labels, after == labels, after == before)
    ]
    return [f"{macs(cut) / macs(onnx.load(model)):.4f}", *percents]


def pruned(model: Path, data: Path, options: str, folder: Path) -> tuple[Path, dict[str, Any]]:
    """The file that `accc prune` writes, and its result with the processor time that it took."""
    name = "-".join([model.stem, *(word.strip("-").replace(":", "of") for word in options.split())])
    out, stored = folder / f"{name}.onnx", folder / f"{name}.json"
    if not stored.exists():
        words = ["prune", model, "--data", data, "-o", out, *options.split(), "--json"]
        start = sum(os.times()[2:4])
        result = json.loads(subprocess.check_output([sys.executable, "-m", "accc", *words]))
        stored.write_text(json.dumps(result | {"processor_seconds": sum(os.times()[2:4]) - start}))
    return out, json.loads(stored.read_bytes())


def measure(model: Path, data: Path, test: Path, options: str, folder: Path) -> None:
    out, result = pruned(model, data, options, folder)
    zeros = 1 - result["nonzero_weights"]["pruned"] / result["weights"]["pruned"]
    cells = [model.stem, f"`{options}`", f"{zeros:.3f}", *scores(model, out, test)]
    cells.append(f"{result['processor_seconds']:.0f}")
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--networks", nargs="+", default=["resnet20", "resnet56"])
    parser.add_argument("--options", action="append", help="of one run; may be repeated")
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    images, test = np.load(VISION / "cifar10_test_2000.npz"), arguments.runs / "cifar10_test.npz"
    np.savez(test, images=images["images"][-1000:], labels=images["labels"][-1000:])
    train, data = np.load(VISION / "cifar10_train_1000.npz"), arguments.runs / "cifar10_data.npz"
    np.savez(
        data, **{x: np.concatenate([train[x], images[x][:1000]]) for x in ("images", "labels")}
    )
    print(HEADING)
    for network in arguments.networks:
        for options in arguments.options or OPTIONS:
            measure(VISION / f"{network}_cifar10.onnx", data, test, options, arguments.runs)


if __name__ == "__main__":
    main()
