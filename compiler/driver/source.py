"""What a compilation starts from: an ONNX model, or IR that was emitted earlier."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import DiagnosticException, ParseError

from accc.dialects import program
from accc.dialects.text import from_text
from accc.dialects.weights import Weights
from accc.driver.pipelines import PORTABLE_STAGE
from accc.frontend.onnx_file import Model
from accc.frontend.onnx_importer import import_onnx
from accc.runtime.errors import Error
from accc.targets import Target, load_target

DEFAULT_TARGET = "npu"


@dataclass(frozen=True)
class Source:
    """`stage` is the last one that the module has been through."""

    module: ModuleOp
    weights: Weights
    target: Target
    stage: str | None


def ir_path(model: Model) -> Path | None:
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".mlir":
        return Path(model)
    return None


def diagnostic(error: Exception) -> str:
    """The message of one of xDSL's errors, with the op that it points at but not all the IR."""
    notes = "\n".join(getattr(error, "__notes__", ())).splitlines()
    culprit = [line.strip() for line, below in pairwise(notes) if "^^^" in below]
    return "\n  ".join([str(error).strip(), *culprit[:1]])


def open_source(
    ctx: Context,
    model: Model,
    target: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]] | None,
    outputs: Sequence[str] | None,
) -> Source:
    if (path := ir_path(model)) is None:
        chosen = load_target(target or DEFAULT_TARGET, settings)
        return Source(*import_onnx(model, shapes, outputs), chosen, None)
    if shapes or outputs:
        raise Error("--shape and --outputs apply to ONNX models; the IR has its own")
    try:
        module = from_text(ctx, path.read_text("utf-8-sig"), str(path))
        module.verify()
        _check_signature(module)
        stage = program.from_attribute(module.attributes.get(program.STAGE))
        described = program.from_attribute(module.attributes.get(program.TARGET))
    except (OSError, UnicodeError, RecursionError) as error:
        raise Error(f"cannot read {path}: {error}") from error
    except (ParseError, DiagnosticException) as error:
        raise Error(f"{path} is not valid IR: {diagnostic(error)}") from error
    own = Target.from_description(described, str(path)) if isinstance(described, dict) else None
    if own and (target is None or os.fspath(target) == own.name):
        chosen = own.changed(settings, "--set")
    else:
        chosen = load_target(target or DEFAULT_TARGET, settings)
    if own and chosen != own and stage not in (None, PORTABLE_STAGE):
        raise Error(
            f"{path} is already lowered for its own target and settings; "
            f"to change them, start from the model or from --emit {PORTABLE_STAGE}"
        )
    return Source(module, Weights.open(module, path.parent), chosen, stage)


def _check_signature(module: ModuleOp) -> None:
    """Name the inputs and outputs of a function that was written by hand."""
    function = program.main_function(module)
    counts = len(function.args), len(function.function_type.outputs)
    for key, stem, count in zip(
        (program.INPUTS, program.OUTPUTS), ("input", "output"), counts, strict=True
    ):
        default = program.to_attribute([f"{stem}{i}" for i in range(count)])
        names = program.from_attribute(function.attributes.setdefault(key, default))
        if not isinstance(names, list) or [type(name) for name in names] != [str] * count:
            raise Error(f"{key} must list {count} names")
    function.attributes.setdefault(program.BATCHED, program.to_attribute([]))
