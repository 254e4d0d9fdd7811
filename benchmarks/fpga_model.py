"""The FPGA models against designs that were measured on boards.

    fpga_model.py KERNEL --fit TRAIN.csv --predict DESIGNS.csv    a CSV of predictions
    fpga_model.py KERNEL --predict DESIGNS.csv                    the same, by the shipped constants
    fpga_model.py --evaluate                                      the errors on held-out designs
    fpga_model.py --systolic                                      the published systolic engines
    fpga_model.py --ship                                          fits the constants that ship

A kernel's name only chooses the function that builds its looptrees. The last three read
`fpga/` under ACCC_DATA.
"""

import argparse
import csv
import os
import sys
from pathlib import Path

import numpy as np
from spector import KERNELS
from t2sp import engine_layer

from accc.scheduling.fpga.board import RESOURCES
from accc.scheduling.fpga.fit import fit
from accc.scheduling.fpga.model import SHIPPED, Model
from accc.scheduling.fpga.tree import Forest
from accc.targets import load_target
from accc.targets.fpga import engine_nest
from accc.targets.fpga.hardware import Hardware
from accc.targets.fpga.layer_table import LayerTable
from accc.targets.fpga.platform import board_of
from accc.targets.fpga.read_tree import read_tree

DATA = Path(os.environ.get("ACCC_DATA", Path(__file__).parents[2] / "shared" / "data"), "fpga")
BOARD = board_of(load_target("stratix5"))
DEVICES = {"Arria 10 GX 1150": "arria10", "Stratix 10 SX 2800": "stratix10"}


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def trees_of(kernel, rows):
    return [read_tree(KERNELS[kernel](row)) for row in rows]


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def measurements(rows):
    clock = column(rows, "fmax_mhz")
    counted = {name: column(rows, name) for name in RESOURCES if name in rows[0]}
    return {"clock": clock, "cycles": column(rows, "time_ms") * clock * 1e3, **counted}


def predict(model, trees):
    forest = Forest(trees)
    found = [model.predict(tree, BOARD) for _, tree in forest.groups]
    return {
        "coarse_cycles": forest.gather([x.coarse_cycles for x in found]),
        "fine_cycles": forest.gather([x.fine_cycles for x in found]),
        "fmax_mhz": forest.gather([x.clock_mhz for x in found]),
        **{
            name: forest.gather([x.used[name] for x in found])
            for name in ("dsps", "alms", "ram_blocks")
        },
    }


def print_predictions(kernel, train, designs):
    model, rows = Model.shipped(), read_rows(designs)
    if train:
        known = read_rows(train)
        model = fit(trees_of(kernel, known), measurements(known), BOARD)
    predicted = predict(model, trees_of(kernel, rows))
    knobs = [name for name in rows[0] if name not in predicted]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*knobs, *predicted])
    for i, row in enumerate(rows):
        numbers = (round(x[i], 2) if n == "fmax_mhz" else round(x[i]) for n, x in predicted.items())
        writer.writerow([*map(row.get, knobs), *numbers])


def all_designs():
    rows = {kernel: read_rows(DATA / f"spector_{kernel}.csv") for kernel in KERNELS}
    return rows, {kernel: trees_of(kernel, rows[kernel]) for kernel in KERNELS}


def fit_all(kernels, rows, trees):
    chosen = [row for kernel in kernels for row in rows[kernel]]
    return fit([tree for kernel in kernels for tree in trees[kernel]], measurements(chosen), BOARD)


def errors(predicted, rows):
    """Mean errors in percent, and how much slower than the fastest the first-ranked design is."""
    measured, times = measurements(rows), column(rows, "time_ms")
    truth = {"coarse_cycles": "cycles", "fine_cycles": "cycles", "fmax_mhz": "clock"}
    found = {n: np.mean(abs(x / measured[truth.get(n, n)] - 1)) for n, x in predicted.items()}
    first = np.argmin(predicted["fine_cycles"] / predicted["fmax_mhz"])
    return {n: 100 * x for n, x in (found | {"first pick": times[first] / times.min() - 1}).items()}


def held_out(rows, trees):
    """Predictions of each fold by a fit to the others: with the corrections, and without."""
    folds, both = column(rows, "fold"), ({}, {})
    for fold in np.unique(folds):
        train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        model = fit([trees[i] for i in train], measurements([rows[i] for i in train]), BOARD)
        for whole, each in zip(both, (model, Model(model.constants)), strict=True):
            for name, values in predict(each, [trees[i] for i in test]).items():
                whole.setdefault(name, np.empty(len(rows)))[test] = values
    return both


def evaluate():
    (rows, trees), tables = all_designs(), {}
    for kernel in KERNELS:
        corrected, plain = held_out(rows[kernel], trees[kernel])
        others = fit_all([other for other in KERNELS if other != kernel], rows, trees)
        for title, predicted in {
            "held out by fold": corrected,
            "held out by fold, without the learned corrections": plain,
            "the kernel left out of the fit": predict(others, trees[kernel]),
        }.items():
            tables.setdefault(title, []).append(errors(predicted, rows[kernel]))
    for title, table in tables.items():
        print(f"\nError in percent: {title}\n{'':14}", *(f"{x:>7}" for x in (*KERNELS, "mean")))
        for name in table[0]:
            values = [each[name] for each in table]
            print(f"{name:14}", *(f"{x:7.1f}" for x in (*values, np.mean(values))))


def systolic():
    """The shipped model's errors in each engine's clock, resources, and rate at its real clock."""
    model, results = Model.shipped(), []
    for row in read_rows(DATA / "systolic_t2sp.csv"):
        board, layer = board_of(load_target(DEVICES[row["device"]])), engine_layer(row)
        parts = Hardware.parts_of([layer], LayerTable([layer.product], layer.lanes), [], board)
        hardware = Hardware(parts, [(read_tree(engine_nest.build(layer)), 1)])
        seconds = hardware.estimate(board, model, float(row["fmax_mhz"])).seconds
        flops, own = (
            2 * np.prod(list(layer.product.extents.values()), dtype=float),
            hardware.estimate(board, model),
        )
        predicted = {"gflops": flops / seconds / 1e9, "fmax_mhz": own.clock_mhz, **own.used}
        results.append(
            (row, {name: float(x) / float(row[name]) - 1 for name, x in predicted.items()})
        )
    return results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kernel", nargs="?", choices=KERNELS)
    parser.add_argument("--fit", metavar="TRAIN.csv")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--predict", metavar="DESIGNS.csv")
    for name in ("--evaluate", "--systolic", "--ship"):
        action.add_argument(name, action="store_true")
    arguments = parser.parse_args()
    if bool(arguments.kernel) != bool(arguments.predict) or (
        arguments.fit and not arguments.kernel
    ):
        parser.error("KERNEL and --predict go together, and --fit needs them")
    try:
        if arguments.predict:
            print_predictions(arguments.kernel, arguments.fit, arguments.predict)
        elif arguments.ship:
            SHIPPED.write_text(fit_all(KERNELS, *all_designs()).to_json(), "utf-8")
        elif arguments.evaluate:
            evaluate()
        else:
            for row, found in systolic():
                listed = ", ".join(f"{name} {error:+.1%}" for name, error in found.items())
                print(f"{row['kernel']} on {row['device']}: {listed}")
    except OSError as error:
        parser.error(str(error))
    except (KeyError, IndexError, ValueError) as error:
        parser.error(f"a table is empty, lacks a column, or has a bad value: {error}")


if __name__ == "__main__":
    main()
