"""What surrounds the ops of a program: its function, names, target and locations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FloatAttr,
    FusedLoc,
    IntegerAttr,
    LocationAttr,
    ModuleOp,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
    f64,
    i1,
    i64,
)
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects.attributes import format_of, shape_of

# Attributes of the module.
TARGET = "accc.target"
WEIGHTS = "accc.weights"
STAGE = "accc.stage"
SCHEDULE = "accc.schedule"
# What calibration saw of the inputs, and what it decided. A pass that finds its decisions there
# repeats them, which is how `accc check` applies a folder's formats to a model.
CALIBRATION = "accc.calibration"
# For the report: what the number formats lose.
FORMAT_ERROR = "accc.format_error"
# Attributes of the function.
INPUTS = "accc.inputs"
OUTPUTS = "accc.outputs"
# The inputs whose first axis holds samples that are proven independent, or why the proof failed.
INDEPENDENT = "accc.independent_inputs"
MIXING = "accc.mixing"
# A digest of each of the model's inputs that has an initializer, and so has become a constant.
DEFAULTS = "accc.defaults"
# The values of the inputs that --fix holds constant.
SEEDED = "accc.seeded_weights"  # how many tensors of the model were made up
FIXED = "accc.fixed"
# The name of each axis of an input that --dim has sized, or nothing.
SYMBOLS = "accc.symbols"
# Which outputs are the next run's inputs, and how those grow.
STATE = "accc.state"
# The model's empty inputs, which the function lacks, and outputs, for which it returns zeros.
EMPTY = "accc.empty"
# On an `nn` op: why it runs on the host.
HOST = "accc.host"
# On an op that `nn-quantize` added to convert to or from codes: their format.
CONVERSION = "accc.conversion"
# On an op, for the report: the number formats of its weights, accumulator and output.
FORMATS = "accc.formats"
# On a nest, for the report: the `nn` op that it computes, and that op's multiply-accumulates.
KIND = "accc.op"
MACS = "accc.macs"


def main_function(module: ModuleOp) -> FuncOp:
    """The function @main, or else the only one that has a body."""
    defined = [op for op in module.ops if isinstance(op, FuncOp) and op.body.blocks]
    for op in defined:
        if (op.sym_name.data == "main" or len(defined) == 1) and len(op.body.blocks) == 1:
            return op
    raise PassFailedException("expected a func.func @main with a single block")


def main_block(module: ModuleOp) -> Block:
    return main_function(module).body.block


def returned(block: Block) -> Sequence[SSAValue]:
    return block.last_op.operands if isinstance(block.last_op, ReturnOp) else ()


def specs(module: ModuleOp, key: str) -> list[dict[str, Any]]:
    """The name, shape and format of each of the `INPUTS` or `OUTPUTS`."""
    function = main_function(module)
    values = function.args if key == INPUTS else returned(function.body.block)
    return [
        {"name": name, "shape": shape_of(value), "dtype": format_of(value)}
        for name, value in zip(note(function, key) or [""] * len(values), values, strict=True)
    ]


def state_of(module: ModuleOp) -> Iterator[tuple[BlockArgument, int, int | None]]:
    """Each argument that is state, the position of its next value, and a cache's axis."""
    function = main_function(module)
    inputs, outputs = note(function, INPUTS), note(function, OUTPUTS)
    state = note(function, STATE) or {}
    for name, output in state.get("pairs", {}).items():
        if name not in inputs or output not in outputs:
            raise PassFailedException(f"{STATE} must pair names of inputs with names of outputs")
        yield (
            function.args[inputs.index(name)],
            outputs.index(output),
            state.get("axes", {}).get(name),
        )


def to_attribute(data: Any) -> Attribute:
    """Plain data (text, numbers, flags, lists and dictionaries) as builtin attributes."""
    if isinstance(data, Mapping):
        return DictionaryAttr({key: to_attribute(value) for key, value in data.items()})
    if isinstance(data, str):
        return StringAttr(data)
    if isinstance(data, float):
        return FloatAttr(data, f64)
    if isinstance(data, int):
        return IntegerAttr(int(data), i1 if isinstance(data, bool) else i64)
    return ArrayAttr([to_attribute(item) for item in data])


def from_attribute(attribute: Attribute | None) -> Any:
    match attribute:
        case None:
            return None
        case DictionaryAttr():
            return {key: from_attribute(value) for key, value in attribute.data.items()}
        case StringAttr():
            return attribute.data
        case IntegerAttr():
            return bool(attribute.value.data) if attribute.type == i1 else attribute.value.data
        case FloatAttr():
            return attribute.value.data
        case ArrayAttr():
            return [from_attribute(item) for item in attribute.data]
    raise PassFailedException(f"expected text, a number, a list or a dictionary, not {attribute}")


class Annotated(Protocol):
    @property
    def attributes(self) -> Mapping[str, Attribute]: ...


def note(op: Annotated, key: str) -> Any:
    """An attribute as plain data, or None."""
    return from_attribute(op.attributes.get(key))


def extend_note(op: Operation, key: str, **entries: Any) -> None:
    op.attributes[key] = to_attribute((note(op, key) or {}) | entries)


def location(names: Iterable[str]) -> LocationAttr:
    """Where an op comes from: the names of its ONNX nodes."""
    parts = [NameLoc(StringAttr(name), NoneAttr()) for name in dict.fromkeys(names)]
    if len(parts) > 1:
        return FusedLoc(ArrayAttr(parts), NoneAttr())
    return parts[0] if parts else UnknownLoc()


def names_in(where: Attribute) -> list[str]:
    if isinstance(where, FusedLoc) and isinstance(where.locations, ArrayAttr):
        return [name for part in where.locations.data for name in names_in(part)]
    return [where.desc.data] if isinstance(where, NameLoc) else []


def node_names(*ops: Operation) -> list[str]:
    return list(dict.fromkeys(name for op in ops for name in names_in(op.location)))


def describe(op: Operation) -> str:
    """How an error names an op: by the model's node where there is one."""
    owner: Operation | None = op
    while owner is not None:
        if names := node_names(owner):
            return repr(names[0])
        owner = owner.parent_op()
    return op.name


def copy(module: ModuleOp) -> ModuleOp:
    """A clone whose ops keep their locations."""
    twin = module.clone()
    for old, new in zip(module.walk(), twin.walk(), strict=True):
        new.location = old.location
    return twin


def erase_unused(block: Block) -> None:
    """Remove the ops of accc's dialects whose results nothing reads."""
    for op in reversed(list(block.ops)):
        ours = op.dialect_name() in ("nn", "looptree", "accel")
        if ours and op.results and not any(result.uses for result in op.results):
            block.erase_op(op)
