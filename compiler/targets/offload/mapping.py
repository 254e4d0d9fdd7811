"""What the compiler knows of an accelerator: its ILA, and how operations map onto it."""

from abc import ABC, abstractmethod
from collections import Counter, abc
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar

from accc.dialects.accel.calls import dimensions, result_shape
from accc.runtime.errors import Error
from accc.runtime.formats import width
from accc.runtime.ila import language as ila
from accc.runtime.ila.datapath import WORD, dense
from accc.runtime.integers import round_up
from accc.runtime.offload.operations import holder
from accc.runtime.offload.routine import HOST, Routine, accesses, geometry
from accc.scheduling.cosma import Option
from accc.targets.distribution import Distribution
from accc.targets.offload.tiles import Loops

Shape = tuple[int, ...]
_ALIGNMENT = 256


@dataclass(frozen=True)
class Layer:
    """One operation at fixed shapes. `numbers` are the formats of its operands and its result."""

    operation: str
    shapes: tuple[Shape, ...]
    options: abc.Mapping[str, Any] = field(default_factory=dict, hash=False)
    numbers: tuple[str, ...] = ()

    @property
    def result(self) -> Shape:
        return result_shape(self.operation, self.shapes, dict(self.options))

    def __getitem__(self, dimension: str) -> int:
        return dimensions(self.operation, self.shapes)[dimension]


@dataclass(frozen=True)
class Placement:
    """A layer's share of the memory that tensors may stay in: `space` bytes at `workspace`.

    `addresses` has one entry for each operand and the result, -1 unless it is resident. Those in
    `crossing` are fetched before the layer, or copied to the host after it.
    """

    workspace: int = 0
    space: int = 0
    addresses: tuple[int, ...] = ()
    crossing: tuple[int, ...] = ()

    def address(self, tensor: int) -> int | None:
        return self.addresses[tensor] if self.addresses and self.addresses[tensor] >= 0 else None


class Driver:
    """Collects a routine. `operands` and `result` are tiles of codes in the host's memory."""

    def __init__(
        self, model: ila.Ila, layer: Layer, placement: Placement, loops: Loops | None = None
    ) -> None:
        self.placement, self.loops = placement, loops or Loops()
        self.sizes: Counter[str] = Counter()
        self.schedule = self.loops.schedule
        self._model = model
        self._actions: list[ila.Write | ila.Command] = []
        tensors = zip(layer.numbers, (*layer.shapes, layer.result), strict=True)
        *self.operands, self.result = (self.allocate(HOST, holder(n), *s) for n, s in tensors)

    def allocate(self, memory: str, format: str, *shape: int) -> ila.Tile:
        """Room in the host's memory, or in one off chip, until the routine ends."""
        address = self.sizes[memory]
        self.sizes[memory] += round_up(prod(shape) * width(format), _ALIGNMENT)
        return dense(memory, format, address, *shape)

    def hold(self, value: ila.Vector, *shape: int) -> ila.Tile:
        """A value, computed by the host into new room."""
        tile = self.allocate(HOST, str(ila.format_of(value)), *shape)
        self.write(tile, value)
        return tile

    def write(self, target: ila.Tile, value: ila.Vector) -> None:
        """Move data. On chip the host reaches only memories with a port, in whole words."""
        write = ila.Write(target, value)
        for tile, inwards in accesses(write):
            self._check(tile, inwards)
        self._actions.append(write)

    def issue(self, **fields: int | str) -> None:
        self._actions.append(ila.Command(tuple(fields.items())))

    def poke(self, address: int, data: int = 0) -> None:
        """Write a word on the bus."""
        self.issue(mode="W", address=address, data=data)

    def wait(self) -> None:
        """Wait for the interrupt."""
        self.issue(mode="Q", address=0, data=0)

    def routine(self) -> Routine:
        placement = self.placement
        tiles = [
            tile if placement.address(i) is None or i in placement.crossing else None
            for i, tile in enumerate([*self.operands, self.result])
        ]
        return Routine(tuple(tiles[:-1]), tiles[-1], tuple(self._actions))

    def _check(self, tile: ila.Tile, inwards: bool) -> None:
        ports = [port for port in self._model.ports if port.memory == tile.memory]
        shared = [memory.name for memory in self._model.memories if memory.off_chip]
        if tile.memory == HOST or (tile.memory in shared and self._model.trace == "words"):
            return
        if not any(port.modes[not inwards] for port in ports):
            verb = "write" if inwards else "read"
            raise Error(f"{self._model.name} has no port to {verb} its memory {tile.memory!r}")
        address, shape, strides, size = geometry(tile)
        if strides[-1:] != (size,) or any(
            x % WORD for x in (address, shape[-1] * size, *strides[:-1])
        ):
            raise Error(f"a tile of {tile.memory!r} must be made of whole words of {WORD} bytes")


def part(tile: ila.Tile, *ranges: range | int) -> ila.Tile:
    """Some of a tile's leading axes, cut to a range each, or fixed and dropped."""
    address, shape, strides, _ = geometry(tile)
    axes = list(zip(shape, strides, strict=True))
    kept = []
    for cut, (_, stride) in zip(ranges, axes, strict=False):
        address += (cut if isinstance(cut, int) else cut.start) * stride
        if isinstance(cut, range):
            kept.append((len(cut), stride * cut.step))
    kept += axes[len(ranges) :]
    sizes, steps = tuple(n for n, _ in kept), tuple(s for _, s in kept)
    return ila.Tile(tile.memory, tile.format, address, sizes, steps)


def arranged(tile: ila.Tile, *axes: tuple[int, int | None, int]) -> ila.Tile:
    """A tile under new axes. Each is (its size, the old axis that it moves along, its step)."""
    strides = geometry(tile)[2]
    steps = tuple(0 if axis is None else strides[axis] * step for _, axis, step in axes)
    return ila.Tile(tile.memory, tile.format, tile.address, tuple(n for n, _, _ in axes), steps)


class Mapping(ABC):
    """How one operation runs on an accelerator.

    Flexible matching pads a dimension up to its entry in `multiples`, and cuts it into parts no
    longer than its entry in `limits`. `examples` are the layers that `accc verify` proves.
    """

    operation: ClassVar[str]
    multiples: ClassVar[abc.Mapping[str, int]] = {}
    limits: ClassVar[abc.Mapping[str, int]] = {}

    def refusal(self, layer: Layer) -> str | None:
        """Why a layer whose sizes suit cannot run, if it cannot."""
        return None

    @abstractmethod
    def numbers(self, layer: Layer, ranges: abc.Sequence[Distribution]) -> abc.Sequence[str]:
        """The formats of the operands and the result, given the values that each takes."""

    def pareto_set(self, layer: Layer) -> abc.Sequence[Option]:
        """The traffic for each use of the memory that tensors may stay in. Tensors are numbered as
        `numbers` has them. With an empty set, the traffic is found by simulation."""
        return ()

    def tile(self, layer: Layer, placement: Placement) -> Loops | None:
        """The loops that `lower` is to follow, as `driver.loops`. None if it has its own."""
        return None

    def traffic(self, layer: Layer, placement: Placement, loops: Loops) -> int | None:
        """The bytes that these loops move, where that depends on them."""
        return None

    def resident_bytes(self, shape: Shape) -> int:
        return prod(shape)

    def describe(self, layer: Layer) -> dict[str, Any]:
        """More for the layer's entry in the report."""
        roles = {"input": 0, **({"weights": 1} if len(layer.shapes) > 1 else {}), "output": -1}
        return {"formats": {role: layer.numbers[i] for role, i in roles.items()}}

    @abstractmethod
    def lower(self, layer: Layer, driver: Driver) -> None:
        """Give the driver the writes and commands that compute `driver.result`."""

    @abstractmethod
    def specify(self, layer: Layer, driver: Driver) -> None:
        """Say what `driver.result` must be, bit for bit, by writes of the host's memory alone."""

    @abstractmethod
    def examples(self) -> abc.Sequence[Layer]: ...


@dataclass(frozen=True)
class Accelerator:
    """Unless it is `calibrated`, its formats are fixed, and its mappings get no ranges.

    COSMA may keep tensors in `resident_bytes` of one of its memories.
    """

    ila: ila.Ila
    mappings: abc.Sequence[Mapping]
    calibrated: bool = True
    resident_bytes: int = 0

    def mapping(self, operation: str) -> Mapping | None:
        return next((each for each in self.mappings if each.operation == operation), None)

    def drive(
        self, layer: Layer, placement: Placement | None = None, loops: Loops | None = None
    ) -> Driver:
        """By default, with the whole of the memory and the mapping's best loops."""
        mapping, placement = self.mapping(layer.operation), placement or self.whole
        assert mapping is not None
        driver = Driver(self.ila, layer, placement, loops or mapping.tile(layer, placement))
        mapping.lower(layer, driver)
        return driver

    @property
    def whole(self) -> Placement:
        return Placement(0, self.resident_bytes)
