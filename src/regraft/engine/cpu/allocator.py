"""What glibc and oneDNN do with the memory that tensors free. Settings that the user gave them are left alone."""

import ctypes
import os
import platform
from functools import cache

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # From malloc.h.


@cache
def tune_allocator(thrifty: bool) -> None:
    """Keep freed blocks, which spares faulting them in again; or hand all but small ones back, if `thrifty`.

    Kept blocks are reused well by a training step, and badly by sharding's many buffers of one size.
    """
    # oneDNN keeps a plan for each shape, and rows are of every length. Its usual 1,024 pin gigabytes of the heap.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    tuned = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        library = ctypes.CDLL(None)
        library.mallopt(TRIM_THRESHOLD, 1 << 20 if thrifty else (1 << 31) - 1)
        if not library.mallopt(MMAP_THRESHOLD, 1 << 18 if thrifty else 1 << 28):
            library.mallopt(MMAP_THRESHOLD, 1 << 25)  # The most that older releases allow.


def hand_back_memory() -> None:
    """For when training is over. Other threads, such as those that load weights, cannot reuse the blocks it freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
