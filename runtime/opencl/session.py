"""Runs an OpenCL program: its kernels in order, on one queue."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.errors import UnavailableError
from accc.runtime.formats import Array, numpy_type
from accc.runtime.opencl.device import (
    build_program,
    context_of,
    find_device,
    import_opencl,
    kind_of,
)
from accc.runtime.session import Session


class OpenclSession(Session):
    WATCHES = True

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self._cl = cl = import_opencl()
        self._plan = plan = artifact.json(PLAN)
        self._device = device = find_device(plan["device"], plan["kind"])
        self._lock = threading.Lock()
        if plan["float64"] and not device.double_fp_config:
            raise UnavailableError(f"the program uses float64, which {device.name.strip()} lacks")
        files = [plan["prelude"], *(kernel["file"] for kernel in plan["kernels"])]
        program = build_program(device, "\n".join(_numbered(artifact, name) for name in files))
        with self._using_device():
            context = context_of(device)
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = cl.CommandQueue(context, properties=profiling)
            self._buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, n) for n in plan["bytes"]]
            for handle, weight in artifact.weights().items():
                self._upload(plan["weights"][handle], weight)
            self._launches = [self._bind(program, launch) for launch in plan["launches"]]

    @contextmanager
    def _using_device(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except self._cl.Error as error:
            raise UnavailableError(
                f"{self._device.name.strip()} cannot run the program, which needs "
                f"{sum(self._plan['bytes']):,} bytes: {error}"
            ) from error

    def _bind(self, program: Any, launch: Mapping[str, Any]) -> tuple[Any, tuple[int], tuple[int]]:
        """A kernel with its arguments set, its global size and its local size."""
        entry = self._plan["kernels"][launch["kernel"]]
        if entry["threads"] > self._device.max_work_group_size or (
            entry["shared_bytes"] > self._device.local_mem_size
        ):
            raise UnavailableError(
                f"{entry['file']} needs {entry['threads']} work-items and {entry['shared_bytes']} "
                f"bytes of local memory, more than {self._device.name.strip()} has; compile the "
                "model on this machine"
            )
        kernel = self._cl.Kernel(program, entry["entry"])
        for position, buffer in enumerate(launch["buffers"]):
            kernel.set_arg(position, self._buffers[buffer])
        return kernel, (entry["blocks"] * entry["threads"],), (entry["threads"],)

    def _upload(self, buffer: int, array: Array) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._cl.enqueue_copy(self._queue, self._buffers[buffer], data)

    def _launch_kernels(self) -> list[Any]:
        enqueue = self._cl.enqueue_nd_range_kernel
        events = []
        for layer, launch in enumerate(self._launches):
            events.append(enqueue(self._queue, *launch))
            if self.watch:
                buffer, shape, format = self._plan["launches"][layer]["result"]
                data = np.empty(shape, numpy_type(format)).reshape(-1)
                self._cl.enqueue_copy(self._queue, data.view(np.uint8), self._buffers[buffer])
                self.watch(layer, data)
        return events

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        outputs = [np.empty((runs, *spec.shape), numpy_type(spec.dtype)) for spec in self._outputs]
        with self._using_device():
            for run in range(runs):
                for buffer, stack in zip(self._plan["inputs"], inputs, strict=True):
                    self._upload(buffer, stack[run, ...])
                self._launch_kernels()
                for buffer, stack in zip(self._plan["outputs"], outputs, strict=True):
                    part = stack[run, ...].reshape(-1).view(np.uint8)
                    self._cl.enqueue_copy(self._queue, part, self._buffers[buffer])
        self.counters = {"kernel_launches": runs * len(self._launches)}
        return outputs

    def _kernel_seconds(self) -> list[float]:
        """Run again on the last inputs, and give each launch's time by the device's own clock.

        A CPU gives one total, less the share of it in which other programs had the cores.
        """
        with self._using_device():
            start = time.process_time()
            events = self._launch_kernels()
            self._queue.finish()
            used = time.process_time() - start
        times = [(event.profile.end - event.profile.start) * 1e-9 for event in events]
        if kind_of(self._device) != "cpu" or not used:
            return times
        blocks = np.array([total // each for _, (total,), (each,) in self._launches])
        cores = blocks / np.ceil(blocks / self._device.max_compute_units)
        return [sum(times) * used / max(float(cores @ times), used)]


def _numbered(artifact: Artifact, name: str) -> str:
    """A file's text, marked so that the compiler's messages name it."""
    return f'#line 1 "{name}"\n{artifact.path(name).read_text("utf-8")}'


SESSION = OpenclSession
