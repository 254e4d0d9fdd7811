"""Explores a network's FPGA designs, and sets the winner beside square arrays.

    fpga_explore.py MODEL.onnx [--board arria10] [--format float32]

Every latency is the fine model's estimate.
"""

import argparse
import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from accc.passes.fpga.network import Network
from accc.scheduling.fpga.explore import Survey
from accc.targets import load_target
from accc.targets.fpga.platform import board_of, model_of
from accc.tools.recalibrate import untiled


def describe(title, candidate, winner):
    estimate = candidate.estimate
    used = ", ".join(f"{int(count):,} {name}" for name, count in estimate.used.items())
    ratio = estimate.seconds / winner.estimate.seconds
    print(f"{title}: {candidate.design.id}, {estimate.seconds * 1e3:.2f} ms ({ratio:.2f}x)")
    print(f"  {estimate.clock_mhz:.0f} MHz, {used}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--board", default="arria10")
    parser.add_argument("--format", default="float32")
    arguments = parser.parse_args()
    settings = {"format": arguments.format}
    target = load_target(arguments.board, settings)
    module = untiled(arguments.model, arguments.board, settings)

    start, cpu = time.perf_counter(), time.process_time()
    network = Network(module, board_of(target), model_of(target))
    survey = network.survey("best")
    winner = network.short_list(survey)[0]
    print(
        f"{survey.considered:,} designs considered and {len(survey.seconds):,} that fit timed, in "
        f"{time.perf_counter() - start:.1f} s ({time.process_time() - cpu:.1f} s of CPU)"
    )
    describe("winner", winner, winner)

    # These need not fit the board. They have the winner's buffers, and their own best tilings.
    design = winner.design
    for lanes in sorted({1, 4, design.lanes}):
        side = math.ceil(math.sqrt(design.rows * design.columns * design.lanes / lanes))
        square = replace(design, rows=side, columns=side, lanes=lanes)
        describe("square, with at least as many multipliers", network.judge(square), winner)
    square = np.flatnonzero(survey.designs.rows == survey.designs.columns)
    used = {name: counts[square] for name, counts in survey.used.items()}
    squares = Survey(len(square), survey.designs.take(square), survey.seconds[square], used)
    describe(
        "best square that fits, of any size and buffers", network.short_list(squares)[0], winner
    )


if __name__ == "__main__":
    main()
