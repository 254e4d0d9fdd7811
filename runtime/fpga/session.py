"""Finds where an FPGA program can run: its board, Intel's emulator, or any OpenCL device."""

import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.errors import Error, UnavailableError, suggestion
from accc.runtime.formats import Array
from accc.runtime.fpga import emulator
from accc.runtime.fpga.executor import Executor, load_image
from accc.runtime.fpga.image import IMAGE, built_image
from accc.runtime.opencl.device import all_devices, import_opencl, kind_of
from accc.runtime.session import Session

_log = logging.getLogger("accc")

DEVICE = "ACCC_FPGA_DEVICE"
_CHOICES = ("auto", "board", "emulator", "portable")
_INSTALL = "install accc with the extra [fpga], on x86-64 Linux"


def _is_fpga(device: Any) -> bool:
    return "FPGA" in device.platform.name or "Altera" in device.platform.name


def _start(artifact: Artifact) -> Executor | emulator.Emulator:
    wanted = os.environ.get(DEVICE, "").strip().lower() or "auto"
    if wanted not in _CHOICES:
        raise Error(f"{DEVICE} cannot be {wanted!r}; {suggestion(wanted, _CHOICES)}")
    cl = import_opencl()
    image = None if wanted == "portable" else built_image(artifact)
    if image and wanted != "emulator":
        for device in all_devices():
            if _is_fpga(device) and "Emulation" not in device.platform.name:
                try:
                    program = load_image(device, image.read_bytes())
                except cl.Error as error:
                    raise UnavailableError(
                        f"{device.name.strip()} cannot load {image}: {error}"
                    ) from error
                return Executor(artifact, device, program)
    lack = "no board was found" if image else f"the folder has no {IMAGE}"
    if wanted == "board":
        raise UnavailableError(f"the program cannot run on a board: {lack}")

    if wanted != "portable" and (driver := emulator.library()):
        started = emulator.Emulator(artifact, driver)
        what = IMAGE if started.loaded_image else "the design"
        why = f"{lack}, so " if wanted == "auto" else ""
        _log.warning(f"{why}{what} runs on Intel's emulator, whose speed says nothing of a board's")
        return started
    if wanted == "emulator":
        raise UnavailableError(f"Intel's FPGA emulator is missing; {_INSTALL}")
    devices = [device for device in all_devices() if not _is_fpga(device)]
    if not devices:
        raise UnavailableError(
            f"there is no OpenCL device to run the design on; for Intel's emulator, {_INSTALL}, "
            "or install PoCL (Debian: pocl-opencl-icd)"
        )
    # Single work-item kernels suit a CPU.
    device = min(devices, key=lambda each: kind_of(each) != "cpu")
    why = f"{lack} and Intel's emulator is not installed, so " if wanted == "auto" else ""
    _log.warning(f"{why}the design's portable form runs on {device.name.strip()}")
    return Executor(artifact, device)


class FpgaSession(Session):
    WATCHES = True

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self._runner, self._lock = _start(artifact), threading.Lock()
        portable = isinstance(self._runner, Executor) and self._runner.is_portable
        steps = artifact.json(PLAN)["steps"]
        self._launches = sum(1 if portable else len(step["calls"]) for step in steps)

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        with self._lock:
            feeds = ([x[run, ...] for x in inputs] for run in range(runs))
            results = [self._runner.run(feed, self._watcher) for feed in feeds]
        self.counters = {"kernel_launches": runs * self._launches}
        return [np.stack(each) for each in zip(*results, strict=True)]


SESSION = FpgaSession
