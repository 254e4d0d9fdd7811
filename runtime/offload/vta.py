"""The ILA of VTA, at the 128-bit encoding of apache/tvm-vta in its default configuration."""

from accc.runtime.ila.control import (
    Control,
    Expression,
    Field,
    Peek,
    choose,
    count,
    summary,
    uniform,
)
from accc.runtime.ila.datapath import dense, lets, select, variables
from accc.runtime.ila.language import (
    Dot,
    For,
    If,
    Ila,
    Instruction,
    Let,
    Memory,
    Require,
    Set,
    Splat,
    Statement,
    Tile,
    Vector,
    Write,
)

LOAD, STORE, GEMM, FINISH, ALU = range(5)
UOP, WGT, INP, ACC, OUT, ACC_8BIT = range(6)
MIN, MAX, ADD, SHR, MUL = range(5)
BLOCK = 16
DRAM = "dram"
UOPS = 8192

# Name -> (lowest bit, width).
FIELDS = {
    "opcode": (0, 3),
    "pop_prev": (3, 1),
    "pop_next": (4, 1),
    "push_prev": (5, 1),
    "push_next": (6, 1),
    "type": (7, 3),
    "sram": (10, 16),
    "dram": (26, 32),
    "y_size": (64, 16),
    "x_size": (80, 16),
    "x_stride": (96, 16),
    "y_pad0": (112, 4),
    "y_pad1": (116, 4),
    "x_pad0": (120, 4),
    "x_pad1": (124, 4),
    "reset": (7, 1),
    "uop_begin": (8, 13),
    "uop_end": (21, 14),
    "iter_out": (35, 14),
    "iter_in": (49, 14),
    "dst_out": (64, 11),
    "dst_in": (75, 11),
    "src_out": (86, 11),
    "src_in": (97, 11),
    "wgt_out": (108, 10),
    "wgt_in": (118, 10),
    "op": (108, 3),
    "use_imm": (111, 1),
    "imm": (112, 16),
}
UOP_FIELDS = {"dst": (0, 11), "src": (11, 11), "wgt": (22, 10)}

# Type -> (the buffer, its format, the format in DRAM, elements in an entry).
_LOADS = {
    UOP: ("uop", "uint32", "uint32", 1),
    WGT: ("wgt", "int8", "int8", BLOCK * BLOCK),
    INP: ("inp", "int8", "int8", BLOCK),
    ACC: ("acc", "int32", "int32", BLOCK),
    ACC_8BIT: ("acc", "int32", "int8", BLOCK),
}
_BYTES = {"int8": 1, "int32": 4, "uint32": 4}
_LOAD_QUEUE, _COMPUTE_QUEUE, _STORE_QUEUE = range(3)


def _field(name: str) -> Expression:
    return Field("word").bits(*FIELDS[name])


def _tokens(queue: int) -> tuple[Statement, ...]:
    """Counts the tokens between neighbouring queues. Instructions run in program order."""

    def change(flag: str, sender: int, receiver: int, by: int) -> Statement:
        at = 4 * (3 * sender + receiver)
        return If(_field(flag), (Set("tokens", at, 4, Peek("tokens", at, 0, 32) + by),))

    sides = [(side, queue + step) for side, step in (("prev", -1), ("next", 1))]
    return tuple(
        statement
        for side, other in sides
        if _LOAD_QUEUE <= other <= _STORE_QUEUE
        for statement in (
            change(f"pop_{side}", other, queue, -1),
            change(f"push_{side}", queue, other, 1),
        )
    )


def _rows(
    memory: str, format: str, entry: int, first: Control, pitch: Expression, *shape: Control
) -> Tile:
    size = entry * _BYTES[format]
    strides = pitch * size, size, _BYTES[format]
    return Tile(memory, format, first * size, (*shape, entry), strides)


def _load(kind: int) -> Instruction:
    buffer, format, stored, entry = _LOADS[kind]
    rows, columns, top, left = map(_field, ("y_size", "x_size", "y_pad0", "x_pad0"))
    height, pitch = top + rows + _field("y_pad1"), left + columns + _field("x_pad1")
    whole = _rows(buffer, format, entry, _field("sram"), pitch, height, pitch)
    inner = _rows(buffer, format, entry, _field("sram") + top * pitch + left, pitch, rows, columns)
    source = _rows(DRAM, stored, entry, _field("dram"), _field("x_stride"), rows, columns)
    copy = (
        If(height * pitch > rows * columns, (Write(whole, Splat(0, format)),)),
        If(rows, (Write(inner, source.cast(format), traffic=kind != UOP),)),
    )
    queue = _LOAD_QUEUE if kind in (INP, WGT) else _COMPUTE_QUEUE
    decode = _field("opcode").eq(LOAD) & _field("type").eq(kind)
    name = f"load {buffer}" + " from int8" * (kind == ACC_8BIT)
    return Instruction(name, decode, program=(If(columns, copy), *_tokens(queue)))


def _store() -> Instruction:
    """Where rows overlap in DRAM, the later one stays."""
    rows, columns = _field("y_size"), _field("x_size")
    pitch, row = _field("x_stride"), Field("row")

    def write(first: Expression | int, height: Expression | int) -> Write:
        target = _rows(DRAM, "int8", BLOCK, _field("dram") + first * pitch, pitch, height, columns)
        sums = _rows(
            "acc", "int32", BLOCK, _field("sram") + first * columns, columns, height, columns
        )
        return Write(target, sums.cast("int8"))

    copy = (
        Require(_field("type").eq(OUT), f"a store has the type {OUT}"),
        Require(Field("word").bits(112, 16).eq(0), "a store cannot pad"),
        If(pitch >= columns, (write(0, rows),), (For("row", rows, (write(row, 1),)),)),
    )
    program = If(rows * columns, copy), *_tokens(_STORE_QUEUE)
    return Instruction("store", _field("opcode").eq(STORE), program=program)


_OUTER, _INNER, _UOP, _DST, _SRC, _WGT = variables("outer inner uop dst src wgt")
_FIRST, _UOP_COUNT = _field("uop_begin"), _field("uop_end") - _field("uop_begin")
_STEPS = _field("iter_out") * _field("iter_in")
_ALL_STEPS = lets(outer=count(_field("iter_out"), 0, 3), inner=count(_field("iter_in"), 1, 3))
_ALL_UOPS = Let("uop", count(_UOP_COUNT, 2, 3))
_ONE = count(1, 0, 3)


def _micro(name: str) -> Expression:
    return Peek("uop", (_FIRST + _UOP) * 4, *UOP_FIELDS[name])


def _index(name: str, base: Expression | None = None) -> Statement:
    """An index for each outer step, inner step and micro-op, as an array of rank 3."""
    moved = _OUTER * _field(f"{name}_out") + _INNER * _field(f"{name}_in")
    return Let(name, (_micro(name) if base is None else base) + moved + _ONE)


def _each_step(body: tuple[Statement, ...]) -> Statement:
    return For("outer", _field("iter_out"), (For("inner", _field("iter_in"), body),))


def _gemm() -> Instruction:
    """Sums commute, so steps run side by side unless two of them meet in one accumulator."""
    sums = Tile("acc", "int32", _DST * 4 * BLOCK, (BLOCK, 1), (4, 0))
    inputs = dense("inp", "int8", _SRC * BLOCK, 1, BLOCK)
    weights = dense("wgt", "int8", _WGT * BLOCK * BLOCK, BLOCK, BLOCK)
    indices = _index("dst", summary("lowest", _micro("dst"))), _index("src"), _index("wgt")
    accumulate = Write(sums, sums + Dot(inputs, weights, (2, 4), "int32"))
    group = (
        *_ALL_STEPS,
        *indices,
        If(
            summary("distinct", _DST).eq(_STEPS),
            (accumulate,),
            (_each_step((*indices, accumulate)),),
        ),
    )
    multiply = If(uniform(_micro("dst")), group, (For("uop", _UOP_COUNT, group),))
    clear = *_ALL_STEPS, _index("dst"), Write(sums, Splat(0, "int32"))
    work = If(_STEPS * _UOP_COUNT > 0, (_ALL_UOPS, If(_field("reset"), clear, (multiply,))))
    return Instruction("gemm", _field("opcode").eq(GEMM), program=(work, *_tokens(_COMPUTE_QUEUE)))


def _alu_result(op: int, x: Vector, y: Vector) -> Vector:
    if op == SHR:  # the shifter sees five bits of the distance
        return select(y < 0, x << ((0 - y) & 31), x >> (y & 31))
    return {MIN: x.min(y), MAX: x.max(y), ADD: x + y, MUL: x * y}[op]


def _alu(op: int, name: str) -> Instruction:
    """Steps run side by side unless one reads or writes what another writes."""
    x, y = (dense("acc", "int32", index * 4 * BLOCK, BLOCK) for index in (_DST, _SRC))
    imm = choose(_field("imm") < 1 << 15, _field("imm"), _field("imm") - (1 << 16))
    with_imm: Statement = Write(x, _alu_result(op, x, Splat(imm, "int32")))
    if op == SHR:
        with_imm = If(imm < 0, (Write(x, x << ((0 - imm) & 31)),), (Write(x, x >> (imm & 31)),))
    update = If(_field("use_imm"), (with_imm,), (Write(x, _alu_result(op, x, y)),))
    indices = _index("dst"), _index("src")
    own = (
        _field("use_imm").eq(1)
        | summary("shared", _DST, _SRC).eq(0)
        | summary("all", _DST.eq(_SRC))
    )
    apart = summary("distinct", _DST).eq(_STEPS * _UOP_COUNT) & own
    in_order = _each_step((For("uop", _UOP_COUNT, (*indices, update)),))
    work = *_ALL_STEPS, _ALL_UOPS, *indices, If(apart, (update,), (in_order,))
    program = If(_STEPS * _UOP_COUNT > 0, work), *_tokens(_COMPUTE_QUEUE)
    return Instruction(name, _field("opcode").eq(ALU) & _field("op").eq(op), program=program)


def vta(
    weight_bytes: int = 256 << 10, input_bytes: int = 32 << 10, accumulator_bytes: int = 128 << 10
) -> Ila:
    memories = (
        Memory(DRAM, 1 << 30, off_chip=True),
        Memory("uop", 4 * UOPS, control=True),
        Memory("tokens", 4 * 9, control=True),
        Memory("wgt", weight_bytes),
        Memory("inp", input_bytes),
        Memory("acc", accumulator_bytes),
    )
    operations = {MIN: "min", MAX: "max", ADD: "add", SHR: "shr", MUL: "mul"}
    no_buffer = _field("type").eq(OUT) | (_field("type") > ACC_8BIT)
    empty = _field("opcode").eq(LOAD) & no_buffer & _field("x_size").eq(0)
    instructions = (
        *map(_load, _LOADS),
        Instruction("load nothing", empty, program=_tokens(_COMPUTE_QUEUE)),
        _store(),
        _gemm(),
        *(_alu(op, name) for op, name in operations.items()),
        Instruction("finish", _field("opcode").eq(FINISH), program=_tokens(_COMPUTE_QUEUE)),
    )
    return Ila("vta", memories, instructions, trace="words")
