"""Real models on `npu`: the error against onnxruntime, and the share of MACs on the accelerator.

python benchmarks/onnx_models.py [NAME...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import accc
from accc.runtime.data import random_inputs
from accc.runtime.deviation import relative_error
from accc.tools.reference import reference

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks

MODELS = [
    *(f"light_{name}" for name in networks.LIGHT),
    *("mobilenet_v2", "unet", "lstm", "minilm", "dinov2", "distilgpt2"),
]


def inputs_for(session: accc.runtime.Session) -> dict[str, np.ndarray]:
    """Seeded. Tokens are ordinary words, and the last quarter of a masked sequence is padding."""
    inputs, random = random_inputs(session.get_inputs()), np.random.default_rng(0)
    for name, x in inputs.items():
        if name in ("input_ids", "tokens"):
            x[...] = random.integers(1000, 2000, x.shape)
        elif name == "attention_mask":
            x[...] = np.arange(x.shape[1]) < x.shape[1] * 3 // 4
    return inputs


def measure(name: str) -> bool:
    model = networks.build(name)
    with tempfile.TemporaryDirectory() as scratch:
        start = time.process_time()
        program = accc.compile(model, Path(scratch, "out"), settings={"effort": 0})
        compiled = time.process_time()
        session = accc.runtime.load(program.path)
        actual = session.run(None, inputs := inputs_for(session))
        ran = time.process_time()
    expected = reference(model, inputs, [spec.name for spec in session.get_outputs()])
    error, report = max(map(relative_error, actual, expected)), program.report
    share = report["offloaded_macs"] / report["macs"]
    print(
        f"| {name} | {report['macs'] / 1e6:,.0f} | {share:.1%} | {error:.1e} "
        f"| {compiled - start:.1f} | {ran - compiled:.1f} |",
        flush=True,
    )
    return error <= 1e-4 and share >= 0.95


if __name__ == "__main__":
    print("| Model | MMACs | On the accelerator | Error | Compile, CPU s | Run, CPU s |")
    print("|---|--:|--:|--:|--:|--:|")
    sys.exit(int(False in [measure(name) for name in sys.argv[1:] or MODELS]))
