"""The thread pool that overlaps file I/O, decoding and model calls."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_MAX_DEFAULT_THREADS = 8


def get_thread_count() -> int:
    """Return one thread per CPU core, plus one to cover I/O waits, up to a fixed maximum."""
    return min((os.process_cpu_count() or 1) + 1, _MAX_DEFAULT_THREADS)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    thread_count: int | None = None,
    warm_up: bool = False,
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, with a bounded number of pending results.

    Args:
        function: The function to call on worker threads.
        items: Its arguments. They are consumed lazily.
        thread_count: Number of worker threads. The default is `get_thread_count()`.
        warm_up: Process the first item on the calling thread before the others start, so that a
            jitted `function` compiles once and not once per thread.
    """
    thread_count, remaining = thread_count or get_thread_count(), iter(items)
    yield from map(function, itertools.islice(remaining, int(warm_up)))
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, remaining, buffersize=2 * thread_count)
