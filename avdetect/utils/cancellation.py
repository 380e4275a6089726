"""Cooperative cancellation of work on other threads."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellation_events", default=())


@contextmanager
def cancel_on_events(*events: threading.Event) -> Iterator[None]:
    """Within the block, reading and scoring raise CancelledError soon after one of `events` is set."""
    token = _events.set((*_events.get(), *events))
    try:
        yield
    finally:
        _events.reset(token)


def get_cancellation_events() -> tuple[threading.Event, ...]:
    """Return the current thread's events, to pass to `cancel_on_events` in a helper thread."""
    return _events.get()


def is_cancelled() -> bool:
    return any(event.is_set() for event in _events.get())


def raise_if_cancelled() -> None:
    if is_cancelled():
        raise CancelledError
