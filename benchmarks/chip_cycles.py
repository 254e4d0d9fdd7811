"""Networks on the chip's Verilog, beside the timeline. Each run is also compared with the ILA.

    python benchmarks/chip_cycles.py [--networks NAME FILE.onnx random7 ...] [--set KEY=VALUE ...]

A layer lasts from the end of all layers before it to its own end, and fused layers count as one.
`randomN` is a network of 12 layers from the seed N.
"""

import argparse
import logging
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from network_time import build

import accc
from accc.runtime.chip.runner import RtlRunner, RtlSession
from accc.runtime.data import random_inputs
from accc.runtime.formats import Array

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from chip_layers import random_layers


def model_of(name: str) -> onnx.ModelProto:
    seed = name.removeprefix("random")
    return random_layers(random.Random(int(seed)), 12, (14, 40)) if seed.isdigit() else build(name)


def layer_errors(runner: RtlRunner) -> Array:
    """The timeline's cycles over the Verilog's, less 1, for each layer that takes any."""
    words = [step["end"] for step in runner.steps if "end" in step and "layer" in step]
    lasts = np.searchsorted(runner.timeline.commands.starts, words) - 1
    counted, measured = (
        np.diff(np.maximum.accumulate(ends)[lasts], prepend=0)
        for ends in (runner.timeline.end, runner.ends)
    )
    errors: Array = (counted / np.maximum(measured, 1) - 1)[counted + measured > 0]
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=["mobilenet_v2", "resnet18"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    logging.getLogger("accc").setLevel(logging.ERROR)
    settings = dict(word.split("=", 1) for word in arguments.set)
    headings = ["Network", "Array", "MACs on the chip", "Verilator's cycles", "Timeline over that"]
    headings += ["Layers within 10%", "Array streams", "MACs over peak"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|", flush=True)
    for name in arguments.networks:
        with tempfile.TemporaryDirectory() as folder:
            report = accc.compile(model_of(name), Path(folder, "out"), "chip", settings).report
            session = RtlSession(Path(folder, "out"))
            session.run(None, random_inputs(session.get_inputs(), 0))
        cycles, errors = session.counters["rtl_cycles"], layer_errors(session.runner)
        peak = report["roofline"]["macs_per_second"] * report["seconds"] / report["cycles"]
        cells = [Path(name).stem, report["target"]["array"]]
        cells += [f"{report['offloaded_macs'] / max(report['macs'], 1):.1%}", f"{cycles:,}"]
        cells += [f"{report['cycles'] / cycles:.3f}", f"{sum(abs(errors) <= 0.1)} of {len(errors)}"]
        cells += [f"{session.counters['rtl_array_cycles'] / cycles:.1%}"]
        cells += [f"{report['offloaded_macs'] / peak / cycles:.1%}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
