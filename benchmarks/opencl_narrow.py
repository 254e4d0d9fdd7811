"""Products with 4-bit weights on the OpenCL device, beside the same products in float32.

    python benchmarks/opencl_narrow.py [COLUMNS CHANNELS]

Nothing is tuned. Times are processor time, which suits a CPU. The error is between the two.
"""

import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gpu_narrow import Case
from onnx import helper, numpy_helper

import accc
from accc.runtime.deviation import relative_error


def timed(model: Any, x: Any) -> tuple[float, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        session = accc.runtime.load(accc.compile(model, Path(scratch, "out"), "opencl").path)
        run = partial(session.run, None, {"x": x})
        return min(timeit.repeat(run, timer=time.process_time, number=1, repeat=8)) * 1e3, run()[0]


def main() -> None:
    columns, channels = map(int, sys.argv[1:] or (11008, 4096))
    print("| Rows | 4 bits, ms | float32, ms | Ratio | Error |\n|---|---|---|---|---|")
    for rows in (1, 16, 128):
        case = Case(rows, columns, channels, format="float32")
        x = np.random.default_rng(0).standard_normal((rows, channels), np.float32)
        narrow, actual = timed(model := case.model(), x)
        del model.graph.initializer[:]
        model.graph.initializer.append(numpy_helper.from_array(case.weights().values().T, "w"))
        model.graph.node[0].CopyFrom(helper.make_node("MatMul", ["x", "w"], ["y"]))
        wide, expected = timed(model, x)
        error = relative_error(actual, expected)
        print(f"| {rows} | {narrow:.3g} | {wide:.3g} | {wide / narrow:.2f} | {error:.0e} |")


if __name__ == "__main__":
    main()
