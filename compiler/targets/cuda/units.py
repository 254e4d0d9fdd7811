"""The units that a contraction can be `on`: tensor-core instructions, and the sparse kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from accc.targets.cuda.gpu import WARP, WARP_GROUP, Gpu


class Family(Enum):
    """The form of the kernel around a unit."""

    STAGED = auto()  # all threads fill a multistage cp.async pipeline
    SPECIALISED = auto()  # a producer warp fills a multistage TMA pipeline
    TILED = auto()
    FEW_ROWS = auto()
    BLOCKED = auto()
    NARROW = auto()  # as STAGED, with packed weights that are widened in registers


@dataclass(frozen=True)
class Instruction:
    """One wgmma of 64 rows, as the C++ type `name`.

    It reduces `depth` elements of `types`, in which `{0}` and `{1}` are the operands' own. The
    first is a descriptor of shared memory, unless it is `in_registers`. `modifiers` end its list.
    """

    depth: int
    types: str
    modifiers: str
    in_registers: bool = False
    sparse: bool = False
    name: str = "Wgmma"

    def variant(self, name: str, in_registers: bool, transposed: bool) -> "Instruction":
        """Of an instruction on 16 bits. A `transposed` second operand has its depth as rows."""
        modifiers = f"1, 1, {'' if in_registers else '0, '}{int(transposed)}"
        return replace(self, name=name, in_registers=in_registers, modifiers=modifiers)


@dataclass(frozen=True)
class Unit:
    """`formats` maps each format of operands to its spelling: in PTX, or as mma.sync's C++ type.

    A multiprocessor does `peak` multiply-accumulates of the dense product in a cycle. A `team` of
    threads runs one instruction. Packed weights take `weight_sixteenths` of their plain size.
    `leaf` is the C++ template that multiplies a block's tile. Its `sums` have that format.
    """

    name: str
    family: Family
    formats: Mapping[str, str]
    peak: float = 0
    team: int = WARP
    leaf: str = ""
    instructions: tuple[Instruction, ...] = ()
    weight_sixteenths: int = 16
    sums: str = "float32"
    least_capability: int = 80

    @property
    def is_sparse(self) -> bool:
        """With 2:4 sparsity. The weights are then the instruction's rows."""
        return any(x.sparse for x in self.instructions)

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.has_wgmma if self.instructions else gpu.capability >= self.least_capability

    def takes(self, first: str, second: str, sums: str) -> bool:
        """Integers may differ in their signs."""
        alike = first == second or self.sums == "int32"
        return {first, second} <= self.formats.keys() and alike and sums == self.sums

    def mma(self, first: str, second: str) -> str:
        """The C++ type of an mma.sync on operands of these formats."""
        if self.sums == "int32":
            return f"MmaBytes<{self.formats[first]}, {self.formats[second]}>"
        return self.formats[first]

    def weight_bytes(self, columns: int, depth: int, width: int) -> int:
        return columns * depth * width * self.weight_sixteenths // 16

    def shared_traffic(self, rows: int, columns: int, depth: int, width: int) -> int:
        """The bytes that a step writes to shared memory, and that its instructions read back."""
        inputs, weights = rows * depth * width, self.weight_bytes(columns, depth, width)
        if self.is_sparse:
            return inputs * (1 + columns // 64) + 2 * weights
        return 2 * inputs + weights * (1 + rows // 64)

    def registers(self, rows: int, columns: int, depth: int, groups: int) -> int:
        """What a consumer thread needs, when so many warp groups share the tile."""
        sums = rows * columns // (groups * WARP_GROUP)
        if len(self.instructions) > 1:  # a step's own sum, and the two terms of its inputs
            return 2 * sums + rows // groups * depth // 64 + 24
        if self is WGMMA_PROLOGUE:  # its rows, their operands, and room to compute
            return sums + 32 + rows // groups // 64 * depth // 2 + 16
        return sums + 32

    def least_registers(self, rows: int, columns: int) -> int:
        """The assembler wants one instruction's sums to fit what a thread starts with."""
        return (rows if self.is_sparse else columns) // 2 + 32


FP8 = "float8_e4m3fn"
_HALVES = {"float16": "f16", "bfloat16": "bf16"}
_FLOATS = dict.fromkeys(("float32", *_HALVES), "")
_HALF_STEP = Instruction(16, "{0}.{1}", "1, 1, 0, 0")

MMA = Unit("mma", Family.STAGED, {"float16": "MmaFloat16", "bfloat16": "MmaBfloat16"}, 2048)
MMA_TF32 = Unit("mma_tf32", Family.STAGED, {"float32": "MmaTf32"}, 1024)
MMA_3XTF32 = Unit("mma_3xtf32", Family.STAGED, {"float32": "Mma3xTf32"}, 1024 / 3)
WGMMA = Unit("wgmma", Family.STAGED, _HALVES, 2048, WARP_GROUP, instructions=(_HALF_STEP,))
WGMMA_TMA = Unit(
    "wgmma_tma", Family.SPECIALISED, _HALVES, 2048, WARP_GROUP, "DenseProduct", (_HALF_STEP,)
)
# The first operand passes through registers. For each channel, a thread holds at most this many
# bytes of the prologue's operands.
WGMMA_PROLOGUE = replace(
    WGMMA_TMA,
    name="wgmma_prologue",
    leaf="PrologueProduct",
    instructions=(_HALF_STEP.variant("Wgmma", in_registers=True, transposed=False),),
)
PROLOGUE_BYTES = 4
WGMMA_TF32 = Unit(
    "wgmma_tf32",
    Family.SPECIALISED,
    {"float32": "tf32"},
    1024,
    WARP_GROUP,
    "DenseProduct",
    (Instruction(8, "{0}.{1}", "1, 1"),),
)
# One TF32 product, and its two corrections in one bfloat16 instruction.
WGMMA_3XTF32 = Unit(
    "wgmma_3xtf32",
    Family.SPECIALISED,
    {"float32": "tf32"},
    512,
    WARP_GROUP,
    "Tf32x3Product",
    (
        Instruction(8, "{0}.{1}", "1, 1", in_registers=True),
        Instruction(16, "bf16.bf16", "1, 1, 0", in_registers=True, name="WgmmaPairs"),
    ),
    weight_sixteenths=32,
)
# Half of the weights, and two bits for the position of each.
WGMMA_SPARSE = Unit(
    "wgmma_sparse",
    Family.SPECIALISED,
    _HALVES,
    4096,
    WARP_GROUP,
    "SparseProduct",
    (Instruction(32, "{0}.{1}", "1, 1, 0, 0", sparse=True),),
    weight_sixteenths=9,
)
MMA_INT8 = Unit("mma_int8", Family.STAGED, {"int8": "int8", "uint8": "uint8"}, 4096, sums="int32")
MMA_FP8 = Unit("mma_fp8", Family.STAGED, {FP8: "MmaFloat8"}, 4096, least_capability=89)
WGMMA_INT8 = Unit(
    "wgmma_int8",
    Family.SPECIALISED,
    {"int8": "s8", "uint8": "u8"},
    4096,
    WARP_GROUP,
    "DenseProduct",
    (Instruction(32, "{0}.{1}", ""),),
    sums="int32",
)
WGMMA_FP8 = Unit(
    "wgmma_fp8",
    Family.SPECIALISED,
    {FP8: "e4m3"},
    4096,
    WARP_GROUP,
    "DenseProduct",
    (Instruction(32, "{0}.{1}", "1, 1"),),
)
NARROW_MMA, NARROW_TF32, NARROW_3XTF32 = (
    replace(unit, name=f"narrow_{unit.name}", family=Family.NARROW)
    for unit in (MMA, MMA_TF32, MMA_3XTF32)
)
NARROW_WGMMA = replace(WGMMA_PROLOGUE, name="narrow_wgmma", family=Family.NARROW, leaf="")
SPARSE_TILED = Unit("sparse_tiled", Family.TILED, _FLOATS)
SPARSE_FEW_ROWS = Unit("sparse_few_rows", Family.FEW_ROWS, _FLOATS)
SPARSE_BLOCKED = Unit("sparse_blocked", Family.BLOCKED, _FLOATS)

UNITS = {
    unit.name: unit
    for unit in (
        *(MMA, MMA_TF32, MMA_3XTF32, WGMMA, WGMMA_TMA, WGMMA_TF32, WGMMA_3XTF32, WGMMA_SPARSE),
        *(NARROW_MMA, NARROW_TF32, NARROW_3XTF32, NARROW_WGMMA),
        *(MMA_INT8, MMA_FP8, WGMMA_INT8, WGMMA_FP8),
        *(WGMMA_PROLOGUE, SPARSE_TILED, SPARSE_FEW_ROWS, SPARSE_BLOCKED),
    )
}
