"""Tunes how glibc and oneDNN keep freed memory. Settings that the user gave them are left alone.

The settings are process-wide, so they change only in a process that regraft started, or while training lasts.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from regraft.engine.fast_paths import is_plain

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # From malloc.h.
# oneDNN caches a plan for each shape, and rows come in every length. Its default of 1,024 plans holds gigabytes.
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
            # glibc stops adapting its thresholds once they have been set.
            # So leave them at the highest values that it would reach by itself.
            _set_thresholds(trim=1 << 26, mmap=1 << 25)
        # Other threads, such as those that load weights, cannot reuse the blocks that training freed.
        if _on_glibc() and not is_plain():
            ctypes.CDLL(None).malloc_trim(0)


def tune_for_sharding() -> None:
    """In a tuned process, return all but small blocks to the system, since FSDP's buffers reuse them badly."""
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
