"""`accc run`."""

import argparse
import logging
from pathlib import Path

SUMMARY = "run a compiled folder"
EXAMPLE = "accc run out --input image=cat.npy -o logits.npz"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR")
    add("--input", metavar="NAME=FILE", action="append", default=[], help="default: random")
    add("--seed", type=int, default=0, help="of the random inputs")
    add("-o", "--output", metavar="OUT.npz", help="save the outputs")
    add("--trace", metavar="DIR", help="write each accelerator's trace into a new folder")
    add("--timeline", metavar="FILE.json", help="write when each instruction runs, for Perfetto")
    add("--rtl", action="store_true", help="run on the chip's Verilog, beside the ILA")


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import show
    from accc.cli.execution import outputs_file, run_folder, save_outputs
    from accc.cli.timeline import check_timeline, save_timeline
    from accc.cli.traces import check_trace_folder, save_traces
    from accc.runtime.session import shape_text
    from accc.tools.overflow import first_overflow

    if arguments.output:
        outputs_file(Path(arguments.output)).check()
    if arguments.trace:
        check_trace_folder(Path(arguments.folder), Path(arguments.trace))
    if arguments.timeline:
        check_timeline(Path(arguments.folder), Path(arguments.timeline), arguments.output)
    session, inputs, outputs, seconds = run_folder(arguments, arguments.rtl)
    counters = session.counters
    if overflow := first_overflow(Path(arguments.folder), session, inputs):
        logging.getLogger("accc").warning(
            f"finite inputs first overflow float16 in {overflow!r}, so the outputs cannot be "
            "trusted; compile in bfloat16 or float32"
        )
    if arguments.trace:
        save_traces(Path(arguments.trace), session, inputs)
    if arguments.timeline:
        save_timeline(Path(arguments.timeline), session)
    if arguments.output:
        save_outputs(Path(arguments.output), outputs)
    described = {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in outputs.items()}
    lines = [f"{name!r}: {shape_text(x.shape)} {x.dtype}" for name, x in outputs.items()]
    lines += [f"time: {seconds:.4g} s", *(f"{key}: {n:,}" for key, n in counters.items())]
    result = {"seconds": seconds, "counters": counters, "outputs": described}
    result |= {"float16_overflow": overflow} if overflow else {}
    show(arguments.json, result, "\n".join(lines))
    return 0
