"""What the families have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation

from accc.dialects import program
from accc.dialects.looptree.operator import Operator

# On a nest: how many of its blocks share a multiprocessor.
RESIDENT = "accc.resident"
# On a nest: the sparse or dense kernel that was chosen for it, and why.
SPARSITY = "accc.sparsity"
# On a nest: why a contraction is not on tensor cores.
GENERIC = "accc.generic"
# On a nest: its estimated time, in clock cycles.
CYCLES = "accc.cycles"

# The estimates are in cycles of an H100, with the bandwidth that a copy reaches there.
CYCLES_PER_SECOND = 1.98e9
DRAM_BYTES_PER_CYCLE = 1550

# `kernel` names the family, and the other keys are that family's own.
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Candidate:
    config: Config
    cycles: float


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def soft_max(*terms: float, power: float = 4) -> float:
    """The time of work on several units at once, which never overlaps perfectly."""
    return float(sum(term**power for term in terms) ** (1 / power))


def note(nest: Operation | Operator, key: str) -> Any:
    return program.from_attribute(nest.attributes.get(key))


def sparse_kernel(nest: Operation | Operator) -> str:
    """`dense`, `2:4`, `tiled` or `blocked`."""
    return str((note(nest, SPARSITY) or {}).get("kernel", "dense"))


def is_direct_sparse(nest: Operation | Operator) -> bool:
    return sparse_kernel(nest) in ("tiled", "blocked")


def kind_of(nest: Operation | Operator) -> str:
    """As `sparse_kernel`, or `few_rows` for that form of TILED, which reads any layout."""
    few_rows = is_direct_sparse(nest) and note(nest, SPARSITY).get("few_rows")
    return "few_rows" if few_rows else sparse_kernel(nest)


def wants_rows_last(operator: Operator, channels: str | None, kind: str | None = None) -> bool:
    """Whether its kernel, or one of this `kind`, needs planes, as in NCHW.

    BLOCKED can load 4 channels at once.
    """
    if (kind := kind or kind_of(operator)) != "blocked":
        return kind == "tiled"
    return (
        operator.inputs[0].format != "float32" or operator.extents.get(channels or "", 1) % 4 != 0
    )
