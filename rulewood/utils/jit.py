"""Decorators that compile Numba kernels."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from rulewood import progress
from rulewood.utils.kernel_cache import compute_source_digest

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile `function` on first call, cache the result on disk, and release the GIL while it runs."""
    return _create_dispatcher(function, inline="never")


def kernel_without_refcount(function: _Function) -> _Function:
    """Compile `function` as a kernel without reference counting. It must not allocate or return arrays.

    Reference counting is atomic, and can dominate the run time of a small kernel that is called often.
    """
    return _create_dispatcher(function, inline="never", _nrt=False)


def inline_kernel(function: _Function) -> _Function:
    """Compile `function` for inlining into callers, which avoids reference counting of array arguments."""
    return _create_dispatcher(function, inline="always")


def _create_dispatcher(function: _Function, **options: object) -> _Function:
    """Wrap `function` in a cached Numba dispatcher, with extra `numba.njit` options."""
    # Numba's cache does not detect an edit to a callee in another file. It names cache files after the
    # function, so the name includes a digest of every source that the kernel can depend on.
    function.__qualname__ += "_" + compute_source_digest(function.__module__)[:10]
    create = partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    if _has_default_cache_location():
        with suppress(RuntimeError):  # None of Numba's cache directories is writable.
            return cast(_Function, create(cache=True))
    if not (directory := _create_private_cache_directory()):
        return cast(_Function, create(cache=False))
    # The setting is global, and a dispatcher reads it only on creation.
    previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, directory
    try:
        return cast(_Function, create(cache=True))
    finally:
        numba.config.CACHE_DIR = previous_directory


@cache
def _has_default_cache_location() -> bool:
    """Return False if the user has no home, so that Numba would cache under `~` in the working directory."""
    return os.path.isabs(os.path.expanduser("~")) or any(  # noqa: PTH111, PTH117
        os.access(directory, os.W_OK)
        for directory in (os.environ.get("NUMBA_CACHE_DIR", ""), Path(__file__).parent)
    )


@cache
def _create_private_cache_directory() -> str | None:
    """Create or reuse this user's cache directory under the temporary directory.

    Cache files are executable code. Return None if another user could have written to the directory or could
    replace it, or if it is not writable.
    """
    user_id, shared_write_bits = os.geteuid(), stat.S_IWGRP | stat.S_IWOTH
    try:
        directory = Path(tempfile.gettempdir()).resolve() / f"rulewood-kernels-{user_id}"
        directory.mkdir(0o700, exist_ok=True)
        status, parent_statuses = directory.lstat(), [parent.stat() for parent in directory.parents]
    except OSError:
        return None
    is_private = status.st_uid == user_id and status.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700
    are_parents_trusted = all(
        parent.st_uid in (0, user_id)
        and (parent.st_mode & stat.S_ISVTX or not parent.st_mode & shared_write_bits)
        for parent in parent_statuses
    )
    return str(directory) if is_private and are_parents_trusted and os.access(directory, os.W_OK) else None


class _CompileNoticeListener(event.Listener):  # type: ignore[misc]
    """A listener that emits one notice when the first Rulewood kernel starts to compile."""

    announced = False

    def on_start(self, start_event: Any) -> None:
        dispatcher = start_event.data["dispatcher"]
        if not self.announced and dispatcher.py_func.__module__.startswith("rulewood"):
            self.announced = True
            progress.emit_notice(
                "Compiling for this machine. Later runs will not wait for it."
                if dispatcher.stats.cache_path
                else "Compiling for this machine. Set NUMBA_CACHE_DIR to a writable directory to cache it."
            )

    def on_end(self, _end_event: Any) -> None:
        pass


event.register("numba:compile", _CompileNoticeListener())
