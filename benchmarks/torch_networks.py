"""Networks of torchvision, timm and transformers, with seeded weights, as PyTorch exports them.

    python benchmarks/torch_networks.py FOLDER [NAME ...] [--layers 2] [--torchscript] [--eager]

`TABLE` holds the networks that accc's kernels were tuned on, and `OTHERS` some that they were not.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Network:
    """`build` takes a transformer's options. The input is token ids if its `shape` has rank 2."""

    build: Callable[[dict[str, Any]], torch.nn.Module]
    shape: tuple[int, ...]

    def module(self, layers: int | None = None, attention: str = "sdpa") -> torch.nn.Module:
        """Biases and scales are random, and batch norms have met data, as after training."""
        torch.manual_seed(0)
        depth = {"num_hidden_layers": layers} if layers else {}
        module = self.build({"attn_implementation": attention, **depth})
        norms = [x for x in module.modules() if isinstance(x, torch.nn.BatchNorm2d)]
        with torch.no_grad():
            for parameter in (x for x in module.parameters() if x.squeeze().dim() == 1):
                parameter += 0.1 * torch.randn_like(parameter)
            for parameter in (x for x in module.parameters() if not x.any()):
                parameter.normal_(0, 0.02)  # or a head of zeros would hide every error
            module.eval()
            for norm in norms:
                norm.train().momentum = 1.0
            if norms:
                module(torch.randn(4, *self.shape[1:]))
        return module.eval()

    def input(self) -> torch.Tensor:
        seed = torch.Generator().manual_seed(1)
        if len(self.shape) == 2:
            return torch.randint(30000, self.shape, generator=seed)
        return torch.randn(self.shape, generator=seed)

    def export(self, module: torch.nn.Module, path: Path, torchscript: bool = False) -> None:
        names = {"input_names": ["x"], "output_names": ["y"]}
        with torch.no_grad():
            torch.onnx.export(
                module, (self.input(),), path, dynamo=not torchscript, verbose=False, **names
            )


class _HiddenStates(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).last_hidden_state


def _transformer(kind: str, shape: tuple[int, ...], **sizes: Any) -> Network:
    """The model without its head; of Whisper and T5, the encoder."""

    def build(options: dict[str, Any]) -> torch.nn.Module:
        import transformers

        config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
        config.num_hidden_layers = options.get("num_hidden_layers", config.num_hidden_layers)
        attention = options["attn_implementation"]
        model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        return _HiddenStates(model.encoder if config.is_encoder_decoder else model)

    return Network(build, shape)


def _timm(name: str, batch: int, size: int = 224) -> Network:
    def build(options: dict[str, Any]) -> torch.nn.Module:
        import timm

        timm.layers.set_fused_attn(options["attn_implementation"] != "eager")
        layers = options.get("num_hidden_layers") if name.startswith(("vit", "deit")) else None
        return timm.create_model(name, **({"depth": layers} if layers else {}))

    return Network(build, (batch, 3, size, size))


def _torchvision(name: str, batch: int) -> Network:
    def build(_: dict[str, Any]) -> torch.nn.Module:
        import torchvision

        return torchvision.models.get_model(name)

    return Network(build, (batch, 3, 224, 224))


def _decoder(width: int, inner: int, heads: int, groups: int) -> dict[str, int]:
    return {
        "vocab_size": 32000,
        "num_hidden_layers": 12,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
    }


TABLE = {
    "whisper": _transformer(
        "whisper",
        (4, 80, 3000),
        d_model=512,
        encoder_layers=6,
        encoder_attention_heads=8,
        encoder_ffn_dim=2048,
        decoder_layers=1,
        decoder_attention_heads=8,
    ),
    "gpt2": _transformer("gpt2", (4, 1024)),
    "llama": _transformer("llama", (1, 2048), **_decoder(576, 1536, 9, 3)),
    "bert": _transformer("bert", (16, 512)),
    "vit": _timm("vit_base_patch16_224", 32),
    "efficientnet": _torchvision("efficientnet_b0", 32),
    "bert_short": _transformer("bert", (1, 128)),
    "densenet": _torchvision("densenet121", 32),
    "convnext": _timm("convnext_tiny", 32),
    "resnet50": _torchvision("resnet50", 64),
}
OTHERS = {
    "swin": _timm("swin_tiny_patch4_window7_224", 32),
    "mobilenet_v3": _timm("mobilenetv3_large_100", 64),
    "regnet": _timm("regnety_016", 32),
    "deit": _timm("deit3_small_patch16_224", 64),
    "mixer": _timm("mixer_b16_224", 32),
    "inception": _timm("inception_v3", 32, 299),
    "t5": _transformer("t5", (8, 512)),
    "distilbert": _transformer("distilbert", (32, 128)),
    "qwen2": _transformer("qwen2", (2, 1024), **_decoder(896, 4864, 14, 2)),
    "gpt_neox": _transformer("gpt_neox", (2, 2048), **_decoder(768, 3072, 12, 12)),
}
NETWORKS = TABLE | OTHERS
NETWORKS |= {name: _torchvision(name, 64) for name in ("resnet18", "mobilenet_v2")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(TABLE), metavar="NAME")
    parser.add_argument("--layers", type=int, help="of a transformer")
    parser.add_argument("--torchscript", action="store_true", help="use the older exporter")
    parser.add_argument("--eager", action="store_true", help="spell attention without SDPA")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        network = NETWORKS[name]
        module = network.module(arguments.layers, "eager" if arguments.eager else "sdpa")
        network.export(module, arguments.folder / f"{name}.onnx", arguments.torchscript)


if __name__ == "__main__":
    main()
