"""Writes a compiled folder beside its place, and swaps it in whole."""

import ctypes
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accc import __version__
from accc.backends.backend import backend_of
from accc.runtime import artifact
from accc.runtime.errors import Error
from accc.runtime.files import Output, try_lock
from accc.runtime.formats import Array
from accc.runtime.reordered import shortened

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_SCRATCH = ".accc-"
_LOCK = "accc.lock"


def check_destination(folder: Path) -> Mapping[str, str]:
    """The files that accc wrote in `folder`, with their digests. Refuses a folder not its own."""
    try:
        if Path.cwd().is_relative_to(folder.resolve()):
            raise Error(f"{folder} holds the working folder, and is replaced whole; change -o")
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return {}
    except OSError as error:
        raise Error(f"cannot use {folder}: {error.strerror}") from error
    try:
        manifest = artifact.read_manifest(folder)
    except Error:
        raise Error(
            f"{folder} exists, and is not a compiled folder that this accc can replace; "
            "give -o a new or empty folder"
        ) from None
    files: dict[str, str] = manifest["files"]
    for name in manifest.get(artifact.PROGRAMS, ()):  # accc may have amended one's report since
        with suppress(Error):
            own = artifact.read_manifest(folder / name)["files"]
            own[artifact.MANIFEST] = artifact.digest(folder / name / artifact.MANIFEST)
            files |= {f"{name}/{file}": digest for file, digest in own.items()}
    return files


def publish(
    folder: Path,
    manifest: Mapping[str, Any],
    files: Mapping[str, str | bytes],
    weights: Mapping[str, Array],
) -> None:
    """Until the last step nothing in `folder` changes. Files that are not accc's stay in it."""
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_beside(folder) as scratch:
            draft = Path(scratch, "new")
            _write(draft, manifest, files, weights)
            written = check_destination(folder)
            if folder.exists():
                _keep_others(folder, draft, written)
                shutil.copymode(folder, draft)
                _swap(draft, folder)
            else:
                draft.rename(folder)
    except OSError as error:
        raise Error(
            f"cannot write {folder}: {error.strerror or error}; "
            "nothing in it has changed, so make room, or change -o"
        ) from error


def amend(folder: Path, files: Mapping[str, str]) -> None:
    """Give files that accc wrote, and that nobody has edited, new content: all or none."""
    check_destination(folder := folder.resolve())
    opened = artifact.Artifact(folder)
    try:
        with scratch_beside(folder) as scratch:
            draft = shutil.copytree(folder, scratch / "new", symlinks=True)
            for name, content in files.items():
                path = draft / opened.path(name).relative_to(folder)
                path.unlink()
                path.write_bytes(content.encode())
                opened.manifest["files"][name] = artifact.digest(path)
            (draft / artifact.MANIFEST).unlink()
            (draft / artifact.MANIFEST).write_text(json.dumps(opened.manifest, indent=1) + "\n")
            _swap(draft, folder)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror or error}") from error


@contextmanager
def scratch_beside(folder: Path) -> Iterator[Path]:
    """A folder to work in, locked while in use. What killed compilations left is removed."""
    for lock in folder.parent.glob(f"{_SCRATCH}*/{_LOCK}"):
        # After a kill between the two renames of `_swap`, `old` is the only copy of the output.
        with suppress(OSError), lock.open("rb") as file:
            if try_lock(file) and not lock.with_name("old").exists():
                shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder.parent) as scratch,
        Path(scratch, "unlocked").open("wb") as file,
    ):
        if try_lock(file):
            Path(scratch, "unlocked").rename(Path(scratch, _LOCK))
        yield Path(scratch)


def _write(
    draft: Path,
    manifest: Mapping[str, Any],
    files: Mapping[str, str | bytes],
    weights: Mapping[str, Array],
) -> None:
    draft.mkdir()
    for name, content in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(content.encode() if isinstance(content, str) else content)
    if (
        artifact.version_of(manifest) > 1
        and "stage" not in manifest
        and backend_of(manifest["backend"]).shares_weights
    ):
        weights = shortened(weights)
    artifact.write_weights(draft / artifact.WEIGHTS, weights)
    digests = {name: artifact.digest(draft / name) for name in sorted([*files, artifact.WEIGHTS])}
    (draft / artifact.MANIFEST).write_text(manifest_text(manifest, digests), "utf-8")


def manifest_text(manifest: Mapping[str, Any], digests: Mapping[str, str]) -> str:
    versions = {"format_version": artifact.version_of(manifest), "accc_version": __version__}
    checks = {"signature": artifact.signature_digest(manifest), "files": digests}
    return json.dumps(versions | dict(manifest) | versions | checks, indent=1) + "\n"


def _keep_others(folder: Path, draft: Path, written: Mapping[str, str]) -> None:
    """Link into the draft whatever accc did not write, or a user has edited since."""
    own_folders = {parent for name in written for parent in Path(name).parents}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        name, kept = relative.as_posix(), draft / relative
        if path.is_dir() and not path.is_symlink():
            if relative not in own_folders:
                kept.mkdir(parents=True, exist_ok=True)
                shutil.copymode(path, kept)
            continue
        unedited = not path.is_symlink() and name in written
        if name == artifact.MANIFEST or (unedited and artifact.digest(path) == written[name]):
            continue
        if kept.exists():
            Output(path, lambda _: False).check()
        kept.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, kept, follow_symlinks=False)
        except (OSError, NotImplementedError):  # a file system without links
            shutil.copy2(path, kept, follow_symlinks=False)


def _swap(draft: Path, folder: Path) -> None:
    """One atomic exchange where the system has it, and otherwise two renames."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(folder))
    if exchange is None or exchange(*paths, _RENAME_EXCHANGE) != 0:
        old = folder.rename(draft.with_name("old"))
        try:
            draft.rename(folder)
        except BaseException:
            old.rename(folder)
            raise
