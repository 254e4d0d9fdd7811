"""Compiles and simulates ResNets on `npu`, each step in a fresh process.

    python benchmarks/npu_networks.py [--networks resnet18 resnet50] [--buffers 64KiB 512KiB]

The peer of the simulator is onnxruntime, on the same image and cores. The peer of COSMA is the
default order with greedy eviction, on the same Pareto sets of tilings.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

NETWORKS = Path(__file__).parent.parent / "examples" / "networks.py"

PEER = """
import sys, time, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
feed = {"image": numpy.random.default_rng(0).standard_normal((1, 3, 224, 224), numpy.float32)}
session.run(None, feed)
start = time.perf_counter()
session.run(None, feed)
print(time.perf_counter() - start)
"""


def python(*arguments: object) -> tuple[Any, float, float]:
    """What a new interpreter prints, as JSON; its seconds; and its peak memory in GB."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return json.loads(printed or "null"), time.perf_counter() - start, peak


def measure(model: Path, buffer: str, out: Path) -> str:
    def accc(*arguments: object) -> tuple[Any, float, float]:
        return python("-m", "accc", *arguments, "--json")

    greedy, _, _ = accc(model, "-o", out, "--set", f"buffer={buffer}", "--set", "effort=0")
    report, compiling, compile_peak = accc(model, "-o", out, "--set", f"buffer={buffer}")
    run, running, run_peak = accc("run", out)
    check, _, _ = accc("check", out, "--model", model)
    peer, _, _ = python("-c", PEER, model)
    moved = run["counters"]["dram_bytes"]
    if moved != report["dram_bytes"]:
        sys.exit(f"the simulator moved {moved} bytes, and the report says {report['dram_bytes']}")
    cells = [
        *(model.stem, buffer, f"{moved:,}", report["status"]),
        f"{moved / report['floor_bytes']:.3f}",
        f"{report['seconds'] * 1e3:.2f}",
        f"{report['seconds'] / report['floor_seconds']:.3f}",
        f"{report['seconds'] * report['joules'] / greedy['seconds'] / greedy['joules']:.3f}",
        f"{max(check['relative_errors'].values()):.1e}",
        *(f"{compiling:.1f}", f"{running:.1f}", f"{run['seconds'] / peer:.0f}"),
        f"{max(compile_peak, run_peak):.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--buffers", nargs="+", default=["64KiB", "512KiB"])
    arguments = parser.parse_args()
    headings = ["Network", "Buffer", "DRAM bytes", "Status", "Over floor", "Time, ms"]
    headings += ["Over floor", "Energy times delay, over greedy", "Error"]
    headings += ["Compile, s", "`accc run`, s", "Simulation over onnxruntime", "Peak, GB"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for network in arguments.networks:
            python(NETWORKS, network, model := Path(folder, f"{network}.onnx"))
            for buffer in arguments.buffers:
                print(measure(model, buffer, Path(folder, "out")), flush=True)


if __name__ == "__main__":
    main()
