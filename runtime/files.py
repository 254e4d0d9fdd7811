"""Writing single files: atomically, and never over anything that a user would miss.

All commands follow one rule. They replace a file only if accc wrote it, nobody has edited it since,
and it holds nothing that cannot be computed again. Each format has its own way to tell.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from accc.runtime.errors import Error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the place of `path`, or of what that links to."""
    try:
        real = Path(os.path.realpath(path))
        real.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".accc-", dir=real.parent) as scratch:
            yield (draft := Path(scratch, "new"))
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


@dataclass(frozen=True)
class Output:
    """A file that a command is to write. `is_expendable` applies the rule to one that exists."""

    path: Path
    is_expendable: Callable[[Path], bool]
    remedy: str = "move it, or change -o"

    @property
    def is_free(self) -> bool:
        if not os.path.lexists(self.path):
            return True
        try:
            return self.path.is_file() and self.is_expendable(self.path)
        except OSError as error:
            raise Error(f"cannot use {self.path}: {error.strerror}") from error

    def check(self) -> None:
        """Call it before long work. Writing checks again."""
        if not self.is_free:
            raise Error(
                f"{self.path} is not as accc wrote it, or holds more, and would be lost; "
                + self.remedy
            )

    @contextmanager
    def draft(self) -> Iterator[Path]:
        with replacing(self.path) as draft:
            yield draft
            self.check()

    def write(self, content: bytes) -> None:
        with self.draft() as draft:
            draft.write_bytes(content)


def signed(command: str, content: bytes, comment: str = "#") -> bytes:
    """Text under a comment with its digest, by which `is_signed` knows that it is unedited."""
    digest = hashlib.sha256(content).hexdigest()[:16]
    return f"{comment} From `{command}` ({digest}).\n".encode() + content


def is_signed(command: str, path: Path, comment: str = "#") -> bool:
    found = path.read_bytes()
    return found == signed(command, found.partition(b"\n")[2], comment)


def try_lock(file: IO[Any]) -> bool | None:
    """Lock an open file until it is closed. False if another holds it, None without locks."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True
