"""Replays a plan against a scratchpad and a DRAM. It shares no code with the solvers."""

from accc.scheduling.cosma.problem import Plan, Problem
from accc.scheduling.errors import check


def validate(problem: Problem, plan: Plan) -> int:
    """The cost of a plan in which every operator finds its data where it looks."""
    sizes = problem.sizes
    in_dram = set(range(len(sizes))) - {t for op in problem.operators for t in op.writes}
    on_chip: dict[int, int] = {}
    cost = 0

    def overwrite(address: int, size: int) -> None:
        check(address % problem.alignment == 0, f"the address {address} is not aligned")
        size += -size % problem.alignment
        check(0 <= address <= problem.capacity - size, f"{size} bytes at {address} do not fit")
        for tensor, at in list(on_chip.items()):
            if max(at, address) < min(at + sizes[tensor], address + size):
                del on_chip[tensor]

    order = sorted(i for step in plan.steps for i in (step.operator, *step.option.fuses))
    check(order == list(range(len(problem.operators))), "each operator must run once")
    for step in plan.steps:
        op, who = problem.operators[step.operator], f"operator {step.operator}"
        resident = step.option.resident
        check(step.option in op.options, f"{who} uses an option that it does not have")
        fused = [problem.operators[i] for i in step.option.fuses]
        reads = {t for x in (op, *fused) for t in x.reads} - {t for x in fused for t in x.writes}
        for tensor in step.fetched | (reads - resident):
            check(tensor in in_dram, f"{who} needs tensor {tensor}, which is not in DRAM")
        new, old = step.option.overwrites or (None, None)
        for tensor in step.fetched | (set(op.writes) & resident):
            if tensor != new:
                overwrite(step.addresses[tensor], sizes[tensor])
                on_chip[tensor] = step.addresses[tensor]
        overwrite(step.workspace, step.option.space)
        for tensor in resident - {new}:
            intact = on_chip.get(tensor) == step.addresses[tensor]
            check(intact, f"{who} does not find tensor {tensor} at {step.addresses[tensor]}")
        if new is not None and old is not None:
            on_chip[new] = on_chip.pop(old)
            check(on_chip[new] == step.addresses[new], f"{who} does not write {new} over {old}")
        spilled = set(op.writes) & resident & plan.spilled
        in_dram |= spilled | (set(op.writes) - resident)
        for parts in (step.option.parts, *map(problem.transfer, (*step.fetched, *spilled))):
            cost += sum(part * weight for part, weight in zip(parts, problem.weights, strict=True))
    check(problem.results <= in_dram, f"tensors {sorted(problem.results - in_dram)} never leave")
    return cost
