"""Task submission helpers for Dask."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from distributed import Client, Future

_Result = TypeVar("_Result")
_TASKS_PER_THREAD = 3


def submit_task(client: "Client", task: Callable[..., object], *futures: "Future[Any]") -> "Future[Any]":
    """Submit `task(*futures)`. Bind all other arguments to `task` first, or Dask scans them for futures."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        future: Future[Any] = client.submit(task, *futures, pure=False)
    return future


def broadcast_value(client: "Client", value: object) -> "Future[Any]":
    """Return a future of `value` for many tasks to share.

    It is a task so that Dask can recompute it: scattered data is lost with the worker that holds it.
    """
    return submit_task(client, lambda: value)


def count_worker_threads(client: "Client") -> int:
    """Return the total number of worker threads, or 1 if there are no workers."""
    return max(sum(client.nthreads().values()), 1)


def iter_ordered_results(
    client: "Client", tasks: Iterable[Callable[..., _Result]], *futures: "Future[Any]"
) -> Iterator[_Result]:
    """Yield each `task(*futures)` in order, limiting pending tasks so that results do not fill workers."""
    pending: deque[Future[Any]] = deque()
    for task in tasks:
        pending.append(submit_task(client, task, *futures))
        if len(pending) > _TASKS_PER_THREAD * count_worker_threads(client):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
