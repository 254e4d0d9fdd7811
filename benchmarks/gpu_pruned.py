"""Networks with 90% of their weights pruned at random, in float32: `sparse=auto` beside `never`.

    python benchmarks/gpu_pruned.py [--batches 1 64]
    python benchmarks/gpu_pruned.py --tune SECONDS [--network NAME]

Outputs are checked against onnxruntime's. With --tune, layers of shapes that no table has are
tuned instead, or a network's, and each one's choice is set beside its untuned time and the other
kinds of kernel.
"""

import argparse
import fcntl
import logging
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import compose, numpy_helper

import accc
from accc.runtime.deviation import relative_error
from accc.tools.reference import reference

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks
from layers import Conv, pruned

NETWORKS = {"AlexNet": "bvlc_alexnet", "GoogLeNet": "inception_v1", "ResNet-50": "resnet50"}
LAYERS = [
    Conv(48, 80, 35, 3, pad=1, batch=16, zeros=0.8),
    Conv(160, 96, 17, 3, pad=1, batch=1, zeros=0.9),
    Conv(320, 112, 20, 1, batch=8, zeros=0.95),
    Conv(40, 56, 44, 5, stride=2, pad=2, batch=4, zeros=0.7),
    Conv(144, 208, 19, 3, pad=1, batch=48, zeros=0.92),
    Conv(80, 72, 40, 3, dilation=2, pad=2, batch=24, zeros=0.88),
    Conv(3000, 1400, 1, 1, batch=3, zeros=0.85),
    Conv(200, 120, 10, 3, pad=1, batch=2, zeros=0.96),
]


def network(name: str, batch: int) -> onnx.ModelProto:
    model = networks.light(NETWORKS[name])
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        if array.ndim > 1 and array.dtype == np.float32:
            array = pruned(array, 0.9) * np.float32(10**0.5)
        elif array.dtype == np.int64 and array.ndim == 1 and array[0] == 1:  # a flattening
            array = np.array([batch, *array[1:]])
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch
    return model


def images(batch: int) -> Any:
    return np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)


def build(name: str, batch: int, sparse: str, folder: Path) -> tuple[list[Any], Any]:
    """The report's layers, and what the first image should give."""
    layers = accc.compile(network(name, batch), folder, "cuda", {"sparse": sparse}).report["layers"]
    graph = (single := network(name, 1)).graph
    return layers, reference(single, {graph.input[0].name: images(1)}, [graph.output[0].name])[0]


def whole_networks(scratch: Path, batches: list[int], details: bool) -> bool:
    jobs = [(n, b, s) for b in batches for n in NETWORKS for s in ("never", "auto")]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        builds = [pool.submit(build, *job, scratch / str(i)) for i, job in enumerate(jobs)]
        import gpu_tools as tools
        import torch

        built = [each.result() for each in builds]
    rows, times = [], []
    fcntl.flock(lock := tools.LOCK.open("a"), fcntl.LOCK_EX)
    for number, ((name, batch, sparse), (layers, expected)) in enumerate(
        zip(jobs, built, strict=True)
    ):
        session: Any = accc.runtime.load(scratch / str(number))
        inputs = {session.get_inputs()[0].name: torch.from_numpy(images(batch)).cuda()}
        error = relative_error(session.run(None, inputs)[0][:1].cpu().numpy(), expected)
        times.append(tools.microseconds(lambda s=session, x=inputs: s.run(None, x), 1, 15))
        if details:
            shares = tools.kernel_microseconds(lambda s=session, x=inputs: s.run(None, x))
            for layer, took in zip(layers, shares, strict=True):
                kind = layer["name"], layer["op"], layer.get("sparse", "-")
                figures = f"{took:.1f} us, estimated {layer['seconds'] * 1e6:.1f}"
                print(name, batch, sparse, *kind, figures)
        if sparse == "auto":
            kinds = Counter(layer["sparse"] for layer in layers if "sparse" in layer)
            listed = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
            rows.append([name, batch, *times[-2:], times[-2] / times[-1], listed, error])
            print(*rows[-1], file=sys.stderr, flush=True)
    lock.close()
    print(tools.machine(), "\n")
    tools.table(
        ["Network", "Batch", "`never`, us", "`auto`, us", "Speed-up", "Layers", "Error"], rows
    )
    return all(row[-1] <= 1e-4 for row in rows)


def compile_with(history: Path, model: onnx.ModelProto, folder: Path, sparse: str) -> list[Any]:
    os.environ["ACCC_HISTORY"] = str(history)
    return accc.compile(model, folder, "cuda", {"sparse": sparse}).report["layers"]


def tuned_layers(scratch: Path, models: dict[str, onnx.ModelProto], seconds: float) -> bool:
    """The models are tuned together, and then built and timed one by one."""
    import gpu_tools as tools
    import torch

    os.environ["ACCC_HISTORY"] = str(history := scratch / "history.sqlite")
    merged, *others = (compose.add_prefix(x, f"{i}/") for i, x in enumerate(models.values()))
    for other in others:
        merged.graph.MergeFrom(other.graph)
    logging.basicConfig(format="%(relativeCreated)d ms: %(message)s")
    logging.getLogger("accc").setLevel(logging.INFO)
    accc.compile(merged, scratch / "out", "cuda", tune=seconds)

    def times(folder: Path, layers: list[Any]) -> dict[str, tuple[str, float]]:
        """Each product's kind and time, with the copy that it needs, and a network's own time."""
        session: Any = accc.runtime.load(folder)
        inputs = {x.name: torch.randn(x.shape, device="cuda") for x in session.get_inputs()}
        kinds = {layer["name"]: layer["sparse"] for layer in layers if "sparse" in layer}
        if len(kinds) == 1:
            took = tools.microseconds(lambda: session.run(None, inputs))
            return {name: (kind, took) for name, kind in kinds.items()}
        added = tools.kernel_microseconds(lambda: session.run(None, inputs), 15)
        shares = list(zip(layers, added, strict=True))
        own = {n: (k, sum(t for x, t in shares if x["name"] == n)) for n, k in kinds.items()}
        return own | {"whole": ("-", tools.microseconds(lambda: session.run(None, inputs), 1, 15))}

    builds = [(scratch / "empty.sqlite", "auto")]
    builds += [(history, sparse) for sparse in ("auto", "never", "tiled", "blocked")]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {
            (name, folder): pool.submit(compile_with, known, model, folder, sparse)
            for i, (name, model) in enumerate(models.items())
            for j, (known, sparse) in enumerate(builds)
            for folder in [scratch / f"{i}-{j}"]
        }
    rows = []
    for name in models:
        untuned, tuned, *forced = (
            times(folder, job.result()) for (own, folder), job in jobs.items() if own == name
        )
        for layer, (_, took) in tuned.items():
            kind, best = min((each[layer] for each in forced), key=lambda found: found[1])
            label = name if len(tuned) == 1 else f"{name}, {layer}"
            figures = [*untuned[layer], *tuned[layer], untuned[layer][1] / took, kind, best]
            rows.append([label, *figures, took <= max(1.1 * best, best + 1)])
    print(tools.machine(), "\n")
    head = ["Layer", "Untuned", "us", "Tuned", "us", "Ratio", "Fastest kind", "us", "Close to it"]
    tools.table(head, rows)
    return all(row[-1] for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[64, 1])
    parser.add_argument(
        "--layers", action="store_true", help="print each kernel's part of the time"
    )
    parser.add_argument("--tune", type=float, metavar="SECONDS")
    parser.add_argument("--network", choices=NETWORKS, help="with --tune: its layers, in place")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.tune and (name := arguments.network):
            runs = [{f"{name}, batch {n}": network(name, n)} for n in arguments.batches]
            close = [tuned_layers(Path(scratch), x, arguments.tune) for x in runs]
            return 0 if all(close) else 1
        if arguments.tune:
            models = {
                f"{x.channels}x{x.filters}x{x.kernel}x{x.kernel} on {x.size}, batch {x.batch}, "
                f"{x.zeros:.0%} zeros": x.model(channels_last=i >= 4)
                for i, x in enumerate(LAYERS)
            }
            return 0 if tuned_layers(Path(scratch), models, arguments.tune) else 1
        return 0 if whole_networks(Path(scratch), arguments.batches, arguments.layers) else 1


if __name__ == "__main__":
    sys.exit(main())
