"""The IR as text, with the locations that name a model's nodes."""

import io
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp, UnknownLoc
from xdsl.dialects.func import Func
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.printer import Printer

from accc.dialects.accel import ACCEL
from accc.dialects.cuda import CUDA
from accc.dialects.looptree import LOOPTREE
from accc.dialects.nn import NN
from accc.dialects.released import upgrade


def new_context() -> Context:
    ctx = Context()
    for dialect in (Builtin, Func, NN, LOOPTREE, ACCEL, CUDA):
        ctx.load_dialect(dialect)
    return ctx


class _Printer(Printer):
    """Prints the locations that are known, without `loc(unknown)` on every other line."""

    def print_op(self, op: Operation) -> None:
        super().print_op(op)
        if not isinstance(op.location, UnknownLoc):
            self.print_string(" ")
            self.print_attribute(op.location)


class _Parser(Parser):
    """xDSL prints text beyond ASCII as escaped UTF-8, and would read that back as bytes."""

    def parse_optional_str_literal(self) -> str | None:
        if (text := super().parse_optional_str_literal()) is not None:
            return text
        position = self.pos
        if (data := self.parse_optional_bytes_literal()) is None:
            return None
        try:
            return data.decode()
        except UnicodeDecodeError:
            self._resume_from(position)
            return None


def to_text(op: Operation) -> str:
    stream = io.StringIO()
    _Printer(stream).print_op(op)
    return stream.getvalue() + "\n"


def from_text(ctx: Context, text: str, name: str = "<text>") -> ModuleOp:
    upgrade(module := _Parser(ctx, text, name).parse_module())
    return module


def diagnostic(error: Exception) -> str:
    """The message of one of xDSL's errors, with the op that it points at but not all the IR."""
    notes = "\n".join(getattr(error, "__notes__", ())).splitlines()
    culprit = [line.strip() for line, below in pairwise(notes) if "^^^" in below]
    return "\n  ".join([str(error).strip(), *culprit[:1]])
