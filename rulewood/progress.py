"""Progress reporting for long tasks. No progress bar is shown unless a front end calls `use_display`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias

ProgressCallback: TypeAlias = Callable[[float], None]
ProgressDisplay: TypeAlias = Callable[[str, float | None], AbstractContextManager[ProgressCallback]]


def _open_null_display(_description: str, _total: float | None) -> AbstractContextManager[ProgressCallback]:
    return nullcontext(lambda _steps: None)


_display: ContextVar[ProgressDisplay] = ContextVar("display", default=_open_null_display)
_notify: ContextVar[Callable[[str], None]] = ContextVar("notify", default=logging.getLogger("rulewood").info)


def track_task(description: str, total: float | None = None) -> AbstractContextManager[ProgressCallback]:
    """Start a progress bar.

    Args:
        description: The label of the task.
        total: The number of steps, or None if it is unknown.

    Returns:
        A context manager that yields a callback, which advances the bar by a number of steps.
    """
    return _display.get()(description, total)


def emit_notice(message: str) -> None:
    """Report a status message, such as the cause of a delay. By default it is logged at INFO level."""
    _notify.get()(message)


@contextmanager
def use_display(display: ProgressDisplay, notify: Callable[[str], None]) -> Iterator[None]:
    """Send progress bars to `display` and notices to `notify` for the duration of the block."""
    display_token, notify_token = _display.set(display), _notify.set(notify)
    try:
        yield
    finally:
        _display.reset(display_token)
        _notify.reset(notify_token)
