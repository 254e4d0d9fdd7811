"""`eyeriss` beside the chip, `ethos-u55` beside Vela's estimates, and four cores beside one.

    python benchmarks/real_machines.py [eyeriss] [ethos] [cores] [pipelines]

The chip's figures come from ../shared/baselines/eyeriss_alexnet.csv. Vela's are those of version
5.2 for MLPerf Tiny's trained models, whose layers are rebuilt here with seeded weights.
"""

import csv
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import onnx
from npu_runs import compile_and_run
from scalesim_table import DATA

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks
from networks import Graph

# Channels, filters, the padded input, the window, the stride and the groups.
ALEXNET = {
    "conv1": (3, 96, 227, 11, 4, 1),
    "conv2": (96, 256, 31, 5, 1, 2),
    "conv3": (256, 384, 15, 3, 1, 1),
    "conv4": (384, 384, 15, 3, 1, 2),
    "conv5": (384, 256, 15, 3, 1, 2),
}
# Each core has 64 KiB of its own, which it fills at 64 bytes a cycle.
CORES = {
    "Sharing the scratchpad": {},
    "With their own memories": {"levels.local.size": "64KiB", "link": 64, "buffer": "2MiB"},
}

Rows = Iterator[Sequence[str]]


def conv(g: Graph, x: str, c: int, k: int, window: Sequence[int], **attributes: object) -> str:
    weights = g.parameter([k, c // int(str(attributes.get("group", 1))), *window])
    return g.op("Conv", x, weights, g.parameter([k]), **attributes)


def unit(g: Graph, x: str, c: int, k: int, window: int, stride: int = 1, group: int = 1) -> str:
    return conv(g, x, c, k, [window] * 2, strides=[stride] * 2, group=group, auto_pad="SAME_UPPER")


def separable(
    g: Graph, x: str, c: int, stages: Sequence[tuple[int, int]], classes: int
) -> onnx.ModelProto:
    for k, stride in stages:
        x = g.op("Relu", unit(g, g.op("Relu", x), c, c, 3, stride, c))
        x, c = unit(g, x, c, k, 1), k
    return head(g, x, c, classes)


def head(g: Graph, x: str, c: int, classes: int) -> onnx.ModelProto:
    x = g.op("Flatten", g.op("GlobalAveragePool", g.op("Relu", x)))
    return g.model(g.op("Softmax", g.linear(x, "head", c, classes)))


def keywords() -> onnx.ModelProto:
    g = Graph()
    x = conv(g, g.input("x", [1, 1, 49, 10]), 1, 64, [10, 4], strides=[2, 2], auto_pad="SAME_UPPER")
    return separable(g, x, 64, [(64, 1)] * 4, 12)


def wake_words() -> onnx.ModelProto:
    g = Graph()
    stages = [
        (16, 1),
        (32, 2),
        (32, 1),
        (64, 2),
        (64, 1),
        (128, 2),
        *[(128, 1)] * 5,
        (256, 2),
        (256, 1),
    ]
    return separable(g, unit(g, g.input("x", [1, 3, 96, 96]), 3, 8, 3, 2), 8, stages, 2)


def resnet8() -> onnx.ModelProto:
    g = Graph()
    x = unit(g, g.input("x", [1, 3, 32, 32]), 3, 16, 3)
    for c, k in ((16, 16), (16, 32), (32, 64)):
        x = g.op("Relu", x)
        y = unit(g, g.op("Relu", unit(g, x, c, k, 3, k // c)), k, k, 3)
        x = g.op("Add", y, x if c == k else unit(g, x, c, k, 1, 2))
    return head(g, x, 64, 10)


def eyeriss(folder: Path) -> Rows:
    yield (
        "Layer",
        "Time, ms",
        "Chip's",
        "Ratio",
        "Energy on chip, mJ",
        "Chip's",
        "Buffer, MB",
        "Chip's",
        "DRAM, MB",
        "Chip's",
    )
    table = (DATA.parent / "baselines" / "eyeriss_alexnet.csv").read_text().splitlines()
    for row in csv.DictReader(table):
        (c, k, size, window, stride, group), g = ALEXNET[row["layer"]], Graph()
        x = g.input("x", [4, c, size, size])
        model = g.model(
            g.op("Relu", conv(g, x, c, k, [window] * 2, strides=[stride] * 2, group=group))
        )
        report, moved, _ = compile_and_run(model, folder, {}, False, "eyeriss")
        assert report["macs"] == int(row["macs"])
        dram, *levels = report["machine"]["levels"]
        buffered = sum(x["read_bytes"] + x["write_bytes"] for x in levels if x["per"] == "chip")
        time, theirs = report["seconds"] * 1e3, float(row["chip_processing_ms"])
        energy = float(row["chip_mW"]) * float(row["chip_total_ms"]) / 1e3
        figures = time, theirs, time / theirs, (report["joules"] - dram["joules"]) * 1e3, energy
        figures += (
            buffered / 1e6,
            float(row["chip_buffer_MB"]),
            moved / 1e6,
            float(row["chip_dram_MB"]),
        )
        yield row["layer"], *(f"{x:.3g}" for x in figures)


def ethos(folder: Path) -> Rows:
    yield "Model", "MACs", "Cycles", "Vela's", "Ratio", "Flash, bytes", "Flash is busy"
    for build, theirs in ((keywords, 89_900), (resnet8, 201_747), (wake_words, 220_870)):
        report, _, _ = compile_and_run(build(), folder, {}, False, "ethos-u55")
        cycles, flash = report["cycles"], report["machine"]["levels"][1]["read_bytes"]
        busy = sum(x.get("flash_cycles", 0) for x in report["layers"]) / cycles
        counts = (f"{x:,}" for x in (report["macs"], cycles, theirs))
        yield build.__name__, *counts, f"{cycles / theirs:.2f}", f"{flash:,}", f"{busy:.0%}"


def cores(folder: Path) -> Rows:
    yield "Network", "Cores", "One, ms", "Four, ms", "Speed-up", "Compile for four, CPU s"
    for name in ("resnet18", "minilm"):
        model = networks.build(name)
        for label, own in CORES.items():
            # Several cores have no stalls, so one has none either.
            settings = {"format": "int8", "bandwidth": 64, "stalls": "off", **own}
            (one, _, _), (four, _, seconds) = (
                compile_and_run(model, folder, settings | {"cores": n}, n > 1) for n in (1, 4)
            )
            figures = one["seconds"] * 1e3, four["seconds"] * 1e3, one["cycles"] / four["cycles"]
            yield name, label, *(f"{x:.2f}" for x in figures), f"{seconds.total():.0f}"


def thin_layers() -> onnx.ModelProto:
    g = Graph()
    x = g.input("x", [1, 16, 96, 96])
    for _ in range(3):
        x = unit(g, x, 16, 16, 3)
    return g.model(x)


def pipelines(folder: Path) -> Rows:
    yield "Network", "Cores", "Split, cycles", "With pipelines", "Ratio", "Layers in pipelines"
    for build, count in product((thin_layers, wake_words), (4, 32)):
        settings = {"format": "int8", "buffer": "96KiB", "bandwidth": 64, "objective": "time"}
        (split, _, _), (piped, _, _) = (
            compile_and_run(build(), folder, settings | {"cores": count, "pipelining": x}, x)
            for x in (False, True)
        )
        staged = sum(" cores [" in x.get("nest", "") for x in piped["layers"])
        cycles = (f"{x['cycles']:,}" for x in (split, piped))
        ratio = piped["cycles"] / split["cycles"]
        yield build.__name__, str(count), *cycles, f"{ratio:.2f}", str(staged)


def main() -> None:
    tables = {x.__name__: x for x in (eyeriss, ethos, cores, pipelines)}
    for name in sys.argv[1:] or tables:
        with tempfile.TemporaryDirectory() as folder:
            for i, row in enumerate(tables[name](Path(folder))):
                print(f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * (i == 0), flush=True)
        print()


if __name__ == "__main__":
    main()
