"""Opens a compiled folder with the session class of its back end."""

import os
from importlib import import_module
from pathlib import Path

from accc.runtime.artifact import Artifact, damaged
from accc.runtime.errors import Error
from accc.runtime.session import Session


def load(folder: str | os.PathLike[str]) -> Session:
    """Open a compiled folder for running. No Python code is taken from it."""
    artifact = Artifact(Path(folder))
    if stage := artifact.manifest.get("stage"):
        raise Error(
            f"{folder} holds IR from --emit, not a program; finish it with "
            f"`accc {Path(folder, f'{stage}.mlir')} -o DIR`"
        )
    try:
        session: Session = session_class(artifact.manifest["backend"])(artifact)
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise damaged(artifact.folder, f"{type(error).__name__}: {error}") from error
    return session


def session_class(backend: str) -> type[Session]:
    """Each back end has a subpackage here, whose `session` module names its class as SESSION."""
    if backend not in (path.parent.name for path in Path(__file__).parent.glob("*/session.py")):
        raise ValueError(f"this version of accc has no back end {backend!r}")
    kind: type[Session] = import_module(f"accc.runtime.{backend}.session").SESSION
    return kind
