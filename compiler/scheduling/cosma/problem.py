"""What COSMA is asked, and what it answers. Tensors and operators are known by their numbers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Option:
    """With `resident` whole on chip and `space` more bytes, an operator moves `traffic` bytes."""

    resident: frozenset[int]
    space: int
    traffic: int


@dataclass(frozen=True)
class Operator:
    """Tensors that an option does not make resident are read from and written to DRAM."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    options: tuple[Option, ...]


@dataclass(frozen=True)
class Problem:
    """`operators` are in a valid default order. Tensors that none writes start in DRAM.

    `results` must end there. Every operator has an option without resident tensors.
    """

    sizes: tuple[int, ...]
    operators: tuple[Operator, ...]
    results: frozenset[int]
    capacity: int

    @cached_property
    def writer(self) -> dict[int, int]:
        return {tensor: i for i, op in enumerate(self.operators) for tensor in op.writes}

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        readers: dict[int, list[int]] = {tensor: [] for tensor in range(len(self.sizes))}
        for i, op in enumerate(self.operators):
            for tensor in op.reads:
                readers[tensor].append(i)
        return readers

    @cached_property
    def relatives(self) -> tuple[list[int], list[int]]:
        """For each operator, bit masks of those that must run before it, and after it."""
        before, after = [0] * len(self.operators), [0] * len(self.operators)
        edges = [(self.writer[t], i) for t in self.writer for i in self.readers[t]]
        for first, second in sorted(edges, key=lambda edge: edge[1]):
            before[second] |= before[first] | 1 << first
        for first, second in sorted(edges, reverse=True):
            after[first] |= after[second] | 1 << second
        return before, after


@dataclass(frozen=True)
class Step:
    """An operator runs with its resident tensors at `addresses`, and its buffers at `workspace`.

    `fetched` tensors are loaded just before. Other resident inputs have stayed where their last
    resident use left them.
    """

    operator: int
    option: Option
    addresses: Mapping[int, int]
    fetched: frozenset[int]
    workspace: int


@dataclass(frozen=True)
class Plan:
    """`spilled` tensors are made on chip, and copied to DRAM at once."""

    steps: tuple[Step, ...]
    spilled: frozenset[int]

    def traffic(self, problem: Problem) -> int:
        moved = [*self.spilled, *(tensor for step in self.steps for tensor in step.fetched)]
        return sum(step.option.traffic for step in self.steps) + sum(
            problem.sizes[t] for t in moved
        )

    def occupied(self, problem: Problem) -> list[list[tuple[int, int]]]:
        """For each step, the (address, size) of every tensor that is on chip and still needed."""
        staying: dict[int, int] = {}
        blocks = []
        for step in reversed(self.steps):
            staying.update(step.addresses)
            blocks.append([(address, problem.sizes[t]) for t, address in staying.items()])
            for tensor in (*step.fetched, *problem.operators[step.operator].writes):
                staying.pop(tensor, None)
        return blocks[::-1]


@dataclass(frozen=True)
class Solution:
    """`lower_bound` holds for every order, residency and option. `reason` says why search ended."""

    plan: Plan
    traffic: int
    lower_bound: int
    reason: str
