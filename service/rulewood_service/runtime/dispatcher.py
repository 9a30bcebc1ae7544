"""Runs the requests that a transport's loop has ready as one group, with one journal flush."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, Protocol, TypeAlias, TypeVar

from rulewood_service.runtime.limits import MAX_SMALL_REQUEST_BYTES, SlowCallError
from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.runtime.slow_call_pool import SlowCallPool
from rulewood_service.security.access import AccessGrant, current_grant

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

BlockHandler: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
"""Maps requests to one response or exception each."""

# The limiters of size `ServerLimits.slow_calls`: batches, expensive records, expensive tensors, lookups
# and store reads.
_SLOW_CALL_LIMITER_COUNT = 5
_SPARE_THREAD_COUNT = 8

_log = logging.getLogger(__name__)


class PendingRequest(Protocol):
    """A received request that is waiting for its response."""

    handler: BlockHandler
    grant: AccessGrant

    @property
    def data(self) -> Any:
        """The item that `handler` takes."""

    def complete(self, result: Any) -> None:
        """Send the response, or the error if `result` is an exception. Any thread may call this."""

    def defer(self) -> object:
        """Prepare to run off the loop, and return a key. Requests with equal keys run as one block."""

    def is_abandoned(self) -> bool:
        """Return whether the caller of a deferred request is known to have gone."""


def handle_separately(
    handle_request: Callable[[_Request], _Response],
) -> Callable[[Sequence[_Request]], list[_Response | Exception]]:
    """Adapt a handler of one request to a block, in which each request succeeds or fails alone."""

    def handle_block(requests: Sequence[_Request]) -> list[_Response | Exception]:
        results: list[_Response | Exception] = []
        for request in requests:
            try:
                results.append(handle_request(request))
            except Exception as error:
                results.append(error)
        return results

    return handle_block


def isolate_large_requests(
    service: PredictionService, handler: BlockHandler, get_size: Callable[[Any], float]
) -> BlockHandler:
    """Make `handler` take each request of over `MAX_SMALL_REQUEST_BYTES` alone, as a batch call."""

    def handle_large_request(request: object) -> object:
        with service.batch_limiter:
            return handler([request])[0]

    def handle_block(requests: Sequence[object]) -> Sequence[object]:
        are_large = [get_size(request) > MAX_SMALL_REQUEST_BYTES for request in requests]
        if not any(are_large):
            return handler(requests)
        small_results = iter(
            handler([request for request, is_large in zip(requests, are_large, strict=True) if not is_large])
        )
        large_results = iter(handle_separately(handle_large_request)(list(compress(requests, are_large))))
        return [next(large_results if is_large else small_results) for is_large in are_large]

    return handle_block


class Dispatcher:
    """Runs handlers on the calling loop thread, and again on a slow-call thread if they would block it.

    Slow work always enters a `ConcurrencyLimiter` before it has any effect, which raises `SlowCallError` on a
    loop thread. The limiters bound the slow-call threads, and reject the excess at once.
    """

    def __init__(self, service: PredictionService) -> None:
        self._log = service.log
        thread_count = _SLOW_CALL_LIMITER_COUNT * service.limits.slow_calls + _SPARE_THREAD_COUNT
        self._pool = SlowCallPool(thread_count)

    def close(self) -> None:
        """Stop the slow-call threads, without waiting for those that are busy."""
        self._pool.close()

    def run_group(self, requests: Sequence[PendingRequest]) -> None:
        """Handle `requests` in blocks, flush their decisions to disk, and only then complete them."""
        blocks: defaultdict[tuple[BlockHandler, int], list[PendingRequest]] = defaultdict(list)
        for request in requests:
            blocks[request.handler, id(request.grant)].append(request)
        logged_blocks = []
        for (handler, _), block in blocks.items():
            current_grant.set(block[0].grant)
            entry_count = self._count_unflushed_entries()
            try:
                results = handler([request.data for request in block])
            except Exception as error:
                results = [error] * len(block)
            if self._count_unflushed_entries() > entry_count:
                logged_blocks.append((block, results))
            else:
                self._complete_block(block, results)
        if not logged_blocks or not self._log:
            return
        try:
            self._log.flush()
        except Exception as error:
            logged_blocks = [
                (block, [result if isinstance(result, Exception) else error for result in results])
                for block, results in logged_blocks
            ]
        for block, results in logged_blocks:
            self._complete_block(block, results)

    def _count_unflushed_entries(self) -> int:
        """Count the entries that this thread has logged since its last flush."""
        return self._log.count_unflushed_entries() if self._log else 0

    def _complete_block(self, block: Sequence[PendingRequest], results: Sequence[object]) -> None:
        """Complete each request of `block`, or defer it if it is slow."""
        current_grant.set(block[0].grant)  # An error message names only the models that the caller may use.
        deferred: defaultdict[object, list[PendingRequest]] = defaultdict(list)
        for request, result in zip(block, results, strict=True):
            try:
                if type(result) is SlowCallError:
                    result.__traceback__ = None  # Its frames form a reference cycle with the whole group.
                    deferred[request.defer()].append(request)
                else:
                    request.complete(result)
            except Exception as error:
                _fail_request(request, error)
        for requests in deferred.values():
            self._pool.submit_job(partial(self._run_deferred, requests))

    def _run_deferred(self, requests: Sequence[PendingRequest]) -> None:
        """Run the `requests` whose callers are still waiting."""
        self.run_group([request for request in requests if not request.is_abandoned()])


def _fail_request(request: PendingRequest, error: Exception) -> None:
    """Complete `request` with `error`, which its first completion raised, and never raise."""
    try:
        request.complete(error)
    except Exception as second_error:
        _log.error("A request could not be completed: %s.", type(second_error).__name__)
