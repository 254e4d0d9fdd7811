"""Prints a nest as a single work-item kernel, whose loops the FPGA pipelines."""

from dataclasses import replace

from xdsl.ir import SSAValue

from accc.backends.cfamily.kernel import Array, KernelPrinter
from accc.backends.opencl.kernel import parameter_list, stored_type
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of

# The vendor's compiler pipelines every loop unless it is told not to.
_SEQUENTIAL = "#pragma disable_loop_pipelining"


class StreamKernel(KernelPrinter):
    """A buffer in registers that a pipelined loop steps through becomes a shift register.

    The loop then always works on the register's head, and a value comes back to it only after the
    others have, which hides the latency of its update.
    """

    def __init__(self, nest: lt.NestOp) -> None:
        super().__init__(nest)
        kinds = {op.kind_name for op in self.nest.walk() if isinstance(op, lt.ForOp)}
        if self.threads != 1 or not kinds <= {"sequential", "pipelined", "unrolled"}:
            raise self.refuse(
                "a kernel beside the engine has `threads 1`, and loops that are sequential, "
                "pipelined or unrolled"
            )
        self.in_thread = True
        self._shifted: dict[lt.ForOp, SSAValue] = {}
        self.block(self.nest.body.block)

    def declare_registers(self, format: str, name: str, count: int) -> str:
        return f"{stored_type(format)} {name}[{count}];"

    def text(self, entry: str, vendor: bool) -> str:
        parameters = parameter_list(self)
        lines = [x for x in self.out.lines if vendor or x.strip() != _SEQUENTIAL]
        if vendor and lines[0].lstrip().startswith("for "):
            lines.insert(0, "  #pragma loop_coalesce")
        head = f"{'TASK' if vendor else '__kernel'} void {entry}("
        return "\n".join([head, parameters + ") {", *lines, "}\n"])

    def declare(self, op: lt.StorageOp) -> Array:
        array = super().declare(op)
        users = [use.operation for use in op.result.uses]
        inner = [
            [loop for loop in user.loops[len(op.loops) :] if loop.dim.data in array.dims]
            for user in users
            if isinstance(user, lt.LeafOp | lt.CopyOp)
        ]
        loops = [each[0] for each in inner if len(each) == 1]
        alike = {(loop.kind_name, loop.step.data) for loop in loops}
        if len(array.dims) == 1 and len(loops) == len(inner) and len(alike) == 1:
            kind, step = alike.pop()
            if kind == "pipelined" and loops[0].trips > 1:
                self._shifted |= dict.fromkeys(loops, op.result)
                array = self.arrays[op.result] = replace(array, shape=[step * loops[0].trips])
        return array

    def _vector_lanes(self, op: lt.CopyOp, dim: str) -> int:
        """The vendor's compiler joins unrolled accesses itself, into wider ones than vectors."""
        return 1

    def loop(self, loop: lt.ForOp) -> None:
        if loop.kind_name == "sequential" and loop.trips > 1:
            self.out.line(_SEQUENTIAL)
        if loop not in self._shifted:
            return super().loop(loop)
        tile, dim, step = self._shifted[loop], loop.dim.data, loop.step.data
        whole = self.arrays[tile]
        with self.repeat(dim, loop.trips, False) as counter:
            with self.iteration(loop, counter):
                self.arrays[tile] = replace(whole, origin={dim: self.spans[dim].start})
                self.block(loop.body.block)
            self.out.line("// Rotate the shift register.")
            with self.repeat("lane", step) as lane:
                head = self.out.name("head")
                self.out.line(
                    f"const {stored_type(format_of(tile))} {head} = {whole.name}[{lane}];"
                )
                with self.repeat("stage", loop.trips - 1) as stage:
                    at = stage * step + lane
                    self.out.line(f"{whole.name}[{at}] = {whole.name}[{at + step}];")
                self.out.line(f"{whole.name}[{lane + whole.shape[0] - step}] = {head};")
        self.arrays[tile] = whole
