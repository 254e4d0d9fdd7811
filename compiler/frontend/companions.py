"""The files that a model, a target file or a compiled folder is made of, and nothing else."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accc.dialects import program
from accc.frontend.onnx.file import read_model, side_file
from accc.frontend.onnx.graph import messages_in
from accc.runtime import artifact
from accc.runtime.errors import Error
from accc.targets.loader import files_named_by


def companions(path: Path) -> list[Path]:
    """What must travel with a file. Whoever reads the file reports what is missing."""
    if path.is_dir():
        return _listed(path)
    try:
        found = set(_named(path))
    except (Error, OSError, ValueError):
        return []
    return sorted(x for x in found - {path} if x.is_file())


def _listed(folder: Path) -> list[Path]:
    """A compiled folder may also hold the user's own files, and links to anywhere."""
    files = artifact.read_manifest(folder)["files"]
    present = [folder / name for name in files if (folder / name).is_file()]
    for path, name in ((x, x.relative_to(folder).as_posix()) for x in present):
        inside = path.resolve().is_relative_to(folder.resolve())
        if not inside and artifact.digest(path) != files[name]:
            raise Error(f"{path} links to a file outside the folder that accc did not write")
    return [folder / artifact.MANIFEST, *present]


def _named(path: Path) -> Iterator[Path]:
    match path.suffix.lower():
        case ".npz":
            pass
        case ".toml":
            yield from files_named_by(path)
        case ".mlir":
            pattern = re.escape(program.WEIGHTS) + r'\s*=\s*"([^"]*)"'
            for name in re.findall(pattern, path.read_text("utf-8-sig")):
                yield side_file(name, path.parent)
        case _:
            yield from (side_file(x, path.parent) for x in _side_files(read_model(path)[0]))


def _side_files(message: Any) -> Iterator[str]:
    for tensor in messages_in(message, "TensorProto"):
        yield from (entry.value for entry in tensor.external_data if entry.key == "location")
