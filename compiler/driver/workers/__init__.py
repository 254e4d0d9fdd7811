"""Runs independent tasks on the local cores, or on a Dask cluster."""

from collections.abc import Iterator
from contextlib import contextmanager

from accc.driver.workers.base import Paths, Workers
from accc.driver.workers.local import LocalWorkers

__all__ = ["Paths", "Workers", "open_workers"]


@contextmanager
def open_workers(cluster: str | None = None) -> Iterator[Workers]:
    """The workers of the Dask scheduler at the address `cluster`, or else the local cores."""
    if cluster is None:
        yield LocalWorkers()
    else:
        from accc.driver.workers.cluster import connect

        with connect(cluster) as workers:
            yield workers
