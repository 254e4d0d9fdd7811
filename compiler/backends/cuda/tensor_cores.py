"""The tensor-core leaves: which template of the prelude does a tile, and on which warps."""

from dataclasses import dataclass

from accc.runtime.formats import width
from accc.targets.gpu import Gpu

_MMA = {
    ("mma", "float16"): "MmaFloat16",
    ("mma", "bfloat16"): "MmaBfloat16",
    ("mma_tf32", "float32"): "MmaTf32",
    ("mma_3xtf32", "float32"): "Mma3xTf32",
}
_WGMMA = {"float16": "f16", "bfloat16": "bf16"}
_MAX_ACCUMULATORS = 128


@dataclass(frozen=True)
class Leaf:
    """The C++ type of a leaf, and what the kernel must declare before it."""

    type: str
    declarations: str = ""


def leaf(unit: str, format: str, m: int, n: int, k: int, threads: int, gpu: Gpu) -> Leaf:
    """Raises ValueError, with the rule, for a tile that the unit cannot do."""
    grouped = unit == "wgmma" and format in _WGMMA and gpu.has_wgmma
    if not grouped and (unit, format) not in _MMA:
        raise ValueError(f"{gpu.arch} has no unit {unit!r} for {format}")
    row_bytes = k * width(format)
    if row_bytes not in (32, 64) and row_bytes % 128:
        raise ValueError(
            f"a step of the reduction is 32, 64 or a multiple of 128 bytes, not {row_bytes}"
        )
    team, rows, columns = (128, 64, 8) if grouped else (32, 16, 16)
    teams = threads // team if threads % team == 0 else 0
    layouts = [
        (down, teams // down)
        for down in range(teams, 0, -1)
        if teams % down == 0 and m % (down * rows) == 0 and n % (teams // down * columns) == 0
    ]
    if not layouts or m * n > _MAX_ACCUMULATORS * threads or threads > 512:
        raise ValueError(
            f"{threads} threads cannot share a {m} by {n} tile: on {unit}, each {team} of at most "
            f"512 take a multiple of {rows} by {columns}, up to {_MAX_ACCUMULATORS * team} elements"
        )
    # One wide wgmma reads the least shared memory; with mma.sync, a square part does.
    down, across = layouts[0] if grouped else min(layouts, key=lambda x: m // x[0] + n // x[1])
    shape = f"{m}, {n}, {row_bytes}, {down}, {across}"
    if grouped:
        return Leaf(f"GroupProduct<Wgmma, {shape}>", _wgmma(_WGMMA[format], n // across))
    return Leaf(f"WarpProduct<{_MMA[unit, format]}, {shape}>")


def _wgmma(type: str, n: int) -> str:
    count = n // 2
    rows = [range(start, min(start + 8, count)) for start in range(0, count, 8)]
    registers = ', "\n        "'.join(", ".join(f"%{i}" for i in row) for row in rows)
    operands = ",\n          ".join(", ".join(f'"+f"(d[{i}])' for i in row) for row in rows)
    return f"""struct Wgmma {{
  static ACCC_INLINE void step(float (&d)[{count}], uint64 a, uint64 b) {{
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{type}.{type} {{"
        "{registers}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;"
        : {operands}
        : "l"(a), "l"(b));
  }}
}};
"""
