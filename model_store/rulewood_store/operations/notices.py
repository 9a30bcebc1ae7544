"""Handling of the notices and warnings that operations return as data."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rulewood.errors import PolicyWarning, RulewoodError


@contextmanager
def add_error_notes(warning_messages: Iterable[str], notices: Iterable[str] = ()) -> Iterator[None]:
    """Add the messages to the `__notes__` of a `RulewoodError` that the block raises.

    A failed operation returns no result, but it may have stored a version that the messages describe.
    """
    try:
        yield
    except RulewoodError as error:
        for message in (*notices, *(f"Warning: {warning}" for warning in warning_messages)):
            error.add_note(message)
        raise


def ignore_policy_warnings() -> AbstractContextManager[object]:
    """Suppress `PolicyWarning` in a block, for an operation whose result holds the same messages."""
    return warnings.catch_warnings(action="ignore", category=PolicyWarning)
