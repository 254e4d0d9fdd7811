"""The settings of accelerators that the host calls: VTA, FlexASR, HLSCNN and users' own.

A target lists its `accelerators`, and has the settings of each. One that is not built in is defined
by the Python file that its target file names. That name is never part of a target's description,
so neither emitted IR nor a compiled folder can cause Python to run.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from accc.runtime.errors import Error
from accc.targets.numerics import fixed_point
from accc.targets.settings import Parsers, count, one_of, parse_size

NAME = "offload"


def _memory(least: int, most: int, unit: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not least <= (size := parse_size(value)) <= most or size % unit:
            raise ValueError(f"expected a multiple of {unit} bytes, from {least} to {most}")
        return size

    return parse


def _words(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return list(dict.fromkeys(word for item in items if (word := str(item).strip())))


def _size_or_zero(value: object) -> int:
    return 0 if str(value).strip() == "0" else parse_size(value)


def _flag(value: object) -> bool:
    return one_of("true", "false")(value) == "true"


def _integer(value: object) -> int:
    return (
        int(str(value)) if re.fullmatch(r"\s*-?[0-9]{1,18}\s*", str(value)) else parse_size(value)
    )


SHARED: Parsers = {
    "matching": one_of("flexible", "exact"),
    "host": _words,
    "effort": count(0),
    "trace_limit": _size_or_zero,
}
# The encodings cannot address more than these memories hold.
BUILT_IN: Mapping[str, Parsers] = {
    "vta": {
        "input_buffer": _memory(16, 32 << 10, 16),
        "weight_buffer": _memory(256, 256 << 10, 256),
        "accumulator_buffer": _memory(128, 128 << 10, 64),
    },
    "flexasr": {
        "global_buffer": _memory(2 << 10, 1 << 20, 256),
        "pe_weight_buffer": _memory(256, 1 << 20, 256),
    },
    "hlscnn": {
        "weights": fixed_point(16),
        "activations": fixed_point(16),
        "accumulator": fixed_point(32),
        "weight_scratchpad": _memory(16, 4 << 20, 16),
        "output_scratchpad": _memory(16, 4 << 20, 16),
    },
}
DEFAULTS = "vta"


def take_python(description: dict[str, Any], path: Path) -> dict[str, Path]:
    """The Python file that a target file names, by accelerator. It leaves the description."""
    key = next((key for key in description if key.lower() == "python"), None)
    if key is None:
        return {}
    name = str(next(value for key, value in description.items() if key.lower() == "name"))
    if name.lower() in BUILT_IN or not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
        raise Error(f"{path}: {name!r} cannot name a new accelerator; set `name` to a plain word")
    description.setdefault("accelerators", [name])
    description.setdefault("backend", NAME)
    return {name: (path.parent / str(description.pop(key))).resolve()}


def defaults(given: Mapping[str, Any], read: Callable[[str], Mapping[str, Any]]) -> dict[str, Any]:
    """The settings of a target before its file has its say. `read` gives a built-in's file."""
    names = _words(given.get("accelerators", ()))
    if not names:
        raise Error("this back end needs `accelerators = [...]`, or `python = FILE` for a new one")
    values = {"accelerators": names} | {key: read(DEFAULTS)[key] for key in SHARED}
    for name in names:
        values |= {key: read(name)[key] for key in BUILT_IN.get(name, ())}
    if not set(names) <= set(BUILT_IN):
        for key, value in given.items():
            if key not in values and not isinstance(value, int | str):
                raise Error(f"the setting {key!r} must be a whole number, true, false or text")
            is_size = isinstance(value, str) and re.fullmatch(r"[0-9.]+\s*[KMG]iB", value)
            values.setdefault(key, parse_size(value) if is_size else value)
    return values


def parsers(settings: Mapping[str, Any]) -> Parsers:
    """A setting of a user's accelerator keeps the type that its target file gave it."""

    def fixed(value: object) -> list[str]:
        if _words(value) != settings["accelerators"]:
            raise ValueError("join targets with commas instead, as in --target flexasr,hlscnn")
        return _words(value)

    kinds: Mapping[type, Callable[[Any], Any]] = {bool: _flag, int: _integer}
    known = {key: kinds.get(type(value), str) for key, value in settings.items()}
    for name in settings["accelerators"]:
        known |= BUILT_IN.get(name, {})
    return {**known, **SHARED, "accelerators": fixed}


def joined(name: str, parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The description of several targets that share one model. The first gives `SHARED`."""
    merged: dict[str, Any] = {}
    for part in parts:
        if part["backend"] != NAME:
            raise Error(f"{part['name']!r} runs whole models, so it cannot join {name!r}")
        for key, value in part.items():
            if merged.setdefault(key, value) != value and key not in (
                *SHARED,
                "name",
                "accelerators",
            ):
                raise Error(f"the targets of {name!r} give {key!r} different values")
    names = [accelerator for part in parts for accelerator in part["accelerators"]]
    if len(set(names)) < len(names):
        raise Error(f"{name!r} has an accelerator twice")
    return merged | {"name": ",".join(part["name"] for part in parts), "accelerators": names}
