"""The sources of a design, and the image that is built from them."""

import hashlib
from pathlib import Path

from accc.runtime.artifact import Artifact
from accc.runtime.errors import Error

SOURCE = "design.cl"
PORTABLE = "portable.cl"
IMAGE = "design.aocx"

STAMP_PREFIX = "built_from_"
STAMP_DIGITS = 16


def stamp_of(source: bytes) -> str:
    """The name of the empty kernel that `build.sh` adds to the image of this source."""
    return STAMP_PREFIX + hashlib.sha256(source).hexdigest()[:STAMP_DIGITS]


def built_image(artifact: Artifact) -> Path | None:
    """The folder's image, if it has one. An image lists its kernels' names as plain text."""
    path = artifact.folder / IMAGE
    if not path.exists():
        return None
    if stamp_of(artifact.path(SOURCE).read_bytes()).encode() not in path.read_bytes():
        raise Error(
            f"{path} was not built from this folder's {SOURCE}; build it again with "
            f"`sh {artifact.folder / 'build.sh'}`, or move it away"
        )
    return path
