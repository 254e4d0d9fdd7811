"""Finds a module's entry point, its inputs and the names of its outputs.

IREE wraps the function in its own calling convention, where `hal.tensor.import` and
`hal.tensor.export` stand between buffers and tensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accc.frontend.linalg.literals import Type, last_type, to_type
from accc.frontend.linalg.reader import Block, File, Op, Ref, Symbol, Text, refs
from accc.runtime.errors import Error

FUNCTIONS = ("func.func", "util.func")
RETURNS = ("func.return", "util.return")
IMPORT, EXPORT = "hal.tensor.import", "hal.tensor.export"
BUFFER_DIM = "hal.buffer_view.dim"
_NAME_KEYS = ("iree.abi.name", "ml_program.identifier", "onnx.name")


@dataclass(frozen=True)
class Input:
    name: str
    value: Ref
    type: Type


def symbol(op: Op) -> str | None:
    """The symbol that an op defines or names."""
    for key in ("sym_name", "callee", "global"):
        if (value := op.attributes.get(key)) is not None:
            return str(getattr(value, "value", value))
    return next((word for word in op.words if isinstance(word, Symbol)), None)


def symbols(file: File) -> dict[str, Op]:
    found: dict[str, Op] = {}
    pending = list(file.ops)
    for op in pending:
        if op.name == "builtin.module":
            pending += [inner for block in op.blocks for inner in block.ops]
        elif (name := symbol(op)) is not None:
            found[name] = op
    return found


def body(function: Op) -> Block:
    """The one block of a function, with its parameters."""
    if len(function.blocks) != 1:
        raise Error(f"@{symbol(function)} has branches or no body, which is not supported")
    block = function.blocks[0]
    written = next((word for word in function.words if isinstance(word, list)), [])
    return Block(block.parameters or written, block.ops)


def entry_point(defined: dict[str, Op], origin: str) -> Op:
    functions = {name: op for name, op in defined.items() if op.name in FUNCTIONS and op.blocks}
    public = [
        name
        for name, op in functions.items()
        if "private" not in op.words and op.attributes.get("sym_visibility") != Text("private")
        if name.removesuffix("$async") == name or name.removesuffix("$async") not in functions
    ]
    chosen = [name for name in public if name in ("main", "forward")][:1] or public
    if len(chosen) != 1:
        raise Error(
            f"{origin} has {len(chosen)} public functions; it needs just one, or one named @main"
        )
    # IREE's plain entry point only waits for the asynchronous one.
    return functions.get(f"{chosen[0]}$async", functions[chosen[0]])


def _name(words: Sequence[Any]) -> str | None:
    for word in words:
        if isinstance(word, dict):
            word = next((word[key] for key in _NAME_KEYS if key in word), None)
        if isinstance(word, Text):
            return word.value
    return None


def _distinct(names: Sequence[str | None], stem: str) -> list[str]:
    if None in names or len(set(names)) < len(names):
        return [f"{stem}{i}" for i in range(len(names))]
    return list(map(str, names))


def inputs(function: Op) -> list[Input]:
    block = body(function)
    starts = [i for i, word in enumerate(block.parameters) if isinstance(word, Ref)]
    found: list[tuple[str | None, Ref, Type]] = []
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        value, _, type, *rest = block.parameters[start:end]
        if not str(type).startswith("!hal."):
            found.append((_name(rest), value, to_type(type)))
        for op in block.ops:
            if op.name == IMPORT and type == "!hal.buffer_view" and value in op.operands:
                name = _name([*op.words, op.attributes.get("name")])
                found.append((name, op.results[0], _imported_type(op)))
    names = _distinct([name for name, _, _ in found], "input")
    return [Input(name, value, type) for name, (_, value, type) in zip(names, found, strict=True)]


def imported_from(function: Op) -> dict[Ref, Ref]:
    """The tensor of each buffer."""
    imports = (op for op in body(function).ops if op.name == IMPORT)
    return {op.operands[0] if op.generic else op.operands[-1]: op.results[0] for op in imports}


def _imported_type(op: Op) -> Type:
    return to_type(op.after("->")) if not op.generic else last_type(op)


def output_names(function: Op) -> list[str]:
    ops = body(function).ops
    exported = {op.results[0]: _name(op.words) for op in ops if op.name == EXPORT}
    names = [exported.get(x) for x in refs(ops[-1].words)]
    declared = function.after("->")
    if isinstance(declared, list) and not exported:
        given = [_name([word]) for word in declared if isinstance(word, dict)]
        names = given if len(given) == len(names) else names
    return _distinct(names, "output")
