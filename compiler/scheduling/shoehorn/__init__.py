"""Shoehorn: tile sizes, loop order and the memories' partition, chosen together."""

from accc.scheduling.shoehorn.problem import (
    Axis,
    Memory,
    Operand,
    Problem,
    Solution,
    Stage,
    Tiling,
    Work,
)
from accc.scheduling.shoehorn.search import Shoehorn, solve

__all__ = [
    "Axis",
    "Memory",
    "Operand",
    "Problem",
    "Shoehorn",
    "Solution",
    "Stage",
    "Tiling",
    "Work",
    "solve",
]
