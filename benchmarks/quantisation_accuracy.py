"""What pretrained networks lose when `--calibrate` quantises them, on data that it did not see.

    python benchmarks/quantisation_accuracy.py [NETWORK...] [--programs NAME...] [--samples N]

Each program's IR is run on the host just after its formats are assigned, which needs no device and
is what `accc check` holds the compiled program to. The text is the prose of Python's own
documentation, which every Python has. The images are read from `vision/` under ACCC_DATA.
"""

import argparse
import io
import os
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from accc.backends.backend import Options, pipeline_for
from accc.dialects import nn
from accc.dialects.attributes import format_of
from accc.dialects.nn.evaluation import Evaluator, tensor_ops
from accc.frontend.onnx.importer import import_onnx
from accc.runtime.formats import Array, width
from accc.targets import load_target
from accc.tools.reference import reference_runner

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import networks

VISION = Path(os.environ.get("ACCC_DATA", Path(__file__).parents[2] / "shared" / "data"), "vision")
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
TOKENS, CALIBRATION = 64, 32
PROGRAMS = {
    "cuda_int8": ("cuda", {"precision": "int8"}),
    "cuda_fp8": ("cuda", {"precision": "fp8"}),
    "npu_int8": ("npu", {"format": "int8"}),
    "cuda_int4": ("cuda", {"precision": "float16", "weights": "int4"}),
    "npu_int8_int4": ("npu", {"format": "int8", "weights": "int4"}),
    "vta": ("vta", {}),
}
Data = dict[str, Array]


def paragraphs() -> list[str]:
    found = {" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")}
    prose = sorted(x for x in found if len(x) > 80 and not re.search(r">>>|::=|[*=|+-]{3}", x))
    return [prose[i] for i in np.random.default_rng(0).permutation(len(prose))]


def tokenizer(repository: str) -> Any:
    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()


def sentences(count: int) -> Data:
    words = tokenizer("Xenova/all-MiniLM-L6-v2")
    padded = (words.encode(text).ids for text in paragraphs())  # to 128 tokens
    ids = np.array([x[:TOKENS] for x in padded if not x[TOKENS]][:count])
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}


def long_texts(count: int, tokens: int = 512) -> Data:
    """Paragraphs run together, and padded from a random length on."""
    words, texts = tokenizer("Xenova/all-MiniLM-L6-v2"), iter(paragraphs())
    ids = np.zeros((count, tokens), np.int64)
    lengths = np.random.default_rng(0).integers(tokens // 2, tokens, count, endpoint=True)
    for row, length in zip(ids, lengths, strict=True):
        own = list[int]()
        while len(own) < length:
            first, *inner, last = filter(None, words.encode(next(texts)).ids)
            own += inner
        row[:length] = first, *own[: length - 2], last
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}


def passages(count: int) -> Data:
    words = tokenizer(networks.PRETRAINED["distilgpt2"])
    encoded = (words.encode(text).ids for text in paragraphs())
    return {"input_ids": np.array([x[:TOKENS] for x in encoded if len(x) >= TOKENS][:count])}


def images(count: int) -> Data:
    sample = np.load(VISION / "imagenet_sample_1000.npz")
    jpegs = np.split(sample["jpeg_bytes"], sample["offsets"][1:-1])
    chosen = np.random.default_rng(0).permutation(len(jpegs))[:count]
    pixels = np.stack([Image.open(io.BytesIO(jpegs[i].tobytes())).convert("RGB") for i in chosen])
    normalised = (pixels / np.float32(255) - MEAN) / DEVIATION
    return {"image": normalised.transpose(0, 3, 1, 2), "labels": sample["labels"][chosen]}


def embedding(states: Array, sample: Data) -> Array:
    total = (states * sample["attention_mask"][..., None]).sum((0, 1))
    return np.asarray(total / np.linalg.norm(total))


def surprise(logits: Array, sample: Data) -> Array:
    shifted = logits[0, :-1] - logits[0, :-1].max(1, keepdims=True)
    chosen = shifted[range(TOKENS - 1), sample["input_ids"][0, 1:]]
    return np.asarray(np.log(np.exp(shifted).sum(1)) - chosen)


def cosine(ours: Array, exact: Array, data: Data) -> tuple[str, bool]:
    mean = (ours * exact).sum(1).mean()
    return f"mean cosine {mean:.4f}", mean >= 0.99


def perplexity(ours: Array, exact: Array, data: Data) -> tuple[str, bool]:
    after, before = np.exp(ours.mean()), np.exp(exact.mean())
    return (
        f"perplexity {before:.1f} to {after:.1f}, {after / before - 1:+.1%}",
        after < 1.05 * before,
    )


def top_1(ours: Array, exact: Array, data: Data) -> tuple[str, bool]:
    after, before = ((x.argmax(1) == data["labels"]).mean() for x in (ours, exact))
    agreement = (ours.argmax(1) == exact.argmax(1)).mean()
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact - exact.mean(1, keepdims=True))
    text = f"top-1 {before:.1%} to {after:.1%}, agreement {agreement:.1%}, error {error:.3f}"
    return text, before - after <= 0.01


@dataclass(frozen=True)
class Network:
    """`kept` is what the `score` needs of one sample's output."""

    model: Callable[[], onnx.ModelProto]
    data: Callable[[int], Data]
    kept: Callable[[Array, Data], Array]
    score: Callable[[Array, Array, Data], tuple[str, bool]]
    samples: int


def pretrained(name: str, build: Callable[..., onnx.ModelProto]) -> Callable[[], onnx.ModelProto]:
    return lambda: build(networks.pretrained_weights(name))


NETWORKS = {
    "minilm": Network(lambda: networks.minilm(False, TOKENS), sentences, embedding, cosine, 64),
    "minilm512": Network(lambda: networks.minilm(False, 512), long_texts, embedding, cosine, 8),
    "distilgpt2": Network(
        pretrained("distilgpt2", networks.distilgpt2), passages, surprise, perplexity, 32
    ),
    "resnet50": Network(
        pretrained("resnet50", lambda state: networks.resnet(50, state)),
        images,
        lambda logits, sample: logits[0],
        top_1,
        200,
    ),
}


def quantised(model: onnx.ModelProto, program: str, calibration: Data) -> tuple[Any, float]:
    """An evaluator of the program, and the share of multiply-accumulates that are in 8 bits."""
    name, settings = PROGRAMS[program]
    target = load_target(name, settings)
    module, weights = import_onnx(model, {k: (1, *x.shape[1:]) for k, x in calibration.items()})
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(data := Path(scratch, "data.npz"), **calibration)
        pipeline = pipeline_for(target, Options(data))
        pipeline.round(module, target, weights)
    ops: list[nn.TensorOp] = tensor_ops(module)
    narrow = sum(op.macs for op in ops if all(width(format_of(x)) == 1 for x in op.operands[:2]))
    return Evaluator(module, weights, pipeline.calls(True)), narrow / sum(op.macs for op in ops)


def measure(name: str, programs: list[str], count: int | None) -> bool:
    network, passed = NETWORKS[name], True
    model, data = network.model(), network.data(CALIBRATION + (count or network.samples))
    inputs = [value.name for value in model.graph.input]
    calibration = {key: data[key][:CALIBRATION] for key in inputs}
    data = {key: x[CALIBRATION:] for key, x in data.items()}
    feeds = [{key: data[key][i : i + 1] for key in inputs} for i in range(len(data[inputs[0]]))]
    run = reference_runner(model, inputs, [model.graph.output[0].name])
    exact = np.stack([network.kept(run(feed)[0], feed) for feed in feeds])
    for program in programs:
        evaluator, share = quantised(model, program, calibration)
        ours = [network.kept(evaluator.outputs(list(feed.values()))[0], feed) for feed in feeds]
        text, good = network.score(np.stack(ours), exact, data)
        print(f"{name} {program}, {len(feeds)} samples: {text}; {share:.0%} in 8 bits", flush=True)
        passed &= bool(good) or not program.endswith("int8")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS)[:3])
    parser.add_argument("--samples", type=int)
    arguments = parser.parse_args()
    passed = [measure(name, arguments.programs, arguments.samples) for name in arguments.networks]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
