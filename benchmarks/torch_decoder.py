"""Exports a causal language model of transformers with its past, as PyTorch's exporter writes it.

    python benchmarks/torch_decoder.py OUT.onnx [--name HuggingFaceTB/SmolLM2-135M-Instruct]

Without a name, the model has SmolLM2-135M's sizes and seeded weights.
"""

import argparse
from pathlib import Path

import torch
import transformers

SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def decoder(name: str | None = None, layers: int = 30) -> torch.nn.Module:
    torch.manual_seed(0)
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    config = transformers.LlamaConfig(num_hidden_layers=layers, **SMOLLM2)
    return transformers.LlamaForCausalLM(config).eval()


class _WithPast(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        output = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True)
        return (output.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values)))


def export(model: torch.nn.Module, path: Path) -> None:
    with torch.no_grad():
        cache = model(torch.ones(2, 5, dtype=torch.long), use_cache=True).past_key_values
    past = [x.contiguous() for layer in cache.layers for x in (layer.keys, layer.values)]
    names = [f"{i}.{part}" for i in range(len(cache.layers)) for part in ("key", "value")]
    lengths = {"input_ids": "sequence", "attention_mask": "total", "position_ids": "sequence"}
    inputs = [torch.ones(2, 8 if x == "total" else 3, dtype=torch.long) for x in lengths.values()]
    shapes = [{0: "batch", 1: f"{x}_length"} for x in lengths.values()]
    torch.onnx.export(
        _WithPast(model).eval(),
        (*inputs, past),
        path,
        input_names=[*lengths, *(f"past_key_values.{x}" for x in names)],
        output_names=["logits", *(f"present.{x}" for x in names)],
        dynamic_shapes=(*shapes, [{0: "batch", 2: "past_length"}] * len(past)),
        verbose=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--name", help="of a model on Hugging Face")
    arguments = parser.parse_args()
    export(decoder(arguments.name), arguments.output)
