"""Tunes AlexNet's convolutions, by both methods, and four basic kernels on an OpenCL device.

    python benchmarks/opencl_kernels.py [--device NAME] [--trials 16] [--cuda] [--save FILE]

Each row gives the times of the untuned kernel (`plain`: no tiles, a short vector for each
work-item), of the analytical model's choice, of the tuned choice, and of the choices that
`opencl_kernels.json` records for other devices. `--cuda` adds the tuned source, respelled for and
run by CUDA. `--trials 0` takes this device's choices from that file too; `--save` writes a new one.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import onnx
import opencl_as_cuda
from tuning_layers import Lowered, networks

import accc
from accc.dialects import program
from accc.driver.tuning import building, candidates
from accc.driver.tuning.bench import write_layer
from accc.passes.looptree.configure import Layer
from accc.tuning.history import Store
from accc.tuning.task import canonical
from accc.tuning.tuner import Tuner

RECORDED = Path(__file__).with_suffix(".json")
BATCH = 4
# Filters, channels in a group, filter size, stride, padding, groups, and whether pooling follows.
ALEXNET = (
    (96, 3, 11, 4, 0, 1, True),
    (256, 48, 5, 1, 2, 2, True),
    (384, 256, 3, 1, 1, 1, False),
    (384, 192, 3, 1, 1, 2, False),
    (256, 192, 3, 1, 1, 2, True),
)
BASIC = ("matrix product", "single-channel convolution", "pooling", "transpose")


@dataclass
class Row:
    """`configs` and `seconds` go by column."""

    name: str
    layer: Layer
    configs: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


def workloads() -> onnx.ModelProto:
    g = networks.Graph()
    x = g.input("image", [BATCH, 3, 227, 227])
    for i, (k, c, size, stride, pad, groups, pooled) in enumerate(ALEXNET, 1):
        parameters = g.parameter([k, c, size, size]), g.parameter([k])
        geometry = {"strides": [stride] * 2, "pads": [pad] * 4, "group": groups}
        x = g.op("Relu", g.op("Conv", x, *parameters, name=f"conv{i}", **geometry))
        x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2]) if pooled else x
    product, convolution, pooling, transpose = BASIC
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    return g.model(
        x,
        g.op("MatMul", g.input("a", [1024, 1024]), g.input("b", [1024, 1024]), name=product),
        g.op("Conv", g.input("c", [1, 1, 2054, 2054]), g.parameter([1, 1, 7, 7]), name=convolution),
        g.op("MaxPool", g.input("d", [BATCH, 64, 129, 129]), name=pooling, **window),
        g.op("Transpose", g.input("e", [2048, 2048]), name=transpose),
    )


def rows_of(lowered: Lowered) -> Iterator[Row]:
    for layer in lowered.layers:
        name, task = program.node_names(layer.nests[0])[0], layer.task
        if name in BASIC:
            yield Row(name, layer)
        for method in ("direct", "im2col") if name.startswith("conv") else ():
            kept = [i for i, config in enumerate(task.configs) if config["method"] == method]
            configs, estimates = [task.configs[i] for i in kept], [task.estimates[i] for i in kept]
            own = replace(task, key=f"{task.key} {method}", configs=configs, estimates=estimates)
            yield Row(f"{name} {method}", Layer(own, layer.nests))


def in_cuda(lowered: Lowered, row: Row, folder: Path) -> float:
    write_layer(row.layer.nests[0], lowered.source.weights, folder)
    building.build_layer(lowered.source.target, folder, row.configs["tuned"], folder / "out")
    session, rng = accc.runtime.load(folder / "out"), np.random.default_rng(0)
    inputs = {x.name: rng.random(x.shape, np.float32) for x in session.get_inputs()}
    expected = session.run(None, inputs)[0].ravel()
    output, seconds = opencl_as_cuda.run(folder / "out", list(inputs.values()))
    assert candidates.agrees(output[: expected.size], expected, "float32", 1e-4), row.name
    return seconds


def show(rows: list[Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row.seconds))
    print("| ms, and the ratio to tuned | " + " | ".join(columns) + " |")
    for row in rows:
        times = [row.seconds.get(column, np.nan) for column in columns]
        cells = (f"{x * 1e3:.4g} ({x / row.seconds['tuned']:.2f}x)" for x in times)
        print(f"| {row.name} | {' | '.join(cells)} |")
    for name, group in (
        ("AlexNet", [row for row in rows if row.name not in BASIC]),
        ("basic kernels", [row for row in rows if row.name in BASIC]),
    ):
        ratios = ([x.seconds.get(c, np.nan) / x.seconds["tuned"] for x in group] for c in columns)
        means = (f"{geometric_mean(x):.2f}x" for x in ratios)
        print(f"| {name}, geometric mean | {' | '.join(means)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--trials", type=int, default=16, help="for each row")
    parser.add_argument("--seconds", type=float, default=3600, help="the most to spend on trials")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--save", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        lowered = Lowered(workloads(), "opencl", {"device": arguments.device}, Path(scratch, "ir"))
        rows, device = list(rows_of(lowered)), lowered.tunable.device
        tasks = [row.layer.task for row in rows]
        with lowered.bench([row.layer for row in rows]) as bench:
            if arguments.trials:
                tuner = Tuner(device, Store(Path(scratch, "history")), bench.measure, bench.batch)
                trials = tuner.tune(tasks, [1] * len(tasks), arguments.seconds, arguments.trials)
                failures = [x.failure for x in trials if x.failure]
                print(f"{device}: {len(trials)} trials, {len(failures)} failed", *set(failures))
                choices = (tuner.knowledge(task).choice().config for task in tasks)
                recorded[device] = {x.name: y for x, y in zip(rows, choices, strict=True)}
            if arguments.save:
                devices = (
                    f"{json.dumps(name)}: {{\n"
                    + ",\n".join(f'  "{row}": {canonical(x)}' for row, x in configs.items())
                    for name, configs in recorded.items()
                )
                arguments.save.write_text("{" + "\n},\n".join(devices) + "\n}}\n")
            # Every column is measured afresh, so that luck in the search does not count.
            for row in rows:
                row.configs = {"plain": {"method": "plain"}, "model": row.layer.task.configs[0]}
                row.configs["tuned"] = recorded[device][row.name]
                row.configs |= {
                    f"tuned for {x}": recorded[x][row.name] for x in recorded if x != device
                }
            cells = [(i, column) for i, row in enumerate(rows) for column in row.configs]
            outcomes = dict(bench.measure([(i, rows[i].configs[column]) for i, column in cells]))
        for position, (i, column) in enumerate(cells):
            if isinstance(outcomes[position], str):
                print(f"{rows[i].name}, {column}: {outcomes[position]}")
            else:
                rows[i].seconds[column] = outcomes[position]
        try:
            for i, row in enumerate(rows if arguments.cuda else ()):
                row.seconds["in CUDA"] = in_cuda(lowered, row, Path(scratch, f"cuda{i}"))
        finally:
            show(rows)


if __name__ == "__main__":
    main()
