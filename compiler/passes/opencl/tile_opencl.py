"""looptree-tile-opencl"""

from dataclasses import asdict, dataclass, replace
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.config import config_of, task_key
from accc.dialects.looptree.operator import Operator, read_operator
from accc.dialects.weights import weights_of
from accc.passes.looptree.thread_tiling import on_threads
from accc.passes.opencl import attention, model, nests, space, winograd
from accc.passes.opencl.nests import Config
from accc.passes.opencl.operands import Operands
from accc.passes.opencl.problem import Problem, pose
from accc.targets.opencl.device import MODELLED, TYPICAL, VECTOR_WIDTHS, Device
from accc.tuning.task import Task

# Below this many operations, the launch is all that a kernel costs.
_WORTH_TILING = 4096
_PLAIN_HANDICAP = 1.2


@dataclass(frozen=True)
class TileOpenclPass(ModulePass):
    """Bind each untiled nest to work-groups and work-items, as its `accc.config` says.

    A nest without one gets the configuration with the best estimate on a device of this `kind`,
    compute `units`, vector `lanes` and limits. A product's inputs are padded, unfolded by im2col,
    transformed for Winograd's method, or packed into panels first.
    """

    name = "looptree-tile-opencl"
    kind: str = Device.kind
    units: int = Device.units
    lanes: int = Device.lanes
    max_threads: int = Device.max_threads
    local_bytes: int = Device.local_bytes

    @property
    def device(self) -> Device:
        return Device(self.kind, self.units, self.lanes, self.max_threads, self.local_bytes)

    def task_of(self, nest: Operation) -> Task | None:
        operator = read_operator(nest)
        if operator is None or (problem := _worthwhile(operator)) is None:
            return None
        family = "opencl product 1" if problem.product else "opencl tiles 1"
        features = dict(zip(("batch", "rows", "columns", "depth"), problem.sizes, strict=True))
        features["window"] = prod(problem.window)
        configs, estimates = space.pruned_space(problem, self.device)
        if configs and not problem.product:  # where memory is the limit, tiles may gain nothing
            configs.append(asdict(Config("plain")))
            estimates.append(_PLAIN_HANDICAP * estimates[0])
        return Task(family, task_key(operator), features, configs, estimates)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        positive = min(self.units, self.max_threads, self.local_bytes) > 0
        if self.kind not in TYPICAL or self.lanes not in VECTOR_WIDTHS or not positive:
            raise PassFailedException(
                f"kind must be gpu or cpu, lanes one of {VECTOR_WIDTHS}, the rest positive"
            )
        block = program.main_block(op)
        operands = Operands(weights_of(ctx, op), lambda copy: self._tile(copy, None, operands))
        for nest in list(block.ops):
            if (operator := read_operator(nest)) is None:
                continue
            try:
                config = None if (given := config_of(nest)) is None else Config.checked(given)
                tiled = self._tile(operator, config, operands)
            except ValueError as error:
                raise PassFailedException(f"in {program.describe(nest)}: {error}") from error
            Rewriter.replace_op(nest, [*operands.added, tiled])
            operands.added.clear()
        program.erase_unused(block)

    def _tile(
        self, operator: Operator, config: Config | None, operands: Operands, why: str = ""
    ) -> lt.NestOp:
        if operator.softmax:
            return self._attention(operator, config)
        device, problem = self.device, pose(operator) if config else _worthwhile(operator)
        if problem and not config and (configs := space.pruned_space(problem, device)[0]):
            config = Config(**configs[0])
        if config and config.group_m * config.group_n > self.max_threads:
            raise ValueError(f"the device's work-groups end at {self.max_threads} work-items")
        if problem is None or config is None or config.method == "plain":
            nest, reason = on_threads(operator, self.units, self.max_threads), "a plain kernel"
            seconds = model.plain_seconds(operator, device)
        elif config.method == "winograd":
            return self._by_winograd(problem, config, operands)
        else:
            nest, cost = (
                nests.build(problem, config, operands),
                space.estimate(problem, device, config),
            )
            reason = why or space.explain_method(problem, device, config.method)
            reason += (
                f"{cost.intensity[0]:.1f} operations a load, {cost.occupancy[0]:.0%} occupancy"
            )
            seconds = cost.seconds[0]
        notes = {"reason": reason, "nanoseconds": round(seconds * 1e9)}
        nest.attributes[MODELLED] = program.to_attribute(notes)
        return nest

    def _attention(self, operator: Operator, config: Config | None) -> lt.NestOp:
        if config:
            raise ValueError("attention has no parameters; remove its accc.config")
        nest = attention.build(operator, self.device)
        seconds = model.attention_seconds(operator, self.device)
        notes = {"reason": "an online softmax", "nanoseconds": round(seconds * 1e9)}
        nest.attributes[MODELLED] = program.to_attribute(notes)
        return nest

    def _by_winograd(self, problem: Problem, config: Config, operands: Operands) -> lt.NestOp:
        steps = winograd.Winograd.of(problem)
        if steps is None or (weights := operands.values_of(problem.operator.inputs[1])) is None:
            raise ValueError("winograd needs float32 3x3 weights, 16 channels, no stride or groups")
        transform = steps.input_transform(operands.weight(winograd.INPUT_MATRIX), operands.padded)
        patches = operands.computed(self._tile(transform.without_unit_dims(), None, operands))
        product = steps.multiplication(patches, operands.weight(steps.transformed_weights(weights)))
        why = space.explain_method(problem, self.device, config.method)
        nest = self._tile(
            product.without_unit_dims(), replace(config, method="direct"), operands, why
        )
        planes, matrix = operands.computed(nest), operands.weight(winograd.OUTPUT_MATRIX)
        return self._tile(steps.output_transform(matrix, planes), None, operands)


def _worthwhile(operator: Operator) -> Problem | None:
    large = prod(operator.extents.values()) >= _WORTH_TILING
    return pose(operator) if large and not operator.softmax else None
