"""Writes the C host program, and the script that builds the board's image."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from accc.backends.cfamily.scalars import comment
from accc.backends.fpga.templates import render
from accc.dialects import nn, program
from accc.dialects.attributes import bytes_of, format_of, shape_of
from accc.runtime.artifact import WEIGHTS
from accc.runtime.fpga.image import IMAGE, SOURCE, STAMP_DIGITS, STAMP_PREFIX
from accc.runtime.session import shape_text
from accc.scheduling.fpga.board import Board


def aoc_command(board: Board, relaxed: bool, stamp: str) -> str:
    """With `relaxed`, aoc may regroup sums into trees, and fuse multiplications into them."""
    version = tuple(map(int, board.sdk.split(".")))
    flags = (
        ["-ffp-reassociate", "-ffp-contract=fast"]
        if version >= (21, 2)
        else ["-fp-relaxed", "-fpc"]
    )
    options = [f"-board={board.package}", *flags * relaxed, f"-DSTAMP={stamp}"]
    return f"aoc {' '.join(options)} {SOURCE} -o {IMAGE}"


def build_script(board: Board, relaxed: bool) -> str:
    stamp = f"{STAMP_PREFIX}$(sha256sum {SOURCE} | cut -c1-{STAMP_DIGITS})"
    return f"""\
#!/bin/sh
# Synthesises the design with Intel's FPGA SDK for OpenCL {board.sdk}, which takes hours.
# Arguments go to aoc. The stamp ties the image to its source.
cd "$(dirname "$0")" || exit
exec {aoc_command(board, relaxed, stamp)} "$@"
"""


def _string(text: str) -> str:
    plain = (chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(plain)}"'


def host_program(
    module: ModuleOp, plan: Mapping[str, Any], titles: Sequence[str], stamp: str
) -> str:
    function, tensors = program.main_function(module), []
    block = function.body.block
    tables = {
        "WEIGHTS": [
            f"{_string(json.dumps(x.handle.data, ensure_ascii=False) + ':{')}, "
            f"{plan['weights'][x.handle.data]}, {bytes_of(x.result)}"
            for x in block.ops
            if isinstance(x, nn.WeightOp)
        ]
    }
    ends: dict[str, Sequence[SSAValue]] = {"inputs": block.args, "outputs": program.returned(block)}
    for (key, values), attribute in zip(
        ends.items(), (program.INPUTS, program.OUTPUTS), strict=True
    ):
        names, tables[key.upper()] = program.from_attribute(function.attributes[attribute]), []
        for name, value, buffer in zip(names, values, plan[key], strict=True):
            tables[key.upper()].append(f"{_string(name)}, {buffer}, {bytes_of(value)}")
            described = f"{shape_text(shape_of(value))} {format_of(value)}"
            tensors.append(comment(f"  {key[:-1]} {name}: {described}"))

    tables["FAULTS"] = [f"{_string(error)}, {buffer}, 4" for buffer, error in plan["faults"]]

    layers: list[list[int]] = []
    steps = []
    for step, title in zip(plan["steps"], titles, strict=True):
        number = len(layers) if step["layer"] else -1
        layers += [step["layer"]] if step["layer"] else []
        calls = ", ".join(
            f'{{"{kernel}", {number}, {len(buffers)}, {{{", ".join(map(str, buffers or [0]))}}}}}'
            for kernel, buffers in step["calls"]
        )
        steps.append((comment(title), f"{len(step['calls'])}, {{{calls}}}"))
    counts = (len(buffers) for step in plan["steps"] for _, buffers in step["calls"])
    return render(
        "host.c",
        image=IMAGE,
        weights=WEIGHTS,
        stamp=stamp,
        tensors=tensors,
        bytes=", ".join(map(str, plan["bytes"])),
        tables=tables,
        layer_fields=len(layers[0]) if layers else 1,
        layers=[", ".join(map(str, row)) for row in layers],
        steps=steps,
        most_buffers=max(counts, default=1),
    )
