"""What a back end hands to the driver."""

from dataclasses import dataclass, field
from typing import Any

from xdsl.ir import Operation

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.runtime.formats import Array
from accc.runtime.host import index_error


def index_check(nest: lt.NestOp) -> str | None:
    """The error to raise if a nest's kernel reports an index that is out of range."""
    size = nest.checked_size
    return None if size is None else f"in {program.describe(nest)}: {index_error(size)}"


@dataclass
class Emitted:
    """The files of a program, and what the report should say of the whole and of each op.

    `weights` are stored instead of the IR's, by a back end that puts them in its leaves' formats.
    """

    files: dict[str, str | bytes] = field(default_factory=dict)
    totals: dict[str, Any] = field(default_factory=dict)
    layers: dict[Operation, dict[str, Any]] = field(default_factory=dict)
    weights: dict[str, Array] | None = None
