"""Workers of a Dask scheduler. They share no file system with the client, so files travel."""

import io
import logging
import pickle
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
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
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise Error(f"--cluster takes an address such as tcp://head:8786: {error}") from error
    except OSError as error:
        raise UnavailableError(f"no Dask scheduler answers at {address}: {error}") from error
    with client:
        yield _Cluster(client)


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

        names = {key: path.name if path.is_file() else "" for key, path in files.items()}
        client, stem, futures = self._client, uuid.uuid4().hex, {}
        try:
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
                # The result of a task, not scattered data: only that outlives its worker.
                archive = client.submit(bytes, _pack(files), key=f"accc-files-{stem}")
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


def _pack(files: Paths) -> bytes:
    """One archive, with a folder for each key. A model's side files go along."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for key, path in files.items():
            root = path if path.is_dir() else path.parent
            for member in sorted(path.rglob("*")) if path.is_dir() else [path, *companions(path)]:
                try:
                    archive.write(member, Path(key, member.relative_to(root)))
                except OSError as error:
                    raise Error(f"cannot read {member}: {error.strerror}") from error
    return buffer.getvalue()


def _run(version: str, archive: bytes, call: bytes) -> Any:
    if version != accc.__version__:
        raise UnavailableError(f"a worker has accc {accc.__version__}; install {version} there")
    function, names, task = pickle.loads(call)
    with tempfile.TemporaryDirectory(prefix="accc-") as folder:
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            files.extractall(folder)
        return function({key: Path(folder, key, name) for key, name in names.items()}, task)
