"""COSMA's integer program: order, options, addresses, spills and fetches in one CP-SAT model.

Each resident use of a tensor is a rectangle of addresses against time. It ends with its operator,
and begins either there, when the tensor is made or fetched, or right after an earlier use at the
same address. An operator's buffers are one more rectangle. No two may overlap.
"""

from math import gcd
from typing import Any

from ortools.sat.python import cp_model

from accc.scheduling.cosma.problem import Plan, Problem, Step

Use = tuple[int, int]  # an operator and a tensor


class Program:
    """Without `addressed`, only the total on chip is limited: a relaxation, for the bound."""

    def __init__(self, problem: Problem, addressed: bool) -> None:
        self.problem = problem
        self.model = model = cp_model.CpModel()
        self._addressed = addressed
        spaces = (option.space for op in problem.operators for option in op.options)
        self._unit = gcd(*problem.sizes, *spaces) or 1
        self._capacity = problem.capacity // self._unit
        self._rectangles: list[tuple[Any, Any, Any]] = []
        self._costs: list[Any] = []

        before, after = problem.relatives
        last = len(problem.operators) - 1
        self.times = [
            model.new_int_var(b.bit_count(), last - a.bit_count(), "")
            for b, a in zip(before, after, strict=True)
        ]
        model.add_all_different(self.times)
        for tensor, writer in problem.writer.items():
            for reader in problem.readers[tensor]:
                model.add(self.times[writer] < self.times[reader])

        self.picks: list[list[Any]] = []
        self.workspaces: list[Any] = []
        self.resident: dict[Use, Any] = {}
        self.addresses: dict[Use, Any] = {}
        self.fetches: dict[Use, Any] = {}
        self.links: dict[Use, dict[int, Any]] = {}
        self.spills: dict[int, Any] = {}
        for i in range(len(problem.operators)):
            self._add_operator(i)
        for use in self.resident:
            self._add_stay(*use)
        for tensor, writer in problem.writer.items():
            if (writer, tensor) in self.resident:
                self._add_spill(tensor, writer)

        times, places, heights = zip(*self._rectangles, strict=True)
        if addressed:
            model.add_no_overlap_2d(times, places)
        model.add_cumulative(times, heights, self._capacity)
        self.traffic = cp_model.LinearExpr.sum(self._costs)
        model.minimize(self.traffic)

    def _add_operator(self, i: int) -> None:
        model, options = self.model, self.problem.operators[i].options
        picks = [model.new_bool_var("") for _ in options]
        model.add_exactly_one(picks)
        self.picks.append(picks)
        self._costs.append(cp_model.LinearExpr.weighted_sum(picks, [o.traffic for o in options]))

        spaces = [option.space // self._unit for option in options]
        space = model.new_int_var_from_domain(cp_model.Domain.from_values(spaces), "")
        model.add(space == cp_model.LinearExpr.weighted_sum(picks, spaces))
        start, end = (model.new_int_var(0, self._capacity, "") for _ in range(2))
        self.workspaces.append(start)
        place = model.new_interval_var(start, space, end, "") if self._addressed else None
        self._rectangles.append(
            (model.new_fixed_size_interval_var(self.times[i], 1, ""), place, space)
        )

        for tensor in sorted(frozenset().union(*(option.resident for option in options))):
            self.resident[i, tensor] = model.new_bool_var("")
            having = [p for p, o in zip(picks, options, strict=True) if tensor in o.resident]
            model.add(self.resident[i, tensor] == sum(having))
            top = self._capacity - self.problem.sizes[tensor] // self._unit
            self.addresses[i, tensor] = model.new_int_var(0, top, "")

    def _add_stay(self, i: int, tensor: int) -> None:
        model, problem, now = self.model, self.problem, self.times[i]
        present, address = self.resident[i, tensor], self.addresses[i, tensor]
        writer = problem.writer.get(tensor)
        if writer == i:
            time = model.new_optional_fixed_size_interval_var(now, 1, present, "")
        else:
            start = model.new_int_var(0, len(self.times), "")
            length = model.new_int_var(1, len(self.times), "")
            time = model.new_optional_interval_var(start, length, now + 1, present, "")
            fetch = self.fetches[i, tensor] = model.new_bool_var("")
            model.add(start == now).only_enforce_if(fetch)
            self._costs.append(fetch * problem.sizes[tensor])
            links = self.links[i, tensor] = {}
            for j in (writer, *problem.readers[tensor]):
                if j in (None, i) or (j, tensor) not in self.resident:
                    continue
                assert j is not None
                if not problem.relatives[1][i] >> j & 1:
                    links[j] = link = model.new_bool_var("")
                    model.add_implication(link, self.resident[j, tensor])
                    model.add(start == self.times[j] + 1).only_enforce_if(link)
                    if self._addressed:
                        model.add(address == self.addresses[j, tensor]).only_enforce_if(link)
            model.add(fetch + sum(links.values()) == present)
        size = problem.sizes[tensor] // self._unit
        place = (
            model.new_optional_fixed_size_interval_var(address, size, present, "")
            if self._addressed
            else None
        )
        self._rectangles.append((time, place, size))

    def _add_spill(self, tensor: int, writer: int) -> None:
        """A tensor made on chip must reach DRAM, unless every reader finds it still on chip."""
        spill = self.spills[tensor] = self.model.new_bool_var("")
        self._costs.append(spill * self.problem.sizes[tensor])
        made = self.resident[writer, tensor]
        self.model.add_implication(spill, made)
        if tensor in self.problem.results:
            self.model.add_implication(made, spill)
        for reader in self.problem.readers[tensor]:
            self.model.add(spill >= made - sum(self.links.get((reader, tensor), {}).values()))

    @property
    def decisions(self) -> list[Any]:
        """Every choice but the addresses, in an order that a program and its relaxation share."""
        picks = (pick for picks in self.picks for pick in picks)
        links = (link for links in self.links.values() for link in links.values())
        return [*self.times, *picks, *links, *self.fetches.values(), *self.spills.values()]

    def hint(self, plan: Plan, menus: Problem) -> None:
        """Start from a plan whose options are those of `menus`."""
        hint = self.model.add_hint
        last_use: dict[int, int] = {}
        for time, step in enumerate(plan.steps):
            i = step.operator
            hint(self.times[i], time)
            for pick, option in zip(self.picks[i], menus.operators[i].options, strict=True):
                hint(pick, option == step.option)
            for tensor in menus.operators[i].reads:
                if (i, tensor) in self.links:
                    hint(self.fetches[i, tensor], tensor in step.fetched)
                    stayed = tensor in step.addresses and tensor not in step.fetched
                    for j, link in self.links[i, tensor].items():
                        hint(link, stayed and last_use[tensor] == j)
            last_use.update(dict.fromkeys(step.addresses, i))
            if self._addressed:
                hint(self.workspaces[i], step.workspace // self._unit)
                for tensor, address in step.addresses.items():
                    hint(self.addresses[i, tensor], address // self._unit)
        for tensor, spill in self.spills.items():
            hint(spill, tensor in plan.spilled)

    def plan(self, solver: cp_model.CpSolver) -> Plan:
        steps = []
        for i in sorted(range(len(self.times)), key=lambda i: solver.value(self.times[i])):
            op = self.problem.operators[i]
            option = next(
                o for o, p in zip(op.options, self.picks[i], strict=True) if solver.value(p)
            )
            addresses = {
                t: solver.value(self.addresses[i, t]) * self._unit for t in option.resident
            }
            fetched = (
                t for t in option.resident & set(op.reads) if solver.value(self.fetches[i, t])
            )
            workspace = solver.value(self.workspaces[i]) * self._unit
            steps.append(Step(i, option, addresses, frozenset(fetched), workspace))
        spilled = frozenset(t for t, spill in self.spills.items() if solver.value(spill))
        return Plan(tuple(steps), spilled)
