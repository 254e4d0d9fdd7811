"""What a deployment needs, without a GPU: a decoder's tokens and traffic, and the sizes of folders.

    python benchmarks/deployment.py [JOB...] [--decoder smollm2.onnx]

| Job | What it measures |
|---|---|
| `tokens` | The example's 64 greedy tokens on `opencl`, beside onnxruntime's |
| `traffic` | The DRAM bytes of a step on `npu`, over the weights and the filled cache |
| `sizes` | A folder of ResNet-50 for three batches, over one for a single batch |
| `narrow` | The folder of a model with 4-bit weights, over the model's file |

The first two take the export of SmolLM2-135M-Instruct that `torch_decoder.py` writes. The last
needs the package onnx-ir, for onnxruntime's quantiser.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import accc
from accc.runtime.deviation import relative_error
from accc.runtime.formats import Array

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import generate
import networks

PROMPT, COUNT = "The capital of France is Paris. Here is a short history of the city:", 64
CACHED, CAPACITY = 1024, 1152
TARGETS = {"npu": {}, "opencl": {}, "cuda": {"precision": "float16"}}


class Peer:
    """onnxruntime, which is handed its own past."""

    def __init__(self, model: Path) -> None:
        self._session = onnxruntime.InferenceSession(model)
        pasts = (x for x in self._session.get_inputs() if x.name.startswith("past"))
        self.past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}

    def logits_after(self, tokens: list[int]) -> Array:
        end = (start := next(iter(self.past.values())).shape[2]) + len(tokens)
        feed = {"input_ids": np.array([tokens]), "position_ids": np.arange(start, end)[None]}
        feed["attention_mask"] = np.ones((1, end), np.int64)
        logits, *present = self._session.run(None, feed | self.past)
        self.past = dict(zip(self.past, present, strict=True))
        return np.asarray(logits[0, -1])


def bytes_in(folder: Path, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def tokens(folder: Path, options: argparse.Namespace) -> bool:
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    words, peer = Tokenizer.from_file(file).compile(), Peer(options.decoder)
    prompt, theirs = list(words.encode(PROMPT).ids), list[int]()
    while len(theirs) < COUNT:
        theirs.append(int(peer.logits_after(theirs[-1:] or prompt).argmax()))
    accc.compile(options.decoder, folder, "opencl", cache=128, dims={"sequence_length": [1, 8]})
    ours = list(generate.generate(accc.runtime.load(folder), prompt, COUNT))
    print(f"{np.equal(ours, theirs).sum()} of {COUNT} tokens are equal: {words.decode(ours)!r}")
    return ours == theirs


def traffic(folder: Path, options: argparse.Namespace) -> bool:
    """With an empty cache, just past each capacity, where a step wastes most, and at 1,024."""
    report = accc.compile(options.decoder, folder, "npu", {"effort": 0}, cache=CAPACITY).report
    weights = bytes_in(options.decoder.parent, f"{options.decoder.name}*")
    print(f"the model has {weights:,} bytes, and the folder {bytes_in(folder):,}")
    session, peer, worst = accc.runtime.load(folder), Peer(options.decoder), 0.0
    ids = np.random.default_rng(0).integers(1000, 20000, CACHED).tolist()
    peer.logits_after(ids)
    whole = peer.past
    for length in sorted(
        {0, CACHED, *(x["cache"] for x in report.get("programs", ()))} - {CAPACITY}
    ):
        peer.past = {name: x[:, :, :length].copy() for name, x in whole.items()}
        needed = weights + sum(x.nbytes for x in peer.past.values())
        session.reset(peer.past if length else None)
        error = relative_error(generate.logits_after(session, [7]), peer.logits_after([7]))
        moved = session.counters["dram_bytes"]
        print(f"{length} cached: {moved:,} of {needed:,} bytes, {moved / needed:.3f}; {error=:.0e}")
        worst = max(worst, moved / needed if error < 1e-4 else np.inf)
    return worst <= 1.1


def sizes(folder: Path, options: argparse.Namespace) -> bool:
    model, ratios = networks.resnet(50), []
    for target in options.targets:
        three, one = (
            bytes_in(accc.compile(model, folder, target, TARGETS[target], dims={"batch": x}).path)
            for x in ([1, 8, 64], 1)
        )
        print(f"{target}: {three:,} bytes for three batches, {one:,} for one, {three / one:.3f}")
        ratios.append(three / one)
    return max(ratios) <= 1.25


def narrow(folder: Path, options: argparse.Namespace) -> bool:
    """MiniLM, as onnxruntime's tool quantises its products and its embeddings."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)  # the tool names every node
    exact = onnx.version_converter.convert_version(networks.minilm(False, 32), 21)
    kinds = {"op_types_to_quantize": ("MatMul", "Gather")}
    tool, ratios = MatMulNBitsQuantizer(exact, block_size=32, **kinds), []
    tool.process()
    onnx.save(tool.model.model, model := folder.with_name("model.onnx"))
    for target in options.targets:
        size = bytes_in(accc.compile(model, folder, target, TARGETS[target]).path)
        ratios.append(size / model.stat().st_size)
        print(f"{target}: {size:,} bytes for a model of {model.stat().st_size:,}, {ratios[-1]:.3f}")
    return max(ratios) <= 1.15


def main() -> int:
    jobs = {job.__name__: job for job in (tokens, traffic, sizes, narrow)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs), metavar="JOB")
    parser.add_argument("--decoder", type=Path, default=Path("smollm2.onnx"))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    options, passed = parser.parse_args(), []
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as scratch:
            passed.append(jobs[name](Path(scratch, "out"), options))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
