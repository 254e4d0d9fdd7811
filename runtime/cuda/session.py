"""Runs a CUDA program: its kernels as one graph, over one planned arena."""

import re
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

import numpy as np

from accc.runtime.artifact import CACHE_LENGTH, PLAN, Artifact, TensorSpec
from accc.runtime.cuda.callers import caller_of, on_device
from accc.runtime.cuda.device import OLDEST_CAPABILITY, best_arch
from accc.runtime.cuda.launcher import OUT_OF_MEMORY, DriverError, Kernel, captured
from accc.runtime.cuda.nvrtc import compile_plan
from accc.runtime.cuda.stores import store_kernel
from accc.runtime.cuda.timing import Stopwatch
from accc.runtime.errors import Error, UnavailableError
from accc.runtime.formats import Array, numpy_type
from accc.runtime.session import Session, Step, Store, Watcher

_VECTOR_BYTES = 16  # kernels assume that every tensor starts on a multiple of this
_EARLIER = ", in an earlier run on device tensors"


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise UnavailableError(
            "running a CUDA program needs an NVIDIA GPU and CuPy: pip install cupy-cuda13x, "
            "or cupy-cuda12x for CUDA 12"
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise UnavailableError(f"no GPU can be used: {error}") from error
    return cupy


def _compile_arch(arch: str, capability: int) -> str:
    """What to compile for, on a device of this compute capability, a program made for `arch`."""
    needed = int(re.sub(r"\D", "", arch))
    if capability < OLDEST_CAPABILITY:
        raise UnavailableError(
            f"this GPU is sm_{capability}, and CUDA programs need sm_{OLDEST_CAPABILITY} or later; "
            "compile with --target opencl, which runs on it"
        )
    if capability < needed or (arch.endswith("a") and capability != needed):
        raise UnavailableError(
            f"the program is for {arch}, and this GPU is sm_{capability}; compile it on this "
            f"machine without `arch`, or anywhere with --set arch={best_arch(capability)}"
        )
    return arch if capability == needed else f"sm_{capability}"


def _is_out_of_memory(cuda: Any, error: Exception) -> bool:
    """PyTorch's own error is not meant: it is clear, and its callers expect to catch it."""
    if isinstance(error, (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, DriverError)):
        return bool(error.status == OUT_OF_MEMORY)
    return isinstance(error, cuda.memory.OutOfMemoryError)


def _unload(device: Any, kernels: Sequence[Kernel], *_still_in_use: Any) -> None:
    with device:
        for kernel in kernels:
            kernel.unload()


def _open_arena(cuda: Any, size: int) -> tuple[Any, Any, Any]:
    """Its memory, its stream, and the event of its last run on another stream."""
    arena, stream = cuda.Memory(max(size, 1)), cuda.Stream(non_blocking=True)
    # `--tune` compares whole results, also of a kernel that writes only a part of its own.
    cuda.runtime.memsetAsync(arena.ptr, 0, arena.size, stream.ptr)
    return arena, stream, cuda.Event(disable_timing=True)


class CudaSession(Session):
    """Takes host arrays and returns NumPy's, or takes device tensors and returns such."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self._cupy = cupy = _import_cupy()
        self._plan = plan = artifact.json(PLAN)
        self._device = cupy.cuda.Device()
        self._lock = artifact.shared.setdefault("lock", threading.Lock())
        with self._using_device():  # even this question makes a context
            self._arch = arch = _compile_arch(plan["arch"], int(self._device.compute_capability))
        cubins = compile_plan(plan, lambda name: artifact.path(name).read_text("utf-8"), arch)
        with self._using_device():
            if "arena" not in artifact.shared:
                artifact.shared["arena"] = _open_arena(cupy.cuda, plan["arena_bytes"])
            self._arena, self._stream, self._idle = artifact.shared["arena"]
            # Kernels report bad indices straight into the host's memory, so no run waits for that.
            self._errors: list[str] = plan.get("faults", [])
            self._pinned = cupy.cuda.alloc_pinned_memory(4 * len(self._errors) + 4)
            self._faults = np.frombuffer(self._pinned, np.int32, len(self._errors))
            self._faults[:] = 0
            self._kernels: list[Kernel] = []
            weakref.finalize(
                self, _unload, self._device, self._kernels, self._pinned
            ).atexit = False
            self._kernels += map(Kernel, plan["kernels"], cubins)
            uploaded = artifact.shared.setdefault("uploaded", set())
            for handle, weight in artifact.weights().items():
                if (name := artifact.stored_name(handle)) not in uploaded:
                    self._upload(plan["weights"][handle], weight)
                    uploaded.add(name)
            self._graph = captured(self._stream, lambda: self._launch_own(plan["launches"]))
            self._stream.synchronize()

    @contextmanager
    def _using_device(self) -> Iterator[None]:
        runtime = self._cupy.cuda.runtime
        previous = runtime.getDevice()
        try:
            with self._lock, ExitStack() as undo:
                if previous != self._device.id:
                    undo.callback(runtime.setDevice, previous)
                self._device.use()
                yield
        except Exception as error:
            if not _is_out_of_memory(self._cupy.cuda, error):
                raise
            raise UnavailableError(
                f"the GPU is out of memory: the program needs {self._plan['arena_bytes']:,} bytes, "
                "beside its code and the tensors of a run; free some, or take a smaller batch"
            ) from error

    def _address(self, tensor: int) -> int:
        return int(self._arena.ptr + self._plan["offsets"][tensor])

    def _launch(self, launches: Sequence[Any], elsewhere: Mapping[int, int], stream: Any) -> None:
        """`elsewhere` gives addresses that replace the arena's."""
        for launch in launches:
            addresses = [elsewhere.get(t) or self._address(t) for t in launch["tensors"]]
            addresses += [self._pinned.ptr + 4 * launch["fault"]] if "fault" in launch else []
            self._kernels[launch["kernel"]].launch(addresses, launch["maps"], stream.ptr)

    def _launch_own(self, launches: Sequence[Any]) -> None:
        self._launch(launches, {}, self._stream)

    @contextmanager
    def _stopwatch(self) -> Iterator[Stopwatch]:
        with self._using_device():
            yield Stopwatch(self._cupy.cuda, self._stream, self._launch_own)

    def _kernel_seconds(self) -> list[float]:
        with self._stopwatch() as stopwatch:
            return [stopwatch.seconds([launch]) for launch in self._plan["launches"]]

    def _program_seconds(self) -> float:
        with self._stopwatch() as stopwatch:
            return stopwatch.seconds(self._plan["launches"])

    def _added_seconds(self) -> list[float]:
        with self._stopwatch() as stopwatch:
            return stopwatch.added_seconds(self._plan["launches"])

    def device_seconds(self) -> tuple[float, list[float]]:
        return self._program_seconds(), self._added_seconds()

    def _copy(self, target: int, source: int, size: int, stream: Any) -> None:
        runtime = self._cupy.cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)

    def _upload(self, tensor: int, array: Array) -> None:
        array = np.asarray(array, order="C")
        self._copy(self._address(tensor), array.ctypes.data, array.nbytes, self._stream)
        self._stream.synchronize()

    def _count(self, runs: int) -> None:
        self.counters = {"kernel_launches": runs * len(self._plan["launches"])}

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        outputs = [np.empty((runs, *spec.shape), numpy_type(spec.dtype)) for spec in self._outputs]
        with self._using_device():
            self._stream.wait_event(self._idle)
            for run in range(runs):
                for tensor, stack in zip(self._plan["inputs"], inputs, strict=True):
                    self._upload(tensor, stack[run, ...])
                if self.watch:
                    self._launch_watched(self.watch)
                else:
                    self._graph.launch(self._stream)
                for tensor, stack in zip(self._plan["outputs"], outputs, strict=True):
                    part = stack[run, ...]
                    self._copy(part.ctypes.data, self._address(tensor), part.nbytes, self._stream)
            self._stream.synchronize()
        self._raise_fault()
        self._count(runs)
        return outputs

    def hold(self, x: Array) -> Any:
        with self._using_device():
            return self._copied(x)

    def _copied(self, x: Array) -> Any:
        memory, x = self._cupy.cuda.Memory(x.nbytes), np.asarray(x, order="C")
        self._copy(memory.ptr, x.ctypes.data, x.nbytes, self._stream)
        self._stream.synchronize()
        return memory

    def fetch(self, held: Any, spec: TensorSpec) -> Array:
        x = np.empty(spec.shape, numpy_type(spec.dtype))
        with self._using_device():
            self._copy(x.ctypes.data, held.ptr, x.nbytes, self._stream)
            self._stream.synchronize()
        return x

    def bind(self, held: Mapping[int, Any], stores: Sequence[Store]) -> Step:
        """One graph copies from pinned inputs, computes, copies to pinned outputs, and stores."""
        plan, stream, stored = self._plan, self._stream, {each.output for each in stores}
        places = {plan["inputs"][i]: memory.ptr for i, memory in held.items()}
        results = [places.get(tensor) or self._address(tensor) for tensor in plan["outputs"]]
        rows = [
            (results[x.output], held[x.input].ptr, x.rows, x.width, x.length, x.pitch, x.step)
            for x in stores
        ]
        names = [spec.name for spec in self._inputs]
        cached = self._address(
            plan["inputs"][names.index(CACHE_LENGTH) if CACHE_LENGTH in names else 0]
        )
        with self._using_device():
            if len(self._kernels) == len(plan["kernels"]):
                sizes = [x.rows * x.width for x in stores]
                self._kernels.append(Kernel(*store_kernel(sizes, len(self._errors), self._arch)))
            table = self._copied(np.array(rows, np.uint64))
            fed = {i: self._staging(x) for i, x in enumerate(self._inputs) if i not in held}
            back = {i: self._staging(x) for i, x in enumerate(self._outputs) if i not in stored}

            def enqueue() -> None:
                for i, x in fed.items():
                    self._copy(self._address(plan["inputs"][i]), x.ctypes.data, x.nbytes, stream)
                self._launch(plan["launches"], places, stream)
                self._kernels[-1].launch([table.ptr, cached, self._pinned.ptr], (), stream.ptr)
                for i, y in back.items():
                    self._copy(y.ctypes.data, results[i], y.nbytes, stream)

            graph = captured(stream, enqueue)

        # The graph reads the table, which lives as long as this function does.
        def step(inputs: Sequence[Array], _cached: int, _table: Any = table) -> list[Array]:
            with self._using_device():
                for staged, x in zip(fed.values(), inputs, strict=True):
                    staged[...] = x
                graph.launch(stream)
                stream.synchronize()
                self._raise_fault()
                self._count(1)
                return [y.copy() for y in back.values()]

        return step

    def _staging(self, spec: TensorSpec) -> Array:
        memory = self._cupy.cuda.alloc_pinned_memory(spec.nbytes)
        return np.frombuffer(memory, numpy_type(spec.dtype), prod(spec.shape)).reshape(spec.shape)

    def _launch_watched(self, watch: Watcher) -> None:
        for layer, launch in enumerate(self._plan["launches"]):
            self._launch_own([launch])
            if "result" in launch:
                tensor, count, format = launch["result"]
                result = np.empty(count, numpy_type(format))
                self._copy(result.ctypes.data, self._address(tensor), result.nbytes, self._stream)
                self._stream.synchronize()
                period, start, stop = launch.get("part", (1, 0, 1))
                watch(layer, result.reshape(-1, period)[:, start:stop].ravel())

    def _raise_fault(self, when: str = "") -> None:
        if self._faults.any():
            error = self._errors[int(self._faults.argmax())]
            self._faults[:] = 0
            raise Error(error + when)

    def synchronize(self) -> None:
        with self._using_device():
            self._idle.synchronize()
        self._raise_fault(_EARLIER)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        if not any(map(on_device, inputs)):
            self.synchronize()
            return super()._run(inputs)
        self._raise_fault(_EARLIER)
        for spec, value in zip(self._inputs, inputs, strict=True):
            if not on_device(value) or value.__dlpack_device__()[1] != self._device.id:
                raise Error(
                    f"the input {spec.name!r} is not on GPU {self._device.id}; "
                    "pass all inputs there, or all as host arrays"
                )
        caller = caller_of(self._cupy, inputs)
        with self._using_device():
            tensors = []
            for spec, value in zip(self._inputs, inputs, strict=True):
                tensor, format = caller.adopt(value, spec.dtype)
                if format != spec.dtype:
                    raise Error(f"the input {spec.name!r} takes {spec.dtype}, not {format}")
                tensors.append(tensor)
            runs = self._count_runs([tuple(tensor.shape) for tensor in tensors])
            outputs = [caller.empty(self._output_shape(s, runs), s.dtype) for s in self._outputs]
            stream = caller.stream()
            for run in range(runs):
                pointers = [
                    caller.pointer(x) + (tuple(x.shape) != spec.shape) * run * spec.nbytes
                    for spec, x in zip(self._inputs + self._outputs, tensors + outputs, strict=True)
                ]
                self._enqueue(pointers[: len(tensors)], pointers[len(tensors) :], stream)
        self._count(runs)
        return outputs

    def _enqueue(self, inputs: Sequence[int], outputs: Sequence[int], stream: Any) -> None:
        """One run between device addresses, on the caller's stream."""
        # A graph cannot be launched into a graph that the caller is capturing. There the kernels
        # are launched one by one, and work on the caller's tensors where those are aligned.
        capturing = stream.ptr != 0 and stream.is_capturing()
        elsewhere: dict[int, int] = {}
        if capturing:
            tensors = self._plan["inputs"] + self._plan["outputs"]
            fixed = set(self._plan["weights"].values())
            for tensor, address in zip(tensors, [*inputs, *outputs], strict=True):
                if address % _VECTOR_BYTES == 0 and tensor not in fixed:
                    elsewhere[tensor] = address
                fixed.add(tensor)
        else:
            stream.wait_event(self._idle)  # the last run may be using the arena on another stream
        for spec, tensor, address in zip(self._inputs, self._plan["inputs"], inputs, strict=True):
            if tensor not in elsewhere:
                self._copy(self._address(tensor), address, spec.nbytes, stream)
        if capturing:
            self._launch(self._plan["launches"], elsewhere, stream)
        else:
            self._graph.launch(stream)
        for spec, tensor, address in zip(
            self._outputs, self._plan["outputs"], outputs, strict=True
        ):
            source = elsewhere.get(tensor) or self._address(tensor)
            if source != address:
                self._copy(address, source, spec.nbytes, stream)
        if not capturing:
            self._idle.record(stream)


SESSION = CudaSession
