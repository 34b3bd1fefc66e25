"""Tuning of glibc's allocator and Python's garbage collector for JAX workloads."""

import atexit
import ctypes
import functools
import gc
import platform
import threading
import time
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # mallopt parameters, from malloc.h.
_MAX_RSS_RATIO = 1.15  # The heap is trimmed when the RSS exceeds its peak by this factor.
_POLL_INTERVAL_SECONDS = 0.05


@functools.cache
def tune_memory() -> None:
    """Configure the process to reuse freed memory and to run garbage collection less often.

    XLA frees its temporary buffers after each call. If glibc returns them to the kernel, the page
    faults of the next call take a large part of a training step. This function makes glibc retain
    them, and starts a daemon thread that trims the heap when fragmentation inflates the resident
    set size (RSS). With another C library, it tunes only Python's garbage collector.

    Call it before the first JAX computation. It affects the whole process, and repeated calls have
    no effect. Every `pdfnet` command calls it.

    Examples:
        >>> pdfnet_jax.tune_memory()
        >>> detector = pdfnet_jax.load("light")
    """
    gc.set_threshold(100_000)  # Imports and tracing allocate many objects, but few cycles.
    atexit.register(gc.freeze)  # Skips the full collection at interpreter shutdown.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option, value in {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0, _M_ARENA_MAX: 1}.items():
            libc.mallopt(option, value)
        threading.Thread(target=_monitor_heap, args=[libc], daemon=True).start()


def _monitor_heap(libc: ctypes.CDLL) -> None:
    """Release free pages whenever the RSS exceeds `_MAX_RSS_RATIO` times its trimmed peak.

    A freed aligned block leaves a gap that is a few bytes too small for the next block of its size.
    Without trimming, this fragmentation grows the RSS to five times the working set.
    """
    peak_page_count = _read_resident_page_count()
    while True:
        time.sleep(_POLL_INTERVAL_SECONDS)
        if _read_resident_page_count() > _MAX_RSS_RATIO * peak_page_count:
            libc.malloc_trim(0)
            peak_page_count = max(peak_page_count, _read_resident_page_count())


def _read_resident_page_count() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1])
