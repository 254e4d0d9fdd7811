"""What FlexASR's mappings share: exponent biases, registers and the global buffer's layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.utils.exceptions import PassFailedException

from accc.runtime.ila.datapath import WORD, dense
from accc.runtime.ila.language import Pad, Tile
from accc.runtime.integers import round_up
from accc.runtime.numbers import AdaptivFloat
from accc.runtime.numbers.adaptivfloat import REGISTER_OFFSET
from accc.runtime.numbers.spec import Spec, spell
from accc.runtime.offload.flexasr import layout
from accc.runtime.offload.routine import geometry
from accc.targets.distribution import Distribution
from accc.targets.offload import tiles
from accc.targets.offload.mapping import Driver, Layer, Mapping, Shape, arranged, part
from accc.targets.offload.tiles import Loops

STEPS = 16  # timesteps that the global buffer interleaves
GROUP = layout.PES * WORD  # outputs that the PEs make together
MOST_VECTORS = 255
ONE = 1, None, 0  # an axis of size 1, for `arranged`


@dataclass(frozen=True)
class FlexasrMapping(Mapping):
    """The bytes of the global buffer, and of each PE's weights."""

    buffer_bytes: int
    weight_bytes: int

    def resident_bytes(self, shape: Shape) -> int:
        return region_bytes(*shape)


def region_bytes(rows: int, columns: int) -> int:
    return round_up(rows, STEPS) * columns


def covering(values: Distribution) -> int:
    """The bias that suits some values, as a register would hold it if it had the bits."""
    return min(max(AdaptivFloat.covering(values.largest).bias + REGISTER_OFFSET, -99), 99)


def clipped(bias: int) -> int:
    return min(max(bias, 0), 7)


def spelled(*biases: int) -> tuple[str, ...]:
    return tuple(spell(AdaptivFloat.from_register(bias)) for bias in biases)


def biases_of(layer: Layer) -> list[int]:
    return [int(Spec.parse(number).parameter or 0) + REGISTER_OFFSET for number in layer.numbers]


def configure(
    driver: Driver, register: layout.Register, pe: int | None = None, **fields: int
) -> None:
    driver.poke(layout.partition(pe) + register.offset, register.pack(**fields))


def start(driver: Driver, unit: layout.Register, **fields: int) -> None:
    configure(driver, unit, valid=1, **fields)
    driver.poke(layout.start_address(unit))
    driver.wait()


def load_program(driver: Driver, pe: int, program: Sequence[tuple[int, int, int]]) -> None:
    """Instructions are (op, destination, source)."""
    codes = bytes(op << 4 | destination << 2 | source for op, destination, source in program)
    for register, at in zip(layout.PROGRAM, range(0, len(codes), WORD), strict=False):
        configure(driver, register, pe, all=int.from_bytes(codes[at : at + WORD], "little"))


def in_pe(memory: str, pe: int, vector: int, *shape: int) -> Tile:
    vectors = {
        "weights": layout.WEIGHT_VECTORS,
        "inputs": layout.INPUT_VECTORS,
        "state": layout.STATE_VECTORS,
    }
    return dense(memory, "uint8", (pe * vectors[memory] + vector) * WORD, *shape)


@dataclass(frozen=True)
class Region:
    """A matrix with a row for each timestep, from the byte `address` of the large buffer on."""

    address: int
    columns: int

    def from_row(self, row: int) -> "Region":
        return Region(self.address + row * self.columns, self.columns)

    def _pairs(self, matrix: Tile) -> Iterator[tuple[Tile, Tile]]:
        """The whole blocks of a matrix, and then its last rows, here and on the host."""
        rows, vectors = geometry(matrix)[1][0], self.columns // WORD
        for first, blocks, steps in (
            (0, rows // STEPS, STEPS),
            (rows - rows % STEPS, 1, rows % STEPS),
        ):
            if blocks and steps:
                here = dense(
                    "large", "uint8", self.from_row(first).address, blocks, vectors, STEPS, WORD
                )
                axes = (blocks, 0, STEPS), (vectors, 1, WORD), (steps, 0, 1), (WORD, 1, 1)
                there = arranged(part(matrix, range(first, rows)), *axes)
                yield part(here, range(blocks), range(vectors), range(steps)), there

    def send(self, driver: Driver, matrix: Tile) -> None:
        for here, there in self._pairs(matrix):
            driver.write(here, there)

    def receive(self, driver: Driver, matrix: Tile) -> None:
        for here, there in self._pairs(matrix):
            driver.write(there, here)

    def send_blocks(self, driver: Driver, matrix: Tile) -> None:
        """With rows of zeros up to a whole block."""
        rows = geometry(matrix)[1][0]
        spare = -rows % STEPS
        self.send(
            driver, driver.hold(Pad(matrix, (0, 0), (spare, 0), 0), rows + spare, self.columns)
        )


def set_regions(driver: Driver, *regions: Region) -> None:
    fields = {f"vectors{i}": region.columns // WORD for i, region in enumerate(regions)}
    fields |= {f"base{i}": region.address // WORD for i, region in enumerate(regions)}
    configure(driver, layout.LARGE_REGIONS, **fields)


def row_loops(rows: int, most: int) -> Loops:
    """For a mapping that takes as many timesteps at a time as fit."""
    return Loops((("t", most),) if most < rows else ())


def row_tiles(driver: Driver, rows: int, most: int, unit: int) -> list[range]:
    step = min(driver.loops.plain("t").get("t", rows), rows)
    if step > most or (step < rows and step % unit):
        raise PassFailedException(f"a tile of t is a multiple of {unit}, up to {most}")
    return tiles.pieces(range(rows), step)
