"""A tensor that a kernel reads by TMA: its argument, and the function that copies a box of it."""

from xdsl.ir import SSAValue

from accc.backends.cuda.kernel import Argument
from accc.targets.cuda.tensor_maps import TensorMap


def argument(
    name: str,
    tensor: SSAValue,
    found: TensorMap,
    format: str,
    width: int,
    box: tuple[int, int],
    swizzle: int = 0,
) -> Argument:
    """`width` is the bytes of an element, and `swizzle` those of a row whose chunks it permutes."""
    description = {
        "format": format if width > 1 else "uint8",
        "offset": found.offset * width,
        "sizes": list(found.sizes),
        "strides": [stride * width for stride in found.strides],
        "box": list(box),
        "swizzle": swizzle,
        "lower": list(found.lower),
        "upper": list(found.upper),
        "steps": list(found.steps),
    }
    return Argument("const __grid_constant__ TensorMap", f"{name}_map", tensor, description)


def copy_function(
    name: str, found: TensorMap, evict_first: bool = False, multicast: bool = False
) -> str:
    """A TMA copy from the tile's coordinates. With taps, it gathers a convolution's rows.

    With `multicast`, it goes to the same place and barrier in both blocks of a cluster.
    """
    rank, taps = len(found.sizes), len(found.taps)
    starts, offsets = [f"at{i}" for i in range(rank)], [f"tap{i}" for i in range(taps)]
    parameters = [*(f"int {x}" for x in starts), *(f"uint16 {x}" for x in offsets)]
    operands = [*(f'"r"({x})' for x in starts), *(f'"h"({x})' for x in offsets)]
    blanks = [f"%{3 + i}" for i in range(rank + taps)]
    mode, rest = (".im2col", f", {{{', '.join(blanks[rank:])}}}") if taps else ("", "")
    hint = ".multicast::cluster" * multicast + ".L2::cache_hint" * evict_first
    for operand in ['"h"(uint16(3))'] * multicast + ['"l"(evict_first())'] * evict_first:
        rest, operands = f"{rest}, %{3 + len(operands)}", [*operands, operand]
    return f"""ACCC_INLINE void copy_{name}(uint32 to, const TensorMap& map, uint32 barrier,
                        {", ".join(parameters)}) {{
  asm volatile(
      "cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
      "{hint} [%0], [%1, {{{", ".join(blanks[:rank])}}}], [%2]{rest};"
      ::"r"(to), "l"(&map), "r"(barrier), {", ".join(operands)} : "memory");
}}
"""
