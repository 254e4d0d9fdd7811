"""Single convolutions on a GPU, beside cuDNN, cuBLAS and cuSPARSE in the same run.

    python benchmarks/gpu_layers.py [dense] [sparse] [crossover] [two-in-four] [--tables FOLDER]

Each layer is an ONNX model of its own, compiled without tuning, and accc's time is that of the
whole program. In float32 both sides take the faster of NCHW and NHWC; float16 is NHWC. A time is
the median of a CUDA graph of 20 calls. Every output is checked against float64.
"""

import argparse
import csv
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import accc
from accc.runtime.cuda.nvrtc import compile_plan

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "examples"))
from layers import Conv  # noqa: E402
from networks import Graph  # noqa: E402

TOLERANCES = {"float32": 1e-5, "float16": 2e-3}
_NOTABLE = ("HGMMA", "HMMA", "FFMA", "LDS", "LDSM", "LDG", "LDGSTS", "UTMALDG", "STG", "STL")
ALEXNET = {
    "conv2": Conv(96, 256, 27, 5, groups=2, pad=2, batch=64),
    "conv3": Conv(256, 384, 13, 3, pad=1, batch=64),
    "conv4": Conv(384, 384, 13, 3, groups=2, pad=1, batch=64),
    "conv5": Conv(384, 256, 13, 3, groups=2, pad=1, batch=64),
}


class Linear(Conv):
    """A 1x1 convolution whose channels are last, as the MatMul of a transformer."""

    def model(self, dtype: str = "float32", *_: Any) -> Any:
        g = Graph()
        x = g.input("x", [self.batch, self.size, self.size, self.channels], dtype)
        return g.model(g.op("MatMul", x, g.constant(self.weights()[..., 0, 0].T.astype(dtype))))


# BERT-base's products, on 8,192 tokens.
BERT = {
    name: Linear(inputs, outputs, 32, 1, batch=8)
    for name, inputs, outputs in (
        ("bert.qkv", 768, 2304),
        ("bert.projection", 768, 768),
        ("bert.up", 768, 3072),
        ("bert.down", 3072, 768),
    )
}


@dataclass(frozen=True)
class Job:
    conv: Conv
    precision: str = "float32"
    channels_last: bool = False
    sparse: str = "auto"


def machine_code(folder: Path, kernel: str) -> str:
    """A kernel's registers, spilled bytes and counts of instructions, by cuobjdump."""
    plan = json.loads((folder / "plan.json").read_text())
    plan["kernels"] = [entry for entry in plan["kernels"] if entry["file"] == kernel]
    (cubin,) = compile_plan(plan, lambda name: (folder / name).read_text(), plan["arch"])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output(["cuobjdump", "-res-usage", "-sass", file.name], text=True)
    registers, stack = max((int(a), int(b)) for a, b in re.findall(r"REG:(\d+) STACK:(\d+)", text))
    counts = Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][A-Z0-9]+)", text))
    mix = " ".join(f"{name} {counts[name]}" for name in _NOTABLE if counts[name])
    return f"{registers} registers, {stack} B spilled; of {counts.total()}: {mix}"


def build(job: Job, folder: Path, bandwidth: int, code: bool) -> dict[str, Any]:
    settings = {"precision": job.precision, "sparse": job.sparse, "bandwidth_gbps": bandwidth}
    model, start = job.conv.model(job.precision, job.channels_last), time.perf_counter()
    report = accc.compile(model, folder, "cuda", settings).report
    layer = next(x for x in report["layers"] if x["macs"])
    facts = {
        "folder": folder,
        "compile": time.perf_counter() - start,
        "kernel": layer.get("sparse"),
    }
    facts |= {"bound": report["bound_seconds"] * 1e6, "bound_by": layer["bound_by"]}
    return facts | {"code": machine_code(folder, layer["kernel"]) if code else ""}


@lru_cache(maxsize=2)
def operands(conv: Conv) -> tuple[Any, Any, Any]:
    """An input, the weights, and the result in float64."""
    x = torch.randn(conv.batch, conv.channels, conv.size, conv.size, device="cuda")
    w = torch.from_numpy(conv.weights()).cuda()
    with torch.backends.cudnn.flags(enabled=False):
        return x, w, convolve(conv, x.double(), w.double())


def convolve(conv: Conv, x: Any, w: Any) -> Any:
    return torch.conv2d(x, w, None, conv.stride, conv.pad, conv.dilation, conv.groups)


def cudnn(conv: Conv, precision: str) -> float:
    tools.allow_tf32(precision == "tf32")
    half = precision == "float16"
    times = []
    for layout in (torch.channels_last, torch.contiguous_format)[: 1 if half else 2]:
        x, w = (
            t.to(torch.half if half else t.dtype, memory_format=layout) for t in operands(conv)[:2]
        )
        times.append(tools.microseconds(lambda x=x, w=w: convolve(conv, x, w)))
    return min(times)


def lowering(conv: Conv, sparse: bool) -> float:
    """One im2col copy, of an input that is padded beforehand, and one float32 product."""
    tools.allow_tf32(False)
    x, w, expected = operands(conv)
    padded = torch.nn.functional.pad(x, [conv.pad] * 4)
    windows = padded.unfold(2, conv.kernel, 1).unfold(3, conv.kernel, 1).permute(1, 4, 5, 0, 2, 3)
    matrix = w.flatten(1)
    if sparse:
        csr = matrix.to_sparse_csr()
        matrix = torch.sparse_csr_tensor(
            csr.crow_indices().int(), csr.col_indices().int(), csr.values(), csr.shape
        )
    result = torch.empty(conv.filters, expected[:, 0].numel(), device="cuda")

    def run() -> None:
        columns = windows.contiguous().view(matrix.shape[1], -1)
        torch.addmm(result, matrix, columns, beta=0, out=result)

    took = tools.microseconds(run)
    assert tools.relative_error(result, expected.transpose(0, 1).flatten(1)) < 1e-5
    return took


class Bench:
    """Compiles in other processes while this one measures."""

    def __init__(self, pool: ProcessPoolExecutor, scratch: Path, bandwidth: int) -> None:
        self._pool, self._scratch, self._bandwidth = pool, scratch, bandwidth
        self._builds: dict[Job, Future[dict[str, Any]]] = {}
        self.wrong: list[Job] = []

    def want(self, job: Job, code: bool = False) -> Job:
        if job not in self._builds:
            folder = self._scratch / str(len(self._builds))
            self._builds[job] = self._pool.submit(build, job, folder, self._bandwidth, code)
        return job

    def measure(self, job: Job) -> dict[str, Any]:
        facts, (x, _, expected) = self._builds[job].result(), operands(job.conv)
        if job.channels_last:
            x, expected = x.permute(0, 2, 3, 1), expected.permute(0, 2, 3, 1)
        session = accc.runtime.load(facts["folder"])
        inputs = {"x": x.to(getattr(torch, job.precision)).contiguous()}
        error = tools.relative_error(session.run(None, inputs)[0], expected)
        if not error <= TOLERANCES[job.precision]:
            self.wrong.append(job)
        return facts | {"error": error, "us": tools.microseconds(lambda: session.run(None, inputs))}


def read_table(path: Path) -> Iterator[tuple[str, Conv]]:
    for row in csv.DictReader(path.read_text().splitlines()):
        sizes = [int(row[key]) for key in ("c", "k", "in_size", "kernel")]
        rest = [int(row.get(key, 1)) for key in ("stride", "dilation", "groups")]
        pad, zeros = int(row.get("pad", sizes[3] // 2)), float(row.get("sparsity", 0))
        yield row["layer"], Conv(*sizes, *rest, pad, int(row["batch"]), zeros)


def details(facts: dict[str, Any]) -> list[object]:
    return [
        facts["error"],
        f"{facts['bound'] / facts['us']:.0%} of {facts['bound_by']}",
        facts["code"],
    ]


def dense(bench: Bench, tables: Path) -> Iterator[None]:
    layers = list(read_table(tables / "gpu_dense.csv"))
    parts = {
        (precision, batch): [
            (name, [bench.want(Job(conv, precision, last), True) for last in layouts])
            for name, conv in layers
            if conv.batch == batch
        ]
        for precision, batch, layouts in (
            ("float16", 64, [True]),
            ("float16", 1, [True]),
            ("float32", 64, [True, False]),
        )
    }
    yield
    for (precision, batch), part in parts.items():
        rows = []
        for name, jobs in part:
            peer, times = cudnn(jobs[0].conv, precision), list(map(bench.measure, jobs))
            ours = min(times, key=lambda facts: facts["us"])
            rows.append(
                [name, ours["us"], times[-1]["us"], peer, peer / ours["us"], *details(ours)]
            )
        print(
            f"Dense {precision}, batch {batch}: {geometric_mean(x[4] for x in rows):.2f} of cuDNN\n"
        )
        last = "From NCHW, us" if precision == "float32" else "NHWC, us"
        tools.table(
            ["Layer", "accc, us", last, "cuDNN, us", "Speed-up", "Error", "Bound", "Code"], rows
        )


def sparse(bench: Bench, tables: Path) -> Iterator[None]:
    """`auto` may find dense code faster, so the direct kernel for the batch is shown as well."""
    jobs = [
        (
            name,
            [
                bench.want(job, True)
                for job in (Job(x, sparse=direct), Job(x), Job(x, channels_last=True))
            ],
        )
        for name, x in read_table(tables / "gpu_sparse.csv")
        if x.zeros == 0.9
        for direct in ["blocked" if x.batch > 1 else "tiled"]
    ]
    yield
    peers = ["cuBLAS", "cuSPARSE", "cuDNN FP32", "cuDNN TF32"]
    for batch in (64, 1):
        rows = []
        for name, each in (x for x in jobs if x[1][0].conv.batch == batch):
            conv, (direct, *automatic) = each[0].conv, map(bench.measure, each)
            times = [lowering(conv, False), lowering(conv, True)]
            times += [cudnn(conv, "float32"), cudnn(conv, "tf32")]
            ours = min(automatic, key=lambda facts: facts["us"])
            figures = [ours["us"], direct["us"], *times, direct["compile"], *details(direct)]
            rows.append([name, ours["kernel"], *figures])
        for label, column in (("auto", 2), ("direct", 3)):
            means = {
                p: geometric_mean(x[4 + i] / x[column] for x in rows) for i, p in enumerate(peers)
            }
            listed = ", ".join(f"{mean:.2f} of {peer}" for peer, mean in means.items())
            print(f"90% zeros, batch {batch}, {label}: {listed}\n")
        head = [
            "Layer",
            "`auto`",
            "us",
            "Direct, us",
            *peers,
            "Compile, s",
            "Error",
            "Bound",
            "Code",
        ]
        tools.table(head, rows)


def crossover(bench: Bench, _: Path) -> Iterator[None]:
    """Dense gets its own layout, as it would in a network."""
    jobs = {
        (name, zeros): [
            bench.want(Job(replace(conv, zeros=zeros), "float32", kind == "never", kind))
            for kind in ("never", "tiled", "blocked")
        ]
        for name, conv in ALEXNET.items()
        for zeros in (0.7, 0.9)
    }
    yield
    rows = [
        [n, f"{z:.0%}", *(bench.measure(x)["us"] for x in each)] for (n, z), each in jobs.items()
    ]
    tools.table(["AlexNet, batch 64", "Zeros", "Dense, us", "TILED, us", "BLOCKED, us"], rows)


def two_in_four(bench: Bench, tables: Path) -> Iterator[None]:
    layers = [x for x in read_table(tables / "gpu_dense.csv") if x[1].batch == 64]
    jobs = {
        name: [
            bench.want(Job(replace(conv, zeros="2:4"), "float16", True, k))
            for k in ("never", "auto")
        ]
        for name, conv in (*layers, *BERT.items())
        if conv.channels // conv.groups >= 128
    }
    yield
    times = {name: list(map(bench.measure, each)) for name, each in jobs.items()}
    rows = [[n, a["us"], b["kernel"], b["us"], a["us"] / b["us"]] for n, (a, b) in times.items()]
    tools.table(["2:4 in float16", "Dense, us", "Chosen", "us", "Speed-up"], rows)


PARTS = {"dense": dense, "sparse": sparse, "crossover": crossover, "two-in-four": two_in_four}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--tables", type=Path, default=ROOT.parent / "shared" / "baselines")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    bandwidth = 4800 if "H200" in torch.cuda.get_device_name() else 3350
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(mp_context=context) as pool:
        bench = Bench(pool, Path(scratch), bandwidth)
        # Each part asks for its programs, and measures them when it is resumed.
        parts = [PARTS[name](bench, arguments.tables) for name in arguments.parts]
        for part in parts:
            next(part)
        print(tools.machine(), "\n")
        for part in parts:
            next(part, None)
    print(*(f"WRONG: {job}" for job in bench.wrong), sep="\n")
    return 1 if bench.wrong else 0


if __name__ == "__main__":  # the compiling processes do without PyTorch
    import gpu_tools as tools
    import torch

    sys.exit(main())
