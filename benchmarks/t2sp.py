"""The systolic designs that Intel Labs' T2SP project measured, as layers on accc's engine."""

import re

from xdsl.dialects.builtin import UnknownLoc
from xdsl.ir import Block

from accc.dialects.attributes import tensor_type
from accc.dialects.index import Index
from accc.dialects.looptree.operator import MAC, Access, Operator
from accc.runtime.scalar import Body
from accc.scheduling.fpga.engine import Tiling
from accc.targets.fpga import products
from accc.targets.fpga.engine_nest import EngineLayer

# A tile is this many times the array in each direction.
INTERLEAVE = 32


def _convolution(batch, out, inner, channels, columns, window, stride):
    """Channels come last. `inner` rows share each position, as those of a capsule's pose do."""
    size = [(n - 1) * stride + window for n in out]
    at = [Index.of(p) * stride + r for p, r in ("pr", "qs")]

    def access(shape, indices, source=True):
        tensor = Block(arg_types=[tensor_type(shape, "float32")]).args[0] if source else None
        return Access(tensor, tuple(shape), tuple(map(Index.of, indices)))

    dims = {"b": batch, "p": out[0], "q": out[1], "i": inner, "o": columns}
    inputs = (
        access([batch, *size, inner, channels], ["b", *at, "i", "c"]),
        access([columns, window, window, channels], "orsc"),
    )
    output, type = access(dims.values(), dims, False), tensor_type([*dims.values()], "float32")
    reductions = {"r": window, "s": window, "c": channels}
    return Operator(
        dims, reductions, MAC, inputs, (), Body(("float32",)), output, type, UnknownLoc(), {}
    )


def engine_layer(row):
    sizes = {k: [*map(int, v.split("x"))] for k, v in re.findall(r"(\w+)=(\S+)", row["problem"])}
    if row["kernel"] == "gemm":
        operator = _convolution(*sizes["M"], [1, 1], 1, *sizes["K"], *sizes["N"], 1, 1)
    elif row["kernel"] == "conv2d":
        channels = *sizes["Cin"], *sizes["Cout"]
        operator = _convolution(*sizes["batch"], sizes["out"], 1, *channels, sizes["kernel"][0], 1)
    else:  # each pose is a small matrix, and the window moves by 2
        (batch, c, high, wide, i, j), (o, _, window, *_) = sizes["poses"], sizes["weights"]
        out = [(n - window) // 2 + 1 for n in (high, wide)]
        operator = _convolution(batch, out, i, c * j, o * j, window, 2)
    rows, columns, lanes = (int(row[key]) for key in ("pe_rows", "pe_cols", "vector_lanes"))
    product = products.as_product(operator, products.roles_of(operator), lanes)
    tiling = Tiling(rows * INTERLEAVE, columns * INTERLEAVE, INTERLEAVE, False)
    return EngineLayer(product, rows, columns, lanes, tiling)
