"""What the families have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The estimates are in cycles of an H100, with the bandwidth that a copy reaches there.
CYCLES_PER_SECOND = 1.98e9
DRAM_BYTES_PER_CYCLE = 1550

# `kernel` names the family, and the other keys are that family's own.
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Candidate:
    config: Config
    cycles: float


def soft_max(*terms: float, power: float = 4) -> float:
    """The time of work on several units at once, which never overlaps perfectly."""
    return float(sum(term**power for term in terms) ** (1 / power))
