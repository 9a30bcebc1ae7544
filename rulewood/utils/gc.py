"""Less frequent garbage collection during bulk allocation.

Rows and rules are many acyclic objects, and cycle detection would double the cost of creating them.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RAISED_GC_THRESHOLD = 500_000
"""Allocations between collections. Disabling GC is unsafe: a server may wait on a database for hours."""


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Raise the generation 0 threshold to `RAISED_GC_THRESHOLD` for the duration of the block."""
    previous_threshold = gc.get_threshold()[0]
    # Only the first block restores the threshold. An overlapping one would restore the raised value.
    if is_first := 0 < previous_threshold < RAISED_GC_THRESHOLD:
        gc.set_threshold(RAISED_GC_THRESHOLD)
    try:
        yield
    finally:
        if is_first:
            gc.set_threshold(previous_threshold)
