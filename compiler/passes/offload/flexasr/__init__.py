"""The mappings onto FlexASR."""

from collections.abc import Mapping
from typing import Any

from accc.passes.offload.flexasr.linear import Linear
from accc.passes.offload.flexasr.lstm import Lstm
from accc.passes.offload.flexasr.rows import Attention, LayerNorm, PoolRows
from accc.passes.offload.mapping import Accelerator
from accc.runtime.ila.flexasr import flexasr


def accelerator(settings: Mapping[str, Any]) -> Accelerator:
    sizes = settings["global_buffer"], settings["pe_weight_buffer"]
    mappings = [kind(*sizes) for kind in (Linear, Lstm, LayerNorm, PoolRows, Attention)]
    return Accelerator(flexasr(), mappings, resident_bytes=sizes[0])
