"""Shoehorn: tile sizes, loop order and the buffer's partition, chosen together."""

from accc.scheduling.shoehorn.problem import Axis, Operand, Problem, Stage, Tiling
from accc.scheduling.shoehorn.search import Shoehorn

__all__ = ["Axis", "Operand", "Problem", "Shoehorn", "Stage", "Tiling"]
