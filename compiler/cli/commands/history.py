"""`accc history`"""

import argparse
from pathlib import Path

SUMMARY = "show, export or merge the measurements that --tune has made"
EXAMPLE = "accc history --export tuned.json"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--merge", metavar="FILE", action="append", default=[], help="add an export or a history")
    add("--export", metavar="FILE.json", help="write all measurements, after any merging")


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import show
    from accc.runtime.errors import printable
    from accc.tuning import history

    store = history.Store()
    merged = [record for name in arguments.merge for record in history.read(Path(name))]
    added = store.add(merged) if arguments.merge else 0
    records = store.records()
    if arguments.export:
        history.export(records, Path(arguments.export))
    devices: dict[str, dict[str, int]] = {}
    for record in records:
        counts = devices.setdefault(record.device, {"kernels": 0, "trials": 0, "failures": 0})
        counts["kernels"] += 1
        counts["trials"] += len(record.measurements)
        counts["failures"] += sum(each.seconds is None for each in record.measurements)
    lines = [printable(str(store.path)) + ("" if devices else ": nothing measured yet")]
    for device, counts in devices.items():
        lines.append(f"  {printable(device)}: " + ", ".join(f"{n} {x}" for x, n in counts.items()))
    lines += [f"merged {added} new or faster trials"] if arguments.merge else []
    lines += [f"wrote {printable(arguments.export)}"] if arguments.export else []
    data = {"path": str(store.path), "devices": devices, "merged": added}
    show(arguments.json, data, "\n".join(lines))
    return 0
