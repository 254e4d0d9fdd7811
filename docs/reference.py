"""Prints reference.md, from the dialects and passes themselves. `make reference` runs it."""

import dataclasses
import inspect
import re
from collections.abc import Iterator

from xdsl.dialects.builtin import UnitAttr
from xdsl.irdl import OptionalDef, VariadicDef

from accc.backends.backend import Options, pipeline_for
from accc.passes.registry import DIALECTS, PASSES
from accc.targets import builtin_names, load_target

HEAD = """# Dialects and passes

`make reference` generates this page from the code. [The IR](ir.md) explains how the dialects fit
together, and [Embedding](embedding.md) how to use them from another compiler.

In an op's syntax, `%name` is an operand, `NAME` is a property, `...` marks a list, and brackets
mark what may be left out. Any op may end in `attributes {...}`, before its result types.
"""


def description(thing: type) -> str:
    """The class's own docstring, with each paragraph on one line."""
    text = inspect.cleandoc(vars(thing).get("__doc__") or "")
    return re.sub(r"(?<=\S)\n(?=\S)", " ", text)


def syntax(op: type) -> str:
    definition, words = op.get_irdl_definition(), [op.name]
    operands = dict(definition.operands)
    for clause in filter(None, op.SYNTAX.split("|")):
        keyword, _, name = map(str.strip, clause.partition("$"))
        field = operands.get(name) or definition.properties[name]
        optional, many = isinstance(field, OptionalDef), isinstance(field, VariadicDef)
        value = f"%{name}{'...' * (many and not optional)}" if name in operands else name.upper()
        if name not in operands and field.constr.get_bases() == {UnitAttr}:
            value = ""
        text = f"{keyword} {value}".strip()
        words.append(f"[{text}]" if optional or (many and keyword) else text)
    for _, result in definition.results:
        words.append(": TYPE" + "..." * isinstance(result, VariadicDef))
    for i, (name, region) in enumerate(definition.regions):
        text = f"{op.REGION_SEPARATOR} " * bool(i) + f"{{ {name} }}"
        optional = isinstance(region, OptionalDef)
        words.append(f"[{text}]" if optional else text + "..." * isinstance(region, VariadicDef))
    return " ".join(words)


def dialects() -> Iterator[str]:
    for name, factory in DIALECTS.items():
        yield f"## The `{name}` dialect\n"
        for op in factory().operations:
            yield f"### `{op.name}`\n\n```\n{syntax(op)}\n```\n\n{description(op)}\n"
        yield f"### Types and attributes of `{name}`\n\n| Name | Meaning |\n|---|---|"
        for kind in factory().attributes:
            meaning = description(kind).partition("\n")[0]
            yield f"| `{kind.name}` | {meaning or 'A property that is written bare'} |"
        yield ""


def option(field: dataclasses.Field) -> str:
    kind = inspect.formatannotation(field.type).strip("'").replace("|", "or")
    default = "required" if field.default is dataclasses.MISSING else f"`{field.default!r}`"
    return f"| `{field.name.replace('_', '-')}` | {kind} | {default} |"


def passes() -> Iterator[str]:
    yield "## Passes\n"
    for name, factory in sorted(PASSES.items()):
        yield f"### `{name}`\n\n{description(factory())}\n"
        if fields := dataclasses.fields(factory()):
            yield "| Option | Type | Default |\n|---|---|---|"
            yield from map(option, fields)
            yield ""


def pipelines() -> Iterator[str]:
    yield "## Pipelines\n\nThe passes that lead to each stage, with default settings.\n"
    yield "| Target | Stage | Passes |\n|---|---|---|"
    alike: dict[tuple[str, ...], list[str]] = {}
    for name in builtin_names():
        stages = pipeline_for(load_target(name), Options()).stages.items()
        rows = (f"`{stage}` | {', '.join(f'`{x.name}`' for x in steps)}" for stage, steps in stages)
        alike.setdefault(tuple(rows), []).append(f"`{name}`")
    for rows, names in alike.items():
        yield from (f"| {'' if i else ', '.join(names)} | {row} |" for i, row in enumerate(rows))


if __name__ == "__main__":
    print(HEAD, *dialects(), *passes(), *pipelines(), sep="\n")
