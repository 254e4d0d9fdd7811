"""Runs a plan's steps on one OpenCL device, in either form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact, TensorSpec
from accc.runtime.errors import Error, UnavailableError
from accc.runtime.formats import Array, numpy_type
from accc.runtime.fpga.image import PORTABLE
from accc.runtime.opencl.device import build_program, context_of, import_opencl, kind_of

# Work-items of a group, in the portable form on a GPU.
_TEAM = 64

# A kernel with its arguments set, its global size and its local size.
_Launch = tuple[Any, tuple[int], tuple[int]]


class Executor:
    """With a `program` of the channel design, runs that; otherwise builds the portable form."""

    def __init__(self, artifact: Artifact, device: Any, program: Any = None) -> None:
        self._cl = cl = import_opencl()
        self._plan = plan = artifact.json(PLAN)
        self._outputs = [TensorSpec.from_json(spec) for spec in artifact.manifest["outputs"]]
        self._device, self.is_portable = device, program is None
        self._spills = self.is_portable and plan["on_chip_bytes"] > device.local_mem_size
        if self.is_portable:
            if plan["float64"] and not device.double_fp_config:
                raise UnavailableError(f"the program uses float64, which {self._name} lacks")
            source = artifact.path(PORTABLE).read_text("utf-8")
            program = build_program(device, "#define SPILL\n" * self._spills + source)
        with self._using_device():
            context, flags = context_of(device), cl.mem_flags.READ_WRITE
            self._queues = [cl.CommandQueue(context) for _ in range(4)]
            self._buffers = [cl.Buffer(context, flags, size) for size in plan["bytes"]]
            self._groups, size = 2 * device.max_compute_units, max(plan["on_chip_bytes"], 1)
            self._chips = (
                cl.Buffer(context, flags, self._groups * size)
                if self._spills
                else cl.LocalMemory(size)
            )
            for handle, weight in artifact.weights().items():
                self._upload(plan["weights"][handle], weight)
            self._steps = [self._bind(program, step) for step in plan["steps"]]

    @property
    def _name(self) -> str:
        return str(self._device.name.strip())

    @contextmanager
    def _using_device(self) -> Iterator[None]:
        try:
            yield
        except self._cl.Error as error:
            raise UnavailableError(
                f"{self._name} cannot run the program, which needs "
                f"{sum(self._plan['bytes']):,} bytes: {error}"
            ) from error

    def _bind(self, program: Any, step: Mapping[str, Any]) -> list[_Launch]:
        layer = [np.array(step["layer"], np.uint32).tobytes()] if step["layer"] else []

        def kernel(name: str, buffers: Sequence[int], *more: Any) -> Any:
            made = self._cl.Kernel(program, name)
            for i, value in enumerate([*layer, *(self._buffers[x] for x in buffers), *more]):
                made.set_arg(i, value)
            return made

        if not (layer and self.is_portable):
            return [(kernel(name, buffers), (1,), (1,)) for name, buffers in step["calls"]]
        engine = kernel("engine", [x for _, buffers in step["calls"] for x in buffers], self._chips)
        most = engine.get_work_group_info(
            self._cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device
        )
        team = 1 if kind_of(self._device) == "cpu" else min(_TEAM, most)
        return [(engine, (self._groups * team,), (team,))]

    def _upload(self, buffer: int, array: Array) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._cl.enqueue_copy(self._queues[0], self._buffers[buffer], data)

    def _download(self, buffer: int, shape: Sequence[int], format: str) -> Array:
        array = np.empty(shape, numpy_type(format))
        self._cl.enqueue_copy(
            self._queues[0], array.reshape(-1).view(np.uint8), self._buffers[buffer]
        )
        return array

    def run(
        self, inputs: Sequence[Array], after: Callable[[int, Array], None] | None = None
    ) -> list[Array]:
        """`after` gets each step's result."""
        self.start(inputs)
        for number in range(len(self._steps)):
            if (result := self.step(number, after is not None, False)) is not None and after:
                after(number, result)
        return self.finish()

    def start(self, inputs: Sequence[Array]) -> None:
        with self._using_device():
            for buffer, array in zip(self._plan["inputs"], inputs, strict=True):
                self._upload(buffer, array)
            for buffer, _ in self._plan.get("faults", ()):
                self._upload(buffer, np.zeros(1, np.int32))
            # A blocking write may return before its data is where other queues read it.
            self._queues[0].finish()
            self._before: list[Any] = []

    def step(self, number: int, fetch: bool, wait: bool) -> Array | None:
        """Enqueue a step. With `fetch`, give its result."""
        with self._using_device():
            # The kernels of a step wait on each other's channels, so each needs its own queue.
            pairs = list(zip(self._queues, self._steps[number], strict=False))
            enqueue = self._cl.enqueue_nd_range_kernel
            self._before = [enqueue(queue, *each, wait_for=self._before) for queue, each in pairs]
            for queue, _ in pairs:
                queue.flush()
            if fetch or wait:
                self._cl.wait_for_events(self._before)
            buffer, count, format = self._plan["steps"][number]["result"]
            return self._download(buffer, [count], format) if fetch else None

    def finish(self) -> list[Array]:
        with self._using_device():
            for queue in self._queues:
                queue.finish()
            for buffer, error in self._plan.get("faults", ()):
                if self._download(buffer, [1], "int32")[0]:
                    raise Error(error)
            ends = zip(self._plan["outputs"], self._outputs, strict=True)
            return [self._download(buffer, spec.shape, spec.dtype) for buffer, spec in ends]


def load_image(device: Any, image: bytes) -> Any:
    """Raises pyopencl's error if the image is not for this device."""
    return import_opencl().Program(context_of(device), [device], [image]).build()
