"""COSMA: operator order, scratchpad addresses and spills, chosen together."""

from accc.scheduling.cosma.problem import Operator, Option, Plan, Problem, Solution, Step
from accc.scheduling.cosma.search import solve

__all__ = ["Operator", "Option", "Plan", "Problem", "Solution", "Step", "solve"]
