"""Quantised models on a GPU, beside accc's own float16 and PyTorch's 8-bit product.

    python benchmarks/gpu_quantised.py [products] [networks] [bert] [--layers FOLDER]

The networks are quantised by onnxruntime's tool, as QDQ with scales by channel, and BERT by accc.
An error is against onnxruntime on the same file, or for a product against float32 on its operands.
Nothing is tuned, and a time is the median of a CUDA graph.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import accc
from accc.tools.reference import reference

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks

PRODUCTS = [(8192, 2304, 768), (8192, 768, 3072), (4096, 4096, 4096)]
NETWORKS = {"resnet50": lambda: networks.resnet(50), "mobilenet_v2": networks.mobilenet_v2}
BYTES = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}
SCALE = 2.0**-5
# A tie that rounds the other way spreads through a network. BERT's error is its quantisation's.
TOLERANCES = {"product": 5e-3, "network": 5e-2, "bert": 0.15}
# A compiled folder, an input, and the expected result's first rows.
Built = tuple[Path, dict[str, Any], Any]


def normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def product(folder: Path, sizes: tuple[int, int, int], kind: str) -> Built:
    (m, n, k), g = sizes, networks.Graph()
    x, w = (
        (normal(*s, seed=i) * 25).round().clip(-127, 127).astype(BYTES[kind])
        for i, s in enumerate([(m, k), (k, n)])
    )
    operands = g.input("x", x.shape, x.dtype.name), g.constant(w)
    y = g.op("MatMul", *(g.op("DequantizeLinear", each, g.number(SCALE)) for each in operands))
    accc.compile(g.model(g.op("Cast", y, to=onnx.TensorProto.FLOAT16), opset=19), folder, "cuda")
    return folder, {"x": x}, x[:256].astype(np.float32) @ w.astype(np.float32) * SCALE**2


class Images(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._batches = iter([{"image": normal(4, 3, 224, 224, seed=1)}])

    def get_next(self) -> Any:
        return next(self._batches, None)


def network(folder: Path, name: str, batch: int, kind: str) -> Built:
    folder.mkdir()
    onnx.save(NETWORKS[name](), model := folder / "model.onnx")
    if kind == "int8":
        options = onnxruntime.SessionOptions()  # which folds the batch norms
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded := folder / "folded.onnx")
        onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        quantization.quantize_static(folded, model, Images(), per_channel=True)
    x, settings = normal(batch, 3, 224, 224), {"precision": "float16"}
    accc.compile(model, folder / "out", "cuda", settings, {"image": x.shape})
    return (
        folder / "out",
        {"image": x},
        reference(onnx.load(model), {"image": x[:2]}, ["logits"])[0],
    )


def bert(folder: Path, kind: str) -> Built:
    import torch
    from torch_networks import TABLE

    folder.mkdir()
    module, x = TABLE["bert"].module(), TABLE["bert"].input()
    TABLE["bert"].export(module, folder / "model.onnx")
    np.savez(folder / "data.npz", x=x.flip(1).numpy())
    options = {"calibrate": folder / "data.npz"} if kind in BYTES else {}
    accc.compile(folder / "model.onnx", folder / "out", "cuda", {"precision": kind}, **options)
    with torch.no_grad():
        return folder / "out", {"x": x.numpy()}, module(x[:1]).numpy()


def timed(built: Built, profile: Path | None) -> tuple[float, float]:
    """Microseconds, and the error."""
    folder, inputs, expected = built
    session: Any = accc.runtime.load(folder)
    actual = session.run(None, inputs)[0][: len(expected)].astype(np.float32)
    if profile:
        import gpu_tools as tools

        report = json.loads((folder / "report.json").read_text())
        tools.write_profile(profile, report, lambda: session.run(None, inputs))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return session._program_seconds() * 1e6, float(error)


def scaled_mm(m: int, n: int, k: int) -> float:
    import gpu_tools as tools
    import torch

    x, w = (
        (torch.randn(rows, k, device="cuda") * 25).round().to(torch.float8_e4m3fn)
        for rows in (m, n)
    )
    scale = torch.tensor(SCALE, device="cuda")
    return tools.microseconds(lambda: torch._scaled_mm(x, w.T, scale, scale, out_dtype=torch.half))


def jobs(parts: list[str]) -> Iterator[tuple[Any, ...]]:
    """A float16 job stands before those that it is the peer of."""
    if "bert" in parts:
        yield from ((bert, kind) for kind in ("float16", *BYTES))
    for name, batch in ((x, n) for x in NETWORKS for n in (64, 1) if "networks" in parts):
        yield from ((network, name, batch, kind) for kind in ("float16", "int8"))
    yield from ((product, x, kind) for x in PRODUCTS for kind in BYTES if "products" in parts)


def main() -> int:
    import gpu_tools as tools

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["products", "networks", "bert"])
    parser.add_argument("--layers", type=Path, help="a folder for each kernel's time, as JSON")
    arguments = parser.parse_args()
    wanted, rows, peer, failed = list(jobs(arguments.parts)), [], 0.0, False
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(None, context) as pool:
        futures = [pool.submit(f, Path(scratch, str(i)), *x) for i, (f, *x) in enumerate(wanted)]
        for (function, *sizes, kind), future in zip(wanted, futures, strict=True):
            name = " ".join(map(str, sizes or [function.__name__]))
            if problem := future.exception():
                print(f"{name} {kind} failed: {problem!r:.600}", file=sys.stderr)
                failed, peer = True, np.nan if kind == "float16" else peer
                continue
            profile = arguments.layers and arguments.layers / f"{name} {kind}.json".replace(
                " ", "_"
            )
            ours, error = timed(future.result(), None if function is product else profile)
            if kind == "float16":
                peer = ours
            else:
                theirs = scaled_mm(*sizes[0]) if function is product else peer
                rows.append([name, kind, ours, theirs, theirs / ours, error])
                failed |= not error <= TOLERANCES[function.__name__]
    print(tools.machine(), "\n")
    tools.table(["Work", "Format", "accc, us", "Peer, us", "Speed-up", "Error"], rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
