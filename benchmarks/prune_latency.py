"""Prunes ResNet-50 under `--latency` for CUDA, and times the dense and the pruned program on a GPU.

    python benchmarks/prune_latency.py --runs FOLDER [--share 0.6] [--precisions float32 float16]

The weights are seeded and the images are noise, so the channels that stay mean nothing, but their
counts take the time that they would in a trained network. onnxruntime checks the outputs.
"""

import argparse
import fcntl
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from prune_cifar import pruned

import accc
from accc.runtime.deviation import relative_error
from accc.tools.reference import reference

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import networks

SAMPLES = 16
TOLERANCES = {"float32": 1e-4, "float16": 5e-2}


def timed(
    models: list[Path], settings: dict[str, str], images: np.ndarray
) -> list[tuple[float, float]]:
    """Each model's microseconds, and its error on the first image."""
    shapes = {"image": images.shape}
    for model in models:
        accc.compile(model, model.with_suffix(".out"), "cuda", settings, shapes)
    import gpu_tools as tools
    import torch

    feeds = [(onnx.load(model), {"image": images[:1]}, ["logits"]) for model in models]
    expected, found = [reference(*feed)[0] for feed in feeds], []
    with tools.LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        inputs = {"image": torch.from_numpy(images).cuda()}
        for model, wanted in zip(models, expected, strict=True):
            session: Any = accc.runtime.load(model.with_suffix(".out"))
            error = relative_error(session.run(None, inputs)[0][:1].cpu().numpy(), wanted)
            found.append((tools.microseconds(lambda s=session: s.run(None, inputs), 1, 25), error))
    print(tools.machine(), file=sys.stderr)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--share", type=float, default=0.6)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    arguments = parser.parse_args()
    (folder := arguments.runs).mkdir(parents=True, exist_ok=True)
    shape = max(arguments.batch, SAMPLES), 3, 224, 224
    images = np.random.default_rng(0).standard_normal(shape, np.float32)
    onnx.save(networks.resnet(50), model := folder / "resnet50.onnx")
    np.savez(data := folder / "noise.npz", image=images[:SAMPLES])
    print("| Precision | MACs | Estimated | Dense, us | Pruned, us | Measured | Error |")
    print("|---" * 7 + "|")
    right = True
    for precision in arguments.precisions:
        options = (
            f"--latency {arguments.share} --target cuda --set precision={precision} "
            f"--shape image={arguments.batch}x3x224x224 --episodes {arguments.episodes}"
        )
        out, result = pruned(model, data, options, folder)
        macs, estimated = (result[x]["pruned"] / result[x]["dense"] for x in ("macs", "latency"))
        (before, _), (after, error) = timed(
            [model, out], {"precision": precision}, images[: arguments.batch]
        )
        cells = f"{macs:.3f} | {estimated:.3f} | {before:.0f} | {after:.0f} | {after / before:.3f}"
        print(f"| {precision} | {cells} | {error:.1e} |", flush=True)
        right &= error <= TOLERANCES[precision]
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
