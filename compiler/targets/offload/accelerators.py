"""Finds the accelerators of a target: the built-in ones, and those in users' Python files."""

import hashlib
import json
import sys
import traceback
from collections import abc
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import program
from accc.dialects.accel.calls import CallOp
from accc.dialects.attributes import shape_of
from accc.dialects.weights import Weights
from accc.runtime.errors import Error, suggestion
from accc.runtime.ila.traces import SUFFIXES
from accc.runtime.offload.operations import OPERATIONS
from accc.targets import Target, builtin_file, load_target
from accc.targets.distribution import Distribution
from accc.targets.offload import settings as offload
from accc.targets.offload.mapping import Accelerator, Layer, Mapping, Placement
from accc.targets.offload.settings import OffloadSettings
from accc.targets.settings import Settings

Accelerators = dict[str, Accelerator]

_USER_MODULE = "accc_target_"


def load(target: Target[Settings]) -> Accelerators:
    if not isinstance(target.settings, OffloadSettings):
        raise Error(
            f"the target {target.name!r} has no instruction set with mappings; "
            f"choose from {', '.join(offload.BUILT_IN)}, or a target file of your own"
        )
    return {name: _accelerator(name, target) for name in target.settings.accelerators}


def target_of(module: ModuleOp, name: str, code: abc.Sequence[str]) -> Target[OffloadSettings]:
    """The target that a pass is given by name, or else the one that the module names.

    IR names no Python, so `code` lists the files of users' accelerators, as NAME=PATH.
    """
    if name:
        return load_target(name)
    if not isinstance(
        described := program.from_attribute(module.attributes.get(program.TARGET)), dict
    ):
        raise PassFailedException("the IR names no target; give the option target=NAME")
    files = {key: Path(path) for key, _, path in (entry.partition("=") for entry in code)}
    return replace(Target.from_description(described, "the IR"), code=files)


def _accelerator(name: str, target: Target[Settings]) -> Accelerator:
    settings = target.settings.as_dict()
    if name in offload.BUILT_IN:
        built: Accelerator = import_module(f"{__package__}.{name}").accelerator(settings)
        return built
    path = target.code.get(name)
    with suppress(Error):  # an installed package may have registered it
        path = path or load_target(builtin_file(name)).code.get(name)
    if path is None:
        raise Error(f"the accelerator {name!r} is not built in; give its target file as --target")
    try:
        source = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}, which defines {name!r}: {error.strerror}") from error
    return _from_file(path, source, json.dumps(settings))


@contextmanager
def blaming_users() -> abc.Iterator[None]:
    """A fault in a user's mapping is bad input, and is reported with its line."""
    try:
        yield
    except Exception as error:
        places = [
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if str(frame.f_globals.get("__name__")).startswith(_USER_MODULE)
        ]
        if places:
            raise Error(f"{places[-1]}: {type(error).__name__}: {error}") from error
        raise


@lru_cache(maxsize=8)
def _from_file(path: Path, source: bytes, settings: str) -> Accelerator:
    """Each pass asks for it, and the file runs once."""
    module = ModuleType(_USER_MODULE + hashlib.sha256(bytes(path) + source).hexdigest()[:16])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        with blaming_users():
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
            make = getattr(module, "accelerator", None)
            made = make(json.loads(settings)) if callable(make) else None
    except SyntaxError as error:
        raise Error(f"{path}:{error.lineno}: SyntaxError: {error.msg}") from error
    except (TypeError, ValueError) as error:
        raise Error(f"{path}: {error}") from error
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


def placement_of(op: CallOp, accelerator: Accelerator) -> Placement:
    lists = [x.data if x else () for x in (op.addresses, op.crossing)]
    if op.workspace is None or op.space is None:
        placement = replace(accelerator.whole, addresses=lists[0], crossing=lists[1])
    else:
        placement = Placement(op.workspace.data, op.space.data, *lists)
    if not 0 <= placement.workspace <= accelerator.resident_bytes - placement.space:
        raise PassFailedException(
            f"a workspace must lie within the {accelerator.resident_bytes} bytes for tensors"
        )
    return placement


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


def numbers_of(
    call: CallOp,
    accelerators: Accelerators,
    weights: Weights,
    seen: abc.Mapping[SSAValue, Distribution],
) -> tuple[str, ...]:
    """The formats that a call's mapping chooses, given the values that calibration has `seen`."""
    (name, mapping), tensors = mapping_of(call, accelerators), (*call.inputs, call.result)

    def values(x: SSAValue) -> Distribution:
        constant = weights.constant(x)
        return seen[x] if constant is None else Distribution.of(constant)

    ranges = list(map(values, tensors)) if accelerators[name].calibrated else []
    numbers = tuple(mapping.numbers(layer_of(call), ranges))
    if len(numbers) != len(tensors):
        raise PassFailedException(
            f"the {mapping.operation} mapping of {name} must give {len(tensors)} formats"
        )
    return numbers
