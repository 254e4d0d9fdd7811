"""ResNet-18's layers on ZigZag's two machines: with ZigZag's mapping, and with accc's search.

    python benchmarks/zigzag_machines.py [--zigzag PYTHON]

PYTHON has zigzag-dse. Each layer runs alone, from DRAM to DRAM. Times are processor seconds: for
ZigZag one search, and for accc the passes that search, for one objective. All but ZigZag's own
figures are ratios to those.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from npu_runs import compile_and_run

sys.path.append(str(EXAMPLES := Path(__file__).parent.parent / "examples"))
from networks import Graph

# How often ResNet-18 has each shape: channels, filters, input, output, window, stride and padding.
LAYERS = {
    (3, 64, 224, 112, 7, 2, 3): 1,
    (64, 64, 56, 56, 3, 1, 1): 4,
    **{
        shape: count
        for c, n in ((64, 28), (128, 14), (256, 7))
        for shape, count in (
            ((c, 2 * c, 2 * n, n, 3, 2, 1), 1),
            ((c, 2 * c, 2 * n, n, 1, 2, 0), 1),
            ((2 * c, 2 * c, n, n, 3, 1, 1), 3),
        )
    },
    (512, 1000, 1, 1, 1, 1, 0): 1,
}
# Each operand's levels below the scratchpad, from the inside out.
LEVELS = {
    "tpu_like": {"O": ["sum_pad"]},
    "eyeriss_like": {"O": ["sum_pad", "sums"], "W": ["filter_pad"], "I": ["input_pad"]},
}
OPERANDS = {"I": "inputs", "W": "weights", "O": "outputs"}
DIMS = {"B": "n", "K": "k", "C": "c", "OY": "p", "OX": "q", "FY": "r", "FX": "s"}
OUTPUT_DIMS, WINDOW_DIMS = ("B", "K", "OY", "OX"), ("FY", "FX")
# The bytes of the level `sums`.
SUMS = 8192
AXES = {"D1": "columns", "D2": "rows"}
SEARCH = (
    "looptree-shoehorn",
    "looptree-offer-fusion",
    "accel-cosma",
    "looptree-tile",
    "accel-map-leaves",
)


def model(shape: tuple[int, ...]) -> onnx.ModelProto:
    c, k, size, _, window, stride, pad = shape
    g = Graph()
    x, w = g.input("x", [1, c, size, size]), g.parameter([k, c, window, window])
    return g.model(g.op("Conv", x, w, name="layer", strides=[stride] * 2, pads=[pad] * 4))


def pinned(machine: str, found: dict[str, Any]) -> str:
    """ZigZag's loops, with its levels at their places."""
    spread = [(AXES[x], dim, n) for x, own in found["spatial"].items() for dim, n in own.items()]
    loops = [(dim, n) for level in found["temporal"]["O"] for dim, n in level]
    places = {
        f"{level}({OPERANDS[operand]})": sum(map(len, found["temporal"][operand][: i + 1]))
        for operand, own in LEVELS[machine].items()
        for i, level in enumerate(own)
    }
    words = [f"{DIMS[dim]}:{n}@{axis}" for axis, dim, n in spread]
    if machine == "tpu_like":
        inner = places["sum_pad(outputs)"]
        words += [*(f"{DIMS[dim]}:{n}" for dim, n in loops[:inner]), *places]
        # ZigZag starts when an operand's innermost tile has arrived, which here is all inputs.
        words.append("scratchpad(inputs) * |")
    else:
        lanes = prod(n for _, dim, n in spread if dim in OUTPUT_DIMS)
        words += within_sums(loops, places, lanes)
    return " ".join(reversed(words))


def within_sums(loops: list[Any], places: dict[str, int], lanes: int) -> list[str]:
    """The loops and levels from the multipliers out to the level `sums`.

    In accc a PE keeps nothing from one tile of `sums` to the next. So that tile grows towards the
    PEs' outermost, as far as it keeps its room, or its room for two copies. Tiles of the scratchpad
    have whole windows, so those loops come inside too.
    """
    theirs = prod(n for dim, n in loops[: places["sums(outputs)"]] if dim in OUTPUT_DIMS)
    room, words = SUMS // (lanes * 2), list[str]()
    room //= 2 if 2 * theirs <= room else 1
    end = max(places.values())
    for i, (dim, trips) in enumerate(loops[:end]):
        words += [keep for keep, place in places.items() if place == i and "pad" in keep]
        fitting = min(trips, room) if dim in OUTPUT_DIMS else trips
        words.append(f"{DIMS[dim]}:{fitting}")
        room //= fitting if dim in OUTPUT_DIMS else 1
        if fitting < trips:
            end = i + 1
            break
    words += [keep for keep in places if keep not in words and "pad" in keep]
    words += [f"{DIMS[dim]}:{n}" for dim, n in loops[end:] if dim in WINDOW_DIMS]
    return [*words, "sums(outputs)"]


def peer(python: str, machine: str) -> list[dict[str, Any]]:
    command = [
        python,
        str(Path(__file__).with_name("zigzag_peer.py")),
        json.dumps([*LAYERS]),
        machine,
    ]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
    )


def compare(machine: str, results: list[dict[str, Any]], folder: Path) -> None:
    def ours(shape: tuple[int, ...], **settings: Any) -> tuple[int, float, float]:
        target = EXAMPLES / f"{machine}.toml"
        report, _, seconds = compile_and_run(model(shape), folder, settings, False, target)
        return report["cycles"], report["joules"] * 1e12, sum(seconds[x] for x in SEARCH)

    def row(name: str, x: Any) -> None:
        ratios = (f"{ratio:.3f}" for ratio in x[0] / x[1])
        print(
            f"| {machine} | {name} | {x[1, 2]:,.0f} | {x[1, 3] / 1e6:.1f} | {' | '.join(ratios)} |",
            flush=True,
        )

    total = np.zeros((2, 6))
    for (shape, count), theirs in zip(LAYERS.items(), results, strict=True):
        fast, frugal = theirs["time"], theirs["energy"]
        given = [
            ours(shape, objective=x, mappings={"layer": pinned(machine, theirs[x])}) for x in theirs
        ]
        quickest, cheapest = (ours(shape, objective=x) for x in theirs)
        both = np.array(
            [
                [
                    given[0][0],
                    given[1][1],
                    quickest[0],
                    cheapest[1],
                    max(quickest[2], cheapest[2]),
                    fast["dram_cycles"],
                ],
                [*[fast["cycles"], frugal["energy"]] * 2, fast["seconds"], fast["cycles"]],
            ]
        )
        row("{} to {}, {}x{} at {}".format(*shape[:2], shape[4], shape[4], shape[3]), both)
        total += both * [count, count, count, count, 1, count]
    row(f"All {sum(LAYERS.values())}", total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zigzag", default=sys.executable, metavar="PYTHON")
    python = parser.parse_args().zigzag
    headings = ["Machine", "Layer", "ZigZag's cycles", "Its energy, uJ", "Pinned: cycles", "Energy"]
    headings += ["Searched: cycles", "Energy", "Search time", "Its DRAM's cycles"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for machine in LEVELS:
            compare(machine, peer(python, machine), Path(folder))


if __name__ == "__main__":
    main()
