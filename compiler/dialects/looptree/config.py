"""The configuration that a nest carries to its tiling pass, and the identity of its task."""

import hashlib
from typing import Any

from xdsl.ir import Operation
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import format_of
from accc.dialects.looptree.operator import Access, Operator
from accc.dialects.nn.narrow import narrow_op

# On an untiled nest: the parameters to tile it with, and where they come from.
CONFIG = "accc.config"
CHOICE = "accc.choice"


def config_of(op: Operation) -> dict[str, Any] | None:
    config = program.from_attribute(op.attributes.get(CONFIG))
    if config is not None and not isinstance(config, dict):
        raise PassFailedException(f"in {program.describe(op)}: {CONFIG} must be a dictionary")
    return config


def choice_for_report(op: Operation) -> dict[str, Any]:
    """What a layer of report.json says about its configuration."""
    if (config := config_of(op)) is None:
        return {}
    choice = program.from_attribute(op.attributes.get(CHOICE))
    choice = choice if isinstance(choice, dict) else {}
    notes = {"config": config, "config_origin": choice.get("origin", "given")}
    if choice.get("origin") == "measured":
        notes["measured_seconds"] = choice.get("nanoseconds", 0) * 1e-9
        notes["trials"] = choice.get("trials", 0)
    return notes


def is_weight(access: Access) -> bool:
    return access.source is not None and isinstance(access.source.owner, nn.WeightOp)


def task_key(operator: Operator) -> str:
    """The same for two operators if the same kernels compute both."""
    accesses = (*operator.inputs, *operator.prologue_operands, *operator.epilogue_operands)
    sources = [access.source for access in accesses]

    def plain(access: Access) -> object:
        lookups = [(name, plain(each)) for name, each in access.lookups]
        kind = access.source and (format_of(access.source), is_weight(access))
        if narrow := narrow_op(access.source):
            return [str(x) for x in (*narrow.properties.values(), *narrow.operand_types)], kind
        return kind, access.shape, list(map(str, access.indices)), access.fill, lookups

    # Constants, such as a quantised layer's scales, change no kernel's speed.
    facts = (
        operator.extents,
        operator.function,
        operator.ordered,
        list(map(plain, (*accesses, operator.output))),
        list(map(sources.index, sources)),
        operator.body.arguments,
        [(step.function, step.format, step.operands) for step in operator.body.steps],
        *([[step.function for step in operator.prologue.body.steps]] if operator.prologue else []),
    )
    kind = program.from_attribute(operator.attributes.get(program.KIND)) or "nest"
    sizes = " ".join(f"{dim}{size}" for dim, size in operator.extents.items())
    return f"{kind} {sizes} {hashlib.sha256(repr(facts).encode()).hexdigest()[:10]}"
