"""Measures a device's roofline: its rate of multiply-adds, and how fast it reads each size of data.

OpenCL tells neither, and the second depends on which cache the data fits.
"""

from typing import Any

import numpy as np

from accc.runtime.opencl.device import build_program, import_opencl, kind_of

_ROUNDS, _SUMS, _STEPS, _READS = 7, 12, 4096, 16
_LEAST_BYTES, _MOST_BYTES = 1 << 10, 1 << 27
_SOURCE = """
kernel void multiply_add(global VECTOR *out, float factor) {
    VECTOR sums[SUMS], total = 0;
    _Pragma("unroll") for (int j = 0; j < SUMS; j++) sums[j] = (float)(get_global_id(0) + j);
    for (int i = 0; i < STEPS; i++)
        _Pragma("unroll") for (int j = 0; j < SUMS; j++) sums[j] = sums[j] * factor + factor;
    _Pragma("unroll") for (int j = 0; j < SUMS; j++) total += sums[j];
    if (total.s0 < 0) *out = total;
}

kernel void read(global VECTOR *data, uint apart, uint step) {
    VECTOR total = 0;
    _Pragma("unroll") for (int i = 0; i < READS; i++)
        total += data[get_global_id(0) * apart + i * step];
    if (total.s0 < 0) *data = total;
}
"""


class Roofline:
    def __init__(self, queue: Any) -> None:
        self._cl, self._queue, device = import_opencl(), queue, queue.device
        self._on_cpu = kind_of(device) == "cpu"
        self._lanes = min(max(device.native_vector_width_float, 4), 16)
        sizes = {"VECTOR": f"float{self._lanes}", "SUMS": _SUMS, "STEPS": _STEPS, "READS": _READS}
        defines = "".join(f"#define {name} {x}\n" for name, x in sizes.items())
        self._program = build_program(device, defines + _SOURCE)
        self._reading: dict[int, float] = {}
        # A CPU's driver would turn a larger group into loops that spill the sums.
        each, group = (64, (1,)) if self._on_cpu else (2048, None)
        items = device.max_compute_units * each
        seconds = self._least("multiply_add", items, group, self._zeros(64), np.float32(0.5))
        self._rate = items * self._lanes * _SUMS * _STEPS / seconds

    def seconds(self, multiply_adds: int, size: int) -> float:
        """The longer of doing so many operations, and of a kernel that reads `size` bytes."""
        timed = min(1 << max(size, _LEAST_BYTES).bit_length() - 1, _MOST_BYTES)
        if timed not in self._reading:
            items = timed // (4 * self._lanes * _READS)
            steps = map(np.uint32, (_READS, 1) if self._on_cpu else (1, items))
            self._reading[timed] = self._least("read", items, None, self._zeros(timed), *steps)
        return max(multiply_adds / self._rate, self._reading[timed] * max(size // timed, 1))

    def _zeros(self, size: int) -> Any:
        flags = self._cl.mem_flags.READ_WRITE | self._cl.mem_flags.COPY_HOST_PTR
        return self._cl.Buffer(self._queue.context, flags, hostbuf=np.zeros(size, np.uint8))

    def _least(self, name: str, items: int, group: tuple[int] | None, *arguments: Any) -> float:
        kernel = self._cl.Kernel(self._program, name)
        events = [kernel(self._queue, (items,), group, *arguments) for _ in range(_ROUNDS)]
        self._queue.finish()
        return max(min(map(seconds_of, events)), 1e-9)


def seconds_of(event: Any) -> float:
    return float(event.profile.end - event.profile.start) * 1e-9
