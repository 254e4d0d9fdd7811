"""The folder of a sweep: its table, its plot, and the record from which it resumes."""

import hashlib
import json
import os
from pathlib import Path

from accc.runtime.artifact import digest
from accc.runtime.errors import Error
from accc.runtime.files import Output, write_atomically
from accc.tools.sweep.point import Row

FORMAT_VERSION = 1
RECORD, TABLE, PLOT = "sweep.json", "sweep.csv", "pareto.png"


class Store:
    """`rows` are the points that have succeeded, by a digest of all that decides their figures."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows: dict[str, Row] = {}
        self._digests: dict[str, list[str]] = {}
        try:
            if os.path.lexists(folder / RECORD):
                self._load(folder / RECORD)
            for name in (TABLE, PLOT):
                self._present(name)
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot use {folder}: {error.strerror}") from error

    def _load(self, path: Path) -> None:
        try:
            record = json.loads(path.read_bytes())
            if (version := record["format_version"]) > FORMAT_VERSION:
                raise Error(f"{path} has format version {version}; upgrade accc, or change -o")
            self.rows = {
                key: {"status": row["status"], **row} for key, row in record["points"].items()
            }
            self._digests = {name: list(x) for name, x in record["files"].items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Error(f"{path} is not the record of a sweep; remove it, or change -o") from None

    def _present(self, name: str) -> list[str]:
        """The digest of a file, if it exists. It must be one that a sweep wrote."""
        path = self.folder / name
        Output(path, lambda old: digest(old) in self._digests.get(name, ())).check()
        return [digest(path)] if path.exists() else []

    def write(self, name: str, content: bytes | None) -> None:
        """Save the rows and a file; without `content`, remove the file.

        The record goes first and knows the file's old and new content, so any step may be the last.
        """
        try:
            self._digests[name] = [*self._present(name), hashlib.sha256(content or b"").hexdigest()]
            record = {"format_version": FORMAT_VERSION, "files": self._digests, "points": self.rows}
            write_atomically(self.folder / RECORD, json.dumps(record).encode())
            if content is None:
                (self.folder / name).unlink(missing_ok=True)
            else:
                write_atomically(self.folder / name, content)
        except OSError as error:
            raise Error(f"cannot write in {self.folder}: {error.strerror}") from error
