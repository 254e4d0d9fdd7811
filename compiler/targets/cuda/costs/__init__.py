"""The fitted constants of the kernels' estimates. There is a file here for each measured GPU."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import get_type_hints

from accc.targets.cuda.gpu import Gpu

_FOLDER, _NEAREST = Path(__file__).parent, "sm_90"


@dataclass(frozen=True)
class HopperCosts:
    launch: float
    crowded_launch: float
    step: float
    blocking_step: float
    lone: float
    tensor: float
    shared: float
    bandwidth: float
    row: float
    row_byte: float
    split_row: float
    split_sector: float
    latency: float
    epilogue: float
    epilogue_start: float
    early_operand: float
    late_operand: float
    combine: float
    cluster: float
    cluster_part: float
    overlap: float
    dram: float


@dataclass(frozen=True)
class TiledCosts:
    dram: float
    launch: float
    load: float
    conflict: float
    packet: float
    chain: float
    copy: float
    bandwidth: float
    idle: float
    step: float
    epilogue: float
    combine: float
    cluster: float
    pile: float


@dataclass(frozen=True)
class FewRowsCosts:
    launch: float
    step: float
    fill: float
    fill_round: float
    gather: float
    ordered_gather: float
    packet: float
    round: float
    epilogue: float
    dram: float


@dataclass(frozen=True)
class BlockedCosts:
    launch: float
    issue: float
    load: float
    fetch: float
    miss: float
    queue: float
    strided: float
    stream: float
    cache: float
    store: float
    scattered_store: float
    operand: float
    copier: float
    copy: float
    interleaved_copy: float
    box_row: float
    tma_row: float
    swizzled_row: float
    swizzled_bandwidth: float
    swizzled_queue: float
    multicast_miss: float
    multicast_traffic: float
    piece: float
    split_piece: float
    barrier: float
    bandwidth: float
    dram: float


@dataclass(frozen=True)
class AttentionCosts:
    launch: float
    tensor: float
    score: float
    body: float
    rescale: float
    step: float
    overlap: float
    queueing: float
    shared: float
    bandwidth: float
    latency: float
    ending: float
    store: float
    imbalance: float
    merge: float
    merge_part: float


@dataclass(frozen=True)
class Costs:
    """Each field is explained in the files."""

    hopper: HopperCosts
    hopper_3xtf32: HopperCosts
    hopper_bytes: HopperCosts
    tiled: TiledCosts
    few_rows: FewRowsCosts
    blocked: BlockedCosts
    attention: AttentionCosts
    attention_mma: AttentionCosts


@cache
def costs_of(gpu: Gpu) -> Costs:
    """Those of its compute capability if they were fitted, and else Hopper's."""
    own = _FOLDER / f"sm_{gpu.capability}.toml"
    file = tomllib.loads((own if own.exists() else _FOLDER / f"{_NEAREST}.toml").read_text("utf-8"))
    kinds = get_type_hints(Costs)
    return Costs(**{key: kinds[key](**x) for key, x in file.items()})
