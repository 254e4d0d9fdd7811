"""Whole networks on a GPU: accc beside PyTorch with cuDNN, under torch.compile or eager.

    python benchmarks/gpu_networks.py [--networks resnet50 mobilenet_v2] [--batches 1 64]

All run under a CUDA graph. The peers have batch norm folded, `cudnn.benchmark` on, and an input
that is already in their precision and memory format: eager takes the faster format, and
torch.compile has freezing and channels-last. accc's time includes converting float32 NCHW, and its
output is checked against onnxruntime's. Each row is compiled in its own process, then timed alone.
"""

import argparse
import copy
import fcntl
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gpu_tools as tools
import torch
import torchvision
from torch.fx.experimental.optimization import fuse

import accc
from accc.tools.reference import reference

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks

TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
NETWORKS = {
    "resnet18": lambda: networks.resnet(18),
    "resnet50": lambda: networks.resnet(50),
    "mobilenet_v2": networks.mobilenet_v2,
}


def compiled_peer(module: Any, x: Any, take_gpu: Any) -> Any:
    """The first call, in which cuDNN and Triton time their kernels, has the GPU to itself."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    def backend(graph: Any, inputs: Any) -> Any:
        function = compile_fx(graph, inputs)
        take_gpu()
        return function

    config.freezing = True
    peer = torch.compile(module, backend=backend, fullgraph=True)
    peer(x)
    return peer


@torch.no_grad()
def compare(name: str, batch: int, precision: str, eager: bool, compiled: Any) -> list[Any]:
    torch.backends.cudnn.benchmark = True
    tools.allow_tf32(precision == "tf32")
    dtype = getattr(torch, "float32" if precision == "tf32" else precision)
    model, x = NETWORKS[name](), torch.randn(batch, 3, 224, 224)
    expected = torch.from_numpy(reference(model, {"image": x[:2].numpy()}, ["logits"])[0]).cuda()
    module, x = fuse(getattr(torchvision.models, name)().eval()).cuda(), x.cuda()
    peers = [
        (copy.deepcopy(module).to(dtype, memory_format=layout), x.to(dtype, memory_format=layout))
        for layout in (torch.contiguous_format, torch.channels_last)
    ]
    with tempfile.TemporaryDirectory() as folder, tools.LOCK.open("a") as lock:
        start = time.perf_counter()
        accc.compile(model, folder, "cuda", {"precision": precision}, {"image": x.shape})
        compiling = time.perf_counter() - start

        def take_gpu() -> None:
            compiled.wait(timeout=900)
            fcntl.flock(lock, fcntl.LOCK_EX)

        if eager:
            take_gpu()
        else:
            peers = [(compiled_peer(*peers[1], take_gpu), peers[1][1])]
        peer = min(tools.microseconds(lambda f=f, y=y: f(y), 1, 31) for f, y in peers)
        session = accc.runtime.load(folder)
        error = tools.relative_error(session.run(None, {"image": x})[0][:2], expected.double())
        ours = tools.microseconds(lambda: session.run(None, {"image": x}), 1, 31)
        fcntl.flock(lock, fcntl.LOCK_UN)
    print(name, batch, precision, ours, peer, error, file=sys.stderr, flush=True)
    return [name, batch, precision, ours, peer, peer / ours, compiling, error]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=["float16"])
    parser.add_argument("--eager", action="store_true", help="time eager PyTorch instead")
    arguments = parser.parse_args()
    jobs = [
        (n, b, p)
        for n in arguments.networks
        for p in arguments.precisions
        for b in arguments.batches
    ]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        barrier = manager.Barrier(len(jobs))
        futures = [pool.submit(compare, *job, arguments.eager, barrier) for job in jobs]
        for future in futures:  # one that fails must not leave the others waiting
            future.add_done_callback(lambda done: done.exception() and barrier.abort())
        rows = [future.result() for future in futures]
    print(tools.machine(), "\n")
    peer = "Eager, us" if arguments.eager else "torch.compile, us"
    head = ["Network", "Batch", "Precision", "accc, us", peer, "Speed-up", "Compile, s", "Error"]
    tools.table(head, rows)
    return 0 if all(row[-1] <= TOLERANCES[row[2]] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
