"""How time and memory grow with a model's nodes and weights. Each case has a process of its own.

python benchmarks/import_scaling.py
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from networks import Graph

MB = 1e6


def deep(nodes: int) -> onnx.ModelProto:
    """Residual blocks of seven nodes."""
    g = Graph()
    x = g.input("x", [1, 8, 8, 8])
    for i in range(nodes // 7):
        y = g.op("Relu", g.conv_bn(x, f"a{i}", f"a{i}.bn", 8, 8, 3))
        x = g.op("Tanh", g.op("Add", x, g.conv_bn(y, f"b{i}", f"b{i}.bn", 8, 8, 1)))
    return g.model(x)


def heavy(megabytes: int) -> onnx.ModelProto:
    """Ten linear layers. Each weight is transposed, and takes in a batch norm."""
    g, size = Graph(), round((megabytes * MB / 40) ** 0.5)
    x = g.input("x", [1, size])
    for i in range(10):
        w = g.constant(g.random.random((size, size), np.float32))
        x = g.op("Relu", g.batch_norm(g.op("Gemm", x, w, transB=1), size, f"bn{i}"))
    return g.model(x)


def peak() -> float:
    """Linux carries ru_maxrss over from the parent, so its own high-water mark is preferred."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / MB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MB


def measure(path: str) -> None:
    import accc
    from accc.frontend.onnx.importer import import_onnx

    before, start = peak(), time.process_time()
    import_onnx(path)
    imported, import_peak = time.process_time(), peak()
    accc.compile(path, Path(path).with_name("out"), settings={"effort": 0})
    compiled = time.process_time()
    print(json.dumps([imported - start, import_peak - before, compiled - imported, peak()]))


def main() -> None:
    print("| Model | Import, CPU s | Import's memory, MB | Compile, CPU s | Peak, MB | Allowed |")
    print("|---|--:|--:|--:|--:|--:|")
    for build, size, unit in (
        *((deep, nodes, "nodes") for nodes in (700, 7000)),
        *((heavy, megabytes, "MB of weights") for megabytes in (50, 500)),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(build(size), path := Path(scratch, "model.onnx"))
            allowed = 3 * path.stat().st_size / MB + 500
            text = subprocess.check_output([sys.executable, __file__, path])
        seconds, memory, compiling, most = json.loads(text)
        print(
            f"| {size:,} {unit} | {seconds:.2f} | {memory:,.0f} | {compiling:.1f} | {most:,.0f} "
            f"| {allowed:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
