"""Connects to a Dask cluster and translates its failures into ClusterError."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from traceback import walk_tb
from typing import TYPE_CHECKING

from rulewood import progress
from rulewood.errors import RulewoodError
from rulewood.options import option

if TYPE_CHECKING:
    from distributed import Client, LocalCluster

_CONNECT_TIMEOUT_SECONDS = 5


class ClusterError(RulewoodError):
    """A cluster is unreachable, or a job failed on it."""


@dataclass(frozen=True)
class ClusterOptions:
    """Running on Dask."""

    scheduler: str | None = option(None, "A Dask scheduler's address, or 'local' for this machine's cores.")


@contextmanager
def connect_to_cluster(scheduler: str) -> Iterator["Client"]:
    """Open a Dask client for the duration of the block.

    Args:
        scheduler: A scheduler address, or 'local' to start a cluster with one worker per core.

    Raises:
        ClusterError: Dask is not installed, the scheduler is unreachable, or a task failed. A RulewoodError
            that a task raises propagates unchanged.
    """
    try:
        from distributed import Client, KilledWorker
        from distributed.comm.addressing import resolve_address
    except ImportError:
        raise ClusterError("`scheduler` needs Dask. Install it with: pip install 'rulewood[dask]'") from None
    with ExitStack() as stack:
        try:
            if scheduler != "local":
                resolve_address(
                    scheduler
                )  # Validate first: a client with a malformed address hangs on close.
            cluster = stack.enter_context(_create_local_cluster()) if scheduler == "local" else scheduler
            client = stack.enter_context(
                Client(cluster, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise ClusterError(
                f"Cannot reach the Dask scheduler {scheduler!r}. {_format_cause(error)}."
            ) from None
        if not client.nthreads():
            progress.emit_notice(f"The cluster at {scheduler} has no workers yet. Waiting for one.")
        try:
            yield client
        except RulewoodError:
            raise
        except KilledWorker:
            raise ClusterError(
                "The job failed: every worker that tried one of its tasks died. They may need more memory."
            ) from None
        except Exception as error:
            if not _has_dask_frame(error):
                raise
            raise ClusterError(
                f"The job failed on the cluster. {type(error).__name__}: {_format_cause(error)}."
            ) from error


def _create_local_cluster() -> "LocalCluster":
    """Start a cluster of single-threaded workers, one per core, that listens on loopback only."""
    from dask.system import CPU_COUNT
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=CPU_COUNT,
        threads_per_worker=1,
        host="127.0.0.1",
        # Dask serves its health routes even without a dashboard, so bind them to loopback too.
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )


def _has_dask_frame(error: Exception) -> bool:
    """Return whether the traceback of `error` includes a frame from the `distributed` package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.partition(".")[0] == "distributed" for module in modules)


def _format_cause(error: Exception) -> str:
    """Return the first line of the error's message, without trailing periods."""
    return str(error).partition("\n")[0].rstrip(".")
