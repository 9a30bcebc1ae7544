"""Process-wide tuning for a dedicated serving process."""

import contextlib
import ctypes
import gc
import logging
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    """Tune the scheduler, GIL, garbage collector and allocator for serving.

    Call this before starting any thread, because threads inherit the scheduling policy.
    """
    # A call is handed between threads several times. By default each woken thread preempts the running one,
    # finds the GIL held and sleeps again. Under SCHED_BATCH it waits until the running thread blocks.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Some sandboxes forbid it, and it is only an optimization.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # While a batch runs, a fast call waits up to this long for the GIL at each handoff.
    sys.setswitchinterval(0.0005)
    # Calls in flight allocate enough objects to reach the default threshold many times per second.
    gc.set_threshold(20_000)
    # By default each thread has a separate malloc arena, and each large message is a new mmap.
    with contextlib.suppress(AttributeError):  # `mallopt` is specific to glibc.
        for parameter, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 2**22), (_M_TRIM_THRESHOLD, 2**23)):
            ctypes.CDLL(None).mallopt(parameter, value)
    # Numba imports these if they are installed, which costs 17 MB. Serving never uses them.
    for module_name in ("scipy", "yaml", "cffi"):
        sys.modules.setdefault(module_name, None)  # type: ignore[arg-type]


def freeze_heap() -> None:
    """Exclude all live objects from garbage collection, and return free memory to the operating system.

    Call this once the models are loaded. Otherwise a full collection traverses every library's objects while
    calls wait.
    """
    gc.collect()
    gc.freeze()
    # Loading kernels leaves much free memory. `malloc_trim` is specific to glibc.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def configure_logging() -> None:
    """Send the service's INFO and higher messages to stderr, with a timestamp and the process ID."""
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s")
    logging.getLogger("rulewood_service").setLevel(logging.INFO)
