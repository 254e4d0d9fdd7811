"""COSMA: operator order, scratchpad addresses and spills, chosen together."""

from accc.scheduling.cosma.objectives import solve
from accc.scheduling.cosma.options import Option
from accc.scheduling.cosma.orders import Budgets, budgets
from accc.scheduling.cosma.problem import Operator, Plan, Problem, Solution, Step

__all__ = [
    "Budgets",
    "Operator",
    "Option",
    "Plan",
    "Problem",
    "Solution",
    "Step",
    "budgets",
    "solve",
]
