"""Each layer of ResNet-18 alone, with 8 bits for everything, beside ZigZag and AccelForge.

    python benchmarks/layer_traffic.py [--zigzag PYTHON]

The peers' best traffic comes from ../shared/baselines/resnet18_traffic.csv. PYTHON is an
interpreter that has zigzag-dse; with it, ZigZag's default search is timed on the same shapes.
Times are CPU seconds: of accc's scheduling passes, its whole compilation, and ZigZag's search.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import onnx
from npu_runs import compile_and_run

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from networks import Graph

DATA = Path(os.environ.get("ACCC_DATA", Path(__file__).parents[2] / "shared" / "data"))
SHAPE = ("c", "k", "in_size", "out_size", "kernel", "stride", "pad", "buffer_bytes")
SCHEDULING = ("looptree-shoehorn", "looptree-offer-fusion", "accel-cosma", "looptree-tile")


def layer(c: int, k: int, size: int, kernel: int, stride: int, pad: int) -> onnx.ModelProto:
    g = Graph()
    x, w = g.input("x", [1, c, size, size]), g.parameter([k, c, kernel, kernel])
    return g.model(g.op("Conv", x, w, strides=[stride] * 2, pads=[pad] * 4))


def zigzag(python: str, shapes: list[tuple[int, ...]]) -> list[list[float]]:
    """Bytes and seconds for each shape."""
    words = [python, str(Path(__file__).with_name("zigzag_peer.py")), json.dumps(shapes)]
    printed = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zigzag", metavar="PYTHON")
    parser.add_argument("--zigzag-buffers", nargs="+", type=int, default=[32768, 131072])
    arguments = parser.parse_args()
    table = (DATA.parent / "baselines" / "resnet18_traffic.csv").read_text().splitlines()
    rows = [(tuple(int(row[key]) for key in SHAPE), row) for row in csv.DictReader(table)]
    shapes = list(dict(rows))
    timed = [x for x in shapes if x[-1] in arguments.zigzag_buffers] if arguments.zigzag else []
    peer = dict(zip(timed, zigzag(arguments.zigzag, timed) if timed else (), strict=True))
    headings = ["Layer", "Buffer", "accc", "Status", "Best peer", "Scheduling, s", "Compile, s"]
    headings += ["ZigZag now", "ZigZag, s"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")
    moved, best, times = {}, {}, {}
    for shape, row in rows:
        if shape in moved:
            continue
        c, k, size, _, kernel, stride, pad, buffer = shape
        settings = {"format": "int8", "accumulator": "int8", "buffer": buffer}
        settings["objective"] = "traffic"
        with tempfile.TemporaryDirectory() as folder:
            model = layer(c, k, size, kernel, stride, pad)
            report, moved[shape], seconds = compile_and_run(model, Path(folder), settings)
        best[shape] = min(int(row[key]) for key in ("zigzag_default", "zigzag_tuned", "accelforge"))
        times[shape] = sum(seconds[name] for name in SCHEDULING), seconds.total()
        cells = [row["layer"], str(buffer), f"{moved[shape]:,}", report["status"]]
        cells += [f"{best[shape]:,}", *(f"{x:.3f}" for x in times[shape])]
        cells += [f"{peer[shape][0]:,}", f"{peer[shape][1]:.1f}"] if shape in peer else ["", ""]
        print(f"| {' | '.join(cells)} |", flush=True)
    won = sum(moved[x] <= best[x] for x, _ in rows)
    print(f"\nNo more than the best peer on {won} of {len(rows)} rows.")
    for buffer in sorted({shape[-1] for shape in shapes}):
        own, theirs = (sum(n[x] for x, _ in rows if x[-1] == buffer) for n in (moved, best))
        print(f"With {buffer} bytes: {own:,} in all, and {theirs:,} for the best peer of each row.")
    for i, what in enumerate(("Scheduling", "The whole compilation")):
        line = f"{what} takes a median of {median(x[i] for x in times.values()):.3f} s"
        if peer:
            ratio = sum(peer[x][1] for x in peer) / sum(times[x][i] for x in peer)
            line += f", and ZigZag {ratio:.0f} times as long over {len(peer)} shapes"
        print(line + ".")


if __name__ == "__main__":
    main()
