"""Greedy text from a decoder that was compiled with --cache. It needs `tokenizers` 1.0 or later.

accc decoder.onnx -o out --target opencl --cache 256 --dim sequence_length=1,16
python examples/generate.py out tokenizer.json "The capital of France is"
"""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np

from accc.runtime import StatefulSession, load


def logits_after(session: StatefulSession, tokens: Sequence[int]) -> np.ndarray:
    """Adds the tokens to the cache, in the longest runs that the folder has programs for."""
    inputs = (x for program in session.programs for x in program.get_inputs())
    sizes = {x.shape[1] for x in inputs if x.name == "input_ids"}
    while tokens:
        count = max(size for size in sizes if size <= len(tokens))
        end = session.length + count
        feed = {
            "input_ids": np.array([tokens[:count]]),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(session.length, end)[None],
        }
        (logits,) = session.run(["logits"], {x.name: feed[x.name] for x in session.get_inputs()})
        tokens = tokens[count:]
    return logits[0, -1]


def generate(session: StatefulSession, prompt: Sequence[int], count: int) -> Iterator[int]:
    tokens = list(prompt)
    for _ in range(count):
        tokens = [int(logits_after(session, tokens).argmax())]
        yield tokens[0]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "tokenizer", "prompt"):
        parser.add_argument(name)
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
    session = load(arguments.folder)
    if not isinstance(session, StatefulSession):
        parser.error("compile the model with --cache")
    prompt = tokenizer.encode(arguments.prompt).ids
    print(tokenizer.decode([*prompt, *generate(session, prompt, arguments.tokens)]))


if __name__ == "__main__":
    main()
