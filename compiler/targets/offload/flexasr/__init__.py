"""The mappings onto FlexASR."""

from collections.abc import Mapping
from typing import Any

from accc.runtime.offload.flexasr import flexasr
from accc.targets.offload.flexasr.linear import Linear
from accc.targets.offload.flexasr.lstm import Lstm
from accc.targets.offload.flexasr.rows import Attention, LayerNorm, PoolRows
from accc.targets.offload.mapping import Accelerator


def accelerator(settings: Mapping[str, Any]) -> Accelerator:
    sizes = settings["global_buffer"], settings["pe_weight_buffer"]
    mappings = [kind(*sizes) for kind in (Linear, Lstm, LayerNorm, PoolRows, Attention)]
    return Accelerator(flexasr(), mappings, resident_bytes=sizes[0])
