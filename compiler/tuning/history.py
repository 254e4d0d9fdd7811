"""The history of measurements: the user's in SQLite, and exports in JSON.

Every write is one transaction, so an interrupt loses nothing that was measured, and several
processes can share the file. Of two times for one configuration the lower stays, since noise only
adds; so merging is independent of order, and can be repeated.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from math import inf
from pathlib import Path
from typing import Any

from accc.runtime.cache import cache_folder
from accc.runtime.errors import Error
from accc.runtime.files import Output
from accc.tuning.task import Measurement, Record, canonical

VERSION = 1
_KIND = "accc tuning history"
_APPLICATION_ID = int.from_bytes(b"accc")
_LOCK_SECONDS = 60
_SCHEMA = (
    """CREATE TABLE tasks (
        id INTEGER PRIMARY KEY, family TEXT NOT NULL, device TEXT NOT NULL, key TEXT NOT NULL,
        features TEXT NOT NULL, UNIQUE (family, device, key))""",
    """CREATE TABLE trials (
        task INTEGER NOT NULL REFERENCES tasks, config TEXT NOT NULL, seconds REAL,
        estimate REAL NOT NULL, failure TEXT NOT NULL, PRIMARY KEY (task, config))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_ADD_TASK = "INSERT OR IGNORE INTO tasks (family, device, key, features) VALUES (?, ?, ?, ?)"
_ADD_TRIAL = """
    INSERT INTO trials SELECT id, ?, ?, ?, ? FROM tasks WHERE family = ? AND device = ? AND key = ?
    ON CONFLICT (task, config) DO UPDATE
    SET seconds = excluded.seconds, estimate = excluded.estimate, failure = excluded.failure
    WHERE excluded.seconds < seconds OR (seconds IS NULL AND excluded.seconds IS NOT NULL)"""
_READ = """
    SELECT device, family, key, features, config, seconds, estimate, failure
    FROM tasks JOIN trials ON id = task WHERE :family IS NULL OR family = :family
    ORDER BY family, device, key, config"""


def _newer(path: Path, version: int) -> Error:
    return Error(
        f"the tuning history {path} has version {version}, and this accc reads up to {VERSION}; "
        "upgrade accc"
    )


class Store:
    """A history file. The default is `$ACCC_HISTORY`, or else `history.sqlite` in the cache."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or Path(
            os.environ.get("ACCC_HISTORY") or cache_folder() / "history.sqlite"
        )

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, _LOCK_SECONDS, isolation_level=None)) as db:
                db.execute(begin)
                yield db
                db.execute("COMMIT")
        except (sqlite3.Error, OSError, ValueError) as error:
            raise Error(
                f"cannot use the tuning history {self.path}: {error}; move it away, or set "
                "ACCC_HISTORY to another file"
            ) from error

    def _is_set_up(self, db: sqlite3.Connection) -> bool:
        if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            return False
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise ValueError("it is another program's database")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
            raise _newer(self.path, version)
        return True

    def add(self, records: Iterable[Record]) -> int:
        """Store measurements, and say how many were new or faster."""
        changed = 0
        with self._transaction("BEGIN IMMEDIATE") as db:
            for statement in () if self._is_set_up(db) else _SCHEMA:
                db.execute(statement)
            for record in records:
                task = record.family, record.device, record.key
                db.execute(_ADD_TASK, (*task, canonical(record.features)))
                for each in record.measurements:
                    row = canonical(each.config), each.seconds, each.estimate, each.failure
                    changed += db.execute(_ADD_TRIAL, (*row, *task)).rowcount
        return changed

    def records(self, family: str | None = None) -> list[Record]:
        """In an order that does not depend on when they were added."""
        if not os.path.exists(self.path):
            return []
        found: dict[tuple[str, str, str], Record] = {}
        with self._transaction("BEGIN") as db:
            for row in db.execute(_READ, {"family": family}) if self._is_set_up(db) else ():
                if row[:3] not in found:
                    found[row[:3]] = Record(row[0], row[1], row[2], json.loads(row[3]))
                found[row[:3]].measurements.append(Measurement(json.loads(row[4]), *row[5:]))
        return list(found.values())


def _exported(records: Iterable[Record]) -> bytes:
    lines = ",\n".join(
        json.dumps(
            vars(record) | {"measurements": [list(vars(x).values()) for x in record.measurements]},
            separators=(",", ":"),
        )
        for record in records
    )
    return f'{{"kind": "{_KIND}", "format_version": {VERSION}, "tasks": [\n{lines}\n]}}\n'.encode()


def _times(records: Iterable[Record]) -> dict[tuple[str, ...], float]:
    return {
        (task.device, task.family, task.key, canonical(x.config)): (
            inf if x.seconds is None else x.seconds
        )
        for task in records
        for x in task.measurements
    }


def export(records: Sequence[Record], path: Path) -> None:
    """Write JSON with a line for each task. It replaces only an export that it includes."""
    ours = _times(records)

    def is_included(old: Path) -> bool:
        try:
            theirs = read(old)
        except Error:
            return False
        return _exported(theirs) == old.read_bytes() and all(
            key in ours and ours[key] <= seconds for key, seconds in _times(theirs).items()
        )

    remedy = "give another name, or keep an export's measurements with --merge"
    Output(path, is_included, remedy).write(_exported(records))


def read(path: Path) -> list[Record]:
    """The records of an export, or of another history file."""
    try:
        content = path.read_bytes()
        if content.startswith(b"SQLite format 3\0"):
            return Store(path).records()
        data = json.loads(content)
        if data["kind"] != _KIND:
            raise ValueError("it is of another kind")
        if data["format_version"] > VERSION:
            raise _newer(path, data["format_version"])
        return list(map(_record, data["tasks"]))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"{path} is not a tuning history ({type(error).__name__}: {error})") from error


def _record(data: dict[str, Any]) -> Record:
    trials = [Measurement(*row) for row in data["measurements"]]
    record = Record(data["device"], data["family"], data["key"], data["features"], trials)
    texts, sizes = [record.device, record.family, record.key], list(record.features.values())
    for each in record.measurements:
        texts.append(each.failure)
        sizes += [each.estimate] if each.seconds is None else [each.estimate, each.seconds]
        if not all(isinstance(value, int | str) for value in each.config.values()):
            raise ValueError("a configuration holds more than integers and text")
    if not all(isinstance(text, str) for text in texts) or not all(0 <= x < inf for x in sizes):
        raise ValueError(f"the task {record.key!r} has a wrong name, size or time")
    return record


@cache
def shipped() -> list[Record]:
    """The exports that come with accc."""
    return [x for path in sorted(Path(__file__).parent.glob("*.json")) for x in read(path)]
