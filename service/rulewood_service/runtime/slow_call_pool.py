"""The threads that run slow calls."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from rulewood_service.runtime.limits import lower_thread_priority


class SlowCallPool:
    """A pool that starts up to `max_threads` daemon threads on demand.

    The interpreter joins the threads of a `ThreadPoolExecutor`, so a blocked call would prevent its exit.
    """

    def __init__(self, max_threads: int) -> None:
        self._max_threads, self._lock = max_threads, threading.Lock()
        self._thread_count = self._unfinished_job_count = 0
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit_job(self, job: Callable[[], None]) -> None:
        """Queue `job`, which must not raise, and start a thread if none is idle."""
        self._jobs.put(job)
        with self._lock:
            self._unfinished_job_count += 1
            if self._thread_count < min(self._unfinished_job_count, self._max_threads):
                # If the system cannot start a thread, `job` stays queued for an existing one.
                with suppress(RuntimeError):
                    threading.Thread(target=self._run_jobs, name="rulewood-slow-call", daemon=True).start()
                    self._thread_count += 1

    def close(self) -> None:
        """Make each thread exit once the queue is empty, without waiting for it."""
        with self._lock:
            self._max_threads = 0
            for _ in range(self._thread_count):
                self._jobs.put(None)

    def _run_jobs(self) -> None:
        """Run queued jobs until a None sentinel arrives."""
        lower_thread_priority()
        while job := self._jobs.get():
            job()
            del job  # Free its requests while this thread is idle.
            with self._lock:
                self._unfinished_job_count -= 1
