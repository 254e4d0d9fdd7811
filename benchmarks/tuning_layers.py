"""What the tuning benchmarks share: a model's tunable layers, and a bench that measures them."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import onnx

import accc
from accc.backends.backend import Options, pipeline_for
from accc.dialects.text import new_context
from accc.driver.source import open_source
from accc.driver.tuning.bench import Bench, open_bench
from accc.passes.looptree.configure import Layer, layers_of
from accc.targets import load_target

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import networks

__all__ = ["Lowered", "networks"]


class Lowered:
    """A model, compiled up to the stage that takes configurations."""

    def __init__(
        self, model: onnx.ModelProto, target: str, settings: Mapping[str, str], folder: Path
    ) -> None:
        pipeline = pipeline_for(load_target(target, settings), Options())
        if pipeline.tuning is None:
            sys.exit(f"the target {target} cannot be tuned")
        stage = list(pipeline.stages)[-2]
        accc.compile(model, folder, target, settings, emit=stage)
        self.source = open_source(new_context(), folder / f"{stage}.mlir", None, {}, None, None)
        self.tunable = pipeline.tuning
        self.layers = layers_of(self.source.module, self.tunable)

    def bench(self, layers: Sequence[Layer]) -> AbstractContextManager[Bench]:
        nests = [layer.nests[0] for layer in layers]
        return open_bench(self.source.target, self.tunable, nests, self.source.weights)
