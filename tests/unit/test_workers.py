import os
import signal
import time

import pytest

from avdetect.utils.errors import MediaError
from avdetect.utils.threads import map_in_threads
from avdetect.workers import WorkerPool


def kill_process():
    yield 1
    os.kill(os.getpid(), signal.SIGKILL)


def block_process():
    yield 1
    time.sleep(600)


def write_to_stdout():
    os.write(1, b"library output")
    yield from range(3)


@pytest.mark.parametrize(("task", "cause"), [(kill_process, "crashed"), (block_process, "hung")])
def test_worker_is_replaced_after_crash_or_timeout(task, cause):
    workers = WorkerPool(1, timeout=60)
    assert list(workers.stream_results(write_to_stdout)) == [0, 1, 2]
    stream = workers.stream_results(task)
    next(stream)
    workers._timeout = 1
    with pytest.raises(MediaError, match=cause):
        next(stream)
    workers._timeout = 60
    assert list(workers.stream_results(write_to_stdout)) == [0, 1, 2]


def test_abandoned_stream_does_not_affect_next_request():
    workers = WorkerPool(1)
    stream = workers.stream_results(range, 100_000)
    next(stream)
    stream.close()
    assert list(workers.stream_results(range, 2)) == [0, 1]


def test_map_in_threads_preserves_order_and_bounds_prefetch():
    source = iter(range(1000))
    results = map_in_threads(lambda value: -value, source, thread_count=3, prefetch_count=5)
    assert [next(results) for _ in range(10)] == [-value for value in range(10)]
    assert next(source) <= 16
