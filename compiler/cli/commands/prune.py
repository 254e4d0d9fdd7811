"""`accc prune`."""

import argparse
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accc.tools.prune.job import Request

SUMMARY = "remove channels or weights from an ONNX model, under a budget"
EXAMPLE = "accc prune model.onnx --data data.npz --macs 0.5 -o pruned.onnx"

_MEASURES = ("macs", "dram_bytes", "latency", "sparsity")
_WAYS = {
    "agent": "do not start from an earlier agent",
    "replay": "do not replay earlier episodes",
    "guide": "do not let earlier policies guide the first episodes",
}
_LABELS = {
    "macs": "MACs",
    "weights": "Weights",
    "nonzero_weights": "Non-zero weights",
    "dram_bytes": "DRAM bytes",
    "latency": "Estimated latency, s",
}
# Without a terminal, a line of progress is printed at most this often, in seconds.
_PAUSE = 5.0


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path)
    add("-o", "--output", metavar="OUT.onnx", type=Path, required=True, help="runs go in OUT.runs")
    add("--data", metavar="DATA.npz", type=Path, required=True, help="for calibration and reward")
    add("--test-data", metavar="DATA.npz", type=Path, help="for the final score only")
    add("--recover", metavar="STEPS", type=int, default=0, help="then distil; needs PyTorch")
    add = parser.add_argument_group("budget (one of the first four, or --pattern 2:4)").add_argument
    add("--macs", metavar="SHARE", type=float, help="remove channels until this share is left")
    add("--dram-bytes", metavar="SHARE", type=float, help="the same, of the target's DRAM traffic")
    add("--latency", metavar="SHARE", type=float, help="the same, of the target's estimated time")
    add("--sparsity", metavar="SHARE", type=float, help="set this share of the weights to zero")
    add("--pattern", choices=["unstructured", "2:4"], help="of zeros, for --sparsity or --latency")
    add("--target", metavar="NAME|FILE", help="see `accc targets`; default: npu")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a target's setting")
    add("--shape", metavar="INPUT=1x3x224x224", action="append", default=[], help="on the target")
    add = parser.add_argument_group("search").add_argument
    add("--strategy", choices=["ddpg", "uniform", "random"], help="default: ddpg")
    add("--episodes", metavar="N", type=int, default=100, help="default: 100")
    add("--seed", metavar="N", type=int, default=0, help="default: 0")
    add("--reward-samples", metavar="N", type=int, help="default: a quarter, and at most 256")
    add(
        "--classifier",
        action=argparse.BooleanOptionalAction,
        help="whether unlabelled outputs are class scores; default: by their look",
    )
    add("--history", metavar="PATH", type=Path, action="append", default=[], help="earlier runs")
    for way, text in _WAYS.items():
        add(f"--no-history-{way}", action="store_true", help=text)


def _request(arguments: argparse.Namespace) -> "Request":
    from accc.cli.options import parse_settings, parse_shapes
    from accc.driver.source import DEFAULT_TARGET
    from accc.runtime.errors import Error
    from accc.tools.prune.job import Request

    given = {name: value for name in _MEASURES if (value := getattr(arguments, name)) is not None}
    strategy = arguments.strategy or "ddpg"
    if arguments.pattern == "2:4":
        if "latency" not in given and given.setdefault("sparsity", 0.5) != 0.5:
            raise Error("--pattern 2:4 sets half of the weights to zero; leave out --sparsity")
        if arguments.strategy not in (None, "uniform") or arguments.history:
            raise Error("--pattern 2:4 leaves no ratios to choose; drop --strategy and --history")
        strategy = "uniform"
    if len(given) != 1:
        raise Error(
            "give one budget: --macs, --dram-bytes, --latency, --sparsity or --pattern 2:4"
            + ("; for two, prune the result again" if given else "")
        )
    ((measure, amount),) = given.items()
    if not 0 < amount < 1:
        option = measure.replace("_", "-")
        raise Error(f"--{option} takes a share between 0 and 1, such as 0.5, not {amount:g}")
    if arguments.pattern and measure not in ("sparsity", "latency"):
        raise Error("--pattern goes with --sparsity or --latency; other budgets remove channels")
    for name, least in (("episodes", 1), ("seed", 0), ("reward_samples", 1), ("recover", 0)):
        if (value := getattr(arguments, name)) is not None and value < least:
            raise Error(f"--{name.replace('_', '-')} takes {least} or more, not {value}")
    if arguments.history and strategy != "ddpg":
        raise Error(f"only the agent learns from --history; --strategy {strategy} does not")
    compiles = measure in ("dram_bytes", "latency")
    if (arguments.set or arguments.shape) and not (compiles or arguments.target):
        raise Error("--set and --shape go with --target, --dram-bytes or --latency")
    return Request(
        *(arguments.model, arguments.output, arguments.data, measure, amount),
        pattern=arguments.pattern or ("unstructured" if measure == "sparsity" else "channels"),
        test_data=arguments.test_data,
        target=arguments.target or (DEFAULT_TARGET if compiles else None),
        settings=parse_settings(arguments.set),
        shapes=parse_shapes(arguments.shape),
        strategy=strategy,
        episodes=arguments.episodes,
        seed=arguments.seed,
        reward_samples=arguments.reward_samples,
        history=arguments.history,
        ways=[way for way in _WAYS if not getattr(arguments, f"no_history_{way}")],
        classifier=arguments.classifier,
        recover=arguments.recover,
    )


def _summary(result: Mapping[str, Any]) -> str:
    from accc.runtime.errors import printable

    def table(rows: list[tuple[str, ...]]) -> list[str]:
        first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
        return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], rest)]) for row in rows]

    layers: list[tuple[str, ...]] = [("Layer", "Dense", "Kept", "Ratio")]
    for layer in result["layers"]:
        size, kept = layer["size"], layer["kept"]
        layers.append((printable(layer["name"]), f"{size:,}", f"{kept:,}", f"{kept / size:.2f}"))
    totals: list[tuple[str, ...]] = [("", "Dense", "Pruned", "Ratio")]
    for key in filter(result.__contains__, _LABELS):
        dense, pruned = result[key]["dense"], result[key]["pruned"]
        cells = [f"{x:.3g}" if key == "latency" else f"{x:,}" for x in (dense, pruned)]
        totals.append((_LABELS[key], *cells, f"{pruned / (dense or 1):.3f}"))
    for part in ("reward", "test"):
        scores = result[f"{part}_data"]
        for key in ("accuracy", "agreement", "relative_error") if scores else ():
            if scores["pruned"][key] is not None:
                label = f"{key.replace('_', ' ').capitalize()}, {scores['samples']} {part} samples"
                totals.append((label, *(f"{scores[x][key]:.1%}" for x in ("dense", "pruned")), ""))
    search = (
        f"Episodes: {result['episodes']}; best reward: {max(result['rewards']):.4f}; "
        f"uniform: {result['uniform_reward']:.4f}"
    )
    if (recovery := result["recovery"]) and recovery["kept"]:
        search += (
            f"\nRecovery: {recovery['steps']:,} steps took the reward from "
            f"{recovery['reward_before']:.4f} to {recovery['reward_after']:.4f}"
        )
    files = f"wrote {result['output']} and {result['plot']}"
    return "\n".join(map(str.rstrip, [*table(layers), "", *table(totals), "", search, files]))


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import progress, show
    from accc.tools.prune.job import Progress, prune

    request, printed = _request(arguments), -_PAUSE
    with progress() as step:

        def tick(line: str, last: bool) -> None:
            nonlocal printed
            if sys.stderr.isatty():
                step(line)
            elif time.monotonic() > printed + _PAUSE or last:
                print(f"accc: {line}", file=sys.stderr)
                printed = time.monotonic()

        result = prune(request, Progress(step, tick))
    show(arguments.json, result, _summary(result))
    return 0
