"""Where and when a layer's result can be read, for whoever watches a run."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.backends.npu.addresses import Dram
from accc.backends.npu.chains import turns_in_order
from accc.backends.npu.stream import Commands
from accc.dialects import accel
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of, shape_of
from accc.runtime.npu import model as npu
from accc.targets.npu.bands import band, band_loop


def stored(value: SSAValue, dram: Dram) -> dict[str, Any]:
    """Where a result lies when its layer ends."""
    if (address := accel.resident_address(value)) is None:
        return {"memory": npu.DRAM, **dram.place(value)}
    return {
        "memory": npu.SCRATCHPAD,
        "address": address,
        "shape": shape_of(value),
        "format": format_of(value),
    }


def bands_of(
    nest: lt.NestOp, commands: Commands, base: int, numbers: Mapping[Operation, int]
) -> list[dict[str, Any]]:
    """The results of the nests that are fused into `nest`, which exist a few rows at a time.

    After `ends[i]` words of the commands, the next `step` rows lie from row `places[i]` of the band
    on. `base` is the address of the scratchpad that holds the bands.
    """
    producers = accel.chain_of(nest)[:-1]
    bands = [band(producer.outputs[0]) for producer in producers]
    if not bands:
        return []
    turns = turns_in_order([each.turns.owners for each in bands], band_loop(nest).trips)
    words = np.cumsum([0, *(commands.rows != -1).sum(1)])
    described = []
    for producer, own, ranks in zip(producers, bands, turns, strict=False):
        (output,) = (op for op in producer.body.ops if isinstance(op, lt.OutputOp))
        shape, axis, step = output.shape.data, own.made_axis, band_loop(producer).step.data
        encoding = accel.band_of(producer.outputs[0])
        assert encoding is not None and encoding.data is not None
        described.append(
            {
                "layer": numbers[producer],
                "memory": npu.SCRATCHPAD,
                "address": base + encoding.data,
                "format": format_of(producer.outputs[0]),
                "shape": [prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])],
                "height": own.turns.height,
                "step": step,
                "ends": words[np.searchsorted(commands.visits, ranks, "right")].tolist(),
                "places": (
                    np.arange(len(ranks)) * step - own.turns.lowest[own.turns.owners]
                ).tolist(),
            }
        )
    return described
