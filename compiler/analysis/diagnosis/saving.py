"""Writes a formats file. It replaces only one that it wrote itself, and that nobody has edited."""

import hashlib
import tempfile
from itertools import count
from pathlib import Path

from accc.runtime.errors import Error
from accc.targets.numerics import NodeFormats


def _heading(content: bytes) -> bytes:
    return f"# From `accc eval --diagnose` ({hashlib.sha256(content).hexdigest()[:16]}).".encode()


def _is_free(path: Path) -> bool:
    if not path.exists() and not path.is_symlink():
        return True
    try:
        heading, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return False
    return heading == _heading(content) and not path.is_symlink()


def destination(asked: Path | None, folder: Path) -> Path:
    """The file that was asked for, or else the first free name in the compiled folder."""
    if asked is None:
        names = (f"formats-{n}.toml" if n > 1 else "formats.toml" for n in count(1))
        return next(folder / name for name in names if _is_free(folder / name))
    if not _is_free(asked):
        raise Error(f"{asked} exists, and is not as --diagnose wrote it; remove it, or change -o")
    if not asked.parent.is_dir():
        raise Error(f"cannot write {asked}: there is no folder {asked.parent}")
    return asked


def save(formats: NodeFormats, path: Path) -> None:
    content = formats.to_toml().encode()
    try:
        with tempfile.TemporaryDirectory(prefix=".accc-", dir=path.parent) as scratch:
            (draft := Path(scratch, "new")).write_bytes(_heading(content) + b"\n" + content)
            draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
