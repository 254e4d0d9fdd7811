"""What the report says of a design and of each layer. Every time in it is an estimate."""

import math
from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from accc.dialects import program
from accc.scheduling.fpga.board import RESOURCE_NAMES, RESOURCES, Board
from accc.scheduling.fpga.engine import Design, work_of
from accc.scheduling.fpga.explore import fullness
from accc.scheduling.fpga.model import Model
from accc.scheduling.fpga.tree import Tree
from accc.targets.fpga.engine_nest import EngineLayer
from accc.targets.fpga.hardware import EXPLORATION, Estimate, seconds_of
from accc.targets.fpga.products import as_layer


def of_nest(
    tree: Tree, layer: EngineLayer | None, board: Board, model: Model, clock_mhz: float
) -> dict[str, Any]:
    timing = model.fine_timing(tree, board, clock_mhz)
    limits = {"pipeline": timing.limits["busy"]}
    said = {"reason": "a single work-item kernel beside the engine", "schedule": "its own kernel"}
    if layer is not None:
        array = Design(layer.rows, layer.columns, layer.lanes, 0, 0, 0)
        work = work_of(as_layer(layer.product, layer.lanes), array, layer.tiling)
        limits = {
            "compute": work.steps,
            "operand feed": max(work.a_words, work.b_words),
            "result drain": work.result_words,
        }
        tiling, kept = layer.tiling, {None: "", 0: "; a stays on chip", 1: "; b stays on chip"}
        loops = [f"m:{tiling.m}", f"n:{tiling.n}"][:: -1 if tiling.n_outer else 1]
        said = {
            "reason": "a product on the systolic engine",
            "schedule": f"{' '.join(loops)} k:{tiling.k * layer.lanes}{kept[layer.kept]}",
        }
    limits |= {"DDR": timing.limits["ddr"], "launch": model.constants["launch_us"] * clock_mhz}
    limit = max(limits, key=limits.__getitem__)
    return said | {
        "schedule": f"limit: {limit}; {said['schedule']}",
        "seconds": float(seconds_of(tree, board, model, clock_mhz)),
        "estimated_cycles": round(float(timing.cycles)),
        "traffic_bytes": round(tree.global_bytes),
        "limit": limit,
    }


def of_design(
    module: ModuleOp, engine: Design | None, estimate: Estimate, board: Board
) -> dict[str, Any]:
    explored = program.from_attribute(module.attributes.get(EXPLORATION)) or {}
    used = {name: int(count) for name, count in estimate.used.items()}
    totals: dict[str, Any] = {
        "board": board.name,
        "design": explored.get("design", "written by hand"),
        "basis": "times, clock and resources are estimates of a model; nothing was synthesised",
        "seconds": float(estimate.seconds),
        "clock_mhz": round(float(estimate.clock_mhz), 1),
        "resources": {
            RESOURCE_NAMES[name]: {"used": used[name], "limit": board.capacity(name)}
            for name in RESOURCES
        },
    }
    if engine is not None:
        totals["array"] = f"{engine.rows}x{engine.columns}x{engine.lanes}"
        macs = engine.rows * engine.columns * engine.lanes
        totals["roofline"] = {
            "macs_per_second": macs * float(estimate.clock_mhz) * 1e6,
            "bytes_per_second": board.ddr_bytes_per_second,
            "basis": "modelled",
        }
    if not explored:
        return totals
    designs = [_listed(point) for point in explored["front"]]
    if not math.isclose(designs[0]["seconds"], totals["seconds"], rel_tol=0.01):
        totals["design"] += ", edited by hand"
    points = [
        {
            "x": round(100 * float(fullness(each, board)), 2),
            "y": each["seconds"] * 1e3,
            "label": each["design"],
            "chosen": each["design"] == explored["design"],
        }
        for each in designs
    ]
    plot = {
        "title": "Estimated latency against resources",
        "x_label": "share of the scarcest free resource (%)",
        "y_label": "estimated latency (ms)",
        "points": points,
    }
    counts = {"designs_considered": explored["considered"], "designs_fitting": explored["fitting"]}
    return totals | counts | {"designs": designs, "pareto": [plot]}


def _listed(point: Mapping[str, Any]) -> dict[str, Any]:
    rates = {"seconds": point["nanoseconds"] / 1e9, "clock_mhz": point["clock_khz"] / 1e3}
    return {"design": point["design"], **rates, **{name: point[name] for name in RESOURCES}}
