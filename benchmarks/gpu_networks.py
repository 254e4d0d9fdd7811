"""Whole ResNets on a GPU: accc beside eager PyTorch with cuDNN, both under a CUDA graph.

    python benchmarks/gpu_networks.py [--networks 18 50] [--batches 1 64] [--precisions float16]

The peer has batch norm folded, `cudnn.benchmark` on, and the faster of its two memory formats. It
gets its input already in that format and precision; accc's time includes converting float32 NCHW.
Both have the same weights, and accc's output is checked against PyTorch's in float64.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from onnx import numpy_helper
from torch.fx.experimental.optimization import fuse

import accc

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks

TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}


def capture(function: Callable[[], Any]) -> Any:
    for _ in range(3):
        function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def microseconds(function: Callable[[], Any], rounds: int = 15, calls: int = 10) -> float:
    """The median time on the device of one call."""
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        function()
        start.record()
        for _ in range(calls):
            function()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / calls)
    return statistics.median(times)


def eager_microseconds(module: Any, x: Any, precision: str) -> float:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = getattr(torch, "float32" if precision == "tf32" else precision)
    times = []
    for layout in (torch.contiguous_format, torch.channels_last):
        peer = copy.deepcopy(module).to(dtype, memory_format=layout)
        given = x.to(dtype, memory_format=layout)
        times.append(microseconds(capture(lambda peer=peer, given=given: peer(given)).replay))
    return min(times)


def print_layers(graph: Any, report: dict[str, Any]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(3):
            graph.replay()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.name == "accc_kernel"]
    events.sort(key=lambda event: event.time_range.start)
    for layer, event in zip(report["layers"], events[-len(report["layers"]) :], strict=True):
        took = event.device_time
        rate = 2 * layer["macs"] / took / 1e6
        print(f"  {layer['name']:22} {took:7.1f} us {rate:4.0f} TFLOP/s  {layer['schedule']}")


def compare(model: Any, module: Any, batch: int, precision: str, layers: bool) -> tuple[str, bool]:
    x = torch.randn(batch, 3, 224, 224, device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        program = accc.compile(model, folder, "cuda", {"precision": precision}, {"image": x.shape})
        compiling = time.perf_counter() - start
        session = accc.runtime.load(folder)

    def run() -> Any:
        return session.run(None, {"image": x})[0]

    expected = copy.deepcopy(module).double()(x.double())
    error = float((run() - expected).norm() / expected.norm())
    graph = capture(run)
    ours, called = microseconds(graph.replay), microseconds(run)
    peer = eager_microseconds(module, x, precision)
    if layers:
        print_layers(graph, program.report)
    figures = f"{ours:.0f} | {called:.0f} | {peer:.0f} | {peer / ours:.2f} | {error:.1e}"
    return f"{batch} | {precision} | {figures} | {compiling:.0f}", error <= TOLERANCES[precision]


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", type=int, choices=[18, 50], default=[18, 50])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument(
        "--precisions", nargs="+", choices=TOLERANCES, default=["float16", "float32"]
    )
    parser.add_argument("--layers", action="store_true", help="print the time of each kernel")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    rows, all_right = [], True
    for depth in arguments.networks:
        model, module = networks.resnet(depth), getattr(torchvision.models, f"resnet{depth}")()
        state = {t.name: torch.tensor(numpy_helper.to_array(t)) for t in model.graph.initializer}
        module.load_state_dict(state)
        module = fuse(module.eval()).cuda()
        for precision in arguments.precisions:
            for batch in arguments.batches:
                row, right = compare(model, module, batch, precision, arguments.layers)
                rows.append(f"| ResNet-{depth} | {row} |" + ("" if right else " WRONG"))
                all_right &= right
    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n")
    print(
        "| Network | Batch | Precision | accc, us | accc by `run`, us | Eager, us | Speed-up ",
        end="",
    )
    print("| Error | Compile, s |\n" + "|---" * 9 + "|", *rows, sep="\n")
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
