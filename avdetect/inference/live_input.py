"""Validating and reordering the frames and audio of a live call. A client can import this module without torch."""

import heapq
import math
from collections import deque
from copy import copy
from itertools import count

import numpy as np

from avdetect.media.audio import SAMPLE_RATE, AudioChunk
from avdetect.media.frame import Frame
from avdetect.utils.errors import AvdetectError

Event = Frame | AudioChunk
MAX_STREAM_LAG_SECONDS = 1.0  # by which one stream may lag behind the other
MAX_TIMESTAMP = 1e10  # seconds
MAX_TIMESTAMP_GAP_SECONDS = 60.0
MAX_FRAME_PIXELS = 1920 * 1080
MIN_FRAME_SIDE = 16
MAX_FRAME_SIDE = 4096
MAX_AMPLITUDE = 16  # tolerates overshoot, and rejects samples on an integer scale
MAX_EVENTS_PER_SECOND = 200  # of each stream
MAX_SIZE_PER_SECOND = {"video": 32 * MAX_FRAME_PIXELS, "audio": 3 * SAMPLE_RATE}  # in pixels and in samples


def check_frame_size(width: int, height: int) -> None:
    has_valid_sides = all(MIN_FRAME_SIDE <= side <= MAX_FRAME_SIDE for side in (width, height))
    if width * height > MAX_FRAME_PIXELS or not has_valid_sides:
        raise AvdetectError(
            f"a live frame must have from {MIN_FRAME_SIDE}×{MIN_FRAME_SIDE} to 1920×1080 pixels, got {width}×{height}"
        )


def get_stream_name(event: Event) -> str:
    return "audio" if isinstance(event, AudioChunk) else "video"


def _check_event(event: Event) -> None:
    if isinstance(event, Frame):
        check_frame_size(event.width, event.height)
        return
    if event.samples.ndim != 1 or not 0 < len(event.samples) <= SAMPLE_RATE:
        raise AvdetectError(
            "audio samples must be mono at 16 kHz, and last more than 0 and at most 1 s, "
            f"got shape {list(event.samples.shape)}"
        )
    peak = np.abs(event.samples).max()
    if not peak <= MAX_AMPLITUDE:  # also true for NaN
        raise AvdetectError(f"audio samples must be finite, and nominally within ±1, got a peak of {peak:g}")


def _get_event_size(event: Event) -> int:
    return event.width * event.height if isinstance(event, Frame) else len(event.samples)


class ReorderBuffer:
    """Merges streams that are each in time order into one ordered sequence. Its rate limits bound memory use."""

    def __init__(self, streams: list[str]) -> None:
        # The timestamp and the size of each event in a stream's last second.
        self._recent_events: dict[str, deque[tuple[float, int]]] = {stream: deque() for stream in streams}
        self._heap: list[tuple[float, int, Event]] = []
        self._arrival_indices = count()
        self.first_timestamp = -math.inf
        self.latest_timestamp = -math.inf
        self.end_time = -math.inf

    def check_timestamp(self, time: float) -> None:
        if not abs(time) < MAX_TIMESTAMP:
            raise AvdetectError(f"a timestamp must be a finite number of seconds below {MAX_TIMESTAMP:g}, got {time}")
        gap = time - self.latest_timestamp
        if self.latest_timestamp > -math.inf and abs(gap) > MAX_TIMESTAMP_GAP_SECONDS:
            raise AvdetectError(
                f"the gap between timestamps must be at most {MAX_TIMESTAMP_GAP_SECONDS:g} s, got {gap:.6g} s"
            )

    def record_timestamp(self, time: float) -> None:
        if self.first_timestamp == -math.inf:
            self.first_timestamp = time
        self.latest_timestamp = max(self.latest_timestamp, time)

    def add_event(self, event: Event) -> None:
        """Buffer a copy of `event`. Raise `AvdetectError` if it is invalid, out of order or over a rate limit."""
        _check_event(event)
        stream = get_stream_name(event)
        size = _get_event_size(event)
        time = event.time
        recent_events = self._recent_events[stream]
        previous_time = recent_events[-1][0] if recent_events else time
        if time < previous_time:
            raise AvdetectError(f"{stream} timestamps must not decrease, got {time:.3f} s after {previous_time:.3f} s")
        while recent_events and recent_events[0][0] <= time - 1:
            recent_events.popleft()
        total_size = size + sum(recent_size for _, recent_size in recent_events)
        if len(recent_events) >= MAX_EVENTS_PER_SECOND or total_size > MAX_SIZE_PER_SECOND[stream]:
            raise AvdetectError(
                f"too much {stream} in the second before {time:.3f} s; send less, and give timestamps in seconds"
            )
        recent_events.append((time, size))
        heapq.heappush(self._heap, (time, next(self._arrival_indices), copy(event)))
        self.record_timestamp(time)
        if isinstance(event, AudioChunk):
            event_end = event.end
        else:
            event_end = time + min(time - previous_time, MAX_STREAM_LAG_SECONDS)
        self.end_time = max(self.end_time, event_end)

    def get_watermark(self) -> float:
        """Return the time before which no more events are expected. A stream that lags too far is not waited for."""
        lower_bound = self.latest_timestamp - MAX_STREAM_LAG_SECONDS
        stream_times = [events[-1][0] if events else self.first_timestamp for events in self._recent_events.values()]
        return min((time for time in stream_times if time >= lower_bound), default=lower_bound)

    def pop_events(self, time: float) -> list[Event]:
        """Remove and return the events before `time`, in order."""
        events = []
        while self._heap and self._heap[0][0] < time:
            _, _, event = heapq.heappop(self._heap)
            events.append(event)
        return events
