"""Prunes MiniLM's heads and hidden units, and compares its sentence embeddings with the dense ones.

    python benchmarks/prune_minilm.py --runs FOLDER [--options "--macs 0.7"]

The sentences are paragraphs of Python's own manual. 200 give the score, and `accc prune` gets all
the others. Results are stored in FOLDER, so a second call resumes.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from prune_cifar import pruned
from quantisation_accuracy import TOKENS, networks, sentences

OPTIONS = [
    "--macs 0.7 --strategy uniform",
    "--macs 0.7 --episodes 29 --reward-samples 48 --recover 2500",
]
SCORED, MOST = 200, 2000


def embeddings(model: Path, samples: dict[str, np.ndarray]) -> np.ndarray:
    states = onnxruntime.InferenceSession(model).run(None, samples)[0]
    sums = (states * samples["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--options", action="append", help="of one run; may be repeated")
    arguments = parser.parse_args()
    (folder := arguments.runs).mkdir(parents=True, exist_ok=True)
    model, data, samples = folder / "minilm.onnx", folder / "sentences.npz", sentences(MOST)
    onnx.save(networks.minilm(False, TOKENS), model)
    np.savez(data, **{name: x[SCORED:] for name, x in samples.items()})
    test = {name: x[:SCORED] for name, x in samples.items()}
    dense = embeddings(model, test)
    print(
        "| Options | MACs | Mean cosine | Least cosine | Processor time, s |\n" + "|---" * 5 + "|"
    )
    for options in arguments.options or OPTIONS:
        out, result = pruned(model, data, options, folder)
        cosines, macs = (embeddings(out, test) * dense).sum(axis=1), result["macs"]
        cells = macs["pruned"] / macs["dense"], cosines.mean(), cosines.min()
        figures = " | ".join(f"{x:.4f}" for x in cells)
        print(f"| `{options}` | {figures} | {result['processor_seconds']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
