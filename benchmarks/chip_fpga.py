"""Designs of the chip through Yosys for an ECP5, beside the report's estimates.

    python benchmarks/chip_fpga.py FOLDER [--route]

Each design gets a folder in FOLDER, and what is finished there is not done again. --route also
takes the first through nextpnr. It needs the tools that `accc rtl`'s script names.
"""

import argparse
import json
import subprocess
from pathlib import Path

from accc.targets import load_target
from accc.tools.rtl import write_rtl

KEYS = "array", "lanes", "burst", "buffer", "accumulator_buffer"
DESIGNS = [
    ("8x8", 4, 8, "64KiB", "16KiB"),
    ("4x4", 1, 4, "8KiB", "4KiB"),
    ("8x8", 8, 8, "128KiB", "32KiB"),
    ("4x16", 2, 8, "32KiB", "32KiB"),
    ("12x6", 3, 16, "32KiB", "8KiB"),
    ("2x2", 2, 4, "16KiB", "2KiB"),
]
# The LUTs that a cell takes of the part, as nextpnr counts them.
LUTS = {"LUT4": 1, "CCU2C": 2, "TRELLIS_DPR16X4": 6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--route", action="store_true")
    arguments = parser.parse_args()
    headings = [*KEYS, "Multipliers", "RAM blocks", "LUTs", "MHz"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|", flush=True)
    for number, values in enumerate(DESIGNS):
        folder, routes = arguments.folder / str(number), arguments.route and not number
        estimate = write_rtl(load_target("chip", dict(zip(KEYS, values, strict=True))), folder)
        if not (folder / ("routed.json" if routes else "cells.json")).exists():
            subprocess.run(["sh", folder / "ecp5.sh", *["synthesise"] * (not routes)], check=True)
        cells = json.loads((folder / "cells.json").read_text())["design"]["num_cells_by_type"]
        luts = sum(cells.get(cell, 0) * n for cell, n in LUTS.items())
        pairs = zip(
            (cells["MULT18X18D"], cells["DP16KD"], luts), estimate["fpga"].values(), strict=True
        )
        row = [*map(str, values), *(f"{found:,} ({guess:,})" for found, guess in pairs), ""]
        if routes:
            (clock,) = json.loads((folder / "routed.json").read_text())["fmax"].values()
            row[-1] = f"{clock['achieved']:.1f}"
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
