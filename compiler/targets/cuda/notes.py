"""The notes that the CUDA passes leave on a nest."""

from xdsl.ir import Operation

from accc.dialects.looptree.operator import Operator
from accc.dialects.program import note

# On a nest: the sparse or dense kernel that was chosen for it, and why.
SPARSITY = "accc.sparsity"
# On a nest: why a contraction is not on tensor cores.
GENERIC = "accc.generic"
# On a nest: its estimated time, in clock cycles.
CYCLES = "accc.cycles"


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
