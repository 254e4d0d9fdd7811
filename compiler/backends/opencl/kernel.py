"""OpenCL's part of the kernel printer."""

from accc.backends.cfamily import scalars
from accc.backends.cfamily.addressing import Element
from accc.backends.cfamily.kernel import VECTOR_BYTES, KernelPrinter
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.runtime.formats import width


def stored_type(format: str) -> str:
    """The size of OpenCL's `bool` is not defined."""
    return "uchar" if format == "bool" else scalars.type_name(format)


class OpenclKernel(KernelPrinter):
    BLOCK_ID = "get_group_id(0)"
    THREAD_ID = "get_local_id(0)"

    def __init__(self, nest: lt.NestOp) -> None:
        super().__init__(nest)
        if self.parts > 1:
            raise self.refuse("OpenCL's work-groups cannot share a reduction")
        self.shared_bytes = 0
        self._body = self.print()

    def source(self, entry: str) -> str:
        parameters = ",\n".join(
            f"    __global {'' if x in self.nest.outputs else 'const '}"
            f"{stored_type(format_of(x))}* restrict {name}"
            for x, name in self.parameters.items()
        )
        size = f"__attribute__((reqd_work_group_size({self.threads}, 1, 1)))"
        return "\n".join([f"__kernel {size} void {entry}(", parameters + ") {", *self._body, "}\n"])

    def declare_registers(self, format: str, name: str, count: int) -> str:
        return f"{stored_type(format)} {name}[{count}] __attribute__((aligned({VECTOR_BYTES})));"

    def _vector(self, element: Element, lanes: int) -> str:
        space = "__global " if element.array in self.parameters.values() else ""
        stem = "float32" if element.format == "float32" else f"bits{8 * width(element.format)}"
        return f"*({space}{stem}x{lanes}*)&{self.place(element)}"

    def move_vector(self, target: Element, source: Element, lanes: int) -> str:
        return f"{self._vector(target, lanes)} = {self._vector(source, lanes)};"

    def fill_vector(self, target: Element, value: str, lanes: int) -> str:
        return f"for (int i = 0; i < {lanes}; ++i) (&{self.place(target)})[i] = {value};"
