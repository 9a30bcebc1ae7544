"""Supervises worker processes that share the same ports: restarts them and aggregates their metrics."""

import logging
import multiprocessing
import os
import signal
import socket
import struct
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Self

from rulewood.errors import RulewoodError
from rulewood_service.errors import UnavailableError
from rulewood_service.observability.metrics import WORKER_RESTARTS, WORKERS, MetricSample, merge_samples
from rulewood_service.server.app import DRAIN_TIMEOUT_SECONDS, ServerSettings, reserve_ports, run_server
from rulewood_service.server.process import configure_logging, freeze_heap, tune_process
from rulewood_service.transports.ports import ServerPorts
from rulewood_store import Store

_POLL_INTERVAL_SECONDS = 1.0
_REPLY_TIMEOUT_SECONDS = 2.0
_SCRAPE_TIMEOUT_SECONDS = 5.0
_HANG_TIMEOUT_SECONDS = 10.0
_MAX_BACKOFF_SECONDS = 30.0
_STOP_TIMEOUT_SECONDS = DRAIN_TIMEOUT_SECONDS + 25

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Worker:
    """The supervisor's state for one worker process."""

    process: BaseProcess
    control_pipe: Connection
    """The supervisor requests metric samples on this pipe. The worker stops when it closes."""
    scrape_pipe: Connection
    """The worker requests the merged samples of all workers on this pipe."""
    samples: list[MetricSample] = field(default_factory=list)
    is_ready: bool = False
    reply_pending: bool = True
    unresponsive_seconds: float = 0.0


class WorkerSupervisor:
    """A context manager like `Server` that serves from `worker_count` child processes.

    Entering it returns once every worker is ready, or raises the first worker's startup error.
    """

    address: str
    http_address: str

    def __init__(
        self, store: Store, settings: ServerSettings, host: str, port: int, http_port: int, worker_count: int
    ) -> None:
        self._store, self._settings, self._worker_count = store, settings, worker_count
        self._bind_arguments = host, port, http_port
        self._workers: list[_Worker] = []
        self._exited_worker_samples: list[MetricSample] = []
        self._restart_count = self._failed_start_count = 0
        self._next_start_at = 0.0
        self._stop_event = threading.Event()
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._ports = stack.enter_context(
                reserve_ports(self._store, self._settings, *self._bind_arguments, is_shared=True)
            )
            self.address, self.http_address = self._ports.address, self._ports.http_address
            stack.callback(self._stop_workers)
            for _ in range(self._worker_count):
                self._workers.append(self._spawn_worker())
            for worker in self._workers:
                worker.control_pipe.poll(None)
                if (error := self._receive_reply(worker)) is not None:
                    raise error
            supervisor_thread = threading.Thread(target=self._supervise_workers, name="rulewood-supervisor")
            supervisor_thread.start()
            stack.callback(supervisor_thread.join)
            stack.callback(self._stop_event.set)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def _spawn_worker(self) -> _Worker:
        """Start a worker process, without waiting until it is ready."""
        context = multiprocessing.get_context("spawn")  # gRPC is not fork-safe.
        (control_pipe, child_control_pipe), (scrape_pipe, child_scrape_pipe) = context.Pipe(), context.Pipe()
        for pipe in (control_pipe, scrape_pipe):
            _set_pipe_timeout(pipe, _REPLY_TIMEOUT_SECONDS)
        arguments = self._store.url, self._settings, self._ports, child_control_pipe, child_scrape_pipe
        process = context.Process(target=_run_worker, args=arguments, name="rulewood-worker")
        with child_control_pipe, child_scrape_pipe:
            process.start()
        _log.info("Started worker %d.", process.pid)
        return _Worker(process, control_pipe, scrape_pipe)

    def _supervise_workers(self) -> None:
        """Poll metrics, answer scrape requests and replace hung or exited workers until stopped."""
        last_poll_at = monotonic()
        while not self._stop_event.is_set():
            ready_handles = wait(
                [
                    handle
                    for worker in self._workers
                    for handle in (worker.scrape_pipe, worker.process.sentinel)
                ],
                0.1,
            )
            # Periodic polling bounds the counts that are lost when a worker is killed.
            if ready_handles or monotonic() - last_poll_at > _POLL_INTERVAL_SECONDS:
                self._poll_samples()
                # The cap excludes time during which this process was stopped too.
                self._kill_hung_workers(min(monotonic() - last_poll_at, _REPLY_TIMEOUT_SECONDS))
                last_poll_at = monotonic()
            for worker in self._workers:
                if worker.scrape_pipe in ready_handles:
                    self._answer_scrape(worker)
            self._replace_exited_workers()

    def _answer_scrape(self, worker: _Worker) -> None:
        """Read a scrape request from `worker`, and send it the merged samples."""
        try:
            worker.scrape_pipe.recv()
            worker.scrape_pipe.send(self._merge_worker_samples())
        except BlockingIOError:
            _kill_hung_worker(worker)
        except (EOFError, OSError):
            pass  # The worker is exiting.

    def _poll_samples(self) -> None:
        """Request samples from each worker that owes none, and wait up to `_REPLY_TIMEOUT_SECONDS`."""
        polled_workers = []
        for worker in self._workers:
            if worker.reply_pending and worker.control_pipe.poll():
                self._receive_reply(worker)
            if not worker.reply_pending:
                with suppress(OSError):
                    worker.control_pipe.send(None)
                    worker.reply_pending = True
                    polled_workers.append(worker)
        deadline = monotonic() + _REPLY_TIMEOUT_SECONDS
        for worker in polled_workers:
            if worker.control_pipe.poll(max(deadline - monotonic(), 0)):
                self._receive_reply(worker)

    def _kill_hung_workers(self, elapsed_seconds: float) -> None:
        """Add `elapsed_seconds` to each unresponsive worker, and kill it after `_HANG_TIMEOUT_SECONDS`."""
        for worker in self._workers:
            # A starting worker can compile kernels for minutes, so it is hung only if a signal stopped it.
            is_hung = worker.reply_pending if worker.is_ready else _is_stopped(worker.process)
            worker.unresponsive_seconds = worker.unresponsive_seconds + elapsed_seconds if is_hung else 0
            if worker.unresponsive_seconds >= _HANG_TIMEOUT_SECONDS:
                _kill_hung_worker(worker)

    def _receive_reply(self, worker: _Worker) -> RulewoodError | None:
        """Read one reply from `worker`. Store its samples and return None, or return its error."""
        try:
            reply = worker.control_pipe.recv()
        except BlockingIOError:
            _kill_hung_worker(worker)
            return RulewoodError("A worker stopped responding during startup.")
        except (EOFError, OSError):
            return RulewoodError("A worker exited during startup. See the log above for the cause.")
        if isinstance(reply, RulewoodError):
            if self._restart_count:
                _log.error("A worker could not start: %s", reply)
            return reply
        worker.samples, worker.is_ready, worker.reply_pending = reply, True, False
        worker.unresponsive_seconds = 0
        return None

    def _merge_worker_samples(self) -> list[MetricSample]:
        """Merge the samples of the supervisor, the running workers and the exited workers."""
        supervisor_samples = (
            MetricSample(WORKERS, (), sum(worker.is_ready for worker in self._workers)),
            MetricSample(WORKER_RESTARTS, (), self._restart_count),
        )
        return merge_samples(
            [
                *supervisor_samples,
                *self._exited_worker_samples,
                *(sample for worker in self._workers for sample in worker.samples),
            ]
        )

    def _replace_exited_workers(self) -> None:
        """Remove the workers that have exited, and start replacements once the backoff has elapsed."""
        for worker in [candidate for candidate in self._workers if not candidate.process.is_alive()]:
            _log.error("Worker %d ended with status %d.", worker.process.pid, worker.process.exitcode)
            # Keep its counters and histograms in the totals, so that they stay monotonic.
            cumulative_samples = (sample for sample in worker.samples if sample.metric.kind != "gauge")
            self._exited_worker_samples = merge_samples([*self._exited_worker_samples, *cumulative_samples])
            self._workers.remove(worker)
            worker.control_pipe.close()
            worker.scrape_pipe.close()
            self._update_backoff(has_failed=not worker.is_ready)
        while len(self._workers) < self._worker_count and monotonic() >= self._next_start_at:
            try:
                self._workers.append(self._spawn_worker())
                self._restart_count += 1
            except OSError as error:
                _log.error("A worker could not start: %s.", error.strerror)
                self._update_backoff(has_failed=True)

    def _update_backoff(self, *, has_failed: bool) -> None:
        """Schedule the next start, with exponential backoff after consecutive startup failures."""
        self._failed_start_count = self._failed_start_count + 1 if has_failed else 0
        self._next_start_at = monotonic() + min(
            2 ** min(self._failed_start_count, 9) - 1, _MAX_BACKOFF_SECONDS
        )

    def _stop_workers(self) -> None:
        """Close the workers' pipes to stop them, and kill any still running after `_STOP_TIMEOUT_SECONDS`."""
        for worker in self._workers:
            worker.control_pipe.close()
            worker.scrape_pipe.close()
        deadline = monotonic() + _STOP_TIMEOUT_SECONDS
        for worker in self._workers:
            worker.process.join(max(deadline - monotonic(), 0))
            worker.process.kill()


def _set_pipe_timeout(pipe: Connection, seconds: float) -> None:
    """Make a read or write of `pipe` raise BlockingIOError if its peer stalls for `seconds`."""
    timeval = struct.pack("ll", *divmod(round(seconds * 10**6), 10**6))
    with socket.socket(fileno=os.dup(pipe.fileno())) as pipe_socket:
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            pipe_socket.setsockopt(socket.SOL_SOCKET, option, timeval)


def _is_stopped(process: BaseProcess) -> bool:
    """Return whether a signal has stopped the child `process`."""
    with suppress(ChildProcessError, AttributeError):  # macOS has `waitid` only from Python 3.13.
        return os.waitid(os.P_PID, process.pid or 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def _kill_hung_worker(worker: _Worker) -> None:
    """Kill `worker`, which closes its connections. Another worker ships its journal."""
    _log.error("Worker %d is not responding, and is killed.", worker.process.pid)
    worker.unresponsive_seconds = 0
    worker.process.kill()


class _ScrapeClient:
    """A worker's end of the scrape pipe. At most one request is pending."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock, self._is_overdue = pipe, threading.Lock(), False

    def collect_metrics(self) -> list[MetricSample]:
        """Return the merged samples of all workers. Raise UnavailableError if the supervisor sends none."""
        if self._lock.acquire(timeout=_SCRAPE_TIMEOUT_SECONDS):
            try:
                with suppress(EOFError, OSError):
                    if (samples := self._request_samples()) is not None:
                        return samples
            finally:
                self._lock.release()
        raise UnavailableError("The supervisor, which merges the workers' metrics, is not responding.")

    def _request_samples(self) -> list[MetricSample] | None:
        """Return the samples, or None after a timeout, or immediately while an earlier reply is overdue."""
        if self._is_overdue:
            if not self._pipe.poll():
                return None
            self._pipe.recv()
        self._pipe.send(None)
        self._is_overdue = not self._pipe.poll(_SCRAPE_TIMEOUT_SECONDS)
        return None if self._is_overdue else list(self._pipe.recv())


def _run_worker(
    store_url: str,
    settings: ServerSettings,
    ports: ServerPorts,
    control_pipe: Connection,
    scrape_pipe: Connection,
) -> None:
    """Serve in a worker process until `control_pipe` closes or SIGTERM arrives.

    The first message on `control_pipe` is either samples, which signal readiness, or a startup error.
    """
    tune_process()
    configure_logging()
    # A terminal sends SIGINT to the entire process group. Only the supervisor handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    collect_all_metrics = _ScrapeClient(scrape_pipe).collect_metrics
    try:
        with Store(store_url) as store, run_server(store, settings, ports, collect_all_metrics) as service:
            freeze_heap()
            with suppress(EOFError, OSError, KeyboardInterrupt):
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                while True:
                    control_pipe.send(list(service.collect_metrics()))
                    control_pipe.recv()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except RulewoodError as error:
        with suppress(OSError):
            control_pipe.send(RulewoodError(str(error)))
