"""Journals that threads borrow from a request's first entry until its flush."""

import threading
from collections.abc import Callable

from rulewood_service.decision_log.journal import Journal


class _ThreadJournal(threading.local):
    def __init__(self) -> None:
        self.journal: Journal | None = None
        self.flush_callbacks: list[Callable[[], object]] = []


class JournalPool:
    """Gives each thread that is logging a journal of its own, so that no flush waits for another thread's.

    The journal that was returned last is reused first, so a server under a steady load writes few chains.
    The number of journals, and so of open files, never exceeds the number of threads that log at once.
    """

    def __init__(self, create_journal: Callable[[], Journal]) -> None:
        self._create_journal = create_journal
        self._lock, self._is_closed = threading.Lock(), False
        self._idle_journals: list[Journal] = []
        self.journals: list[Journal] = []
        self.thread = _ThreadJournal()

    def borrow_journal(self) -> Journal:
        """Take a journal for the calling thread, which has none."""
        with self._lock:
            if not self._idle_journals:
                self.journals.append(journal := self._create_journal())
                self._idle_journals.append(journal)
                if self._is_closed:
                    journal.close()
            self.thread.journal = self._idle_journals.pop()
        return self.thread.journal

    def flush(self) -> None:
        """Flush and return the calling thread's journal, if it has one. It raises as `Journal.flush` does."""
        if (journal := self.thread.journal) is not None:
            try:
                if journal.unflushed_entry_count:
                    journal.flush()
            finally:
                self.thread.journal = None
                self._idle_journals.append(journal)

    def close(self) -> None:
        """Close every journal, so that later flushes fail."""
        with self._lock:
            self._is_closed = True
        for journal in self.journals:
            journal.close()
