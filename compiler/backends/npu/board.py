"""What a board needs to run a program for the chip: the image of its DRAM, and a driver."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Template

from accc.backends.npu.stream import StreamBuilder
from accc.dialects.index import row_major_strides
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.integers import round_up
from accc.runtime.npu.isa import encoding
from accc.runtime.npu.isa.assembler import assemble
from accc.runtime.npu.isa.requantisation import Unsupported
from accc.runtime.npu.program import IMAGE
from accc.runtime.npu.session import tile_by_tile
from accc.targets import Target
from accc.targets.npu.rtl import design_of
from accc.targets.npu.settings import NpuSettings

_DRIVER = "driver.h", "driver.c"


def for_board(
    plan: Mapping[str, Any],
    stream: StreamBuilder,
    waits: Array,
    size: int,
    target: Target[NpuSettings],
    weights: Mapping[str, Array],
) -> tuple[dict[str, Any], dict[str, str | bytes]]:
    """The plan's `chip`, and the files. The commands follow the `size` bytes of the tensors."""
    design, words = design_of(target.settings), stream.stream()
    runs = groupby(enumerate(plan["steps"]), lambda step: "host" in step[1])
    groups = [list(steps) for on_host, steps in runs if not on_host]
    streams = [words[own[0][1]["start"] : own[-1][1]["end"]] for own in groups]
    image = bytearray(round_up(size, encoding.PAGE))
    try:
        queues, launches = assemble(
            stream.descriptors, streams, waits, target.settings.hardware, design, len(image)
        )
    except Unsupported as error:
        raise Error(f"the chip {error}") from None
    for handle, place in plan["weights"].items():
        _put(image, place, weights[handle])
    chip = {
        "design": asdict(design),
        "weights_address": min((x["address"] for x in plan["weights"].values()), default=size),
        "launches": [
            {"step": own[0][0], **asdict(x)} for own, x in zip(groups, launches, strict=True)
        ],
    }
    image += queues
    values = {"encoding": encoding, "design": design, "launches": launches, "size": len(image)}
    files: dict[str, str | bytes] = {IMAGE: bytes(image)}
    for name in _DRIVER:
        text = Path(__file__).with_name(f"{name}.jinja").read_text()
        files[name] = Template(text, trim_blocks=True, keep_trailing_newline=True).render(values)
    return chip, files


def _put(image: bytearray, place: Mapping[str, Any], weight: Array) -> None:
    if "tiles" in place:
        weight = tile_by_tile(weight.reshape(1, *place["whole"]), place["tiles"])[0]
    strides = place.get("strides") or [n * weight.itemsize for n in row_major_strides(weight.shape)]
    np.ndarray(weight.shape, weight.dtype, image, place["address"], strides)[...] = weight
