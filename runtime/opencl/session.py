"""Runs an OpenCL program: its kernels in order, on one queue."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact, TensorSpec
from accc.runtime.errors import Error, UnavailableError
from accc.runtime.formats import Array, numpy_type
from accc.runtime.opencl.device import (
    build_program,
    context_of,
    find_device,
    import_opencl,
    kind_of,
)
from accc.runtime.opencl.roofline import Roofline, seconds_of
from accc.runtime.session import Session, Step, Store

_TIMED_ROUNDS = 5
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
        self._lock = artifact.shared.setdefault("lock", threading.Lock())
        if plan["float64"] and not device.double_fp_config:
            raise UnavailableError(f"the program uses float64, which {device.name.strip()} lacks")
        with self._using_device():
            programs = self._build(artifact)
            context = context_of(device)
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            if "queue" not in artifact.shared:
                artifact.shared["queue"] = cl.CommandQueue(context, properties=profiling)
            self._queue = artifact.shared["queue"]
            self._buffers = self._allocate(artifact)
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

    def _buffer(self, size: int, content: Array | None = None) -> Any:
        buffer = self._cl.Buffer(self._queue.context, self._cl.mem_flags.READ_WRITE, size)
        if content is not None:
            self._cl.enqueue_copy(self._queue, buffer, _bytes(content))
        return buffer

    def _allocate(self, artifact: Artifact) -> list[Any]:
        """The programs of a folder share their weights, and take turns in the other buffers."""
        sizes, buffers = self._plan["bytes"], {}
        stored, pool = (artifact.shared.setdefault(key, {}) for key in ("stored", "pool"))
        for handle, weight in artifact.weights().items():
            if (name := artifact.stored_name(handle)) not in stored:
                stored[name] = self._buffer(weight.nbytes, weight)
            buffers[self._plan["weights"][handle]] = stored[name]
        others = sorted(set(range(len(sizes))) - set(buffers), key=lambda i: -sizes[i])
        for rank, i in enumerate(others):
            if rank not in pool or pool[rank].size < sizes[i]:
                pool[rank] = self._buffer(sizes[i])
            buffers[i] = pool[rank]
        return [buffers[i] for i in range(len(sizes))]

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
        self._cl.enqueue_copy(self._queue, self._buffers[buffer], _bytes(array))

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

    def _launch_checked(self) -> None:
        faults, word = self._plan.get("faults", ()), np.zeros(1, np.int32)
        for buffer, _ in faults:
            self._upload(buffer, word)
        self._launch_kernels()
        for buffer, error in faults:
            self._cl.enqueue_copy(self._queue, word, self._buffers[buffer])
            if word[0]:
                raise Error(error)

    def hold(self, x: Array) -> Any:
        with self._using_device():
            return self._buffer(x.nbytes, x)

    def fetch(self, held: Any, spec: TensorSpec) -> Array:
        with self._using_device():
            return self._download(held, spec)

    def _download(self, buffer: Any, spec: TensorSpec) -> Array:
        x = np.empty(spec.shape, numpy_type(spec.dtype))
        self._cl.enqueue_copy(self._queue, _bytes(x), buffer)
        return x

    def bind(self, held: Mapping[int, Any], stores: Sequence[Store]) -> Step:
        return partial(self._step, held, stores)

    def _step(
        self, held: Mapping[int, Any], stores: Sequence[Store], fed: Sequence[Array], cached: int
    ) -> list[Array]:
        inputs, stored = self._plan["inputs"], {each.output for each in stores}
        with self._using_device():
            self._rebind({inputs[i]: buffer for i, buffer in held.items()})
            for buffer, x in zip(
                (n for i, n in enumerate(inputs) if i not in held), fed, strict=True
            ):
                self._upload(buffer, x)
            self._launch_checked()
            results = [self._buffers[buffer] for buffer in self._plan["outputs"]]
            outputs = [
                self._download(results[i], spec)
                for i, spec in enumerate(self._outputs)
                if i not in stored
            ]
            for each in stores:
                self._cl.enqueue_copy(
                    self._queue,
                    held[each.input],
                    results[each.output],
                    src_origin=(each.length - each.width, 0),
                    dst_origin=(cached * each.step, 0),
                    region=(each.width, each.rows),
                    src_pitches=(each.length,),
                    dst_pitches=(each.pitch,),
                )
        self.counters = {"kernel_launches": len(self._launches)}
        return outputs

    def _rebind(self, buffers: Mapping[int, Any]) -> None:
        """Let the kernels use these in place of the plan's buffers."""
        changed = {i: x for i, x in buffers.items() if self._buffers[i] is not x}
        for (kernel, *_), launch in zip(self._launches, self._plan["launches"], strict=True):
            for position, buffer in enumerate(launch["buffers"] if changed else ()):
                if buffer in changed:
                    kernel.set_arg(position, changed[buffer])
        self._buffers = [changed.get(i, x) for i, x in enumerate(self._buffers)]

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        outputs = [np.empty((runs, *spec.shape), numpy_type(spec.dtype)) for spec in self._outputs]
        with self._using_device():
            for run in range(runs):
                for buffer, stack in zip(self._plan["inputs"], inputs, strict=True):
                    self._upload(buffer, stack[run, ...])
                self._launch_checked()
                for buffer, stack in zip(self._plan["outputs"], outputs, strict=True):
                    part = stack[run, ...].reshape(-1).view(np.uint8)
                    self._cl.enqueue_copy(self._queue, part, self._buffers[buffer])
        self.counters = {"kernel_launches": runs * len(self._launches)}
        return outputs

    def device_seconds(self) -> tuple[float, list[float]]:
        with self._using_device():
            rounds = [self._launch_kernels() for _ in range(_TIMED_ROUNDS)]
            self._queue.finish()
        each = np.median([list(map(seconds_of, events)) for events in rounds], axis=0)
        return float(each.sum()), each.tolist()

    def bound_seconds(self) -> list[float] | None:
        if not all("work" in launch for launch in self._plan["launches"]):
            return None
        with self._using_device():
            roofline = Roofline(self._queue)
            return [roofline.seconds(*launch["work"]) for launch in self._plan["launches"]]

    def _kernel_seconds(self) -> list[float]:
        """Run again on the last inputs, and give each launch's time by the device's own clock.

        A CPU gives one total, less the share of it in which other programs had the cores.
        """
        with self._using_device():
            start = time.process_time()
            events = self._launch_kernels()
            self._queue.finish()
            used = time.process_time() - start
        times = list(map(seconds_of, events))
        if kind_of(self._device) != "cpu" or not used:
            return times
        blocks = np.array([total // each for _, (total,), (each,) in self._launches])
        cores = blocks / np.ceil(blocks / self._device.max_compute_units)
        return [sum(times) * used / max(float(cores @ times), used)]


def _bytes(x: Array) -> Array:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _numbered(artifact: Artifact, name: str) -> str:
    """A file's text, marked so that the compiler's messages name it."""
    return f'#line 1 "{name}"\n{artifact.path(name).read_text("utf-8")}'


SESSION = OpenclSession
