"""Opens a compiled folder with the session class of its back end."""

import os
from importlib import import_module
from pathlib import Path

from accc.runtime.artifact import Artifact, damaged
from accc.runtime.errors import Error
from accc.runtime.session import Session

_SESSIONS = {
    "ila": ("accc.runtime.ila.session", "IlaSession"),
    "cuda": ("accc.runtime.cuda.session", "CudaSession"),
}


def load(folder: str | os.PathLike[str]) -> Session:
    """Open a compiled folder for running. No Python code is taken from it."""
    artifact = Artifact(Path(folder))
    if stage := artifact.manifest.get("stage"):
        raise Error(
            f"{folder} holds IR from --emit, not a program; finish it with "
            f"`accc {Path(folder, f'{stage}.mlir')} -o DIR`"
        )
    try:
        module, name = _SESSIONS[artifact.manifest["backend"]]
        session: Session = getattr(import_module(module), name)(artifact)
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise damaged(artifact.folder, f"{type(error).__name__}: {error}") from error
    return session
