"""Workers of a Dask scheduler. They share no file system with the client, so files travel."""

import io
import logging
import os
import pickle
import tempfile
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import accc
from accc.driver.workers.base import Paths, Result, Task, Workers, refuse
from accc.frontend.companions import companions
from accc.runtime.errors import Error, UnavailableError

_log = logging.getLogger("accc")
_CONNECT_SECONDS = 10


@contextmanager
def connect(address: str) -> Iterator[Workers]:
    try:
        import distributed
    except ImportError as error:
        raise UnavailableError(
            "--cluster needs Dask distributed; install accc with the extra [cluster]"
        ) from error
    if not address.strip():  # Dask would start a cluster of its own
        raise Error("--cluster takes a scheduler's address, such as tcp://head:8786")
    try:
        with warnings.catch_warnings():  # what matters of it is an error below
            warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise Error(f"--cluster takes an address such as tcp://head:8786: {error}") from error
    except OSError as error:
        raise UnavailableError(
            f"no Dask scheduler answers at {address}, or its version of Dask is too far from "
            f"this machine's {distributed.__version__}: {error}"
        ) from error
    with client:
        check_versions(client.get_versions())
        yield _Cluster(client)


def check_versions(versions: Mapping[str, Any]) -> None:
    """Dask's messages and pickled code only pass between equal versions; others fail obscurely."""

    def packages(machine: Mapping[str, Any]) -> dict[str, str]:
        found = {name: str(machine["packages"].get(name)) for name in ("dask", "distributed")}
        return found | {"Python": ".".join(machine["packages"]["python"].split(".")[:2])}

    ours = packages(versions["client"])
    workers = {f"the worker {name}": x for name, x in versions["workers"].items()}
    for machine, theirs in {"the scheduler": versions["scheduler"], **workers}.items():
        for name, version in packages(theirs).items():
            if version != ours[name]:
                raise UnavailableError(
                    f"a Dask version mismatch: {machine} has {name} {version}, and this machine "
                    f"has {ours[name]}; install the same versions everywhere"
                )


class _Cluster(Workers):
    def __init__(self, client: Any) -> None:
        self._client = client
        threads = sum(client.nthreads().values())
        if not threads:
            _log.info("the cluster has no workers yet; the tasks will wait for one")
        self.count = max(threads, 1)

    def map(
        self,
        function: Callable[[Paths, Task], Result],
        tasks: Sequence[Task],
        files: Paths,
        lost: Callable[[str], Result] = refuse,
    ) -> Iterator[tuple[int, Result]]:
        import dask
        import distributed

        packed, names = _pack(files)
        client, stem, futures = self._client, uuid.uuid4().hex, {}
        try:
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
                # The result of a task, not scattered data: only that outlives its worker.
                archive = client.submit(bytes, packed, key=f"accc-files-{stem}")
                for index, task in enumerate(tasks):
                    call = pickle.dumps((function, names, task))
                    arguments = (_run, accc.__version__, archive, call)
                    futures[client.submit(*arguments, key=f"accc-{stem}-{index}")] = index
            for future in distributed.as_completed(futures, loop=client.loop):
                try:
                    result = future.result()
                except distributed.KilledWorker:
                    result = lost("every worker that tried this died; is memory short?")
                except ModuleNotFoundError as error:
                    raise UnavailableError(
                        f"the cluster lacks the package {error.name}; "
                        "install accc on its scheduler and on every worker"
                    ) from error
                yield futures.pop(future), result
        except (CancelledError, distributed.client.ClosedClientError) as error:
            raise UnavailableError(f"the cluster dropped the work: {error}") from error
        finally:
            for future in futures:
                future.release()


def _pack(files: Paths) -> tuple[bytes, dict[str, str]]:
    """One archive with a folder for each key, and where in that folder each path is."""
    buffer, names = io.BytesIO(), {}
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for key, path in files.items():
            members = {Path(os.path.abspath(x)): x for x in companions(path)}
            own = Path(os.path.abspath(path))
            members |= {} if path.is_dir() else {own: path}
            root = os.path.commonpath([x.parent for x in members])
            names[key] = os.path.relpath(own, root)
            for place, member in members.items():
                try:
                    archive.write(member, Path(key, place.relative_to(root)))
                except OSError as error:
                    raise Error(f"cannot read {member}: {error.strerror}") from error
    return buffer.getvalue(), names


def _run(version: str, archive: bytes, call: bytes) -> Any:
    if version != accc.__version__:
        raise UnavailableError(f"a worker has accc {accc.__version__}; install {version} there")
    function, names, task = pickle.loads(call)
    with tempfile.TemporaryDirectory(prefix="accc-") as folder:
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            files.extractall(folder)
        return function({key: Path(folder, key, name) for key, name in names.items()}, task)
