"""The tensor-core leaves: which template of the headers does a tile, and on which warps."""

from dataclasses import dataclass

from accc.passes.gpu import hopper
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

SUM_PADDING = 8  # as in store_fragment
# The multiply-accumulates that a multiprocessor's tensor cores can do in a cycle.
PEAKS = {"wgmma": 2048, "mma": 2048, "mma_tf32": 1024, "mma_3xtf32": 1024 / 3, **hopper.PEAKS}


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
    parameters, operands = "uint64 a, uint64 b", '"l"(a), "l"(b)'
    return _instruction(
        n, f"m64n{n}k16.f32.{type}.{type}", "{}, {}, p, 1, 1, 0, 0", parameters, operands
    )


def hopper_instruction(unit: str, format: str, n: int) -> str:
    """The C++ type `Wgmma`: one instruction of a unit, `n` wide, and any that corrects it."""
    if unit == hopper.DENSE:
        return _wgmma(_WGMMA[format], n)
    if unit == hopper.SPARSE:
        shape = f"m64n{n}k32.f32.{_WGMMA[format]}.{_WGMMA[format]}"
        parameters, operands = (
            "uint64 a, uint64 b, uint32 places",
            '"l"(a), "l"(b), "r"(places), "n"(PAIR)',
        )
        return _instruction(n, shape, "{}, {}, {}, {}, p, 1, 1, 0, 0", parameters, operands, True)
    shape = f"m64n{n}k8.f32.tf32.tf32"
    if unit == hopper.TF32:
        return _instruction(n, shape, "{}, {}, p, 1, 1", "uint64 a, uint64 b", '"l"(a), "l"(b)')
    operands = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)'
    rest, parameters = "{{{}, {}, {}, {}}}, {}, p, 1, 1", "const uint32 (&a)[4], uint64 b"
    pairs = f"m64n{n}k16.f32.bf16.bf16", f"{rest}, 0", parameters, operands
    return _instruction(n, shape, rest, parameters, operands) + _instruction(
        n, *pairs, name="WgmmaPairs"
    )


def _instruction(
    n: int,
    shape: str,
    rest: str,
    parameters: str,
    operands: str,
    sparse: bool = False,
    name: str = "Wgmma",
) -> str:
    """`rest` has a blank for each of the `operands`. Unless `add` is set, the sums start from 0."""
    count = n // 2
    rows = [range(start, min(start + 8, count)) for start in range(0, count, 8)]
    registers = ', "\n        "'.join(", ".join(f"%{i}" for i in row) for row in rows)
    sums = ",\n          ".join(", ".join(f'"+f"(d[{i}])' for i in row) for row in rows)
    rest = rest.format(*(f"%{count + 1 + i}" for i in range(rest.count("{}"))))
    template = "template <int PAIR>\n  " * sparse
    return f"""struct {name} {{
  {template}static ACCC_INLINE void step(float (&d)[{count}], {parameters}, bool add = true) {{
    asm volatile(
        "{{ .reg .pred p; setp.ne.b32 p, %{count}, 0;\\n"
        "wgmma.mma_async{".sp" * sparse}.sync.aligned.{shape} {{"
        "{registers}}}, {rest}; }}"
        : {sums}
        : "r"(int(add)), {operands});
  }}
}};
"""
