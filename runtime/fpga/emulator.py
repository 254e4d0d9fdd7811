"""Intel's FPGA emulator, in a process of its own.

It is chosen by the environment before OpenCL loads, and a kernel that waits on a channel spins for
ever. So this module is also the child's program, and the parent can end it.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from accc.runtime.artifact import Artifact, damaged
from accc.runtime.errors import Error, SimulationError, UnavailableError, printable
from accc.runtime.formats import Array
from accc.runtime.fpga.executor import Executor, load_image
from accc.runtime.fpga.image import SOURCE, built_image
from accc.runtime.opencl.device import build_program, find_device, import_opencl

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


def _end(child: "subprocess.Popen[bytes]", log: Any) -> None:
    child.kill()
    child.communicate()
    log.close()


class Emulator:
    """`loaded_image` says whether the folder's image was one that the emulator could load."""

    def __init__(self, artifact: Artifact, driver: Path) -> None:
        self._seconds, self._log = _timeout(), tempfile.TemporaryFile()  # noqa: SIM115
        # -P: the working folder, which may be the compiled one, must supply no module.
        command = [sys.executable, "-P", "-m", __name__, str(artifact.folder.resolve())]
        pipe, variables = subprocess.PIPE, environment(driver)
        self._child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, env=variables
        )
        self._close = weakref.finalize(self, _end, self._child, self._log)
        self.loaded_image: bool = self._receive("building the kernels")

    def run(
        self,
        inputs: Sequence[Array],
        after: Callable[[int, Callable[[], Array]], None] | None = None,
    ) -> list[Array]:
        if not self._close.alive:
            raise UnavailableError("the emulator has stopped; load the program again")
        assert self._child.stdin is not None
        try:
            try:
                pickle.dump((inputs, after is not None), self._child.stdin)
                self._child.stdin.flush()
            except BrokenPipeError:
                pass  # the next answer says why
            number = 0
            while not isinstance(answer := self._receive(f"layer {number}"), list):
                if after:
                    after(number, lambda: answer)
                number += 1
        except BaseException:  # the child is somewhere in a run
            self._close()
            raise
        if answer and isinstance(answer[0], Error):
            raise answer[0]
        return answer

    def _receive(self, doing: str) -> Any:
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self._child.kill()

        watchdog = threading.Timer(self._seconds, give_up)
        watchdog.start()
        try:
            assert self._child.stdout is not None
            answer = pickle.load(self._child.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self._child.wait()
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").splitlines()[-10:]
            self._close()
            if late.is_set():
                raise SimulationError(
                    f"the emulator spent over {self._seconds:g} s on {doing}, and was stopped. "
                    f"Unless it deadlocked, raise {TIMEOUT}, or set ACCC_FPGA_DEVICE=portable"
                ) from None
            problem = f"the emulator ended with status {status} on {doing}"
            raise UnavailableError("\n".join([problem, *map(printable, lines)])) from None
        finally:
            watchdog.cancel()
        if isinstance(answer, Error):
            self._close()
            raise answer
        return answer


def _serve(folder: Path) -> None:
    # The emulator's own messages must not get between the answers.
    answers, parent = os.fdopen(os.dup(1), "wb"), os.getppid()
    os.dup2(2, 1)

    def send(answer: Any) -> None:
        pickle.dump(answer, answers)
        answers.flush()

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        artifact, device, program = Artifact(folder), find_device("emulation"), None
        if image := built_image(artifact):
            try:
                program = load_image(device, image.read_bytes())
            except import_opencl().Error:  # it is for the board
                image = None
        program = program or build_program(device, artifact.path(SOURCE).read_text("utf-8"))
        executor = Executor(artifact, device, program)
        send(image is not None)
        while True:
            inputs, watching = pickle.load(sys.stdin.buffer)
            try:
                send(executor.run(inputs, lambda _, fetch: send(fetch() if watching else None)))  # noqa: B023
            except UnavailableError:
                raise
            except Error as error:  # the inputs were at fault, and the next may be good
                send([error])
    except Error as error:
        send(error)
    except (KeyError, TypeError, ValueError, OSError) as error:
        send(damaged(folder, f"{type(error).__name__}: {error}"))
    except EOFError:
        pass


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
