"""accel-match"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.accel.calls import CallOp
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.narrow import fold_narrow
from accc.dialects.weights import Weights, weights_of
from accc.passes.nn.calibration import recorded
from accc.passes.nn.decompose import DecomposePass
from accc.passes.offload.matching import fitting, rewrites, unrolled
from accc.passes.offload.matching.egraph import EGraph
from accc.passes.offload.matching.matcher import Matcher, Origin
from accc.passes.offload.matching.vetting import wrong_calls
from accc.runtime.errors import suggestion
from accc.runtime.formats import FLOATS
from accc.targets.offload import accelerators
from accc.targets.offload.mapping import Layer

_LOG = logging.getLogger(__name__)

_MOST_ROUNDS = 32
_EFFORT = 20
# Costs are in elements moved. Work on the host outweighs any of that, and so does a detour, such
# as im2col, where another accelerator has the operation itself.
_HOST_WORK = 1 << 16
_DETOUR = 1 << 6
_OPERATIONS = {
    "conv": ("conv2d", "linear"),
    "matmul": ("linear",),
    "pool": ("pool_rows",),
    "reduce": ("pool_rows",),
    "layer_norm": ("layer_norm",),
    "lstm": ("lstm",),
    "softmax": (),
}


@dataclass(frozen=True)
class MatchPass(ModulePass):
    """Hand the target's accelerators as much of the work as their mappings can take.

    Rules saturate an e-graph, and CP-SAT extracts the program that leaves the host least to do.
    Calls that a unit gets wrong on the data file `calibration`, or else on seeded inputs, stay on
    the host. `target` names the target, where the IR does not.
    """

    name = "accel-match"
    target: str = ""
    code: tuple[str, ...] = ()
    calibration: str = ""

    @accelerators.blaming_users()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target, block = accelerators.target_of(op, self.target, self.code), program.main_block(op)
        found, flexible = accelerators.load(target), target.settings.matching == "flexible"
        on_host = dict.fromkeys(target.settings.host, "the setting `host` keeps it here")
        known = program.node_names(*block.ops)
        for name in sorted(on_host.keys() - known):
            raise PassFailedException(
                f"host: the model has no node {name!r}; {suggestion(name, known)}"
            )
        fold_narrow(block, weights_of(ctx, op))
        if any(each.mapping("linear") for each in found.values()) and not all(
            _takes_lstm(found, each, flexible) for each in block.ops if isinstance(each, nn.LstmOp)
        ):
            DecomposePass(keep=("softmax", "layer_norm")).apply(ctx, op)
        weights, wrong = weights_of(ctx, op), recorded(op, "wrong_calls")
        _match(matched := program.copy(op), weights, found, flexible, on_host | (wrong or {}))
        if wrong is None:
            wrong = wrong_calls(matched, weights, found, self.calibration or None)
            program.extend_note(op, program.CALIBRATION, wrong_calls=wrong)
            if wrong:
                _match(matched := program.copy(op), weights, found, flexible, on_host | wrong)
        function = program.main_function(matched)
        function.detach()
        Rewriter.replace_op(program.main_function(op), function)


def _match(
    module: ModuleOp,
    weights: Weights,
    found: accelerators.Accelerators,
    flexible: bool,
    on_host: Mapping[str, str],
) -> None:
    block = program.main_block(module)
    m = Matcher(EGraph(block, weights), found, flexible, on_host)
    _saturate(m)
    order = list(found)
    solution = m.graph.extract(lambda each: _cost(each, order), _EFFORT)
    if solution.lower_bound < solution.cost:
        _LOG.warning(f"matching may have left more on the host than it must: {solution.reason}")
    for each in block.ops:
        if isinstance(each, nn.TensorOp) and each.kind in _OPERATIONS:
            each.attributes[program.HOST] = StringAttr(_reason(m, each))


def _takes_lstm(found: accelerators.Accelerators, op: nn.LstmOp, flexible: bool) -> bool:
    x, (_, batch, hidden) = shape_of(op.input), shape_of(op.result)
    shapes = x, (4, hidden, x[2]), (4, hidden, hidden), (4, hidden), *[(batch, hidden)] * 2
    mappings = filter(None, (each.mapping("lstm") for each in found.values()))
    return any(not fitting.refusal(each, Layer("lstm", shapes), flexible) for each in mappings)


def _saturate(m: Matcher) -> None:
    graph = m.graph
    once = *rewrites.EXACT, *rewrites.FLEXIBLE * m.flexible, fitting.to_accelerators
    if m.flexible and m.wants("lstm"):
        unrolled.roll(m)
        graph.rebuild()
    for _ in range(_MOST_ROUNDS):
        for op in graph.live():
            if isinstance(op, nn.TensorOp) and format_of(op.result) in FLOATS and m.free(op):
                for rule in (*once * graph.first(op), *rewrites.REPEATED):
                    for equal in rule(m, op):
                        graph.equate(op.result, equal)
        if not graph.rebuild():
            return
    _LOG.info(f"matching stopped after {_MOST_ROUNDS} rounds of rewrites, before it saturated")


def _cost(op: Operation, order: list[str]) -> int | None:
    if not isinstance(op, nn.TensorOp) or isinstance(op, nn.ReshapeOp):
        return 0
    moved = sum(prod(shape_of(x)) for x in (*op.operands, op.result))
    if isinstance(op, CallOp):
        if op.accelerator is None:
            return None
        direct = _OPERATIONS.get(Origin.of(op).kind, ())[:1] in ((), (op.operation.data,))
        place = order.index(op.accelerator.data) if op.accelerator.data in order else 0
        return moved * (1 + place) + (0 if direct else _DETOUR * op.macs)
    if op.kind in _OPERATIONS:
        return moved + _HOST_WORK * (op.macs or prod(shape_of(op.operands[0])))
    size = prod(shape_of(op.result))
    if not isinstance(op, nn.ElementwiseOp):
        return size
    gates = sum(step.function in ("exp", "tanh") for step in op.full_body.steps)
    return size + moved + _HOST_WORK * gates * size  # an LSTM's gates are work too


def _reason(m: Matcher, op: nn.TensorOp) -> str:
    names = " or ".join(m.accelerators)
    if not m.free(op):
        return next(m.on_host[node] for node in program.node_names(op) if node in m.on_host)
    for node in program.node_names(op):
        if node in m.refusals:
            return "; ".join(f"{name}: {why}" for name, why in m.refusals[node].items())
    if not any(map(m.wants, _OPERATIONS[op.kind])):
        return f"no mapping of {names} has {op.kind}"
    if format_of(op.result) not in FLOATS:
        return f"it works on {format_of(op.result)}, and mappings start from floats"
    if isinstance(op, nn.ConvOp) and op.groups.data > 1 and m.flexible:
        return f"its {op.groups.data} groups are too many or too narrow for {names}"
    return f"no {'rewrite' if m.flexible else 'exact match'} fits this {op.kind} to {names}"
