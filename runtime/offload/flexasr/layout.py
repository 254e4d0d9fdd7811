"""FlexASR's address map, and the fields of its registers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from accc.runtime.ila.control import Control, Expression, Field, Peek
from accc.runtime.ila.datapath import WORD, dense
from accc.runtime.ila.language import Set, Statement, Tile

GLOBAL_BUFFER = 0x33000000
PES = 4
PE_SPAN = 0x1000000
LARGE, SMALL = 0x500000, 0x600000
WEIGHTS, INPUTS, STATE = 0x500000, 0x600000, 0x900000
# Sizes in 16-byte vectors.
LARGE_VECTORS, SMALL_VECTORS = 1 << 16, 1 << 10
WEIGHT_VECTORS, INPUT_VECTORS, STATE_VECTORS = 1 << 16, 256, 32
GAMMA_REGION, BETA_REGION, SOFTMAX_REGION = 5, 6, 7

NOTHING, LOAD, STORE, DEQUEUE, EMIT = range(5)
COPY, ADD, MULTIPLY, SIGMOID, TANH, RELU, ONE_MINUS = range(7, 14)

CONFIGURATION = "configuration"
SLOTS = 16  # registers of one partition
_PE = Field("pe")


def partition(pe: int | None) -> int:
    """The address of a PE, or of the global buffer."""
    return GLOBAL_BUFFER + PE_SPAN * (0 if pe is None else pe + 1)


@dataclass(frozen=True)
class Register:
    """128 bits at `offset` in the global buffer, or in each PE. `fields` are (low bit, width).

    `ones` are the fields that a reset leaves at 1.
    """

    name: str
    offset: int
    slot: int
    in_pe: bool
    fields: Mapping[str, tuple[int, int]] = field(default_factory=lambda: {"all": (0, 128)})
    ones: tuple[str, ...] = ()

    def place(self, pe: Expression | int = _PE) -> Expression | int:
        return ((pe + 1 if self.in_pe else 0) * SLOTS + self.slot) * WORD

    def __getitem__(self, name: str) -> Expression:
        """A field. In a PE, it is that of the variable `pe`."""
        return Peek(CONFIGURATION, self.place(), *self.fields[name])

    def clear(self, name: str) -> Statement:
        return Set(CONFIGURATION, self.place() + self.fields[name][0] // 8, 1, 0)

    @property
    def mask(self) -> int:
        return sum((1 << width) - 1 << low for low, width in self.fields.values())

    def pack(self, **values: int) -> int:
        for name, value in values.items():
            if not 0 <= value < 1 << self.fields[name][1]:
                raise ValueError(f"{name} of {self.name} cannot hold {value}")
        return sum(value << self.fields[name][0] for name, value in values.items())


_UNIT = {
    "valid": (0, 1),
    "mode": (8, 3),
    "rnn": (16, 1),
    "region1": (32, 3),
    "region2": (40, 3),
    "vectors1": (48, 8),
    "vectors2": (56, 8),
    "steps1": (64, 16),
    "steps2": (80, 16),
    "b1": (96, 3),
    "b2": (104, 3),
    "b3": (112, 3),
    "b4": (120, 3),
}
_MANAGER = {
    "zero_active": (0, 1),
    "b_weight": (8, 3),
    "b_bias": (16, 3),
    "b_input": (24, 3),
    "inputs": (32, 8),
    "base_weight": (48, 16),
    "base_bias": (64, 16),
    "base_input": (80, 16),
}
_COUNTS = ("vectors1", "vectors2", "steps1", "steps2")

UNITS = CONTROL, REDUCE, NORM, ZERO_PAD, ATTENTION = tuple(
    Register(name, 0x700010 + 0x100000 * i, i, False, _UNIT, _COUNTS)
    for i, name in enumerate(("control", "reduce", "norm", "zero-pad", "attention"))
)
LARGE_REGIONS = Register(
    "large regions",
    0x400010,
    5,
    False,
    {f"vectors{i}": (32 * i, 8) for i in range(4)}
    | {f"base{i}": (32 * i + 16, 16) for i in range(4)},
    tuple(f"vectors{i}" for i in range(4)),
)
SMALL_REGIONS = Register(
    "small regions", 0x400020, 6, False, {f"base{i}": (16 * i, 16) for i in range(8)}
)
CORE = Register(
    "PE",
    0x400010,
    0,
    True,
    {"valid": (0, 1), "zero_first": (8, 1), "cluster": (16, 1), "use_bias": (24, 1)}
    | {"managers": (32, 4), "outputs": (40, 8)},
    ("managers", "outputs"),
)
MANAGERS = tuple(
    Register(f"manager {i}", 0x400020 + 0x20 * i, 1 + i, True, _MANAGER, ("inputs",))
    for i in range(2)
)
CLUSTERS = tuple(Register(f"clusters {i}", 0x400030 + 0x20 * i, 3 + i, True) for i in range(2))
ACTIVATION = Register(
    "activation unit",
    0x800010,
    5,
    True,
    {"valid": (0, 1), "zero_first": (8, 1), "b": (16, 3), "length": (24, 6), "outputs": (32, 8)}
    | {"buffer_base": (48, 5), "output_base": (64, 8)},
    ("length", "outputs"),
)
PROGRAM = tuple(Register(f"program {i}", 0x800020 + 0x10 * i, 6 + i, True) for i in range(2))
REGISTERS = (
    *(*UNITS, LARGE_REGIONS, SMALL_REGIONS, CORE, *MANAGERS, *CLUSTERS, ACTIVATION, *PROGRAM),
    *(Register("SRAM timing", 0x300000, 8, in_pe, {"all": (0, 32)}) for in_pe in (False, True)),
)


def start_address(unit: Register) -> int:
    return GLOBAL_BUFFER + 0x10 * (1 + UNITS.index(unit))


def large_index(region: Expression, step: Expression, vector: Control) -> Expression:
    """Where a vector of a timestep lies. Timesteps are interleaved in sixteens."""
    at = LARGE_REGIONS.place() + (region & 3) * 4
    vectors, base = Peek(CONFIGURATION, at, 0, 8), Peek(CONFIGURATION, at, 16, 16)
    step = step & 0xFFFF
    return (base + step % 16 + (step // 16 * vectors + vector) * 16) % LARGE_VECTORS


def large(region: Expression, step: Expression, vector: Control) -> Tile:
    return dense("large", "uint8", large_index(region, step, vector) * WORD, WORD)


def small(region: Expression | int, vector: Expression, format: str = "uint8") -> Tile:
    base = Peek(CONFIGURATION, SMALL_REGIONS.place() + region * 2, 0, 16)
    address = (base + (vector & 255)) % SMALL_VECTORS * WORD
    return dense("small", format, address, WORD if format == "uint8" else WORD // 4)
