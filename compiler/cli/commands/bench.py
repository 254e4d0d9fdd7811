"""`accc bench`."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

SUMMARY = "time a compiled folder and its layers, beside onnxruntime"
EXAMPLE = "accc bench out --model resnet18.onnx"

_LISTED_LAYERS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR")
    add("--input", metavar="NAME=FILE", action="append", default=[], help="default: random")
    add("--seed", type=int, default=0, help="of the random inputs")
    add("--warmup", metavar="N", type=int, help="runs before the timed ones; default: 0.3 s")
    add("--repeats", metavar="N", type=int, help="timed runs; default: 2 s, and 5 or more")
    add("--model", help="also time this ONNX model in onnxruntime, on the CPU")
    add("--report", action="store_true", help="add the times to the folder's report")


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import progress, show
    from accc.runtime import Error, load
    from accc.runtime.artifact import read_manifest
    from accc.tools.bench import Timer, add_to_report, bench
    from accc.tools.folders import programs_taking
    from accc.tools.inputs import read_inputs

    if arguments.seed < 0:
        raise Error("--seed must not be negative")
    timer, whole = Timer(arguments.warmup, arguments.repeats), Path(arguments.folder)
    folders, results = programs_taking(whole, arguments.input), {}
    with progress() as step:
        for folder in folders:
            step(f"time {folder.name}")
            session, defaults = load(folder), read_manifest(folder).get("defaults")
            given = read_inputs(arguments.input, session.get_inputs(), defaults)
            results[folder] = bench(folder, session, given, arguments.seed, timer, arguments.model)
    for folder in folders if arguments.report else ():
        add_to_report(folder, results[folder])
    if folders == [whole]:
        show(
            arguments.json,
            results[whole],
            "\n".join([*_layers(results[whole]), *_times(results[whole])]),
        )
        return 0
    programs = [{"folder": x.name, "dims": read_manifest(x)["dims"], **results[x]} for x in folders]
    lines = []
    for each in programs:
        sizes = "".join(f" {name}={n}" for name, n in each["dims"].items())
        lines += [f"{each['folder']}{sizes}", *(f"  {line}" for line in _times(each))]
    show(arguments.json, results[folders[-1]] | {"programs": programs}, "\n".join(lines))
    return 0


def _times(result: Mapping[str, Any]) -> Iterator[str]:
    from accc.report.units import metric

    def spelt(x: Mapping[str, Any]) -> str:
        unit = "tokens" if "cached_tokens" in result else "samples"
        return (
            f"median {metric(x['median_seconds'], 's')}, 99th percentile "
            f"{metric(x['p99_seconds'], 's')}, {metric(x['samples_per_second'])} {unit}/s "
            f"({x['repeats']:,} runs)"
        )

    if "cached_tokens" in result:
        yield f"with {result['cached_tokens']:,} tokens in the cache"
    yield f"{'the simulator' if result['simulated'] else 'accc'}: {spelt(result)}"
    if "device_seconds" in result:
        yield f"on the device, without copies: {metric(result['device_seconds'], 's')}"
    if "modelled_seconds" in result:
        yield f"modelled, on the target: {metric(result['modelled_seconds'], 's')}"
    if "onnxruntime" in result:
        yield f"onnxruntime, on the CPU: {spelt(result['onnxruntime'])}"
        yield f"speed-up: {result['speedup']:.3g}"


def _layers(result: Mapping[str, Any]) -> Iterator[str]:
    """The slowest."""
    from accc.report.units import metric

    layers = sorted(result.get("layers", ()), key=lambda x: -x["seconds"])
    key = "bound" if any("bound_seconds" in x for x in layers) else "modelled"
    if layers:
        yield f"{'Measured':>10}  {key.title():>10}  {'Op':12}Layer"
    for x in layers[:_LISTED_LAYERS]:
        beside = metric(x[f"{key}_seconds"], "s") if f"{key}_seconds" in x else ""
        yield f"{metric(x['seconds'], 's'):>10}  {beside:>10}  {x['op']:11} {x['name']}"
    if rest := layers[_LISTED_LAYERS:]:
        yield f"{metric(sum(x['seconds'] for x in rest), 's'):>10}  in {len(rest):,} more layers"
