"""ZigZag's default search on convolutions. It needs zigzag-dse, not accc.

For layer_traffic.py, the machine is one multiplier, one shared buffer and a DRAM, and only DRAM
costs energy. For zigzag_machines.py, it is one that ZigZag ships. Only the search is timed: the
stages that save and draw its result are left out.
"""

import json
import logging
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import yaml
import zigzag
from zigzag.hardware.architecture.memory_port import DataDirection
from zigzag.mapping.temporal_mapping import TemporalMappingType
from zigzag.stages.evaluation.cost_model_evaluation import CostModelStage
from zigzag.stages.main import MainStage
from zigzag.stages.mapping.spatial_mapping_generation import SpatialMappingGeneratorStage
from zigzag.stages.mapping.temporal_mapping_generator_stage import TemporalMappingGeneratorStage
from zigzag.stages.parser.accelerator_parser import AcceleratorParserStage
from zigzag.stages.parser.workload_parser import WorkloadParserStage
from zigzag.stages.workload_iterator import WorkloadStage

RANKS = {
    "time": lambda x: (x.latency_total2, x.energy_total),
    "energy": lambda x: (x.energy_total, x.latency_total2),
}


def memory(bits: int, energy: float) -> dict[str, Any]:
    uses = ["I1, fh", "I1, tl", "I2, fh", "I2, tl", "O, fh", "O, tl", "O, fl", "O, th"]
    port = {"name": "rw_port_1", "type": "read_write", "bandwidth_min": 8, "bandwidth_max": 8}
    return {
        "size": bits,
        "r_cost": energy,
        "w_cost": energy,
        "area": 0,
        "latency": 1,
        "operands": ["I1", "I2", "O"],
        "ports": [port | {"allocation": uses}],
        "served_dimensions": ["D1", "D2"],
    }


def mappings(shape: list[int], machine: Any, spatial: Any, sum_bits: int, folder: Path) -> Any:
    """The best mapping for each objective, and the seconds of the one search that gives both."""
    c, k, size, out, kernel, stride, pad = shape
    after = max((out - 1) * stride + kernel - size - pad, 0)
    layer = {
        "id": 0,
        "operator_type": "Conv",
        "equation": "O[b][k][oy][ox]+=W[k][c][fy][fx]*I[b][c][iy][ix]",
        "dimension_relations": [f"ix={stride}*ox+1*fx", f"iy={stride}*oy+1*fy"],
        "loop_dims": ["B", "K", "C", "OY", "OX", "FY", "FX"],
        "loop_sizes": [1, k, c, out, out, kernel, kernel],
        "operand_precision": {"W": 8, "I": 8, "O": sum_bits, "O_final": 8},
        "operand_source": {"I": 0, "W": 0},
        "pr_loop_dims": ["IX", "IY"],
        "pr_loop_sizes": [size, size],
        "padding": [[pad, after], [pad, after]],
    }
    mapping = {"name": "default", "memory_operand_links": {"O": "O", "W": "I2", "I": "I1"}}
    mapping |= {"spatial_mapping": spatial} if spatial else {}
    files = {"accelerator": machine, "workload": [layer], "mapping": [mapping]}
    for name, content in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    stages = [WorkloadParserStage, AcceleratorParserStage, WorkloadStage]
    stages += [SpatialMappingGeneratorStage, TemporalMappingGeneratorStage, CostModelStage]
    start, best = time.process_time(), {}
    for found, _ in MainStage(
        stages,
        **{name: str(folder / f"{name}.yaml") for name in files},
        loma_lpf_limit=6,
        loma_show_progress_bar=False,
        nb_mappings_generated=3,
        access_same_data_considered_as_no_access=True,
        temporal_mapping_type=TemporalMappingType("uneven"),
    ).run():
        best = {x: min(best.get(x, found), found, key=rank) for x, rank in RANKS.items()}
    return best, time.process_time() - start


def least_traffic(shape: list[int], folder: Path) -> tuple[int, float]:
    array = {"unit_energy": 0, "unit_area": 1, "dimensions": ["D1", "D2"], "sizes": [1, 1]}
    memories = {"buffer": memory(8 * shape[-1], 1e-12), "dram": memory(10**10, 1)}
    machine = {"name": "one_buffer", "memories": memories, "operational_array": array}
    best, seconds = mappings(shape[:-1], machine, {"D1": ["K, 1"], "D2": ["C, 1"]}, 8, folder)
    return round(best["energy"].energy_total), seconds


def dram_cycles(found: Any) -> int:
    """The words that ZigZag counts in DRAM, whose one port moves a word in a cycle."""
    return sum(own[-1].get(x) for own in found.memory_word_access.values() for x in DataDirection)


def on_machine(name: str, shape: list[int], folder: Path) -> dict[str, Any]:
    """For each objective, its figures and its loops by operand and level, from the inside out."""
    path = Path(zigzag.__file__).parent / "inputs" / "hardware" / f"{name}.yaml"
    spatial = {"D1": ["K, 32"], "D2": ["C, 32"]} if name == "tpu_like" else None
    best, seconds = mappings(shape, yaml.safe_load(path.read_text()), spatial, 16, folder)
    return {
        objective: {
            "seconds": seconds,
            "cycles": found.latency_total2,
            "dram_cycles": dram_cycles(found),
            "energy": found.energy_total,
            "spatial": {
                str(axis): {str(dim): n for dim, n in own.items()}
                for axis, own in found.layer.spatial_mapping.items()
            },
            "temporal": {
                str(operand): [[(str(dim), n) for dim, n in level] for level in own]
                for operand, own in found.temporal_mapping.mapping_dic_stationary.items()
            },
        }
        for objective, found in best.items()
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    search = partial(on_machine, sys.argv[2]) if sys.argv[2:] else least_traffic
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps([search(shape, Path(scratch)) for shape in json.loads(sys.argv[1])]))
