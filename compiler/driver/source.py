"""What a compilation starts from: ONNX, upstream linalg, or IR that was emitted earlier."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import DiagnosticException, ParseError

from accc.backends.backend import PORTABLE_STAGE
from accc.dialects import program
from accc.dialects.attributes import shape_of
from accc.dialects.nn.samples import MixesSamples
from accc.dialects.text import diagnostic, from_text
from accc.dialects.weights import Weights
from accc.frontend.batches import samples_of
from accc.frontend.binding import Binding
from accc.frontend.linalg import import_linalg
from accc.frontend.onnx.file import Model
from accc.frontend.onnx.importer import import_onnx
from accc.runtime.errors import Error
from accc.targets import Target, load_target

DEFAULT_TARGET = "npu"

_BYTECODE = b"ML\xefR"
# An op of accc's dialects, or an attribute that --emit writes.
_OWN_IR = re.compile(r'= *"?(?:nn|looptree|accel)\.[a-z_]+"?[ (]|\baccc\.[a-z]+ *=')


@runtime_checkable
class UpstreamModule(Protocol):
    """An `mlir.ir.Module`, or the same class in the copy of the bindings that a producer ships."""

    @property
    def operation(self) -> Any: ...


@dataclass(frozen=True)
class Source:
    """`stage` is the last one that the module has been through."""

    module: ModuleOp
    weights: Weights
    target: Target[Any]
    stage: str | None


def ir_path(model: Model | UpstreamModule) -> Path | None:
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in (".mlir", ".mlirbc"):
        return Path(model)
    return None


def open_source(
    ctx: Context,
    model: Model | UpstreamModule,
    target: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]] | None,
    outputs: Sequence[str] | None,
    binding: Binding | None = None,
) -> Source:
    binding = binding or Binding()
    if isinstance(model, UpstreamModule):
        text, origin = model.operation.get_asm(enable_debug_info=True), "the module"
    elif (path := ir_path(model)) is None:
        chosen = load_target(target or DEFAULT_TARGET, settings)
        return Source(*import_onnx(model, shapes, outputs, binding), chosen, None)
    else:
        text, origin = _read_text(path), str(path)
        if _OWN_IR.search(text):
            if shapes or outputs:
                raise Error("--shape and --outputs apply to models; emitted IR has its own")
            if binding:
                raise Error(
                    "--dim, --fix, --state, --cache and --seed-weights apply to models, not to "
                    "emitted IR"
                )
            return _resume(ctx, path, text, target, settings)
    if outputs:
        raise Error("--outputs applies to ONNX models; change what the function returns")
    if binding.fixed or binding.state or binding.capacity or binding.seed_weights:
        raise Error("--fix, --state, --cache and --seed-weights apply to ONNX models")
    chosen = load_target(target or DEFAULT_TARGET, settings)
    return Source(*import_linalg(text, origin, shapes, binding.dims), chosen, None)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(_BYTECODE):
            raise Error(f"{path} is MLIR bytecode; print it as text with mlir-opt")
        return data.decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read {path}: {error}") from error


def _resume(
    ctx: Context,
    path: Path,
    text: str,
    target: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
) -> Source:
    try:
        module = from_text(ctx, text, str(path))
        module.verify()
        _check_signature(module)
        stage = program.from_attribute(module.attributes.get(program.STAGE))
        described = program.from_attribute(module.attributes.get(program.TARGET))
    except RecursionError as error:
        raise Error(f"cannot read {path}: {error}") from error
    except (ParseError, DiagnosticException) as error:
        raise Error(f"{path} is not valid IR: {diagnostic(error)}") from error
    own = Target.from_description(described, str(path)) if isinstance(described, dict) else None
    if own and (target is None or os.fspath(target) == own.name):
        chosen = own.changed(settings, "--set").resolved()
    else:
        chosen = load_target(target or DEFAULT_TARGET, settings)
    if own and chosen != own and stage not in (None, PORTABLE_STAGE):
        raise Error(
            f"{path} is already lowered for its own target and settings; "
            f"to change them, start from the model or from --emit {PORTABLE_STAGE}"
        )
    weights = Weights.open(module, path.parent)
    if stage in (None, PORTABLE_STAGE):
        _prove_again(module, weights)
    return Source(module, weights, chosen, stage)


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


def _prove_again(module: ModuleOp, weights: Weights) -> None:
    """An edit to `nn` ops may have made independent samples meet."""
    function = program.main_function(module)
    inputs, names = (program.note(function, x) for x in (program.INDEPENDENT, program.INPUTS))
    if not inputs:
        return
    if not isinstance(inputs, list) or not all(name in names for name in inputs):
        raise Error(f"{program.INDEPENDENT} must list names of inputs")
    if shape_of(function.args[names.index(inputs[0])])[:1] > (1,):
        try:
            samples_of(module, weights, inputs)
        except MixesSamples as error:
            del function.attributes[program.INDEPENDENT]
            function.attributes[program.MIXING] = program.to_attribute(str(error))
