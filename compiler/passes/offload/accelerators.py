"""Finds the accelerators of a target: the built-in ones, and those in users' Python files."""

import traceback
from collections import abc
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from runpy import run_path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import program
from accc.dialects.attributes import shape_of
from accc.dialects.calls import CallOp
from accc.passes.offload.mapping import Accelerator, Layer, Mapping
from accc.runtime.errors import Error, suggestion
from accc.runtime.ila.traces import SUFFIXES
from accc.runtime.offload.operations import OPERATIONS
from accc.targets import Target, load_target
from accc.targets.backends import offload

Accelerators = dict[str, Accelerator]

_loaded: dict[tuple[Any, ...], Accelerator] = {}


def load(target: Target) -> Accelerators:
    if target.backend != offload.NAME:
        raise Error(
            f"the target {target.name!r} has no instruction set with mappings; "
            f"choose from {', '.join(offload.BUILT_IN)}, or a target file of your own"
        )
    return {name: _accelerator(name, target.settings) for name in target.settings["accelerators"]}


def target_of(module: ModuleOp, name: str) -> Target:
    """The target that a pass is given by name, or else the one that the module names."""
    described = program.from_attribute(module.attributes.get(program.TARGET))
    if not name and not isinstance(described, dict):
        raise PassFailedException("the IR names no target; give the option target=NAME")
    return load_target(name) if name else Target.from_description(described, "the IR")


def _accelerator(name: str, settings: abc.Mapping[str, Any]) -> Accelerator:
    if name in offload.BUILT_IN:
        built: Accelerator = import_module(f"{__package__}.{name}").accelerator(settings)
        return built
    if (path := offload.python_file(name)) is None:
        raise Error(f"the accelerator {name!r} is not built in; give its target file as --target")
    try:
        key = path, path.read_bytes(), repr(sorted(settings.items()))
    except OSError as error:
        raise Error(f"cannot read {path}, which defines {name!r}: {error.strerror}") from error
    if key not in _loaded:
        _loaded[key] = _from_file(path, settings)
    return _loaded[key]


@contextmanager
def blaming_users() -> abc.Iterator[None]:
    """A fault in a user's mapping is bad input, and is reported with its line."""
    try:
        yield
    except Exception as error:
        if blamed := next(filter(None, (_blame(error, key[0]) for key in _loaded)), None):
            raise blamed from error
        raise


def _blame(error: Exception, path: Path) -> Error | None:
    """An error for the user, if their own file was running when `error` was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    if isinstance(error, SyntaxError) and error.filename == str(path):
        lines = [error.lineno]
    return Error(f"{path}:{lines[-1]}: {type(error).__name__}: {error}") if lines else None


def _from_file(path: Path, settings: abc.Mapping[str, Any]) -> Accelerator:
    try:
        make = run_path(str(path), run_name=f"accc_target_{path.stem}").get("accelerator")
        made = make(dict(settings)) if callable(make) else None
    except Exception as error:
        raise _blame(error, path) or Error(f"{path}: {error}") from error
    if not isinstance(made, Accelerator):
        raise Error(f"{path} must define `accelerator(settings)`, which returns an Accelerator")
    if made.ila.trace not in SUFFIXES:
        raise Error(f"{path}: no such trace format; {suggestion(made.ila.trace, SUFFIXES)}")
    for mapping in made.mappings:
        if (operation := getattr(mapping, "operation", "")) not in OPERATIONS:
            raise Error(
                f"{path}: {operation!r} is no operation; {suggestion(operation, OPERATIONS)}"
            )
        dims = " ".join(OPERATIONS[operation].operands).split()
        for dim in {*mapping.multiples, *mapping.limits} - set(dims):
            raise Error(
                f"{path}: {operation} has no dimension {dim!r}; {suggestion(dim, set(dims))}"
            )
    return made


def layer_of(op: CallOp) -> Layer:
    shapes = tuple(map(shape_of, op.inputs))
    return Layer(op.operation.data, shapes, op.plain_options, op.plain_numbers)


def misfit(mapping: Mapping, layer: Layer) -> str | None:
    """Why a layer cannot run as it stands, if it cannot."""
    for dim, multiple in mapping.multiples.items():
        if layer[dim] % multiple:
            return f"it takes {dim} in multiples of {multiple}, not {layer[dim]}"
    for dim, limit in mapping.limits.items():
        if layer[dim] > limit:
            return f"it takes up to {limit} {dim}, not {layer[dim]}"
    return mapping.refusal(layer)


def mapping_of(op: CallOp, accelerators: Accelerators) -> tuple[str, Mapping]:
    """The accelerator's name and the mapping for a call, which may have been written by hand."""
    name = op.accelerator.data if op.accelerator else ""
    mapping = accelerators[name].mapping(op.operation.data) if name in accelerators else None
    problem = misfit(mapping, layer_of(op)) if mapping else "the target has no such mapping"
    if mapping is None or problem:
        raise PassFailedException(
            f"in {program.describe(op)}: {op.operation.data} cannot run on {name!r}: {problem}"
        )
    return name, mapping
