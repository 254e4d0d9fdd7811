"""Times ResNet-18 on an OpenCL CPU device beside onnxruntime, on the same cores.

    python benchmarks/opencl_resnet.py [--tune 120]

Both use every core that the process may; choose them with `taskset`. Medians are of `session.run`.
The two take turns, with a pause in which the other's threads stop spinning. `--tune 0` measures
nothing, and so takes what the history holds. On a busy machine, compare the processor times on one
core, where no thread spins.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median

CORES = len(os.sched_getaffinity(0))
os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = str(CORES)

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
from tuning_layers import networks  # noqa: E402

import accc  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", type=float, default=120, metavar="SECONDS")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = networks.resnet(18)
    with tempfile.TemporaryDirectory() as scratch:
        folder, tune = Path(scratch, "out"), arguments.tune or None
        report = accc.compile(model, folder, "opencl", {"device": "cpu"}, tune=tune).report
        ours = accc.runtime.load(folder)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    peer = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    actual, expected = (session.run(None, feed)[0] for session in (ours, peer))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    times: dict[object, list[tuple[float, float]]] = {ours: [], peer: []}
    for session in [ours, peer] * arguments.rounds:
        time.sleep(0.3)
        for _ in range(12):
            start, used = time.perf_counter(), time.process_time()
            session.run(None, feed)
            times[session].append((time.perf_counter() - start, time.process_time() - used))
    origins = [layer["config_origin"] for layer in report["layers"] if "config" in layer]
    print(f"{origins.count('measured')} of {len(origins)} layers tuned; relative error {error:.1e}")
    for name, clock in (("wall clock", 0), ("processor time", 1)):
        a, b = (median(pair[clock] for pair in times[x]) * 1e3 for x in (ours, peer))
        print(f"{CORES} cores, {name}: accc {a:.1f} ms, onnxruntime {b:.1f} ms, ratio {a / b:.2f}")


if __name__ == "__main__":
    main()
