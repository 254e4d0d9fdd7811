"""What the search needs to know of a target: where it rounds, and what can be changed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from xdsl.ir import SSAValue

from accc.runtime.numbers.spec import Spec
from accc.targets.distribution import Distribution
from accc.targets.numerics import NodeFormats
from accc.tools.diagnosis.emulation import Formats, Graph, Site, Stored
from accc.tools.diagnosis.ranking import Feeds

WIDTHS = (2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16)


@dataclass(frozen=True, eq=False)
class Knob:
    """Sites that must share one of `options`."""

    name: str
    sites: Sequence[Site]
    options: Sequence[Spec]


Choice: TypeAlias = Mapping[Knob, Spec]


@dataclass(frozen=True)
class Proposal:
    """Formats for people to read, and the `settings` that compile them, if the hardware can.

    Where the settings hold formats by node, `file` has those.
    """

    formats: Mapping[str, Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    file: NodeFormats | None = None


class Design(ABC):
    """`current` has the formats of the compiled program, apart from those that lose nothing."""

    current: Formats

    def __init__(self, graph: Graph, seen: Mapping[SSAValue, Distribution]) -> None:
        self.graph, self._seen = graph, seen

    def values_of(self, site: Site) -> Distribution:
        constant = self.graph.constants.get(site.tensor)
        return self._seen[site.tensor] if constant is None else Distribution.of(constant)

    @abstractmethod
    def knobs(self) -> list[Knob]: ...

    @abstractmethod
    def bind(self, site: Site, spec: Spec) -> Stored:
        """The format that a site gets from an option, whose scale may be open."""

    def formats(self, choice: Choice) -> Formats:
        return {s: self.bind(s, spec) for knob, spec in choice.items() for s in knob.sites}

    @abstractmethod
    def propose(self, choice: Choice, feeds: Feeds) -> Proposal:
        """A choice, completed with the accumulators that it needs."""
