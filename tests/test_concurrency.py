import itertools
import threading

from pdfnet_jax.concurrency import map_in_threads


def test_map_in_threads_is_ordered_and_lazy():
    items = itertools.count()
    results = map_in_threads(lambda item: 2 * item, items, thread_count=2)
    assert list(itertools.islice(results, 10)) == list(range(0, 20, 2))
    assert next(items) < 20


def test_warm_up_runs_first_item_on_calling_thread():
    first, *others = map_in_threads(lambda _: threading.get_ident(), range(4), warm_up=True)
    assert first == threading.get_ident()
    assert first not in others
