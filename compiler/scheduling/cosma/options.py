"""The ways to run one operator. Those of one kind differ in space and cost alone."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from accc.scheduling.errors import expect
from accc.scheduling.objective import Cost

Row: TypeAlias = tuple[int, int, int, int]  # space, traffic, cycles and energy


@dataclass(frozen=True)
class Option:
    """With `resident` whole on chip and `space` more bytes, an operator moves `traffic` bytes.

    `overwrites` is a resident result and a resident operand of its size, whose place it takes.
    `fuses` are earlier operators that run as a part of this one. Their results never exist whole,
    and what else they read counts as read by this one.

    It also takes `cycles` and `energy`. The solvers fill in the `weighted` sum that they minimise.
    """

    resident: frozenset[int]
    space: int
    traffic: int
    overwrites: tuple[int, int] | None = None
    fuses: tuple[int, ...] = ()
    cycles: int = 0
    energy: int = 0
    weighted: int | None = field(default=None, compare=False, repr=False)

    @property
    def cost(self) -> int:
        return self.traffic if self.weighted is None else self.weighted

    @property
    def parts(self) -> Cost:
        return Cost(self.traffic, self.cycles, self.energy)

    @property
    def kind(self) -> "Kind":
        return Kind(self.resident, self.overwrites, self.fuses)

    @property
    def row(self) -> Row:
        return self.space, self.traffic, self.cycles, self.energy


class Kind(NamedTuple):
    resident: frozenset[int]
    overwrites: tuple[int, int] | None = None
    fuses: tuple[int, ...] = ()

    def option(self, row: Row, weighted: int | None = None) -> Option:
        space, traffic, cycles, energy = row
        return Option(
            self.resident, space, traffic, self.overwrites, self.fuses, cycles, energy, weighted
        )


class Table:
    """The figures of some options, by rising space. Layers that are alike can share one, and the
    solvers then rank it once for them all."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = sorted(rows)
        valid = all(row[0] >= 0 and row[1] >= 0 for row in self.rows)
        expect(valid, "an option has a negative space or traffic")

    @property
    def least_space(self) -> int:
        return self.rows[0][0]


@dataclass(frozen=True)
class Options(Collection[Option]):
    """A table for each kind. A network has too many options to make an object of each."""

    kinds: Mapping[Kind, Table]

    @classmethod
    def of(cls, options: Collection[Option]) -> "Options":
        if isinstance(options, Options):
            return options
        rows: dict[Kind, list[Row]] = {}
        for option in options:
            rows.setdefault(option.kind, []).append(option.row)
        return cls({kind: Table(own) for kind, own in rows.items()})

    def __iter__(self) -> Iterator[Option]:
        return (kind.option(row) for kind, table in self.kinds.items() for row in table.rows)

    def __len__(self) -> int:
        return sum(len(table.rows) for table in self.kinds.values())

    def __contains__(self, option: object) -> bool:
        if not (isinstance(option, Option) and option.kind in self.kinds):
            return False
        return option.row in self.kinds[option.kind].rows
