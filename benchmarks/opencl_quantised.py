"""Times networks that onnxruntime's tool has quantised on OpenCL, beside their float form.

    python benchmarks/opencl_quantised.py [NETWORK...] [--device cpu]

Nothing is tuned. The two programs take turns, and a time is the median of `session.run`: processor
time on a CPU, which other jobs disturb less. The error is against onnxruntime on the same file.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from gpu_quantised import Images, networks, normal
from onnxruntime import quantization

import accc
from accc.runtime.deviation import relative_error
from accc.tools.reference import reference

NETWORKS = {
    "resnet18": lambda: networks.resnet(18),
    "resnet50": lambda: networks.resnet(50),
    "mobilenet_v2": networks.mobilenet_v2,
}
# A tie that rounds the other way spreads through a network, and further with dynamic scales.
TOLERANCE = 5e-2


def saved(name: str, exact: Path, narrow: Path) -> dict[str, np.ndarray]:
    """Writes both forms, and gives an input. MiniLM is published dynamically quantised."""
    if name == "minilm":
        for path in (exact, narrow):
            onnx.save(networks.minilm(path is narrow), path)
        ids = np.random.default_rng(0).integers(2000, 12000, (1, 128))
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    onnx.save(NETWORKS[name](), exact)
    quantization.quant_pre_process(exact, exact, skip_symbolic_shape=True)
    quantization.quantize_static(exact, narrow, Images(), per_channel=True)
    return {"image": normal(1, 3, 224, 224)}


def compare(name: str, device: str, folder: Path) -> bool:
    exact, narrow = folder / "float.onnx", folder / "int8.onnx"
    feed, sessions = saved(name, exact, narrow), []
    for model in (exact, narrow):
        program = accc.compile(model, model.with_suffix(""), "opencl", {"device": device})
        sessions.append(accc.runtime.load(program.path))
    (expected,) = reference(narrow, feed, [x.name for x in sessions[1].get_outputs()])
    error = relative_error(sessions[1].run(None, feed)[0], expected)
    clock, times = time.process_time if device == "cpu" else time.perf_counter, [[], []]
    for turn in range(40):
        start = clock()
        sessions[turn % 2].run(None, feed)
        times[turn % 2].append(clock() - start)
    floats, integers = (median(each) * 1e3 for each in times)
    print(
        f"{name}: float32 {floats:.2f} ms, int8 {integers:.2f} ms, {floats / integers:.2f}x; "
        f"error {error:.1e}"
    )
    return error <= TOLERANCE * (3 if name == "minilm" else 1) and integers <= floats


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=[*NETWORKS, "minilm"])
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        passed = [compare(name, arguments.device, Path(scratch)) for name in arguments.networks]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
