"""Reads the options that several commands share."""

import re
from collections.abc import Sequence

from accc.runtime.errors import Error


def parse_settings(arguments: Sequence[str]) -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument:
            raise Error(f"--set takes KEY=VALUE, not {argument!r}")
    return dict(argument.split("=", 1) for argument in arguments)


def parse_shapes(arguments: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        sizes = re.split(r"\s*[xX,]\s*", text.strip("[]() "))
        if not name or not all(re.fullmatch("[0-9]{1,12}", size) for size in sizes):
            raise Error(f"--shape takes INPUT=1x3x224x224, not {argument!r}")
        shapes[name] = [int(size) for size in sizes]
    return shapes
