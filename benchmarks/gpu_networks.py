"""Whole networks on a GPU: accc beside PyTorch with cuDNN, under torch.compile or eager.

    python benchmarks/gpu_networks.py [NAME[:BATCH] ...] [--peer max-autotune] [--arch sm_90a sm_80]

The names are those of `torch_networks.py`, or `table` and `others` for its two sets. accc compiles
PyTorch's export, untuned. Its time includes converting float32 inputs and outputs, and its output
is checked against PyTorch's in float32: its error is within the tolerance, or PyTorch's own.

The peer has `cudnn.benchmark` on, and an input that is already in its precision and channels-last.
torch.compile has freezing, and eager has batch norm folded. Attention gets no mask, and the kernel
that is fastest at its length. All run under a CUDA graph. Every program is compiled in a process of
its own, and then timed alone.
"""

import argparse
import fcntl
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gpu_tools as tools
import torch
from torch.fx.experimental.optimization import fuse
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_networks import NETWORKS, OTHERS, TABLE, Network

import accc

TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
# Up to this length PyTorch's flash kernel is faster than cuDNN's.
SHORT = 128
Figures = dict[str, Any]


def network_of(name: str) -> Network:
    name, _, batch = name.partition(":")
    network = NETWORKS[name]
    return replace(network, shape=(int(batch), *network.shape[1:])) if batch else network


def dtype_of(precision: str) -> torch.dtype:
    return getattr(torch, "float32" if precision == "tf32" else precision)


def ours(name: str, options: argparse.Namespace, take_gpu: Callable[[], None]) -> Figures:
    """The figures of each architecture's program."""
    network, figures, loaded = network_of(name), dict[str, Any](), {}
    module = network.module()
    with tempfile.TemporaryDirectory() as folder:
        network.export(module, model := Path(folder, "model.onnx"))
        for arch in options.arch:
            start, settings = time.perf_counter(), {"precision": options.precision, "arch": arch}
            program = accc.compile(model, Path(folder, arch), "cuda", settings)
            figures[arch] = {"seconds": time.perf_counter() - start}
            loaded[arch] = program.report, accc.runtime.load(program.path)
    tools.allow_tf32(False)
    x, dtype = network.input().cuda(), dtype_of(options.precision)
    expected = module.cuda()(x).double()
    rounded = module.to(dtype)(x.to(dtype) if x.is_floating_point() else x)
    allowed = max(TOLERANCES[options.precision], tools.relative_error(rounded, expected))
    take_gpu()
    for arch, (report, session) in loaded.items():
        run = partial(session.run, None, {"x": x})
        error = tools.relative_error(run()[0], expected)
        figures[arch] |= {"us": tools.microseconds(run, 1, 31), "error": error, "allowed": allowed}
        if options.layers and arch == options.arch[0]:
            tools.write_profile(options.layers / f"{name.replace(':', '_')}.json", report, run)
    return figures


def without_mask() -> str:
    """Under torch.compile, transformers would build a mask, which takes a slower kernel."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register("unmasked", sdpa_attention_forward)  # and no maker of masks
    return "unmasked"


def theirs(name: str, options: argparse.Namespace, take_gpu: Callable[[], None]) -> Figures:
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    torch.backends.cudnn.benchmark = config.freezing = True
    tools.allow_tf32(options.precision == "tf32")
    network, dtype = network_of(name), dtype_of(options.precision)
    tokens = len(network.shape) == 2
    module = network.module(attention=without_mask() if tokens else "sdpa")
    module = (fuse(module) if options.peer == "eager" else module).cuda().to(dtype)
    x = network.input().cuda() if tokens else network.input().to("cuda", dtype)
    if x.dim() == 4:
        module, x = (each.to(memory_format=torch.channels_last) for each in (module, x))

    def backend(graph: Any, inputs: Any) -> Any:
        """The first call, in which cuDNN and Triton time their kernels, has the GPU to itself."""
        tuning = options.peer == "max-autotune"
        if tuning:
            take_gpu()
        patches = torch._inductor.list_mode_options("max-autotune-no-cudagraphs") if tuning else {}
        function = compile_fx(graph, inputs, config_patches=patches)
        if not tuning:
            take_gpu()
        return function

    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    order = order[::-1] if tokens and network.shape[1] <= SHORT else order
    with sdpa_kernel([*order, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
        if options.peer == "eager":
            take_gpu()
        else:
            module = torch.compile(module, backend=backend, fullgraph=True)
        return {"us": tools.microseconds(lambda: module(x), 1, 31)}


def alone(job: Callable[..., Figures], name: str, options: Any, compiled: Any) -> Figures:
    """Run a job, which takes the GPU once every job has compiled."""
    waited = False
    with tools.LOCK.open("a") as lock, torch.no_grad():

        def take_gpu() -> None:
            nonlocal waited
            waited = True
            compiled.wait(timeout=900)
            fcntl.flock(lock, fcntl.LOCK_EX)

        try:
            figures = job(name, options, take_gpu)
        finally:
            if not waited:  # one that fails must not leave the others waiting
                compiled.wait(timeout=900)
    print(name, job.__name__, figures, file=sys.stderr, flush=True)
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["table"], metavar="NAME[:BATCH]")
    parser.add_argument("--precision", choices=TOLERANCES, default="float16")
    parser.add_argument("--peer", choices=["default", "max-autotune", "eager"], default="default")
    parser.add_argument("--arch", nargs="+", default=["sm_90a"])
    parser.add_argument("--layers", type=Path, help="a folder for each kernel's time, as JSON")
    options = parser.parse_args()
    sets = {"table": TABLE, "others": OTHERS}
    names = [name for each in options.names for name in sets.get(each, [each])]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context, failed = multiprocessing.get_context("spawn"), False
    rows: dict[str, list[list[Any]]] = {arch: [] for arch in options.arch}
    with context.Manager() as manager, ProcessPoolExecutor(2 * len(names), context) as pool:
        barrier = manager.Barrier(2 * len(names))
        jobs = [[pool.submit(alone, f, x, options, barrier) for f in (ours, theirs)] for x in names]
        for name, futures in zip(names, jobs, strict=True):
            if error := next(filter(None, (x.exception() for x in futures)), None):
                print(f"{name} failed: {error!r:.600}", file=sys.stderr)
                failed = True
                continue
            figures, peer = (x.result() for x in futures)
            shape = " x ".join(map(str, network_of(name).shape))
            for arch, own in figures.items():
                times = own["us"], peer["us"], peer["us"] / own["us"]
                rows[arch].append([name, shape, *times, own["seconds"], own["error"]])
                failed |= not own["error"] <= own["allowed"]
    print(tools.machine(), "\n")
    for arch, part in rows.items():
        mean = ["Geometric mean", *[""] * 3, statistics.geometric_mean(x[4] for x in part), "", ""]
        head = ["Network", "Input", f"{arch}, us", "Peer, us", "Speed-up", "Compile, s", "Error"]
        tools.table(head, [*part, mean])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
