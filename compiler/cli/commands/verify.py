"""`accc verify`."""

import argparse
import time
from typing import Any

SUMMARY = "prove an accelerator's mappings against its ILA"
EXAMPLE = "accc verify --target vta"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="NAME|FILE", required=True, help="vta, flexasr, hlscnn or your own")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a target's setting")
    add("--mapping", metavar="OPERATION", help="only this one, such as linear")
    add("--timeout", metavar="SECONDS", type=float, default=60, help="Z3's limit for each result")


def execute(arguments: argparse.Namespace) -> int:
    from dataclasses import asdict

    from accc.cli.console import progress, show
    from accc.cli.options import parse_settings
    from accc.runtime.errors import Error, suggestion
    from accc.targets import load_target
    from accc.targets.offload.accelerators import blaming_users, load
    from accc.tools.verify import COUNTEREXAMPLE, PROVED, Claim, verify

    if not 0 < arguments.timeout < 1e6:
        raise Error(f"--timeout takes a positive number of seconds, not {arguments.timeout}")
    found = load(load_target(arguments.target, parse_settings(arguments.set)))
    mappings = [(name, mapping) for name, each in found.items() for mapping in each.mappings]
    operations = {mapping.operation for _, mapping in mappings}
    if arguments.mapping not in (None, *operations):
        raise Error(
            f"no mapping has {arguments.mapping!r}; {suggestion(arguments.mapping, operations)}"
        )
    proofs = []
    with progress() as step, blaming_users():
        for name, mapping in mappings:
            for layer in (
                mapping.examples() if arguments.mapping in (None, mapping.operation) else ()
            ):
                step(f"{name} {layer.operation}")
                start, verdict = (
                    time.perf_counter(),
                    verify(Claim.of(found[name], layer), arguments.timeout),
                )
                seconds = round(time.perf_counter() - start, 2)
                proofs.append(
                    {"accelerator": name, **asdict(layer), **asdict(verdict), "seconds": seconds}
                )
    if not proofs:
        raise Error("the mappings give no examples to prove")
    statuses = {proof["status"] for proof in proofs}
    status = COUNTEREXAMPLE if COUNTEREXAMPLE in statuses else max(statuses)
    show(arguments.json, {"status": status, "proofs": proofs}, "\n".join(map(_text, proofs)))
    return int(status != PROVED)


def _text(proof: dict[str, Any]) -> str:
    shapes = ", ".join("x".join(map(str, shape)) for shape in proof["shapes"])
    options = "".join(f", {key}={value}" for key, value in proof["options"].items())
    lines = [
        f"{proof['accelerator']} {proof['operation']}({shapes}{options}): {proof['status']}",
        f"formats: {', '.join(proof['numbers'][:-1])} -> {proof['numbers'][-1]}",
        f"abstracted: {', '.join(proof['abstracted']) or 'nothing'}",
        *filter(None, [proof["reason"]]),
    ]
    if found := proof["counterexample"]:
        lines.append(
            f"result{found['index']} is {found['actual']}, and should be {found['expected']}"
        )
        lines += [f"operand {i}: {x}"[:400] for i, x in enumerate(found["operands"])]
    return "\n  ".join(lines)
