"""What the models know of a board."""

from dataclasses import dataclass

RESOURCES = ("alms", "dsps", "ram_blocks")
RESOURCE_NAMES = {"alms": "ALMs", "dsps": "DSPs", "ram_blocks": "RAM blocks"}
# The share of each that a design may take and still be routed.
_USABLE = {"alms": 0.9, "dsps": 1.0, "ram_blocks": 0.95}


@dataclass(frozen=True)
class Board:
    """The device's resources, and those that the board's interface logic has taken.

    `clock_mhz` is typical of routed designs. With `hard_float`, a DSP also adds floats.
    """

    name: str
    package: str
    sdk: str
    alms: int
    dsps: int
    ram_blocks: int
    reserved_alms: int
    reserved_dsps: int
    reserved_ram_blocks: int
    ddr_bytes: int
    ddr_bytes_per_second: float
    clock_mhz: float
    hard_float: bool

    def capacity(self, resource: str) -> int:
        return int(getattr(self, resource))

    def limit(self, resource: str) -> int:
        return int(self.capacity(resource) * _USABLE[resource])

    def reserved(self, resource: str) -> int:
        return int(getattr(self, f"reserved_{resource}"))
