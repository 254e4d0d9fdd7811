"""What the builders of `--tune` do: take IR to a compiled folder without a report."""

import json
from collections.abc import Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.backends.backend import TILED_STAGE, Options, pipeline_for
from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.looptree.config import CONFIG
from accc.dialects.program import note
from accc.dialects.text import from_text, new_context
from accc.dialects.weights import Weights, attach_weights, weights_of
from accc.driver.output import publish
from accc.driver.tuning.candidates import PRODUCTS, run_seeded
from accc.passes.looptree.configure import ConfigurePass
from accc.runtime.loader import load
from accc.targets import Target
from accc.tuning.space import Config

IR = "layer.mlir"


def build_layer(target: Target[Any], layer: Path, config: Config | None, folder: Path) -> None:
    """One nest, in this configuration or else in the back end's default."""
    ctx, module = _read(layer)
    for op in program.main_block(module).ops:
        if isinstance(op, lt.NestOp) and config is not None:
            op.attributes[CONFIG] = program.to_attribute(config)
    _finish(target, ctx, module, folder, from_history=False)


def build_program(
    target: Target[Any],
    passes: Sequence[ModulePass],
    key: str,
    source: Path,
    notes: Mapping[int, Any],
    folder: Path,
) -> None:
    """The ops at some positions get `notes` under `key`, and then the program takes `passes`."""
    ctx, module = _read(source)
    block = program.main_block(module)
    for number, op in enumerate(block.ops):
        if number in notes:
            op.attributes[key] = program.to_attribute(notes[number] | {"layer": number})
    for each in passes:
        each.apply(ctx, module)
    _finish(target, ctx, module, folder, from_history=True)
    noted = (note(op, key) or {} for op in block.ops if isinstance(op, lt.NestOp))
    (folder / PRODUCTS).write_text(json.dumps(["layer" in x for x in noted]))


def _read(source: Path) -> tuple[Context, ModuleOp]:
    ctx = new_context()
    module = from_text(ctx, (source / IR).read_text("utf-8"))
    attach_weights(ctx, Weights.open(module, source))
    return ctx, module


def _finish(
    target: Target[Any], ctx: Context, module: ModuleOp, folder: Path, from_history: bool
) -> None:
    """Run the stages from tiling on, and write the folder."""
    pipeline, weights = pipeline_for(target, Options()), weights_of(ctx, module)
    stages = dropwhile(lambda stage: stage != TILED_STAGE, pipeline.stages)
    for each in (each for stage in stages for each in pipeline.stages[stage]):
        if from_history or not isinstance(each, ConfigurePass):
            each.apply(ctx, module)
    emitted, block = pipeline.emit(module, target, weights), program.main_block(module)
    if pipeline.build:
        pipeline.build(emitted)
    manifest: dict[str, Any] = {"backend": target.backend, "target": target.describe()}
    for role, values in (("inputs", block.args), ("outputs", program.returned(block))):
        manifest[role] = [
            {"name": f"{role}{i}", "shape": shape_of(x), "dtype": format_of(x)}
            for i, x in enumerate(values)
        ]
    stored = weights.used_by(module) if emitted.weights is None else emitted.weights
    publish(folder, manifest, emitted.files, stored)
    if pipeline.tuning and pipeline.tuning.compiled_at_run:
        run_seeded(load(folder), 0)
