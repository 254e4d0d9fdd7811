"""accel-schedule-calls"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from accc.dialects import nn, program
from accc.dialects.accel.calls import CallOp
from accc.dialects.attributes import IntAttr, IntsAttr, shape_of
from accc.runtime.ila.datapath import WORD
from accc.runtime.integers import ceil_div
from accc.scheduling import cosma
from accc.scheduling.arena import largest_gap
from accc.targets.offload import accelerators

_NOTHING = cosma.Option(frozenset(), 0, 0)


@dataclass(frozen=True)
class ScheduleCallsPass(ModulePass):
    """Let COSMA order the calls, and keep tensors on chip between them, at real addresses.

    It picks from the Pareto sets that Shoehorn gives the mappings. Only an accelerator that can
    read its own results, as FlexASR can in its global buffer, has anything to keep.
    """

    name = "accel-schedule-calls"
    target: str = ""
    code: tuple[str, ...] = ()

    @accelerators.blaming_users()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target, block = accelerators.target_of(op, self.target, self.code), program.main_block(op)
        found = accelerators.load(target)
        keeper = next((name for name, each in found.items() if each.resident_bytes), None)
        ops = [x for x in block.ops if not isinstance(x, nn.WeightOp | ReturnOp)]
        calls = [
            x
            for x in ops
            if isinstance(x, CallOp) and accelerators.mapping_of(x, found)[0] == keeper
        ]
        if keeper is None or not calls:
            return
        tensors = dict.fromkeys(x for each in ops for x in (*each.operands, *each.results))
        number = {x: i for i, x in enumerate(tensors)}
        # The solver counts in words, which keeps every address aligned.
        sizes, options = [1] * len(number), dict[CallOp, list[cosma.Option]]()
        for call in calls:
            mapping, own = accelerators.mapping_of(call, found)[1], (*call.inputs, call.result)
            options[call] = []
            for option in mapping.pareto_set(accelerators.layer_of(call)):
                resident = [own[i] for i in option.resident]
                if all(_shared(x, calls) and own.count(x) == 1 for x in resident):
                    for x in resident:
                        sizes[number[x]] = _words(mapping.resident_bytes(shape_of(x)))
                    kept = frozenset(number[x] for x in resident)
                    options[call].append(
                        cosma.Option(kept, _words(option.space), option.traffic // WORD)
                    )
        capacity = found[keeper].resident_bytes // WORD
        whole = cosma.Option(frozenset(), capacity, 0)
        operators = tuple(
            cosma.Operator(
                tuple(dict.fromkeys(number[x] for x in each.operands)),
                tuple(number[x] for x in each.results),
                tuple(options[each] or [whole])
                if isinstance(each, CallOp) and each in options
                else (_NOTHING,),
            )
            for each in ops
        )
        results = frozenset(number[x] for x in program.returned(block) if x in number)
        problem = cosma.Problem(tuple(sizes), operators, results, capacity)
        solution = cosma.solve(problem, target.settings.effort)
        _place(ops, number, problem, solution.plan, set(calls))
        summary = {
            "gap": (solution.traffic - solution.lower_bound) * WORD,
            "stop_reason": solution.reason,
        }
        op.attributes[program.SCHEDULE] = program.to_attribute(summary)


def _words(size: int) -> int:
    return ceil_div(size, WORD)


def _shared(x: SSAValue, calls: Sequence[CallOp]) -> bool:
    """Staying on chip can pay only for a tensor that two calls touch."""
    touching = {x.owner, *(use.operation for use in x.uses)}
    return len(touching.intersection(calls)) > 1


def _place(
    ops: Sequence[Operation],
    number: dict[SSAValue, int],
    problem: cosma.Problem,
    plan: cosma.Plan,
    calls: set[CallOp],
) -> None:
    block = ops[0].parent
    assert block is not None and block.last_op is not None
    end = block.last_op
    for step, taken in zip(plan.steps, plan.occupied(problem), strict=True):
        op = ops[step.operator]
        op.detach()
        block.insert_op_before(op, end)
        if isinstance(op, CallOp) and op in calls:
            own = [number[x] for x in (*op.inputs, op.result)]
            moved = [*(x in step.fetched for x in own[:-1]), own[-1] in plan.spilled]
            workspace, space = largest_gap(taken, problem.capacity)
            op.workspace, op.space = IntAttr(workspace * WORD), IntAttr(space * WORD)
            kept = step.option.resident
            op.addresses = IntsAttr(
                tuple(step.addresses[x] * WORD if x in kept else -1 for x in own)
            )
            if any(moved):
                op.crossing = IntsAttr(tuple(i for i, crosses in enumerate(moved) if crosses))
