"""COSMA's integer program: order, options, addresses, spills and fetches in one CP-SAT model.

Each resident use of a tensor is a rectangle of addresses against time. It ends with its operator,
and begins either there, when the tensor is made or fetched, or right after an earlier use at the
same address. An operator's buffers are one more rectangle. No two may overlap.

The program covers a window of a valid plan's steps, perhaps all. What that plan has on chip at the
window's two ends keeps its address.
"""

from collections.abc import Mapping, Sequence
from math import ceil, gcd
from typing import Any

from ortools.sat.python import cp_model

from accc.scheduling.cosma.options import Option
from accc.scheduling.cosma.plans import needed_in_dram, settled
from accc.scheduling.cosma.problem import Plan, Problem, Step

Use = tuple[int, int]  # an operator and a tensor
_ENTRY, _EXIT = -1, -2  # stand for the steps before the window, and after it


class Program:
    """`options` lists the window's operators in the plan's order, with the options open to each.

    Without `reorder` they keep that order.
    """

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        window: range,
        options: Mapping[int, Sequence[Option]],
        reorder: bool,
    ) -> None:
        self._problem, self._plan, self._window = problem, plan, window
        self._options, self._reorder = options, reorder
        self._model = cp_model.CpModel()
        on_chip = plan.on_chip(problem)
        self._ends = {
            _ENTRY: self._crossing(on_chip, window.start),
            _EXIT: self._crossing(on_chip, window.stop),
        }
        spaces = (problem.aligned(option.space) for own in options.values() for option in own)
        pinned = (at for places in self._ends.values() for at in places.values())
        self._unit = gcd(*problem.rooms, *spaces, *pinned) or 1
        self._capacity = problem.capacity // self._unit
        self._rectangles: list[tuple[Any, Any, Any]] = []
        self._costs: list[Any] = []
        self._times = self._add_times()
        self._picks = {i: [self._model.new_bool_var("") for _ in options[i]] for i in options}
        self._workspaces: dict[int, Any] = {}
        self._resident: dict[Use, Any] = {}
        self._addresses: dict[Use, Any] = {}
        self._fetches: dict[Use, Any] = {}
        self._links: dict[Use, dict[int, Any]] = {}
        self._spills: dict[int, Any] = {}
        self._users: dict[int, list[int]] = {}
        self._add_end(_ENTRY)
        self._add_operators()
        self._add_end(_EXIT)
        for use in self._resident:
            if use[0] != _ENTRY:
                self._add_stay(*use)
        self._add_spills()

        times, places, heights = zip(*self._rectangles, strict=True)
        self._model.add_no_overlap_2d(times, places)
        self._model.add_cumulative(times, heights, self._capacity)
        self._cost = cp_model.LinearExpr.sum(self._costs)
        self._model.minimize(self._cost)
        self._hint()

    def _crossing(self, on_chip: Sequence[Mapping[int, int]], time: int) -> dict[int, int]:
        """The tensors that stay on chip from the step before into this one."""
        if time == len(on_chip):
            return {}
        step = self._plan.steps[time]
        new = step.fetched.union(self._problem.operators[step.operator].writes)
        return {t: at for t, at in on_chip[time].items() if t not in new}

    def _add_times(self) -> dict[int, Any]:
        count, (before, after) = len(self._options), self._problem.relatives
        times: dict[int, Any] = {i: time for time, i in enumerate(self._options)}
        if self._reorder:
            own = sum(1 << i for i in times)
            for i in times:
                first, last = (
                    (before[i] & own).bit_count(),
                    count - 1 - (after[i] & own).bit_count(),
                )
                times[i] = self._model.new_int_var(first, last, "")
            self._model.add_all_different(times.values())
            for i in times:
                for tensor in self._problem.operators[i].reads:
                    if (writer := self._problem.writer.get(tensor, _ENTRY)) in times:
                        self._model.add(times[writer] < times[i])
        return times | {_ENTRY: -1, _EXIT: count}

    def _add_use(self, i: int, tensor: int, present: Any, address: Any) -> None:
        self._resident[i, tensor], self._addresses[i, tensor] = present, address
        self._users.setdefault(tensor, []).append(i)

    def _add_end(self, end: int) -> None:
        constant = self._model.new_constant
        for tensor, at in self._ends[end].items():
            self._add_use(end, tensor, constant(1), constant(at // self._unit))

    def _add_operators(self) -> None:
        model, problem = self._model, self._problem
        ways = {i: list(picks) for i, picks in self._picks.items()}
        for i, options in self._options.items():
            picks = self._picks[i]
            for pick, option in zip(picks, options, strict=True):
                self._costs.append(pick * option.cost)
                for member in ways.keys() & option.fuses:
                    ways[member].append(pick)
            spaces = [problem.aligned(option.space) // self._unit for option in options]
            space = model.new_int_var_from_domain(cp_model.Domain.from_values([0, *spaces]), "")
            model.add(space == cp_model.LinearExpr.weighted_sum(picks, spaces))
            start, end = (model.new_int_var(0, self._capacity * any(spaces), "") for _ in range(2))
            self._workspaces[i] = start
            if any(spaces) or not self._rectangles:
                time = model.new_fixed_size_interval_var(self._times[i], 1, "")
                self._rectangles.append(
                    (time, model.new_interval_var(start, space, end, ""), space)
                )
            for t in sorted(frozenset().union(*(option.resident for option in options))):
                present = self._any(
                    [p for p, o in zip(picks, options, strict=True) if t in o.resident]
                )
                top = self._capacity - problem.rooms[t] // self._unit
                self._add_use(i, t, present, model.new_int_var(0, top, ""))
            for pick, option in zip(picks, options, strict=True):
                if option.overwrites:
                    new, old = (self._addresses[i, t] for t in option.overwrites)
                    model.add(new == old).only_enforce_if(pick)
        for picks in ways.values():
            model.add_exactly_one(picks)

    def _any(self, picks: Sequence[Any]) -> Any:
        """Whether one of some options of one operator is picked."""
        if len(picks) == 1:
            return picks[0]
        picked = self._model.new_bool_var("")
        self._model.add(picked == sum(picks))
        return picked

    def _choices(self, i: int) -> list[tuple[Any, Option]]:
        return list(zip(self._picks.get(i, ()), self._options.get(i, ()), strict=True))

    def _add_stay(self, i: int, tensor: int) -> None:
        model, problem, now = self._model, self._problem, self._times[i]
        present, address = self._resident[i, tensor], self._addresses[i, tensor]
        if problem.writer.get(tensor) == i:
            # A result that overwrites an operand is covered by that one's rectangle.
            apart = [
                pick
                for pick, option in self._choices(i)
                if tensor in option.resident and tensor not in (option.overwrites or ())
            ]
            present = self._any(apart)
            time = model.new_optional_fixed_size_interval_var(now, 1, present, "")
        else:
            links = self._links[i, tensor] = {}
            users = self._users[tensor]
            if self._reorder and i != _EXIT:
                later = problem.relatives[1][i]
                earlier = [
                    j for j in users if j not in (i, _EXIT) and (j < 0 or not later >> j & 1)
                ]
                start = model.new_int_var(0, len(self._options), "")
            else:
                earlier = users[: users.index(i)]
                first = 0 if self._reorder or not earlier else self._times[earlier[0]] + 1
                start = model.new_int_var(first, now, "")
            length = model.new_int_var(1, len(self._times), "")
            time = model.new_optional_interval_var(start, length, now + 1, present, "")
            fetch = self._fetches[i, tensor] = model.new_bool_var("")
            model.add(start == now).only_enforce_if(fetch)
            self._costs.append(fetch * problem.prices[tensor])
            for j in earlier:
                links[j] = link = model.new_bool_var("")
                model.add_implication(link, self._resident[j, tensor])
                model.add(start == self._times[j] + 1).only_enforce_if(link)
                model.add(address == self._addresses[j, tensor]).only_enforce_if(link)
                for pick, option in self._choices(j):
                    if option.overwrites and option.overwrites[1] == tensor:
                        model.add_implication(link, ~pick)
            model.add(fetch + sum(links.values()) == present)
        size = problem.rooms[tensor] // self._unit
        place = model.new_optional_fixed_size_interval_var(address, size, present, "")
        self._rectangles.append((time, place, size))

    def _add_spills(self) -> None:
        """A tensor made on chip must reach DRAM, unless every consumer finds it still on chip."""
        problem, steps, model = self._problem, self._plan.steps, self._model
        before, after = steps[: self._window.start], steps[self._window.stop :]
        outside = needed_in_dram(problem, (*before, *after))
        wanted: dict[int, list[Any]] = {}
        for (_, tensor), fetch in self._fetches.items():
            wanted.setdefault(tensor, []).append(fetch)
        for i in self._options:
            streaming: dict[int, list[Any]] = {}
            for pick, option in self._choices(i):
                for tensor in sorted(problem.reads(i, option) - option.resident):
                    streaming.setdefault(tensor, []).append(pick)
            for tensor, picks in streaming.items():
                wanted.setdefault(tensor, []).append(sum(picks))
        held = {(s.operator, t) for s in before for t in s.option.resident}
        for tensor, writer in problem.writer.items():
            if (writer, tensor) in self._resident:
                made = self._resident[writer, tensor]
            elif (writer, tensor) in held and tensor in wanted and tensor not in outside:
                made = 1
            else:
                continue
            spill = self._spills[tensor] = model.new_bool_var("")
            self._costs.append(spill * problem.prices[tensor])
            for reason in [1] if tensor in outside else wanted.get(tensor, ()):
                model.add(spill >= made + reason - 1)

    def _hint(self) -> None:
        hint, steps = self._model.add_hint, self._plan.steps[self._window.start : self._window.stop]
        own = {step.operator: step for step in steps}
        last_use = dict.fromkeys(self._ends[_ENTRY], _ENTRY)
        for time, i in enumerate([*self._options, _EXIT]):
            step = own.get(i)
            if self._reorder and i != _EXIT:
                hint(self._times[i], time)
            for pick, option in self._choices(i):
                hint(pick, step is not None and option == step.option)
            addresses = step.addresses if step else self._ends.get(i, {})
            for tensor in (t for t in self._users if (i, t) in self._links):
                fetched = step is not None and tensor in step.fetched
                hint(self._fetches[i, tensor], fetched)
                for j, link in self._links[i, tensor].items():
                    hint(link, tensor in addresses and not fetched and last_use[tensor] == j)
            last_use.update(dict.fromkeys(addresses, i))
            if step:
                hint(self._workspaces[i], step.workspace // self._unit * bool(step.option.space))
                for tensor, address in addresses.items():
                    hint(self._addresses[i, tensor], address // self._unit)
        for tensor, spill in self._spills.items():
            hint(spill, tensor in self._plan.spilled)

    def solve(self, effort: float, at_least: int = 0) -> tuple[Plan, int, float]:
        """The best plan found, a bound on the window's cost, and the effort that was spent."""
        self._model.add(self._cost >= at_least)
        solver = cp_model.CpSolver()
        solver.parameters.num_workers = 1  # several workers race, and so differ from run to run
        solver.parameters.max_deterministic_time = effort
        if solver.solve(self._model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return self._plan, at_least, effort
        steps = []
        for i in sorted(self._options, key=lambda i: solver.value(self._times[i])):
            for option in (option for pick, option in self._choices(i) if solver.value(pick)):
                places = {
                    t: solver.value(self._addresses[i, t]) * self._unit for t in option.resident
                }
                workspace = solver.value(self._workspaces[i]) * self._unit
                steps.append(Step(i, option, places, frozenset(), workspace))
        before, after = (
            self._plan.steps[: self._window.start],
            self._plan.steps[self._window.stop :],
        )
        plan = settled(self._problem, (*before, *steps, *after))
        return (
            plan,
            ceil(solver.best_objective_bound * (1 - 1e-15) - 1e-6),
            solver.deterministic_time,
        )
