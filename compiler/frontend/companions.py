"""The files that a model or a target file refers to, and that must travel with it."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accc.dialects import program
from accc.frontend.onnx_file import read_model
from accc.runtime.errors import Error


def companions(path: Path) -> list[Path]:
    """Only what exists, in the file's folder or below. Whoever reads the file reports the rest."""
    try:
        names = set(_names(path))
    except (Error, OSError, ValueError):
        return []
    inside = (x for x in map(Path, names) if not x.is_absolute() and ".." not in x.parts)
    return sorted({path.parent / x for x in inside if _is_file(path.parent / x)} - {path})


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # text that is too long for a name
        return False


def _names(path: Path) -> Iterator[str]:
    match path.suffix.lower():
        case ".npz":
            pass
        case ".toml":
            yield from _strings(tomllib.loads(path.read_text("utf-8-sig")))
        case ".mlir":
            pattern = re.escape(program.WEIGHTS) + r'\s*=\s*"([^"]*)"'
            yield from re.findall(pattern, path.read_text("utf-8-sig"))
        case _:
            yield from _side_files(read_model(path)[0])


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _side_files(message: Any) -> Iterator[str]:
    """Tensors may be anywhere in an ONNX model: initializers, attributes, subgraphs, functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _side_files(item)
