"""Reads the options that several commands share."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accc.runtime.errors import Error
from accc.tools.inputs import read_one


def parse_pairs(arguments: Sequence[str], usage: str) -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument:
            raise Error(f"{usage}, not {argument!r}")
    return dict(argument.split("=", 1) for argument in arguments)


def parse_settings(arguments: Sequence[str]) -> dict[str, str]:
    return parse_pairs(arguments, "--set takes KEY=VALUE")


def parse_dims(arguments: Sequence[str]) -> dict[str, list[int]]:
    dims: dict[str, list[int]] = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        if not name or not re.fullmatch(r"\s*[0-9]{1,12}(\s*,\s*[0-9]{1,12})*\s*", text):
            raise Error(f"--dim takes NAME=1,8,64, not {argument!r}")
        dims.setdefault(name, []).extend(map(int, text.split(",")))
    return dims


def parse_fixed(arguments: Sequence[str]) -> dict[str, Any]:
    """A value is JSON, or numbers with commas between them. Anything else names a file."""
    fixed = {}
    for name, text in parse_pairs(arguments, "--fix takes INPUT=VALUE or INPUT=FILE").items():
        listed = "," in text and not text.lstrip().startswith("[")
        try:
            fixed[name] = json.loads((f"[{text}]" if listed else text).lower())
        except (ValueError, RecursionError):
            fixed[name] = read_one(name, Path(text))
    return fixed


def parse_shapes(arguments: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        sizes = re.split(r"\s*[xX,]\s*", text.strip("[]() "))
        if not name or not all(re.fullmatch("[0-9]{1,12}", size) for size in sizes):
            raise Error(f"--shape takes INPUT=1x3x224x224, not {argument!r}")
        shapes[name] = [int(size) for size in sizes]
    return shapes
