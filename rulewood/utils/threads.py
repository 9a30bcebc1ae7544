"""Parallel map over a thread pool."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import numba

_Item = TypeVar("_Item")

_Result = TypeVar("_Result")

_MIN_PARALLEL_COST_NS = 1e6


def get_thread_count() -> int:
    """Return `RULEWOOD_THREADS` if it is set, and otherwise the number of cores available to this process."""
    return int(os.environ.get("RULEWOOD_THREADS") or numba.config.NUMBA_NUM_THREADS)


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], *, cost_ns: float
) -> list[_Result]:
    """Apply `function` to each of `items`, in parallel if the work is large enough.

    Args:
        function: Runs with the caller's context variables.
        items: The arguments, one per call.
        cost_ns: The estimated total run time. Below `_MIN_PARALLEL_COST_NS`, the calls run serially.

    Returns:
        The results, in the order of `items`.
    """
    items = list(items)
    if cost_ns < _MIN_PARALLEL_COST_NS or len(items) < 2 or (thread_count := get_thread_count()) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(thread_count)
    try:
        futures = [pool.submit(copy_context().run, function, item) for item in items]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
