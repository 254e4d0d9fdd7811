"""Products with narrow weights on a GPU, beside cuBLAS on the same weights in float16.

    python benchmarks/gpu_narrow.py [--quick]

Both sides go round enough copies of their weights that these come from DRAM. Nothing is tuned, and
a time is the median of a CUDA graph. The error is against float64 on the widened weights.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import accc
from accc.runtime.narrow import NarrowWeights, pack

# The copies together are several times an H100's L2.
ROTATED_BYTES = 160 << 20
TOLERANCES = {"float16": 1e-3, "float32": 1e-5}


@dataclass(frozen=True)
class Case:
    rows: int
    columns: int = 11008
    channels: int = 4096
    block: int = 32
    zeros: bool = False
    bits: int = 4
    format: str = "float16"

    def weights(self) -> NarrowWeights:
        random, (n, k) = np.random.default_rng(0), (self.columns, self.channels)
        packed = random.integers(0, 256, (n, k * self.bits // 8), np.uint8)
        scales = random.uniform(0.02, 0.06, (n, k // self.block)) / 2**self.bits
        zeros = np.full((1, 1), 1 << self.bits - 1, np.uint8)
        if self.zeros:
            zeros = random.integers(0, 1 << self.bits, scales.shape, np.uint8)
        parts = packed, scales.astype(self.format), zeros
        return NarrowWeights((n, k), self.bits, 1, (1, self.block), *parts)

    def model(self) -> onnx.ModelProto:
        w, element = self.weights(), helper.np_dtype_to_tensor_dtype(np.dtype(self.format))
        arrays = {"w": w.packed.reshape(*w.scales.shape, -1), "scales": w.scales}
        arrays |= {"zeros": pack(w.zeros, w.bits, 1)} if self.zeros else {}
        sizes = {"K": self.channels, "N": self.columns, "bits": w.bits, "block_size": self.block}
        graph = helper.make_graph(
            [
                helper.make_node(
                    "MatMulNBits", ["x", *arrays], ["y"], domain="com.microsoft", **sizes
                )
            ],
            "product",
            [helper.make_tensor_value_info("x", element, [self.rows, self.channels])],
            [helper.make_tensor_value_info("y", element, None)],
            [numpy_helper.from_array(x, name) for name, x in arrays.items()],
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets)


QUICK = [Case(1), Case(16), Case(16, block=128, zeros=True), Case(16, 4096, 11008), Case(512)]
CASES = [
    *QUICK,
    *(Case(8), Case(1, block=128), Case(1, 4096, 11008), Case(1, 4096, 4096), Case(64)),
    *(Case(16, zeros=True), Case(16, bits=8, block=128), Case(1, format="float32")),
]


def build(case: Case, folder: Path) -> float:
    """The size of the folder over that of the model."""
    accc.compile(model := case.model(), folder, "cuda")
    return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file()) / model.ByteSize()


def measure(case: Case, folder: Path) -> list[Any]:
    import gpu_tools as tools
    import torch

    stored = case.weights()
    w = torch.from_numpy(stored.values()).cuda()
    x = torch.randn(case.rows, case.channels, device="cuda").to(getattr(torch, case.format))
    count = -(-ROTATED_BYTES // stored.nbytes)
    sessions = cycle([accc.runtime.load(folder) for _ in range(count)])
    error = tools.relative_error(next(sessions).run(None, {"x": x})[0], x.double() @ w.double().T)
    if not error < TOLERANCES[case.format]:
        raise SystemExit(f"{case} has an error of {error}")
    ours = tools.microseconds(lambda: next(sessions).run(None, {"x": x}), calls=2 * count)
    copies, half = cycle([w.half() for _ in range(count)]), x.half()
    peer = tools.microseconds(lambda: half @ next(copies).T, calls=2 * count)
    return [ours, peer, peer / ours, error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the first few cases")
    cases = QUICK if parser.parse_args().quick else CASES
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(mp_context=spawn) as pool:
        folders = [Path(scratch, str(number)) for number in range(len(cases))]
        sizes = pool.map(build, cases, folders)
        import gpu_tools as tools

        print(tools.machine())
        head = [*vars(cases[0]), "accc, us", "cuBLAS, us", "Ratio", "Error", "Folder over model"]
        rows = zip(cases, folders, list(sizes), strict=True)
        tools.table(head, ([*vars(x).values(), *measure(x, at), size] for x, at, size in rows))


if __name__ == "__main__":
    main()
