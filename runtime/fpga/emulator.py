"""Intel's FPGA emulator, in a process of its own.

It is chosen by the environment before OpenCL loads, and a kernel that waits on a channel spins for
ever. A child process can be given that environment, and can be ended.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from accc.runtime.artifact import PLAN, Artifact, damaged
from accc.runtime.errors import Error, SimulationError, UnavailableError, printable
from accc.runtime.formats import Array
from accc.runtime.fpga.executor import Executor, load_image
from accc.runtime.fpga.image import SOURCE, built_image
from accc.runtime.opencl.device import build_program, find_device, import_opencl
from accc.runtime.processes import Isolated, Lost, Raised, TimedOut

TIMEOUT = "ACCC_FPGA_TIMEOUT"
_DEFAULT_TIMEOUT = 600
_PACKAGES = ("intel-opencl-rt", "intel-cmplr-lib-rt", "intel-opencl-fpga-emu-rt")
_LIBRARY = "libintelocl_emu.so"


def library() -> Path | None:
    """The emulator's driver, if the extra `fpga` is installed."""
    try:
        files = [file for name in _PACKAGES for file in metadata.files(name) or ()]
    except metadata.PackageNotFoundError:
        return None
    paths = (Path(file.locate()).resolve() for file in files if file.name == _LIBRARY)
    return next(filter(Path.exists, paths), None)


def environment(driver: Path) -> dict[str, str]:
    """Channels hold no more than they declare, so that a deadlock on the board is one here too."""
    defaults = {"CL_CONFIG_CHANNEL_DEPTH_EMULATION_MODE": "strict", "OCL_TBB_NUM_WORKERS": "8"}
    # On a processor that it does not know, its compiler aborts on rounding. It needs SSE4.2 anyway.
    defaults["CL_CONFIG_CPU_TARGET_ARCH"] = "corei7"
    return {**defaults, **os.environ, "OCL_ICD_VENDORS": str(driver), "PYOPENCL_NO_CACHE": "1"}


def _timeout() -> float:
    text = os.environ.get(TIMEOUT, str(_DEFAULT_TIMEOUT))
    try:
        if 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text)
    except ValueError:
        pass
    raise Error(f"{TIMEOUT} must be a positive number of seconds, not {text!r}")


def _end(child: Isolated, log: IO[bytes]) -> None:
    child.close()
    log.close()


class Emulator:
    """`loaded_image` says whether the folder's image was one that the emulator could load."""

    def __init__(self, artifact: Artifact, driver: Path) -> None:
        self._seconds, self._log = _timeout(), tempfile.TemporaryFile()  # noqa: SIM115
        self._child = Isolated(environment(driver), self._log)
        self._close = weakref.finalize(self, _end, self._child, self._log)
        self._folder, self._steps = artifact.folder.resolve(), len(artifact.json(PLAN)["steps"])
        self.loaded_image: bool = self._call("building the kernels", _load, self._folder)

    def run(
        self, inputs: Sequence[Array], after: Callable[[int, Array], None] | None = None
    ) -> list[Array]:
        self._call("the inputs", _execute, "start", inputs)
        for number in range(self._steps):
            result = self._call(f"layer {number}", _execute, "step", number, bool(after), True)
            if after:
                after(number, result)
        outputs: list[Array] = self._call("the outputs", _execute, "finish")
        return outputs

    def _call(self, doing: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._close.alive:
            raise UnavailableError("the emulator has stopped; load the program again")
        try:
            return self._child.call(self._seconds, function, *arguments)
        except Error:
            raise
        except BaseException as error:  # the child is lost, or somewhere in a call
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").splitlines()[-10:]
            self._close()
            if isinstance(error, TimedOut):
                raise SimulationError(
                    f"the emulator spent over {self._seconds:g} s on {doing}, and was stopped. "
                    f"Unless it deadlocked, raise {TIMEOUT}, or set ACCC_FPGA_DEVICE=portable"
                ) from None
            if isinstance(error, Raised) and function is _load:
                raise damaged(self._folder, error) from error
            if isinstance(error, Lost):
                problem = f"the emulator ended on {doing}: {error}"
                raise UnavailableError("\n".join([problem, *map(printable, lines)])) from error
            raise


# In the child process: the one program that it runs.
_loaded: list[Executor] = []


def _load(folder: Path) -> bool:
    artifact, device, program = Artifact(folder), find_device("emulation"), None
    if image := built_image(artifact):
        with suppress(import_opencl().Error):  # it is for the board
            program = load_image(device, image.read_bytes())
    built = program or build_program(device, artifact.path(SOURCE).read_text("utf-8"))
    _loaded.append(Executor(artifact, device, built))
    return program is not None


def _execute(method: str, *arguments: Any) -> Any:
    return getattr(_loaded[0], method)(*arguments)
