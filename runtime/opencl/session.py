"""Runs an OpenCL program: its kernels in order, on one queue."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.errors import Error, UnavailableError
from accc.runtime.formats import Array, numpy_type
from accc.runtime.opencl.device import (
    build_program,
    context_of,
    find_device,
    import_opencl,
    kind_of,
)
from accc.runtime.session import Session

# Before a kernel, this makes it work in groups of any size that divides its own.
_REGROUPED = """\
#undef get_group_id
#undef get_local_id
#define get_group_id(axis) (get_global_id(axis) / {threads})
#define get_local_id(axis) (get_global_id(axis) % {threads})
#define reqd_work_group_size(x, y, z) vec_type_hint(float)
"""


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
        with self._using_device():
            programs = self._build(artifact)
            context = context_of(device)
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = cl.CommandQueue(context, properties=profiling)
            self._buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, n) for n in plan["bytes"]]
            for handle, weight in artifact.weights().items():
                self._upload(plan["weights"][handle], weight)
            self._launches = [self._bind(x, *programs[x["kernel"]]) for x in plan["launches"]]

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

    def _build(self, artifact: Artifact) -> list[tuple[Any, int]]:
        """For each kernel, its program and the size of its work-groups.

        A device limits that size, and its compiler may lower the limit for a kernel with many
        registers. Work-items that share no memory can be regrouped to fit.
        """
        entries, device = self._plan["kernels"], self._device
        prelude = _numbered(artifact, self._plan["prelude"])
        most = min(device.max_work_group_size, device.max_work_item_sizes[0])
        fitting = [x for x in entries if x["threads"] <= most]
        for entry in entries:
            if entry["shared_bytes"] > device.local_mem_size:
                raise self._too_large(entry, f"{device.local_mem_size} bytes of local memory")
        whole = build_program(
            device, "\n".join([prelude, *(_numbered(artifact, x["file"]) for x in fitting)])
        )

        def limit(program: Any, entry: Mapping[str, Any]) -> int:
            kernel = self._cl.Kernel(program, entry["entry"])
            size = self._cl.kernel_work_group_info.WORK_GROUP_SIZE
            return int(min(most, kernel.get_work_group_info(size, device)))

        built = []
        for entry in entries:
            threads = entry["threads"]
            allowed = limit(whole, entry) if threads <= most else most
            if threads <= allowed:
                built.append((whole, threads))
                continue
            if entry["shared_bytes"]:
                raise self._too_large(
                    entry, f"{allowed} work-items", f"--set max_threads={allowed}"
                )
            source = [
                prelude,
                _REGROUPED.format(threads=threads),
                _numbered(artifact, entry["file"]),
            ]
            own = build_program(device, "\n".join(source))
            built.append((own, max(n for n in range(1, limit(own, entry) + 1) if threads % n == 0)))
        return built

    def _too_large(self, entry: Mapping[str, Any], limit: str, option: str = "") -> Error:
        return UnavailableError(
            f"{entry['file']} needs {entry['threads']} work-items and {entry['shared_bytes']} "
            f"bytes of local memory, and {self._device.name.strip()} gives it {limit}; compile the "
            f"model on this machine{option and ', with '}{option}"
        )

    def _bind(
        self, launch: Mapping[str, Any], program: Any, group: int
    ) -> tuple[Any, tuple[int], tuple[int]]:
        """A kernel with its arguments set, its global size and its local size."""
        entry = self._plan["kernels"][launch["kernel"]]
        kernel = self._cl.Kernel(program, entry["entry"])
        for position, buffer in enumerate(launch["buffers"]):
            kernel.set_arg(position, self._buffers[buffer])
        return kernel, (entry["blocks"] * entry["threads"],), (group,)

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
        faults = self._plan.get("faults", ())
        with self._using_device():
            for run in range(runs):
                for buffer, stack in zip(self._plan["inputs"], inputs, strict=True):
                    self._upload(buffer, stack[run, ...])
                word = np.zeros(1, np.int32)
                for buffer, _ in faults:
                    self._upload(buffer, word)
                self._launch_kernels()
                for buffer, error in faults:
                    self._cl.enqueue_copy(self._queue, word, self._buffers[buffer])
                    if word[0]:
                        raise Error(error)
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
