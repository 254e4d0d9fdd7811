"""accel-cosma"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, bytes_of
from accc.scheduling import cosma
from accc.scheduling.arena import largest_gap


@dataclass(frozen=True)
class CosmaPass(ModulePass):
    """Order the ops, pick from their menus, and keep tensors on chip at real addresses.

    A resident tensor gets an `#accel.at` type, with fetches and spills where it crosses. Each nest
    is left with the `space` that its buffers may take. `effort` limits the solver's work.
    """

    name = "accel-cosma"
    capacity: int
    effort: int = 5

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        ops = [x for x in block.ops if not isinstance(x, nn.WeightOp | ReturnOp)]
        used = (tensor for x in ops for tensor in (*accel.tensors_read(x), *x.results))
        number = {tensor: i for i, tensor in enumerate(dict.fromkeys(used))}
        operators = tuple(self._operator(x, number) for x in ops)
        results = frozenset(number[x] for x in program.returned(block) if x in number)
        problem = cosma.Problem(tuple(map(bytes_of, number)), operators, results, self.capacity)
        solution = cosma.solve(problem, self.effort)
        _rewrite(block, ops, list(number), problem, solution.plan)
        summary = {
            "traffic": solution.traffic,
            "lower_bound": solution.lower_bound,
            "stop_reason": solution.reason,
        }
        op.attributes[program.SCHEDULE] = program.to_attribute(summary)

    def _operator(self, op: Operation, number: dict[SSAValue, int]) -> cosma.Operator:
        reads, writes = (
            tuple(number[x] for x in xs) for xs in (accel.tensors_read(op), op.results)
        )
        if isinstance(op, nn.TensorOp):
            return cosma.Operator(reads, writes, (cosma.Option(frozenset(), 0, 0),))
        if not isinstance(op, lt.NestOp) or op.menu is None:
            raise PassFailedException(
                f"in {program.describe(op)}: COSMA schedules nn ops, and nests with a menu from "
                "looptree-shoehorn"
            )
        tensors, options = reads + writes, []
        for offer in op.menu.data:
            if not set(offer.resident) <= set(range(len(tensors))):
                raise PassFailedException(f"in {program.describe(op)}: the menu names no tensor")
            resident = frozenset(tensors[i] for i in offer.resident)
            options += [
                cosma.Option(resident, *x) for x in zip(offer.space, offer.traffic, strict=True)
            ]
        if not any(not o.resident and o.space <= self.capacity for o in options):
            raise PassFailedException(
                f"in {program.describe(op)}: nothing on the menu fits {self.capacity} bytes"
            )
        return cosma.Operator(reads, writes, tuple(options))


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
    end = block.last_op
    assert end is not None
    # Results are retyped last, since that replaces the values by which tensors are known here.
    retyped: list[tuple[SSAValue, int]] = []

    def append(op: Operation) -> None:
        if op.parent is not None:
            op.detach()
        block.insert_op_before(op, end)

    for step, taken in zip(plan.steps, plan.occupied(problem), strict=True):
        op = ops[step.operator]
        for x in accel.tensors_read(op):
            if isinstance(x.owner, nn.WeightOp) and x.owner in pending:  # before its first use
                pending.remove(x.owner)
                append(x.owner)
        for t in sorted(step.fetched):
            type = accel.resident_type(tensors[t], step.addresses[t])
            append(fetch := accel.FetchOp.make([type], source=in_dram[t]))
            on_chip[t] = fetch.result
        append(op)
        for reader in op.views if isinstance(op, lt.NestOp) else [op]:
            for i, x in enumerate(reader.operands):
                if x in number:
                    place = on_chip if number[x] in step.option.resident else in_dram
                    reader.operands[i] = place[number[x]]
        if isinstance(op, lt.NestOp):
            op.menu, op.space = None, IntAttr(largest_gap(taken, problem.capacity)[1])
        for result in op.results:
            if (t := number[result]) in step.option.resident:
                on_chip[t] = result
                retyped.append((result, step.addresses[t]))
                if t in plan.spilled:
                    append(spill := accel.SpillOp.make([result.type], source=result))
                    in_dram[t] = spill.result
    end.operands = [in_dram[number[x]] if x in number else x for x in end.operands]
    for value, address in retyped:
        Rewriter.replace_value_with_new_type(value, accel.resident_type(value, address))
