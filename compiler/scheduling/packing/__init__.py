"""Packing: an offset for each buffer, so that no two that are alive together overlap."""

from accc.scheduling.packing.problem import Buffer, Gap, Solution
from accc.scheduling.packing.search import solve

__all__ = ["Buffer", "Gap", "Solution", "solve"]
