"""Parallel mapping on this machine's cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from avdetect.utils.cancellation import cancel_on_events, get_cancellation_events, raise_if_cancelled

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, prefetch_count: int
) -> Generator[R, None, None]:
    """Yield `function` of each of `items` in order, at most `prefetch_count` items ahead of the consumer.

    When the generator is closed, as on Ctrl-C, the running calls are cancelled too.
    """
    cancel_event = threading.Event()
    events = (*get_cancellation_events(), cancel_event)

    def process_item(item: T) -> R:
        with cancel_on_events(*events):
            raise_if_cancelled()
            return function(item)

    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(pool.submit(process_item, item))
            while pending and (len(pending) > prefetch_count or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        cancel_event.set()
        pool.shutdown(cancel_futures=True)
