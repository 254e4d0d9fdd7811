"""ZigZag's default search on convolutions, for layer_traffic.py. It needs zigzag-dse, not accc.

The machine is one multiplier, one shared buffer and a DRAM, and only DRAM costs energy. Only the
search is timed: the stages that save and draw its result are left out.
"""

import json
import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml
from zigzag.mapping.temporal_mapping import TemporalMappingType
from zigzag.stages.evaluation.cost_model_evaluation import CostModelStage
from zigzag.stages.main import MainStage
from zigzag.stages.mapping.spatial_mapping_generation import SpatialMappingGeneratorStage
from zigzag.stages.mapping.temporal_mapping_generator_stage import TemporalMappingGeneratorStage
from zigzag.stages.parser.accelerator_parser import AcceleratorParserStage
from zigzag.stages.parser.workload_parser import WorkloadParserStage
from zigzag.stages.results.reduce_stages import MinimalEnergyStage
from zigzag.stages.workload_iterator import WorkloadStage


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


def search(shape: list[int], folder: Path) -> tuple[int, float]:
    c, k, size, out, kernel, stride, pad, buffer = shape
    after = max((out - 1) * stride + kernel - size - pad, 0)
    array = {"unit_energy": 0, "unit_area": 1, "dimensions": ["D1", "D2"], "sizes": [1, 1]}
    memories = {"buffer": memory(8 * buffer, 1e-12), "dram": memory(10**10, 1)}
    layer = {
        "id": 0,
        "operator_type": "Conv",
        "equation": "O[b][k][oy][ox]+=W[k][c][fy][fx]*I[b][c][iy][ix]",
        "dimension_relations": [f"ix={stride}*ox+1*fx", f"iy={stride}*oy+1*fy"],
        "loop_dims": ["B", "K", "C", "OY", "OX", "FY", "FX"],
        "loop_sizes": [1, k, c, out, out, kernel, kernel],
        "operand_precision": {"W": 8, "I": 8, "O": 8, "O_final": 8},
        "operand_source": {"I": 0, "W": 0},
        "pr_loop_dims": ["IX", "IY"],
        "pr_loop_sizes": [size, size],
        "padding": [[pad, after], [pad, after]],
    }
    links = {"O": "O", "W": "I2", "I": "I1"}
    spatial = {"D1": ["K, 1"], "D2": ["C, 1"]}
    files = {
        "accelerator": {"name": "one_buffer", "memories": memories, "operational_array": array},
        "workload": [layer],
        "mapping": [{"name": "default", "spatial_mapping": spatial, "memory_operand_links": links}],
    }
    for name, content in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    stages = [WorkloadParserStage, AcceleratorParserStage, WorkloadStage, MinimalEnergyStage]
    stages += [SpatialMappingGeneratorStage, TemporalMappingGeneratorStage, CostModelStage]
    start = time.process_time()
    ((best, _),) = MainStage(
        stages,
        **{name: str(folder / f"{name}.yaml") for name in files},
        loma_lpf_limit=6,
        loma_show_progress_bar=False,
        access_same_data_considered_as_no_access=True,
        temporal_mapping_type=TemporalMappingType("uneven"),
    ).run()
    return round(best.energy_total), time.process_time() - start


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps([search(shape, Path(scratch)) for shape in json.loads(sys.argv[1])]))
