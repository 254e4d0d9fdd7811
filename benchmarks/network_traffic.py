"""Whole networks in int8 on `npu` with the least traffic, from 64 KiB to 2 MiB.

    python benchmarks/network_traffic.py [--networks unet ...] [--buffers 512KiB ...] [--up-to N]

Layer by layer is Shoehorn's best tiling of each layer in the whole buffer, with every tensor in
DRAM: what `--set residency=off` gives. The simulator confirms each program of at most --up-to
instructions. A longer one is counted from its loops, and marked with a star.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from npu_runs import compile_and_run, simulate

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks

NETWORKS = ["resnet18", "resnet50", "mobilenet_v2", "densenet121", "unet", "minilm"]
BUFFERS = ["64KiB", "128KiB", "256KiB", "512KiB", "1MiB", "2MiB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--buffers", nargs="+", default=BUFFERS)
    parser.add_argument("--up-to", type=int, default=sys.maxsize, metavar="N")
    arguments = parser.parse_args()
    headings = ["Network", "Buffer", "DRAM bytes", "Over floor", "Layer by layer, over floor"]
    headings += ["Gap", "Fused layers", "Instructions", "Compile, CPU s"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|", flush=True)
    for name in arguments.networks:
        model = networks.build(name)
        for buffer in arguments.buffers:
            with tempfile.TemporaryDirectory() as folder:
                settings = {"format": "int8", "buffer": buffer, "objective": "traffic"}
                report, moved, seconds = compile_and_run(model, Path(folder), settings, run=False)
                if short := report["instructions"] <= arguments.up_to:
                    simulate(Path(folder), report)
            cells = [name, buffer, f"{moved:,}{'' if short else '*'}"]
            cells += [
                f"{n / report['floor_bytes']:.3f}" for n in (moved, report["layer_by_layer_bytes"])
            ]
            cells += [f"{report['gap']:.2%}" if report["gap"] else "0"]
            cells += [str(sum("fused" in layer for layer in report["layers"]))]
            cells += [f"{report['instructions']:,}", f"{seconds.total():.1f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
