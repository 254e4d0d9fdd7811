"""What a back end hands to the driver."""

from dataclasses import dataclass, field
from typing import Any

from xdsl.ir import Operation

from accc.runtime.formats import Array


@dataclass
class Emitted:
    """The files of a program, and what the report should say of the whole and of each op.

    `weights` are stored instead of the IR's, by a back end that puts them in its leaves' formats.
    """

    files: dict[str, str | bytes] = field(default_factory=dict)
    totals: dict[str, Any] = field(default_factory=dict)
    layers: dict[Operation, dict[str, Any]] = field(default_factory=dict)
    weights: dict[str, Array] | None = None
