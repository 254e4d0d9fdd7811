"""OpenCL's part of the kernel printer: kernels, local memory, barriers and shared-out registers."""

from dataclasses import replace
from math import prod

from xdsl.ir import Block, Operation, SSAValue

from accc.backends.cfamily import scalars
from accc.backends.cfamily.addressing import Element
from accc.backends.cfamily.kernel import FAULT, VECTOR_BYTES, Array, KernelPrinter
from accc.backends.opencl.vectors import VectorPrinter
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.runtime.formats import width

_MAX_REGISTERS = 1024
# Elements after each row of a local tile, which spread its columns over the banks.
_ROW_PADDING = 4


def stored_type(format: str) -> str:
    """The size of OpenCL's `bool` is not defined."""
    return "uchar" if format == "bool" else scalars.type_name(format)


def parameter_list(kernel: KernelPrinter) -> str:
    lines = [
        f"    __global {'' if x in kernel.nest.outputs else 'const '}"
        f"{stored_type(format_of(x))}* restrict {name}"
        for x, name in kernel.parameters.items()
    ]
    checks = kernel.nest.checked_size is not None
    return ",\n".join([*lines, *[f"    __global int* restrict {FAULT}"] * checks])


class OpenclKernel(VectorPrinter):
    """A buffer in registers may stand outside the thread loops, and so outlive a barrier.

    Each work-item then holds its own part, and every use must cut it in the same way.
    """

    BLOCK_ID = "get_group_id(0)"
    THREAD_ID = "get_local_id(0)"
    # What does not fit the registers is private memory, which on a CPU is the stack.
    MAX_REGISTER_ELEMENTS = 8192

    def __init__(self, nest: lt.NestOp) -> None:
        super().__init__(nest)
        if self.parts > 1:
            raise self.refuse("OpenCL's work-groups cannot share a reduction")
        self.shared_bytes = 0
        self._alignment = f"__attribute__((aligned({max(VECTOR_BYTES, 4 * self.lanes)})))"
        self._local_declarations: list[str] = []
        self._shared_out: list[SSAValue] = []
        self._body = self.print()

    def source(self, entry: str) -> str:
        parameters = parameter_list(self)
        size = f"__attribute__((reqd_work_group_size({self.threads}, 1, 1)))"
        head = [f"__kernel {size} void {entry}(", parameters + ") {"]
        return "\n".join([*head, *self._local_declarations, *self._body, "}\n"])

    def declare_registers(self, format: str, name: str, count: int) -> str:
        return f"{stored_type(format)} {name}[{count}] {self._alignment};"

    def move_vector(self, target: Element, source: Element, lanes: int) -> str:
        stem = "float32" if source.format == "float32" else f"bits{8 * width(source.format)}"
        type = f"{stem}x{lanes}"
        return f"*{self.pointer(target, type)} = *{self.pointer(source, type)};"

    def fill_vector(self, target: Element, value: str, lanes: int) -> str:
        return f"for (int i = 0; i < {lanes}; ++i) (&{self.place(target)})[i] = {value};"

    def may_distribute(self, loop: lt.ForOp) -> bool:
        """Work-items can share a reduced dimension while they only copy."""
        return not any(isinstance(op, lt.LeafOp | lt.AccumulateOp) for op in loop.walk())

    def block(self, block: Block) -> None:
        loop = block.parent_op()
        if isinstance(loop, lt.ForOp) and loop.kind_name == "thread":
            for tile in self._shared_out:
                self.arrays[tile] = replace(self.arrays[tile], origin=self.corner())
        super().block(block)

    def op(self, op: Operation) -> None:
        match op:
            case lt.BufferOp() if op.over and op.level.data == "shared" and not self.in_thread:
                self._declare_local(op)
            case lt.BufferOp() if op.over and op.level.data == "registers" and not self.in_thread:
                self._share_out(op)
            case lt.AccumulateOp() if self._in_registers(op.accumulator) and self._is_fresh(op):
                self.initialise(op, prod(self.arrays[op.accumulator].shape))
                self.block(op.body.block)
                self.block(op.epilogue.block)
            case lt.BarrierOp():
                self.out.line("barrier(CLK_LOCAL_MEM_FENCE);")
            case _:
                super().op(op)

    def _is_fresh(self, op: lt.AccumulateOp) -> bool:
        """Whether the reduction fills all of its buffer, from start to end."""
        split = any(x.dim.data in self.nest.reduced and x.trips > 1 for x in op.loops)
        return not split and lt.tile_op(op.accumulator).loops == op.loops

    def _declare_local(self, op: lt.BufferOp) -> None:
        """OpenCL wants local arrays at the top of the kernel."""
        array, format = self.declare(op), format_of(op.result)
        shape = list(array.shape)
        if shape and shape[-1] % _ROW_PADDING == 0:
            shape[-1] += _ROW_PADDING
        self.arrays[op.result] = replace(array, shape=shape)
        self.local_arrays.add(array.name)
        self.shared_bytes += prod(shape) * width(format)
        declaration = self.declare_registers(format, array.name, prod(shape))
        self._local_declarations.append(f"  __local {declaration}")

    def _share_out(self, op: lt.BufferOp) -> None:
        assert op.over is not None
        users = [use.operation for use in op.result.uses]
        chains = [
            user.loops[len(op.loops) :] for user in users if isinstance(user, lt.LeafOp | lt.CopyOp)
        ]
        cuts = {
            tuple(
                (x.dim.data, x.step.data, x.trips, x.kind_name)
                for x in chain
                if x.kind_name == "thread" or x.dim.data in op.over.data
            )
            for chain in chains
        }
        cut = cuts.pop() if len(cuts) == 1 else None
        if not cut or any(x[3] != "thread" for x in cut) or prod(x[2] for x in cut) > self.threads:
            raise self.refuse(
                "registers outside the thread loops must be used in the same thread loops "
                "everywhere, with a work-item for each iteration"
            )
        steps = {dim: step for dim, step, *_ in cut}
        shape = [min(self.spans[d].size, steps.get(d, self.spans[d].size)) for d in op.over.data]
        if prod(shape) > _MAX_REGISTERS:
            raise self.refuse(f"{prod(shape)} elements do not fit a thread; use smaller steps")
        name = self.out.name(op.result.name_hint)
        self.arrays[op.result] = Array(name, op.over.data, shape, self.corner())
        self._shared_out.append(op.result)
        self.out.line(self.declare_registers(format_of(op.result), name, prod(shape)))
