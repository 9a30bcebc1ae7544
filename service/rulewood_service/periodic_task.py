"""A background thread that calls a function at an interval."""

import logging
import threading
from collections.abc import Callable
from contextvars import copy_context

_log = logging.getLogger(__name__)


class PeriodicTask:
    """A context manager that calls `function` every `interval_seconds` on a dedicated thread.

    `function` can return the delay before its next call, in seconds. If it raises, as when file descriptors
    run out, it is called again after the default interval. The thread inherits the context variables of the
    creator, such as the database timeout.
    """

    def __init__(self, function: Callable[[], float | None], interval_seconds: float) -> None:
        self._function, self._interval_seconds = function, interval_seconds
        self._stop_event = threading.Event()
        self._thread = threading.Thread(
            target=copy_context().run,
            args=(self._run_loop,),
            name=f"rulewood-{function.__name__}",
            daemon=True,
        )

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join(timeout=2)  # The thread may be blocked on an unresponsive database.

    def _run_loop(self) -> None:
        """Call the function until stopped. Log only the first of consecutive failures."""
        delay_seconds, is_failing = None, False
        while not self._stop_event.wait(self._interval_seconds if delay_seconds is None else delay_seconds):
            try:
                delay_seconds, is_failing = self._function(), False
            except Exception as error:
                if not is_failing:  # Log only the type, because the message can contain record values.
                    _log.error("%s failed (%s), and keeps trying.", self._thread.name, type(error).__name__)
                delay_seconds, is_failing = None, True
