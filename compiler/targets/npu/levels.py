"""The tables of a target file: its memory levels, and the mappings that it pins."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from accc.runtime.errors import Error, suggestion
from accc.runtime.npu import mapping
from accc.runtime.npu.hardware import (
    CHIP,
    CORE,
    DRAM,
    FLASH,
    INPUTS,
    OPERANDS,
    OUTPUTS,
    PE,
    SCRATCHPAD,
    WEIGHTS,
    Level,
)
from accc.targets.npu import technology
from accc.targets.settings import figure, one_of, or_auto, parse_size, words_of

# The levels of the whole chip, and the setting that gives each its size.
SETTINGS = {SCRATCHPAD: "buffer", "weights": "weight_buffer", "accumulators": "accumulator_buffer"}
_MOST_LEVELS = 12

_ENERGY = or_auto(figure("pJ", 0))
_KEYS: Mapping[str, Callable[[Any], Any]] = {
    "size": parse_size,
    "per": one_of(CORE, PE),
    "holds": words_of(OPERANDS, "an operand"),
    "width": figure("bytes", 0),
    "word": parse_size,
    "ports": lambda value: int(one_of("1", "2")(value)),
    "energy": _ENERGY,
    "read_energy": _ENERGY,
    "write_energy": _ENERGY,
    "area": or_auto(figure("mm2", 0)),
}


def _entries(table: object, example: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested tables, under dotted keys."""
    if not isinstance(table, Mapping):
        raise ValueError(f"expected a table, or a key within it, such as {example}")
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from _entries(value, example, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merge_levels(given: object, known: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    levels = {name: dict(keys) for name, keys in known.items()}
    for path, value in _entries(given, "levels.local.size"):
        name, _, key = (part.strip() for part in path.lower().partition("."))
        if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in (DRAM, FLASH, "array", "leakage"):
            raise ValueError(
                f"a level cannot be named {name!r}; use letters, digits and _, but not dram or "
                "flash, which have keys of their own, nor array or leakage"
            )
        if value == {}:
            raise ValueError(f"the level {name} is empty; give it a size")
        if key not in _KEYS:
            raise ValueError(
                f"the level {name} has no key {key!r}; {suggestion(key, _KEYS)} (keys of the "
                "whole machine go before the first table)"
            )
        if name in SETTINGS and key in ("size", "per", "holds"):
            raise ValueError(
                f"the level {name} belongs to the whole chip, and `{SETTINGS[name]}` gives its "
                f"size; remove its `{key}`, or give the level another name"
            )
        try:
            levels.setdefault(name, {})[key] = _KEYS[key](value)
        except ValueError as error:
            raise ValueError(f"the {key} of the level {name}: {error}") from None
    if len(levels) > _MOST_LEVELS:
        raise ValueError(f"expected at most {_MOST_LEVELS} levels")
    return levels


def merge_mappings(given: object, known: Mapping[str, str]) -> dict[str, str]:
    """An empty text takes a mapping away."""
    entries = {**known, **dict(_entries(given, "mappings.conv1"))}
    return {name: str(mapping.Mapping.parse(str(text))) for name, text in entries.items() if text}


def _level(name: str, keys: Mapping[str, Any]) -> Level:
    energy, area = technology.memory(keys["size"])

    def first(*names: str) -> Any:
        return next((keys[x] for x in names if keys.get(x, "auto") != "auto"), None)

    reading, writing = (
        first(x, "energy", "buffer_energy") for x in ("read_energy", "write_energy")
    )
    return Level(
        name,
        keys["size"],
        energy if reading is None else reading,
        energy if writing is None else writing,
        keys.get("per", CORE),
        tuple(x for x in OPERANDS if x in keys.get("holds", OPERANDS)),
        keys.get("width", 0),
        keys.get("ports", 2),
        area if first("area") is None else keys["area"],
        keys.get("word", 1),
    )


def inversions(levels: Sequence[Level]) -> Iterator[str]:
    """Warnings for levels that seem to be listed from the inside out, as ZigZag lists them."""
    for outer, inner in combinations(levels, 2):
        alike = outer.per == inner.per != CHIP and {*inner.holds} & {*outer.holds}
        if alike and inner.size > outer.size:
            yield (
                f"the level {inner.name} lies inside {outer.name}, but is larger; levels go from "
                "the outside in, in the order of the target file"
            )


def hierarchy(
    sizes: Sequence[int], tables: Mapping[str, Mapping[str, Any]], buffer_energy: float | str
) -> tuple[Level, ...]:
    """The levels of the chip, with these `sizes`; those of a core; and those of a PE."""
    levels = []
    holds = (INPUTS, OUTPUTS) if sizes[1] else OPERANDS, (WEIGHTS,), (OUTPUTS,)
    for (name, key), size, own in zip(SETTINGS.items(), sizes, holds, strict=True):
        if size:
            keys = {"size": size, "per": CHIP, "holds": own, "buffer_energy": buffer_energy}
            levels.append(_level(name, {**keys, **tables.get(name, {})}))
        elif name in tables:
            raise Error(f"the level {name} has no size; add one with --set {key}=SIZE")
    for name, table in tables.items():
        if name in SETTINGS:
            continue
        if "size" not in table:
            known = [x for x in (*SETTINGS, *tables) if x != name]
            raise Error(
                f"the level {name} has no size; add one with --set levels.{name}.size=SIZE, or "
                f"if it is a slip, {suggestion(name, known)}"
            )
        levels.append(_level(name, table))
        if levels[-1].per == PE and levels[-1].word > 1:
            raise Error(
                f"the level {name} is a PE's, so its word is one element; remove its `word`, and "
                "put the cost of a wider access into its `energy`"
            )
        if not levels[-1].holds:
            raise Error(f"the level {name} holds nothing; list some of {', '.join(OPERANDS)}")
    return tuple(sorted(levels, key=lambda level: (CHIP, CORE, PE).index(level.per)))
