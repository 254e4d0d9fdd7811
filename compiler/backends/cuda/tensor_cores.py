"""Spells the tensor-core instructions, and the leaves of cp.async pipelines."""

from collections.abc import Sequence
from dataclasses import dataclass

from accc.runtime.formats import width
from accc.targets.cuda.units import Instruction, Unit

_MAX_ACCUMULATORS = 128


@dataclass(frozen=True)
class Leaf:
    """The C++ type of a leaf, and what the kernel must declare before it."""

    type: str
    declarations: str = ""


def staged_leaf(unit: Unit, formats: Sequence[str], m: int, n: int, k: int, threads: int) -> Leaf:
    """Raises ValueError, with the rule, for a tile that the unit cannot do."""
    grouped, row_bytes, team = bool(unit.instructions), k * width(formats[0]), unit.team
    if row_bytes not in (32, 64) and row_bytes % 128:
        raise ValueError(
            f"a step of the reduction is 32, 64 or a multiple of 128 bytes, not {row_bytes}"
        )
    rows, columns = (64, 8) if grouped else (16, 16)
    teams = threads // team if threads % team == 0 else 0
    layouts = [
        (down, teams // down)
        for down in range(teams, 0, -1)
        if teams % down == 0 and m % (down * rows) == 0 and n % (teams // down * columns) == 0
    ]
    if not layouts or m * n > _MAX_ACCUMULATORS * threads or threads > 512:
        raise ValueError(
            f"{threads} threads cannot share a {m} by {n} tile: on {unit.name}, each {team} of at "
            f"most 512 take a multiple of {rows} by {columns}, up to {_MAX_ACCUMULATORS * team} "
            "elements"
        )
    # One wide wgmma reads the least shared memory; with mma.sync, a square part does.
    down, across = layouts[0] if grouped else min(layouts, key=lambda x: m // x[0] + n // x[1])
    shape = f"{m}, {n}, {row_bytes}, {down}, {across}"
    if grouped:
        return Leaf(f"GroupProduct<Wgmma, {shape}>", wgmma_types(unit, formats, n // across))
    return Leaf(f"WarpProduct<{unit.mma(*formats)}, {shape}>")


def wgmma_types(unit: Unit, formats: Sequence[str], n: int) -> str:
    """A C++ type for each of the unit's instructions, `n` columns wide."""
    return "".join(wgmma_type(unit, each, formats, n) for each in unit.instructions)


def wgmma_type(unit: Unit, instruction: Instruction, formats: Sequence[str], n: int) -> str:
    """Unless `add` is set, the sums start from 0."""
    parameters, operands, blanks = "uint64 a, uint64 b", '"l"(a), "l"(b)', "{}, {}"
    if instruction.in_registers:
        parameters, blanks = "const uint32 (&a)[4], uint64 b", "{{{}, {}, {}, {}}}, {}"
        operands = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)'
    if sparse := instruction.sparse:
        parameters, blanks = f"{parameters}, uint32 places", blanks + ", {}, {}"
        operands += ', "r"(places), "n"(PAIR)'
    types = instruction.types.format(*(unit.formats[x] for x in formats))
    sum, ptx, constraint = ("int", "s32", "r") if unit.sums == "int32" else ("float", "f32", "f")
    count, shape = n // 2, f"m64n{n}k{instruction.depth}.{ptx}.{types}"
    rows = [range(start, min(start + 8, count)) for start in range(0, count, 8)]
    registers = ', "\n        "'.join(", ".join(f"%{i}" for i in row) for row in rows)
    sums = ",\n          ".join(", ".join(f'"+{constraint}"(d[{i}])' for i in row) for row in rows)
    rest = blanks.format(*(f"%{count + 1 + i}" for i in range(blanks.count("{}"))))
    template = "template <int PAIR>\n  " * sparse
    return f"""struct {instruction.name} {{
  using Sum = {sum};
  {template}static ACCC_INLINE void step(Sum (&d)[{count}], {parameters}, bool add = true) {{
    asm volatile(
        "{{ .reg .pred p; setp.ne.b32 p, %{count}, 0;\\n"
        "wgmma.mma_async{".sp" * sparse}.sync.aligned.{shape} {{"
        "{registers}}}, {", ".join(filter(None, [rest, "p", instruction.modifiers]))}; }}"
        : {sums}
        : "r"(int(add)), {operands});
  }}
}};
"""
