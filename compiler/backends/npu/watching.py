"""Where and when a layer's result can be read, for whoever watches a run."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.backends.npu.addresses import Dram
from accc.backends.npu.chains import turns_of
from accc.backends.npu.stream import Commands
from accc.dialects import accel
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of, shape_of
from accc.runtime.npu import hardware as npu
from accc.targets.npu.bands import band, band_loop, output_of, tile_steps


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
    on; or in lockstep the next tile lies there, which has `steps` along some `axes`. `base` is the
    address of the scratchpad that holds the bands.
    """
    if len(members := accel.chain_of(nest)) == 1:
        return []
    words, described = np.cumsum([0, *(commands.rows != -1).sum(1)]), []
    for producer, ranks in zip(members[:-1], turns_of(members), strict=False):
        tensor = producer.outputs[0]
        output, encoding = output_of(tensor), accel.band_of(tensor)
        assert encoding is not None and encoding.address is not None
        entry: dict[str, Any] = {
            "layer": numbers[producer],
            "memory": npu.SCRATCHPAD,
            "address": base + encoding.address,
            "format": format_of(tensor),
            "ends": words[np.searchsorted(commands.visits, ranks, "right")].tolist(),
        }
        shape = output.shape.data
        if encoding.depth:
            steps = tile_steps(output)
            described.append(entry | {"shape": shape, "axes": [*steps], "steps": [*steps.values()]})
            continue
        own, step = band(tensor), band_loop(producer).step.data
        places = np.arange(len(ranks)) * step - own.turns.lowest[own.turns.owners]
        axis = own.made_axis
        entry["shape"] = [prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])]
        entry |= {"height": own.turns.height, "step": step, "places": places.tolist()}
        described.append(entry)
    return described
