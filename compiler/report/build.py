"""Assembles report.json from the final IR and from what the back end counted."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import shape_of
from accc.report.nests import outline
from accc.scheduling.objective import ENERGY, TRAFFIC
from accc.targets import Target
from accc.targets.npu.chip import loops_digest
from accc.targets.npu.floor import floor_bytes


def build_report(
    module: ModuleOp,
    target: Target[Any],
    device: str,
    totals: Mapping[str, Any],
    counted: Mapping[Operation, Mapping[str, Any]],
) -> dict[str, Any]:
    block = program.main_block(module)
    ops = [op for op in block.ops if op in counted]
    layers = [_layer(op, device) | dict(counted[op]) for op in ops]
    report = {
        "target": target.describe(),
        "macs": sum(layer["macs"] for layer in layers),
        "offloaded_macs": sum(layer["macs"] for layer in layers if layer["device"] != "host"),
        **totals,
    }
    if seeded := program.note(program.main_function(module), program.SEEDED):
        report["seeded_weights"] = seeded
    if measured := program.note(module, program.FORMAT_ERROR):
        report["format_error"] = measured
    if "dram_bytes" in totals and "floor_bytes" not in totals:
        shares = floor_bytes(block)
        for op, layer in zip(ops, layers, strict=True):
            layer["floor_bytes"] = shares[op]
        report |= _bounds(module, totals["dram_bytes"], shares.total())
        if "joules" in totals:
            report |= _floors(totals["roofline"], report["offloaded_macs"], shares.total())
    for op, layer in zip(ops, layers, strict=True):
        if isinstance(op, lt.NestOp):
            layer["nest"] = outline(op)
    return report | {"layers": layers}


def _floors(roof: Mapping[str, float], macs: int, moved: int) -> dict[str, float]:
    """The time and the energy of the arithmetic and of the floor's bytes alone."""
    return {
        "floor_seconds": max(macs / roof["macs_per_second"], moved / roof["bytes_per_second"]),
        "floor_joules": macs * roof["joules_per_mac"] + moved * roof["joules_per_byte"],
    }


def _bounds(module: ModuleOp, traffic: int, floor: int) -> dict[str, Any]:
    schedule = program.from_attribute(module.attributes.get(program.SCHEDULE)) or {}
    objective, reason = schedule.get("objective", TRAFFIC), schedule.get("stop_reason")
    loops, bound = loops_digest(program.main_block(module)), schedule.get("lower_bound", 0)
    report: dict[str, Any] = {"objective": objective, "floor_bytes": floor}
    gap = 1.0
    if (traffic, loops) != (schedule.get("traffic"), schedule.get("loops", loops)):
        reason = "the schedule was written or edited by hand"
    elif {"cycles", "energy"} <= schedule.keys():
        cycles, energy = schedule["cycles"], schedule["energy"]
        report |= {"modelled_cycles": cycles, "modelled_joules": energy * 1e-12}
        value = energy if objective == ENERGY else cycles * (energy if "price" in schedule else 1)
        gap = round(max(1 - bound / value, 0), 14) if value else 0.0
    if objective == TRAFFIC:
        least = max(floor, bound) if bound <= traffic else floor  # an edit can leave the space
        gap = (traffic - least) / traffic if traffic else 0.0
    report |= {
        "lower_bound_bytes": least if objective == TRAFFIC else floor,
        "status": "feasible" if gap else "optimal",
        "gap": gap,
        "stop_reason": reason,
    }
    return report | {x: schedule[x] for x in ("layer_by_layer_bytes", "budgets") if x in schedule}


def _layer(op: Operation, device: str) -> dict[str, Any]:
    def note(key: str) -> Any:
        return program.from_attribute(op.attributes.get(key))

    nodes, kind = program.node_names(op), note(program.KIND) or op.name.partition(".")[2]
    layer = {
        "name": nodes[0] if nodes else kind,
        "nodes": nodes,
        "op": kind,
        "shape": list(shape_of(op.results[0])) if op.results else [],
    }
    if formats := note(program.FORMATS):
        layer["formats"] = formats
    if isinstance(op, nn.TensorOp):
        reason = note(program.HOST) or "it was left in the nn dialect"
        return layer | {"device": "host", "reason": reason, "macs": op.macs, "schedule": ""}
    units = [x.unit.data for x in op.walk() if isinstance(x, lt.ContractOp) and x.unit]
    reason = f"the accelerator has {kind}"
    if device == "gpu":
        reason = f"a matrix product on tensor cores ({units[0]})" if units else "a generic kernel"
    schedule = _schedule(op) if isinstance(op, lt.NestOp) else ""
    macs = note(program.MACS) or 0
    if any(map(accel.is_band, op.results)):
        layer["fused"] = True
    return layer | {"device": device, "reason": reason, "macs": macs, "schedule": schedule}


def _schedule(nest: lt.NestOp) -> str:
    """The loops around the main leaf, outermost first, and the tensors that stay on chip."""
    leaves = [op for op in nest.walk() if isinstance(op, lt.LeafOp)]
    main = max(leaves, key=lambda op: (_reduces(op), len(op.loops)), default=None)
    loops = [
        f"{loop.dim.data}:{loop.step.data}" + (f"@{loop.kind.data}" if loop.kind else "")
        for loop in (main.loops if main else ())
    ]
    resident = [
        role
        for role, tensors in (("input", nest.sources), ("output", nest.outputs))
        if any(accel.resident_address(x) is not None for x in tensors)
    ]
    notes = [" ".join(loops) or "one tile"]
    notes += [f"{' and '.join(resident)} on chip"] if resident else []
    written = {accel.resident_address(x) for x in nest.outputs} - {None}
    notes += (
        ["in place"]
        if written.intersection(map(accel.resident_address, accel.tensors_read(nest)))
        else []
    )
    notes += ["fused with the next"] if any(map(accel.is_band, nest.outputs)) else []
    return "; ".join(notes)


def _reduces(op: lt.LeafOp) -> bool:
    reduced = op.nest.reduced.keys()
    return any(lt.tile_op(tile).used_dims & reduced for tile in op.inputs)
