"""Each layer's `array_cycles` on `systolic`, beside those that SCALE-Sim counted.

python benchmarks/scalesim_table.py

SCALE-Sim's figures come from ../shared/baselines/scalesim.csv.
"""

import csv
import logging
import os
import tempfile
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import accc

DATA = Path(os.environ.get("ACCC_DATA", Path(__file__).parents[2] / "shared" / "data"))
HEADER = "Layer,IFMAP Height,IFMAP Width,Filter Height,Filter Width,Channels,Num Filter,Strides"
COLUMNS = itemgetter("layer", "ifmap_h", "ifmap_w", "filter_h", "filter_w", "C", "K", "stride")
MACHINE = itemgetter("array", "dataflow")


def main() -> None:
    logging.getLogger("accc").setLevel(logging.ERROR)
    rows = csv.DictReader((DATA.parent / "baselines" / "scalesim.csv").read_text().splitlines())
    print(
        "| Array | Dataflow | Layers | Largest difference, cycles | In percent |\n"
        + "|---" * 5
        + "|"
    )
    for (array, dataflow), group in groupby(sorted(rows, key=MACHINE), MACHINE):
        own = list(group)
        with tempfile.TemporaryDirectory() as folder:
            table = Path(folder, "layers.csv")
            table.write_text("\n".join([HEADER, *(",".join(COLUMNS(row)) for row in own)]))
            settings = {"array": array, "dataflow": dataflow}
            layers = accc.compile(table, Path(folder, "out"), "systolic", settings).report["layers"]
        ours = {layer["name"]: layer["array_cycles"] for layer in layers}
        pairs = [(abs(ours[row["layer"]] - int(row["cycles"])), int(row["cycles"])) for row in own]
        worst = max(difference / cycles for difference, cycles in pairs)
        print(
            f"| {array} | {dataflow} | {len(own)} | {max(pairs)[0]} | {100 * worst:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
