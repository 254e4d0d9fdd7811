"""accel-cosma"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, zip_longest
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, bytes_of
from accc.passes.npu.joins import joinable
from accc.scheduling import cosma
from accc.scheduling.arena import largest_gap
from accc.scheduling.cosma.options import Kind, Options, Table
from accc.scheduling.objective import Cost, Measure, priced, total, whole_transfer
from accc.targets.npu.chip import Costs
from accc.targets.npu.floor import floor_bytes
from accc.targets.npu.settings import BUDGETS
from accc.targets.npu.tiles import is_weight_in_dram

_NOTHING = cosma.Option(frozenset(), 0, 0)


@dataclass(frozen=True)
class CosmaPass(ModulePass, Costs):
    """Order the ops, pick from their Pareto sets, and keep tensors on chip at real addresses.

    A resident tensor gets an `#accel.at` type, with fetches and spills where it crosses. Each nest
    is left with the `space` that its buffers may take. `effort` limits the solver's work. A
    `budget` (minimum, peak or mean) takes the place of `capacity`, for Pareto sets without tiling.
    A concatenation whose parts are all in DRAM may become an `accel.join`.
    """

    name = "accel-cosma"
    capacity: int
    effort: int = 10
    bank: int = 1
    budget: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        ops, tensors, problem = self.pose(block)
        summary: dict[str, Any] = {}
        if self.budget is not None:
            if self.budget not in BUDGETS:
                raise PassFailedException(f"a budget is {', '.join(BUDGETS)}; not {self.budget}")
            found = cosma.budgets(problem, self.effort)
            sizes = {name: problem.aligned(getattr(found, name)) for name in BUDGETS}
            summary["budgets"] = sizes | {"peak_is_least": found.exact}
            problem = replace(problem, capacity=max(sizes[self.budget], self.bank))
        measures = self.measures
        floor = self._floor(block)
        solution = cosma.solve(problem, self.effort, measures, floor)
        if (program.note(op, program.SCHEDULE) or {}).get("lacks_chains"):
            solution = _against_floor(solution, floor, measures[0])
        _rewrite(block, ops, tensors, problem, solution.plan)
        measure = measures[0] if solution.price is None else priced(solution.price)
        alone = [
            [Cost(*row[1:]) for row in table.rows]
            for x in problem.operators
            if (table := x.kinds.get(_NOTHING.kind))
        ]
        if len(alone) == len(ops):
            summary["layer_by_layer_bytes"] = sum(min(x, key=measure.rank).traffic for x in alone)
        if self.objective:
            tiled = total([Cost(), *(step.option.parts for step in solution.plan.steps)])
            moved = (a - b for a, b in zip(solution.plan.parts(problem), tiled, strict=True))
            summary |= {"objective": self.objective, "fetches_and_spills": list(moved)}
        if solution.price is not None:
            summary["price"] = solution.price
        bound = solution.lower_bound
        summary = {
            "traffic": solution.traffic,
            "lower_bound": bound if solution.price is None else float(bound),
            "stop_reason": solution.reason,
            "capacity": problem.capacity,
            **summary,
        }
        op.attributes[program.SCHEDULE] = program.to_attribute(summary)

    def _floor(self, block: Block) -> Cost:
        hardware, moved = self.hardware, floor_bytes(block).total()
        macs = sum(program.note(op, program.MACS) or 0 for op in block.ops)
        waiting = moved * hardware.hertz / (hardware.peak_bandwidth * 1e9)
        cycles = int(max(macs // hardware.multipliers, waiting))
        return Cost(moved, cycles, int(hardware.least_energy(moved, macs) + hardware.leak * cycles))

    def pose(self, block: Block) -> tuple[list[Operation], list[SSAValue], cosma.Problem]:
        """The ops and the tensors of a function, in the order in which the problem numbers them."""
        ops = [x for x in block.ops if not isinstance(x, nn.WeightOp | ReturnOp)]
        used = (tensor for x in ops for tensor in (*_values_read(x), *x.results))
        number = {tensor: i for i, tensor in enumerate(dict.fromkeys(used))}
        position = {x: i for i, x in enumerate(ops)}
        table = cache(lambda *columns: Table(zip_longest(*columns, fillvalue=0)))
        operators = [self._operator(x, number, position, table) for x in ops]
        for nest in joinable(block):
            own = operators[position[nest]]
            if _NOTHING.kind in own.kinds:  # which it is not without tiling
                free = Options({**own.kinds, _NOTHING.kind: Table([_NOTHING.row])})
                operators[position[nest]] = replace(own, options=free)
        results = frozenset(number[x] for x in program.returned(block) if x in number)
        ours = {y for x in ops if not _is_foreign(x) for y in (*_values_read(x), *x.results)}
        sizes = [bytes_of(x) if x in ours else 0 for x in number]
        # Other people's ops may have effects, so empty tensors keep them in their order.
        for i, j in pairwise(position[x] for x in ops if _is_foreign(x)):
            operators[i] = replace(operators[i], writes=(*operators[i].writes, len(sizes)))
            operators[j] = replace(operators[j], reads=(*operators[j].reads, len(sizes)))
            sizes.append(0)
        hardware = self.hardware
        flash = {i for x, i in number.items() if hardware.flash and is_weight_in_dram(x)}
        transfers = tuple(whole_transfer(n, hardware, 1, i in flash) for i, n in enumerate(sizes))
        problem = cosma.Problem(
            tuple(sizes), tuple(operators), results, self.capacity, self.bank, transfers
        )
        for i, x in enumerate(ops):
            if problem.least_need(i) > self.capacity:
                raise PassFailedException(
                    f"in {program.describe(x)}: no candidate tiling fits {self.capacity} bytes"
                )
        return ops, list(number), problem

    def _operator(
        self,
        op: Operation,
        number: Mapping[SSAValue, int],
        position: Mapping[Operation, int],
        table: Callable[..., Table],
    ) -> cosma.Operator:
        reads, writes = (tuple(number[x] for x in xs) for xs in (_values_read(op), op.results))
        if isinstance(op, nn.TensorOp) or _is_foreign(op):
            return cosma.Operator(reads, writes, (_NOTHING,))
        if not isinstance(op, lt.NestOp) or op.menu is None:
            raise PassFailedException(
                f"in {program.describe(op)}: COSMA schedules nn ops, and nests with a menu from "
                "looptree-shoehorn"
            )
        chains = {path: _chain(op, path) for path in dict.fromkeys(x.fuses for x in op.menu.data)}
        numbers = {path: [number[x] for x in accel.chain_tensors(y)] for path, y in chains.items()}
        kinds: dict[Kind, Table] = {}
        for candidate in (x for x in op.menu.data if x.space):
            chain, tensors = chains[candidate.fuses], numbers[candidate.fuses]
            if not {*candidate.resident, candidate.overwrites or 0} <= set(range(len(tensors))):
                raise PassFailedException(f"in {program.describe(op)}: the menu names no tensor")
            resident = frozenset(tensors[i] for i in candidate.resident)
            pair = (
                None
                if candidate.overwrites is None
                else (tensors[-1], tensors[candidate.overwrites])
            )
            fuses = tuple(position[nest] for nest in chain[:-1])
            if self.objective and not candidate.cycles:
                raise PassFailedException(
                    f"in {program.describe(op)}: the menu was made without an objective"
                )
            own = table(candidate.space, candidate.traffic, candidate.cycles, candidate.energy)
            kind = Kind(resident, pair, fuses)
            kinds[kind] = Table(kinds[kind].rows + own.rows) if kind in kinds else own
        return cosma.Operator(reads, writes, Options(kinds))


def _against_floor(solution: cosma.Solution, floor: Cost, measure: Measure) -> cosma.Solution:
    """COSMA's bound holds for the options that it saw. Only the floor holds for the others too."""
    bound = (
        floor.weighed(measure.weights) if solution.price is None else floor.energy * floor.cycles
    )
    if bound >= solution.value:
        return solution
    reason = "the work limit was reached before all fused chains were tried"
    return replace(solution, lower_bound=bound, reason=reason)


def _is_foreign(op: Operation) -> bool:
    """An op of another dialect finds its tensors in DRAM, as one of the host does."""
    return op.dialect_name() not in ("nn", "looptree", "accel")


def _values_read(op: Operation) -> list[SSAValue]:
    if not _is_foreign(op):
        return accel.tensors_read(op)
    operands = dict.fromkeys(x for inner in op.walk() for x in inner.operands)
    return [x for x in operands if not op.is_ancestor(x.owner)]


def _chain(nest: lt.NestOp, path: Sequence[int]) -> list[lt.NestOp]:
    chain = [nest]
    for i in path:
        sources = accel.chain_tensors(chain)[:-1]
        producer = sources[i].owner if 0 <= i < len(sources) else None
        if not isinstance(producer, lt.NestOp):
            raise PassFailedException(f"in {program.describe(nest)}: the menu fuses no nest")
        chain.insert(0, producer)
    return chain


def _rewrite(
    block: Block,
    ops: list[Operation],
    tensors: list[SSAValue],
    problem: cosma.Problem,
    plan: cosma.Plan,
) -> None:
    number = {tensor: i for i, tensor in enumerate(tensors)}
    in_dram, on_chip = dict(enumerate(tensors)), dict[int, SSAValue]()
    pending = {x for x in block.ops if isinstance(x, nn.WeightOp)}
    end, joins, joined = block.last_op, joinable(block), list[tuple[Operation, Operation]]()
    assert end is not None
    # Results are retyped last, since that replaces the values by which tensors are known here.
    retyped: list[tuple[SSAValue, Attribute]] = []

    def append(op: Operation) -> None:
        if op.parent is not None:
            op.detach()
        block.insert_op_before(op, end)

    for step, taken in zip(plan.steps, plan.occupied(problem), strict=True):
        *fused, op = members = [ops[i] for i in (*step.option.fuses, step.operator)]
        for x in (x for member in members for x in _values_read(member)):
            if isinstance(x.owner, nn.WeightOp) and x.owner in pending:  # before its first use
                pending.remove(x.owner)
                append(x.owner)
        if isinstance(op, lt.NestOp) and op in joins and step.option == _NOTHING:
            parts = [in_dram[number[x]] for x in joins[op]]
            append(op)
            joined.append((op, accel.JoinOp.make(op.result_types, parts=parts)))
            continue
        for t in sorted(step.fetched):
            type = accel.resident_type(tensors[t], step.addresses[t])
            append(fetch := accel.FetchOp.make([type], source=in_dram[t]))
            on_chip[t] = fetch.result
        for member in members:
            append(member)
            for consumer in member.views if isinstance(member, lt.NestOp) else member.walk():
                for i, x in enumerate(consumer.operands):
                    if x in number:
                        place = on_chip if number[x] in step.option.resident else in_dram
                        consumer.operands[i] = place[number[x]]
            if isinstance(member, lt.NestOp):
                member.menu = None
        if isinstance(op, lt.NestOp):
            op.space = IntAttr(largest_gap(taken, problem.capacity)[1])
        retyped += [
            (x, accel.band_type(x, accel.Band(None))) for member in fused for x in member.results
        ]
        for result in op.results:
            if (t := number[result]) in step.option.resident:
                on_chip[t] = result
                retyped.append((result, accel.resident_type(result, step.addresses[t])))
                if t in plan.spilled:
                    append(spill := accel.SpillOp.make([result.type], source=result))
                    in_dram[t] = spill.result
    end.operands = [in_dram[number[x]] if x in number else x for x in end.operands]
    for nest, join in joined:
        join.location = nest.location
        Rewriter.replace_op(nest, join)
    for value, encoded in retyped:
        Rewriter.replace_value_with_new_type(value, encoded)
