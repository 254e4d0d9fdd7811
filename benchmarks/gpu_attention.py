"""Attention alone, in float16: accc beside PyTorch's flash kernel and cuDNN's.

    python benchmarks/gpu_attention.py [--others] [--arch sm_80]

accc compiles the eager spelling, untuned. All run under a CUDA graph on the same tensors, and
accc's output is checked against PyTorch's in float32.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import gpu_tools as tools
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import accc

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from layers import Attention

SHAPES = [
    Attention(32, 12, 197, 64),
    Attention(16, 12, 512, 64),
    Attention(4, 8, 1500, 64),
    Attention(4, 12, 1024, 64, causal=True),
    Attention(2, 16, 4096, 128, causal=True),
    Attention(1, 12, 128, 64),
]
# Shapes that the estimates were not fitted to.
OTHERS = [
    Attention(8, 16, 577, 80),
    Attention(2, 8, 4096, 40),
    Attention(4, 10, 1024, 64, keys=77),
    Attention(1, 16, 3000, 96, causal=True, shared=4),
    Attention(1, 4, 32768, 64, causal=True),
    Attention(4, 16, 1, 64, keys=8000, shared=2),
]
TOLERANCE = 2e-3


def compare(layer: Attention, arch: str) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        accc.compile(layer.model("float16"), folder, "cuda", {"precision": "float16", "arch": arch})
        session = accc.runtime.load(folder)
    inputs = {x.name: torch.randn(x.shape, device="cuda").half() for x in session.get_inputs()}

    def attend(backend: SDPBackend, *tensors: torch.Tensor) -> torch.Tensor:
        grouped = tensors[0].shape[1] != tensors[1].shape[1]
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                *tensors, is_causal=layer.causal, enable_gqa=grouped
            )

    wide = (x.float().repeat_interleave(layer.heads // x.shape[1], 1) for x in inputs.values())
    expected = attend(SDPBackend.EFFICIENT_ATTENTION, *wide).double()
    error = tools.relative_error(session.run(None, inputs)[0], expected)
    ours = tools.microseconds(lambda: session.run(None, inputs))
    flash, cudnn = (
        tools.microseconds(lambda x=x: attend(x, *inputs.values()))
        for x in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)
    )
    length = f"{layer.queries} by {layer.keys}" if layer.keys else layer.queries
    name = f"{layer.batch}, {layer.heads}, {length}, {layer.width}{', causal' * layer.causal}"
    return [name, ours, flash, cudnn, flash / ours, cudnn / ours, error]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--others", action="store_true", help="take the shapes not fitted to")
    parser.add_argument("--arch", default="sm_90a")
    arguments = parser.parse_args()
    rows = [compare(x, arguments.arch) for x in (OTHERS if arguments.others else SHAPES)]
    means = [statistics.geometric_mean(row[column] for row in rows) for column in (4, 5)]
    print(tools.machine(), "\n")
    head = ["Batch, heads, length, width", "accc, us", "Flash, us", "cuDNN, us"]
    last = ["Geometric mean", "", "", "", *means, ""]
    tools.table([*head, "Over flash", "Over cuDNN", "Error"], [*rows, last])
    return 0 if all(row[-1] <= TOLERANCE for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
