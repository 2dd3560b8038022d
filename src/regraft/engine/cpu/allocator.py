"""What glibc and oneDNN do with the memory that tensors free. Settings that the user gave them are left alone.

These hold for a whole process, so they are changed only in one that is ours, or for as long as training lasts.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from regraft.engine.fast_paths import is_plain

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # From malloc.h.
# oneDNN keeps a plan for each shape, and rows are of every length. Its usual 1,024 pin gigabytes of the heap.
PLAN_LIMITS = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")

_tuned = False


def is_tuned() -> bool:
    return _tuned


def tune_process() -> None:
    """Tune this whole process for speed on the CPU, as the command does. For a script that owns its process.

    glibc keeps freed blocks, which spares faulting them in again, and oneDNN keeps fewer plans.
    Call it before any model runs, since oneDNN reads its limit only once.
    """
    global _tuned
    if not is_plain():
        _tuned = True
        for name in PLAN_LIMITS:
            os.environ.setdefault(name, "64")
        _set_thresholds(trim=(1 << 31) - 1, mmap=1 << 28)


@contextmanager
def tuned_for_training() -> Iterator[None]:
    """`tune_process`, undone afterwards as far as glibc allows."""
    global _tuned
    was_tuned, added = _tuned, [name for name in PLAN_LIMITS if name not in os.environ]
    tune_process()
    try:
        yield
    finally:
        if _tuned and not was_tuned:
            _tuned = False
            for name in added:
                os.environ.pop(name, None)
            # glibc raises its thresholds as large blocks are freed, but never again once they were set.
            # These are the highest that it goes to by itself.
            _set_thresholds(trim=1 << 26, mmap=1 << 25)
        # Other threads, such as those that load weights, cannot reuse the blocks that training freed.
        if _on_glibc() and not is_plain():
            ctypes.CDLL(None).malloc_trim(0)


def tune_for_sharding() -> None:
    """In a tuned process, hand all but small blocks back: sharding's many buffers of one size reuse them badly."""
    if _tuned:
        _set_thresholds(trim=1 << 20, mmap=1 << 18)


def _set_thresholds(trim: int, mmap: int) -> None:
    if _on_glibc() and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        library = ctypes.CDLL(None)
        library.mallopt(TRIM_THRESHOLD, trim)
        if not library.mallopt(MMAP_THRESHOLD, mmap):
            library.mallopt(MMAP_THRESHOLD, 1 << 25)  # The most that older releases allow.


def _on_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
