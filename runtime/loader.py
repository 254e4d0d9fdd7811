"""Opens a compiled folder with the session class of its back end."""

import os
from importlib import import_module
from pathlib import Path

from accc.runtime.artifact import STATE, Artifact, damaged
from accc.runtime.errors import Error
from accc.runtime.session import Session
from accc.runtime.sizes import SizedSession
from accc.runtime.state import StatefulSession


def load(folder: str | os.PathLike[str]) -> Session:
    """Open a compiled folder for running. No Python code is taken from it."""
    artifact = Artifact(Path(folder))
    if stage := artifact.manifest.get("stage"):
        raise Error(
            f"{folder} holds IR from --emit, not a program; finish it with "
            f"`accc {Path(folder, f'{stage}.mlir')} -o DIR`"
        )
    try:
        parts = artifact.programs()
        # The largest comes first, so that the others find room in its buffers.
        programs = [session_class(part.manifest["backend"])(part) for part in parts[::-1]][::-1]
        if STATE in parts[0].manifest:
            return StatefulSession(parts, programs)
        return programs[0] if parts == [artifact] else SizedSession(artifact, programs)
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise damaged(artifact.folder, f"{type(error).__name__}: {error}") from error


def session_class(backend: str) -> type[Session]:
    """Each back end has a subpackage here, whose `session` module names its class as SESSION."""
    if backend not in (path.parent.name for path in Path(__file__).parent.glob("*/session.py")):
        raise ValueError(f"this version of accc has no back end {backend!r}")
    kind: type[Session] = import_module(f"accc.runtime.{backend}.session").SESSION
    return kind
