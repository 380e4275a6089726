"""Splitting a stream of frames and audio into slots of fixed duration, by timestamp and in bounded memory."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from avdetect.media.audio import SAMPLE_RATE, AudioChunk, assemble_waveform
from avdetect.media.frame import Frame

MAX_HOLD_SECONDS = 0.26  # the largest distance between a step and the frame that is used for it
TIMESTAMP_TOLERANCE = 0.002  # seconds; containers round timestamps to milliseconds


@dataclass
class Slot:
    """The frames and audio of one window's time span."""

    start: float
    frames: list[Frame | None]  # the nearest frame to each step, or None in a gap
    samples: np.ndarray

    def count_distinct_frames(self) -> int:
        return len({frame.time for frame in self.frames if frame})


class SlotBuffer:
    """Builds a slot for each of `starts`. A slot uses no frame outside its span, so files and live calls agree."""

    def __init__(self, starts: Iterable[float], fps: float, frames: int, samples: int) -> None:
        self._starts = iter(starts)
        self._start = next(self._starts, math.inf)
        self._step_offsets = np.arange(frames) / fps
        self._duration = frames / fps
        self._sample_count = samples
        self._frames: deque[Frame] = deque()
        self._chunks: deque[AudioChunk] = deque()

    def split_events(self, events: Iterable[Frame | AudioChunk]) -> Iterator[Slot]:
        """Yield every slot, reading `events` only as far as the last one needs."""
        for event in events:
            yield from self._complete_slots(event.time)
            if self._start == math.inf:
                return
            self._buffer_event(event)
        yield from self._complete_slots(math.inf)

    def push(self, event: Frame | AudioChunk) -> list[Slot]:
        """Buffer `event`, and return the slots that end at or before its time."""
        slots = self.advance(event.time)
        self._buffer_event(event)
        return slots

    def advance(self, time: float) -> list[Slot]:
        """Return the slots that end at or before `time`."""
        return list(self._complete_slots(time))

    def _buffer_event(self, event: Frame | AudioChunk) -> None:
        if isinstance(event, AudioChunk):
            if event.end > self._start:
                self._chunks.append(event)
            return
        # At high frame rates, buffering more than four frames per step only costs memory.
        min_interval = self._duration / len(self._step_offsets) / 4
        is_distinct = not self._frames or event.time - self._frames[-1].time > min_interval
        if is_distinct and event.time >= self._start - TIMESTAMP_TOLERANCE:
            self._frames.append(event)

    def _complete_slots(self, time: float) -> Iterator[Slot]:
        while self._start < math.inf and time >= self._start + self._duration - TIMESTAMP_TOLERANCE:
            frames = [self._find_nearest_frame(self._start + offset) for offset in self._step_offsets]
            yield Slot(self._start, frames, assemble_waveform(self._chunks, self._start, self._sample_count))
            self._start = next(self._starts, math.inf)
            while self._frames and self._frames[0].time < self._start - TIMESTAMP_TOLERANCE:
                self._frames.popleft()
            while self._chunks and self._chunks[0].end <= self._start:
                self._chunks.popleft()

    def _find_nearest_frame(self, time: float) -> Frame | None:
        # The bias breaks ties in favor of the earlier frame.
        frame = min(self._frames, key=lambda frame: abs(frame.time - time + TIMESTAMP_TOLERANCE / 2), default=None)
        return frame if frame and abs(frame.time - time) <= MAX_HOLD_SECONDS else None


def iterate_audio_blocks(
    chunks: Iterable[AudioChunk], starts: Iterable[float], sample_count: int
) -> Iterator[np.ndarray]:
    """Yield `sample_count` samples of `chunks` from each time in `starts`."""
    buffer = SlotBuffer(starts, SAMPLE_RATE / sample_count, 1, sample_count)
    return (slot.samples for slot in buffer.split_events(chunks))
