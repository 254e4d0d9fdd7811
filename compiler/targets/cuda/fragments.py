"""Reads a nest whose block holds tiles `in fragments`: in registers, as tensor cores hold sums.

Each warp has whole rows, so a row is reduced without shared memory, and one contraction's result
is the next one's left operand. The other operands arrive in shared memory through pipelines.
"""

from dataclasses import dataclass
from math import gcd

from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Extents, Index
from accc.dialects.looptree.operator import Access
from accc.runtime.formats import width
from accc.runtime.integers import round_up
from accc.targets.cuda import tensor_maps
from accc.targets.cuda.product import refusal
from accc.targets.cuda.shared import TILE_ALIGNMENT, block_sizes

# A warp has this many rows of a band, and columns are padded to a multiple of it.
GRANULE = 16
# The most rows that TMA copies at once, and the most columns of a wgmma.
MAX_SIDE = 256


@dataclass(frozen=True)
class SharedTile:
    """An operand in shared memory, in swizzled panels. Its sides are padded with zeros."""

    rows: int
    columns: int
    width: int

    @staticmethod
    def padded(rows: int, columns: int, width: int) -> "SharedTile":
        return SharedTile(round_up(rows, GRANULE), round_up(columns, GRANULE), width)

    @staticmethod
    def of(op: lt.StorageOp) -> "SharedTile":
        sizes = block_sizes(op)
        rows, columns = sides(op.result)
        return SharedTile.padded(sizes[rows], sizes[columns], width(format_of(op.result)))

    @property
    def panel_bytes(self) -> int:
        return gcd(self.columns * self.width, 128)

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * self.width

    @property
    def stride(self) -> int:
        return round_up(self.bytes, TILE_ALIGNMENT)


def sides(tile: SSAValue) -> tuple[str, str]:
    """The dimensions of a matrix's rows and columns."""
    op = lt.tile_op(tile)
    over = op.over.data if isinstance(op, lt.StorageOp) and op.over else ()
    if len(over) < 2 or any(op.tile_sizes[dim] > 1 for dim in over[:-2]):
        raise refusal(
            op.nest,
            f"beside fragments, %{tile.name_hint} must be a buffer over rows and columns, after "
            "any dimensions that are cut to 1",
        )
    return over[-2], over[-1]


def row_dimension(nest: lt.NestOp) -> str:
    found = {sides(x.target)[0] for x in nest.walk() if isinstance(x, lt.ContractOp)}
    if len(found) != 1:
        raise refusal(nest, "fragments need contractions, all with the same dimension as rows")
    return found.pop()


def tensor_map(
    access: Access, extents: Extents, rows: str, columns: str
) -> tensor_maps.TensorMap | None:
    """The map by which TMA copies boxes of a view, if there is one."""
    names = {dim: f"other{number}" for number, dim in enumerate(extents)} | {columns: "k"}
    renamed = {names[dim]: extent for dim, extent in extents.items()}
    access = access.substitute({dim: Index.of(name) for dim, name in names.items()}, renamed)
    found = tensor_maps.match(access, renamed, names[rows])
    if found is None or found.steps:
        return None
    back = {name: Index.of(dim) for dim, name in names.items()}
    start = tuple(index.substitute(back, extents) for index in found.start)
    return tensor_maps.TensorMap(found.offset, found.sizes, found.strides, start)
