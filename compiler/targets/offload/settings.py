"""The settings of accelerators that the host calls: VTA, FlexASR, HLSCNN and users' own.

A target lists its `accelerators`, and has the settings of each. One that is not built in is defined
by the Python file that its target file names. That name is never part of a target's description,
so neither emitted IR nor a compiled folder can cause Python to run.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from accc.runtime.errors import Error
from accc.targets.numerics import fixed_point
from accc.targets.settings import Parsers, Settings, count, flag, one_of, parse_size, setting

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


def _integer(value: object) -> int:
    return (
        int(str(value)) if re.fullmatch(r"\s*-?[0-9]{1,18}\s*", str(value)) else parse_size(value)
    )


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
SHARED = ("matching", "host", "effort", "trace_limit")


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


@dataclass(frozen=True)
class OffloadSettings(Settings):
    """`own` has the settings of the accelerators, which a user's target file may add to."""

    BACKEND, DEFAULTS = NAME, "vta"

    accelerators: list[str] = setting(_words)
    matching: str = setting(one_of("flexible", "exact"))
    host: list[str] = setting(_words)
    effort: int = setting(count(0))
    trace_limit: int = setting(_size_or_zero)
    own: dict[str, Any] = setting(dict)

    @classmethod
    def defaults(cls, given: Mapping[str, Any], read: Callable[[str], Mapping[str, Any]]) -> Self:
        names, own = _words(given.get("accelerators", ())), dict[str, Any]()
        if not names:
            raise Error(
                "this back end needs `accelerators = [...]`, or `python = FILE` for a new one"
            )
        for name in names:
            own |= {key: parse(read(name)[key]) for key, parse in BUILT_IN.get(name, {}).items()}
        if not set(names) <= set(BUILT_IN):
            for key in (key for key in given if key not in ("accelerators", *SHARED, *own)):
                if not isinstance(value := given[key], int | str):
                    raise Error(f"the setting {key!r} must be a whole number, true, false or text")
                is_size = isinstance(value, str) and re.fullmatch(r"[0-9.]+\s*[KMG]iB", value)
                own[key] = parse_size(value) if is_size else value
        return super().defaults(given, lambda x: {**read(x), "accelerators": names, "own": own})

    def parsers(self) -> Parsers:
        """A setting of a user's accelerator keeps the type that its target file gave it."""

        def fixed(value: object) -> list[str]:
            if _words(value) != self.accelerators:
                raise ValueError("join targets with commas instead, as in --target flexasr,hlscnn")
            return self.accelerators

        kinds: Mapping[type, Callable[[Any], Any]] = {bool: flag, int: _integer}
        known = {key: kinds.get(type(value), str) for key, value in self.own.items()}
        for name in self.accelerators:
            known |= BUILT_IN.get(name, {})
        shared = super().parsers()
        return {**known, **{key: shared[key] for key in SHARED}, "accelerators": fixed}

    def as_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("accelerators", *SHARED)} | self.own

    def replaced(self, values: Mapping[str, Any]) -> Self:
        own = {key: values.get(key, value) for key, value in self.own.items()}
        return replace(self, **{key: values[key] for key in values.keys() - own.keys()}, own=own)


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
