"""The `accc-opt` command: `xdsl-opt` with accc's dialects, passes, weights and locations."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import DiagnosticException, ParseError, PassFailedException
from xdsl.xdsl_opt_main import xDSLOptMain

from accc.dialects import program
from accc.dialects.text import diagnostic, from_text, to_text
from accc.dialects.weights import Weights, attach_weights
from accc.passes.registry import DIALECTS, PASSES
from accc.runtime.artifact import write_weights
from accc.runtime.errors import Error


class _Opt(xDSLOptMain):
    def register_all_dialects(self) -> None:
        super().register_all_dialects()
        for name in DIALECTS.keys() - set(self.ctx.registered_dialect_names):
            self.ctx.register_dialect(name, DIALECTS[name])

    def register_all_passes(self) -> None:
        super().register_all_passes()
        self.available_passes.update(PASSES)

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        super().register_all_arguments(arg_parser)
        arg_parser.epilog = "example: accc-opt out/nn.mlir -p nn-fuse,convert-nn-to-looptree"
        arg_parser.add_argument(
            "--seed-weights", action="store_true", help="Give random values to missing weights"
        )
        arg_parser.add_argument(
            "--save-weights",
            metavar="FILE",
            help="Write the weights, beside the output, to a new file",
        )

    def parse_chunk(
        self, chunk: IO[bytes], file_extension: str, start_offset: int = 0
    ) -> ModuleOp | None:
        if file_extension != "mlir":
            return super().parse_chunk(chunk, file_extension, start_offset)
        return from_text(self.ctx, chunk.read().decode("utf-8-sig"), self.get_input_name())

    def apply_passes(self, prog: ModuleOp) -> None:
        folder = Path(self.args.input_file or "").parent
        try:
            attach_weights(self.ctx, weights := Weights.open(prog, folder, self.args.seed_weights))
            super().apply_passes(prog)
            if self.args.save_weights:
                path = Path(self.args.save_weights)
                if path.exists():
                    raise Error(f"{path} exists; name a new file")
                write_weights(path, weights.used_by(prog))
                prog.attributes[program.WEIGHTS] = program.to_attribute(path.name)
        except Error as error:
            raise PassFailedException(str(error)) from error

    def output_resulting_program(self, prog: ModuleOp) -> str:
        if self.args.target == "mlir" and not (
            self.args.print_op_generic or self.args.print_debuginfo
        ):
            return to_text(prog)
        return super().output_resulting_program(prog)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _Opt("Run passes of accc and xDSL on MLIR text.", argv).run()
    except (DiagnosticException, ParseError, ValueError, OSError) as error:
        print(f"accc-opt: error: {diagnostic(error)}", file=sys.stderr)
        return 2
    return 0
