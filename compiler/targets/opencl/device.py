"""What the OpenCL passes need to know of a device."""

from dataclasses import dataclass

# On a tiled nest: the `reason` why it is computed in this way, and its estimated `nanoseconds`.
MODELLED = "accc.modelled"
# The formats that kernels compute on as vectors.
VECTOR_FORMATS = ("float32", "int32", "int16", "int8", "uint8")
# The products of so many pairs of bytes are summed by one instruction.
QUAD = 4

VECTOR_WIDTHS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Device:
    """`kind` is gpu or cpu. `lanes` is how many floats a CPU's vector holds.

    The defaults describe a mid-range GPU, within the limits that nearly all GPUs share.
    """

    kind: str = "gpu"
    units: int = 40
    lanes: int = 1
    max_threads: int = 256
    local_bytes: int = 32 << 10

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"


# What is compiled for when no such device is present.
TYPICAL = {"gpu": Device(), "cpu": Device("cpu", 8, 8)}
