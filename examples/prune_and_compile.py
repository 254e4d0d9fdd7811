"""From a dense model through pruning to compiled programs, with what each gains and loses.

    python examples/prune_and_compile.py MODEL.onnx DATA.npz TEST.npz FOLDER

TEST.npz needs labels. DRAM bytes are counted by the `npu` simulator, for one sample. With an NVIDIA
GPU, each model is also compiled for it, timed and scored there. The pruned models stay in FOLDER,
so the folder can be made on one machine and timed on another.
"""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import accc

# The options of each `accc prune`.
VARIANTS = {
    "half-macs": "--macs 0.5 --target cuda",
    "less-dram": "--dram-bytes 0.6",
    "two-of-four": "--pattern 2:4",
    "sparse": "--sparsity 0.8",
}


def command(*words: object) -> Any:
    words = sys.executable, "-m", "accc", *words, "--json"
    return json.loads(subprocess.check_output([str(word) for word in words]))


def prune(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    """Prunes, compiles for the `npu` and simulates, unless the folder has the figures already."""
    model, stored = arguments.folder / f"{name}.onnx", arguments.folder / f"{name}.json"
    if not stored.exists():
        files = "--data", arguments.data, "--test-data", arguments.test, "-o", model
        options = *VARIANTS[name].split(), "--episodes", arguments.episodes
        if "cuda" in options:  # it must be faster at the batch that is timed
            options += "--shape", gpu_shape(arguments), "--set", f"precision={arguments.precision}"
        result = command("prune", arguments.model, *files, *options)
        result["moved"] = dram_bytes(model, arguments.folder)
        stored.write_text(json.dumps(result))
    return json.loads(stored.read_text())


def gpu_shape(arguments: argparse.Namespace) -> str:
    test = np.load(arguments.test)
    (name,) = set(test.files) - {"labels"}
    return f"{name}=" + "x".join(map(str, (arguments.batch, *test[name].shape[1:])))


def dram_bytes(model: Path, folder: Path) -> int:
    command(model, "-o", folder / "npu")
    return command("run", folder / "npu")["counters"]["dram_bytes"]


def has_gpu() -> bool:
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def time_on_gpu(folder: Path, test: Any) -> tuple[float, float]:
    """The median microseconds of a batch that is on the device already, and the accuracy."""
    import cupy

    session = accc.runtime.load(folder)
    ((name, batch, dtype),) = [(x.name, x.shape[0], x.dtype) for x in session.get_inputs()]
    samples, labels = test[name].astype(dtype), test["labels"]
    filled = samples[np.arange(len(samples) + -len(samples) % batch) % len(samples)]
    classes = session.run(None, {name: filled})[0].argmax(axis=1)[: len(labels)]
    feed, times = {name: cupy.asarray(filled[:batch])}, []
    for _ in range(15):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        session.run(None, feed)
        start.record()
        for _ in range(10):
            session.run(None, feed)
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end) * 100)
    return statistics.median(times), float((classes == labels).mean())


def on_gpu(models: list[Path], arguments: argparse.Namespace) -> list[str]:
    test = np.load(arguments.test)
    options = "--target", "cuda", "--set", f"precision={arguments.precision}"
    folders = [arguments.folder / f"cuda{i}" for i in range(len(models))]

    def build(model: Path, folder: Path) -> None:
        command(model, "-o", folder, *options, "--shape", gpu_shape(arguments))

    with ThreadPoolExecutor() as pool:
        list(pool.map(build, models, folders))
    found = [time_on_gpu(folder, test) for folder in folders]
    return [f"{us:,.0f} ({us / found[0][0]:.2f}) | {accuracy:.1%}" for us, accuracy in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "test", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--episodes", type=int, default=30)
    parser.add_argument("--batch", type=int, default=1000, help="on the GPU")
    parser.add_argument("--precision", default="float32", help="on the GPU")
    arguments = parser.parse_args()
    results = [prune(name, arguments) for name in arguments.variants]
    if not (stored := arguments.folder / "dense.json").exists():
        stored.write_text(json.dumps(dram_bytes(arguments.model, arguments.folder)))
    dense = json.loads(stored.read_text())
    rows = [("dense", results[0]["test_data"]["dense"]["accuracy"], 1.0, dense)]
    for name, result in zip(arguments.variants, results, strict=True):
        accuracy, macs = result["test_data"]["pruned"]["accuracy"], result["macs"]
        rows.append(
            (f"`{VARIANTS[name]}`", accuracy, macs["pruned"] / macs["dense"], result["moved"])
        )
    models = [arguments.model, *(arguments.folder / f"{x}.onnx" for x in arguments.variants)]
    timed = on_gpu(models, arguments) if has_gpu() else ["no GPU | -"] * len(rows)
    print("| Model | Accuracy | MACs | DRAM bytes | GPU time, us | Accuracy on the GPU |")
    print("|---" * 6 + "|")
    for (name, accuracy, macs, moved), gpu in zip(rows, timed, strict=True):
        print(f"| {name} | {accuracy:.1%} | {macs:.2f} | {moved:,} ({moved / dense:.2f}) | {gpu} |")


if __name__ == "__main__":
    main()
