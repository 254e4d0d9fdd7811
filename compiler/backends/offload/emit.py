"""Writes an offloaded program: the accelerators' ILAs, a routine for each call, and the plan."""

import json
import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.backends.emitted import Emitted
from accc.backends.offload.floor import floor_bytes
from accc.dialects import nn, program
from accc.dialects.accel.calls import CallOp
from accc.dialects.attributes import shape_of
from accc.dialects.nn.evaluation import input_specs
from accc.dialects.weights import Weights
from accc.runtime.artifact import PLAN
from accc.runtime.data import random_inputs
from accc.runtime.errors import Error
from accc.runtime.ila import language as ila
from accc.runtime.ila.machine import Machine
from accc.runtime.offload.executor import ACCELERATORS, ROUTINES, Executor
from accc.runtime.offload.routine import Routine, with_host
from accc.targets import Target
from accc.targets.offload import accelerators
from accc.targets.offload.mapping import Accelerator, Driver, Layer, Mapping, Placement
from accc.targets.offload.settings import OffloadSettings
from accc.targets.offload.tiles import Loops

_LOG = logging.getLogger(__name__)

TRACES = "traces"
_TRACE_BYTES_PER_COMMAND = {"axi": 50, "fragment": 110}


@dataclass(frozen=True)
class _Lowered:
    number: int
    driver: Driver
    routine: Routine
    dram_bytes: int
    instructions: int
    excess: int  # the bytes that its loops move beyond the best ones


@accelerators.blaming_users()
def emit(module: ModuleOp, target: Target[OffloadSettings], weights: Weights) -> Emitted:
    block, found, emitted = program.main_block(module), accelerators.load(target), Emitted()
    number: dict[SSAValue, int] = {x: i for i, x in enumerate(block.args)}
    lowered: dict[tuple[str, Layer, Placement, Loops | None], _Lowered] = {}
    steps: list[dict[str, Any]] = []
    calls: list[tuple[CallOp, str, _Lowered]] = []
    for op in block.ops:
        number.update((x, len(number)) for x in op.results)
        if isinstance(op, nn.WeightOp | ReturnOp):
            continue
        if not isinstance(op, nn.TensorOp) or (isinstance(op, CallOp) and op.numbers is None):
            raise Error(f"{op.name} cannot run on an accelerator or on the host, as it stands")
        step: dict[str, Any] = {"name": next(iter(program.node_names(op)), op.name)}
        steps.append(
            step | {"operands": [number[x] for x in op.operands], "result": number[op.result]}
        )
        if not isinstance(op, CallOp):
            steps[-1]["host"] = op.to_host().to_json()
            continue
        name = accelerators.mapping_of(op, found)[0]
        try:
            loops = None if op.tiles is None else Loops.parse(op.tiles.data, bool(op.hoisted))
            key = name, accelerators.layer_of(op), accelerators.placement_of(op, found[name]), loops
            if key not in lowered:
                lowered[key] = _lower(len(lowered), found[name], *key[1:])
        except PassFailedException as error:
            raise Error(f"in {program.describe(op)}: {error}") from error
        steps[-1] |= {"accelerator": key[0], "routine": lowered[key].number}
        calls.append((op, key[0], lowered[key]))
    _check_residents(block, {op: each.routine for op, _, each in calls})

    sizes: dict[str, Counter[str]] = {}
    for _, name, each in calls:
        sizes[name] = sizes.get(name, Counter()) | each.driver.sizes
    models = {name: with_host(found[name].ila, sizes[name]) for name in found if name in sizes}
    routines = [each.routine for each in lowered.values()]
    _report(module, found, weights, calls, emitted)
    layers = {op: i for i, op in enumerate(x for x in block.ops if x in emitted.layers)}
    for step, (op, _, _) in zip((x for x in steps if "routine" in x), calls, strict=True):
        step["layer"] = layers[op]
    plan = {
        "weights": [
            [x.handle.data, number[x.result]] for x in block.ops if isinstance(x, nn.WeightOp)
        ],
        "inputs": [number[x] for x in block.args],
        "outputs": [number[x] for x in program.returned(block)],
        "steps": steps,
    }
    contents = {
        ACCELERATORS: {name: ila.to_json(model) for name, model in models.items()},
        ROUTINES: [routine.to_json() for routine in routines],
        PLAN: plan,
    }
    emitted.files = {name: json.dumps(x, separators=(",", ":")) for name, x in contents.items()}
    limit, size = (
        target.settings.trace_limit,
        sum(_trace_bytes(models[n], x) for _, n, x in calls),
    )
    if calls and size <= limit:
        executor = Executor(plan, models, routines, weights.used_by(module))
        emitted.files |= _sample_traces(module, executor)
    elif calls and limit:
        _LOG.info(f"traces would take about {size >> 20:,} MiB; `accc run --trace` writes them")
    return emitted


def _check_residents(block: Block, routines: dict[CallOp, Routine]) -> None:
    absent = {op.result for op, routine in routines.items() if routine.result is None}
    for op in block.ops:
        tiles = routines[op].operands if isinstance(op, CallOp) else op.operands
        if any(
            x in absent and tile is not None for x, tile in zip(op.operands, tiles, strict=True)
        ):
            raise Error(
                f"in {program.describe(op)}: the host cannot reach a tensor that stays on chip"
            )


def _lower(
    number: int, accelerator: Accelerator, layer: Layer, placement: Placement, loops: Loops | None
) -> _Lowered:
    mapping = accelerator.mapping(layer.operation)
    assert mapping is not None
    if loops and type(mapping).tile is Mapping.tile:
        raise PassFailedException("its mapping has loops of its own; remove `tiles`")
    driver = accelerator.drive(layer, placement, loops)
    routine, excess = driver.routine(), 0
    counted, shapes = routine.transfers(accelerator.ila), (*layer.shapes, layer.result)
    instructions = counted["instructions"] + sum(
        isinstance(x, ila.Command) for x in routine.actions
    )
    resident = {i for i in range(len(shapes)) if placement.address(i) is not None}
    fitting = [
        x
        for x in mapping.pareto_set(layer)
        if x.resident == resident and x.space <= placement.space
    ]
    if fitting:
        crossing = sum(mapping.resident_bytes(shapes[i]) for i in placement.crossing)
        least = min(option.traffic for option in fitting)
        excess = (mapping.traffic(layer, placement, driver.loops) or least) - least
        traffic = least + excess + crossing
    else:
        routine.run(machine := Machine(with_host(accelerator.ila, driver.sizes)))
        counted += machine.counters
        traffic = counted["dram_read_bytes"] + counted["dram_write_bytes"]
    return _Lowered(number, driver, routine, traffic, instructions, excess)


def _trace_bytes(model: ila.Ila, lowered: _Lowered) -> int:
    if model.trace in _TRACE_BYTES_PER_COMMAND:
        return lowered.instructions * _TRACE_BYTES_PER_COMMAND[model.trace]
    return 50 * lowered.instructions + 2 * sum(
        m.size for m in with_host(model, lowered.driver.sizes).memories if m.off_chip
    )


def _sample_traces(module: ModuleOp, executor: Executor) -> dict[str, str]:
    """For the inputs that `accc run` makes by default."""
    try:
        texts = executor.traces(list(random_inputs(input_specs(module)).values()), json_too=False)
    except Error as error:
        if type(error) is not Error:
            raise
        _LOG.info(f"the folder has no traces, as random inputs do not suit the model: {error}")
        return {}
    return {f"{TRACES}/{name}": text for name, text in texts.items()}


def _report(
    module: ModuleOp,
    found: accelerators.Accelerators,
    weights: Weights,
    calls: list[tuple[CallOp, str, _Lowered]],
    emitted: Emitted,
) -> None:
    """The host's conversions and rearrangements belong to the calls that they serve."""
    block = program.main_block(module)
    floors, idle = floor_bytes(block, weights), {"dram_bytes": 0, "floor_bytes": 0}
    for op, name, lowered in calls:
        mapping, operation = accelerators.mapping_of(op, found)[1], op.operation.data
        emitted.layers[op] = {
            "device": name,
            "reason": f"it maps to {operation} on {name}",
            "mapping": operation,
            "schedule": lowered.driver.schedule,
            "dram_bytes": lowered.dram_bytes,
            "floor_bytes": floors[op],
            "instructions": lowered.instructions,
            "shape": list(shape_of(op.result)),
            **mapping.describe(accelerators.layer_of(op)),
        }
    listed = set(program.node_names(*(op for op, _, _ in calls)))
    for op in block.ops:
        if not isinstance(op, nn.TensorOp) or isinstance(op, CallOp | nn.ReshapeOp):
            continue
        names = program.node_names(op)
        nodes = names if op.macs else [name for name in names if name not in listed]
        listed.update(nodes)
        if nodes or op.macs or program.HOST in op.attributes:
            reason = program.from_attribute(op.attributes.get(program.HOST))
            own = {"name": nodes[0] if nodes else op.kind, "nodes": nodes}
            reason = reason or f"no mapping of {' or '.join(found)} has {op.kind} here"
            emitted.layers[op] = own | idle | {"reason": reason}
    schedule = program.from_attribute(module.attributes.get(program.SCHEDULE)) or {}
    traffic, floor = sum(x.dram_bytes for _, _, x in calls), floors.total()
    searched = all(
        accelerators.mapping_of(op, found)[1].pareto_set(accelerators.layer_of(op))
        for op, _, _ in calls
    )
    gap = schedule.get("gap", 0) + sum(x.excess for _, _, x in calls)
    bound = max(traffic - gap, floor) if searched else floor
    reason = schedule.get("stop_reason", "each layer has its tiling of least traffic")
    emitted.totals = {
        "offloads": {name: sum(own == name for _, own, _ in calls) for name in found},
        "dram_bytes": traffic,
        "instructions": sum(x.instructions for _, _, x in calls),
        "floor_bytes": floor,
        "lower_bound_bytes": bound,
        "gap": (traffic - bound) / traffic if traffic else 0.0,
        "status": "optimal" if traffic == bound else "feasible",
        "stop_reason": reason if searched else "a mapping has a schedule of its own",
    }
