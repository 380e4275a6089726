"""Audio windows that are aligned to speech onsets, so that leading and trailing silence changes none of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from avdetect.media.audio import SAMPLE_RATE, AudioChunk, assemble_waveform
from avdetect.media.speech import (
    MIN_SPEECH_FRACTION,
    MUTED_PEAK,
    compute_speech_fraction,
    count_leading_silence,
    find_speech_segments,
    is_muted,
)

BUFFER_WINDOWS = 20  # the length of the audio buffer, in windows
# These are fractions of a window.
MAX_PAUSE_FRACTION = 0.5  # after a longer pause, windows are aligned to the next onset
MIN_TAIL_FRACTION = 0.3  # a longer remainder gets one more window, aligned to its end
MIN_AUDIO_FRACTION = 0.8  # a window with less audio is too brief


@dataclass
class Utterance:
    start: float
    end: float
    samples: np.ndarray
    is_too_brief: bool  # it has too little speech to classify


def _merge_segments(segments: list[tuple[int, int]], max_gap: float) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in segments:
        if merged and start - merged[-1][1] <= max_gap:
            start = merged.pop()[0]
        merged.append((start, end))
    return merged


def _tile_segments(segments: list[tuple[int, int]], sample_count: int, window_size: int) -> list[int]:
    """Return the start index of each window that covers `segments`, in a waveform of `sample_count` samples."""
    window_starts = []
    covered_end = 0
    for start, end in _merge_segments(segments, MAX_PAUSE_FRACTION * window_size):
        min_remainder = 0.0 if start >= covered_end else MIN_TAIL_FRACTION * window_size
        position = max(start, covered_end)
        while end - position > min_remainder:
            window_start = max(min(position, end - window_size), start)
            window_start = max(min(window_start, sample_count - window_size), 0)
            window_starts.append(window_start)
            covered_end = window_start + window_size
            position = covered_end
            min_remainder = MIN_TAIL_FRACTION * window_size
    return window_starts


def _split_buffer(buffer: list[AudioChunk], window_size: int, is_final: bool) -> tuple[list[Utterance], AudioChunk]:
    """Return the windows of `buffer`, and its remainder, which is carried into the next buffer unless `is_final`."""
    buffer_size = BUFFER_WINDOWS * window_size
    buffer_start = buffer[0].time
    waveform = assemble_waveform(buffer, buffer_start, round((buffer[-1].end - buffer_start) * SAMPLE_RATE))
    leading_count = count_leading_silence(waveform[:buffer_size])
    trailing_count = count_leading_silence(waveform[::-1]) if is_final else 0
    time = buffer_start + leading_count / SAMPLE_RATE
    samples = waveform[leading_count : len(waveform) - trailing_count]
    segments = find_speech_segments(samples)
    resume_index = len(samples) if is_final else max(buffer_size - leading_count - 2 * window_size, 0)
    utterances = []
    for start_index in _tile_segments(segments, len(samples), window_size):
        if start_index >= resume_index and not is_final:
            break
        end_index = start_index + window_size
        window = samples[start_index:end_index]
        speech_fraction = compute_speech_fraction(segments, start_index, end_index)
        is_too_brief = speech_fraction < MIN_SPEECH_FRACTION or len(window) < MIN_AUDIO_FRACTION * window_size
        start = time + start_index / SAMPLE_RATE
        end = start + len(window) / SAMPLE_RATE
        utterances.append(Utterance(start, end, np.pad(window, (0, window_size - len(window))), is_too_brief))
        if end_index > resume_index and not is_final:
            resume_index = end_index
            break
    return utterances, AudioChunk(time + resume_index / SAMPLE_RATE, samples[resume_index:])


def find_utterances(chunks: Iterable[AudioChunk], window_size: int) -> Iterator[Utterance | float]:
    """Yield windows of `window_size` samples in time order, and after each buffer the time reached, as a heartbeat."""
    buffer_seconds = BUFFER_WINDOWS * window_size / SAMPLE_RATE
    buffer: list[AudioChunk] = []
    for chunk in chunks:
        is_silent = is_muted(chunk.samples)
        if buffer and chunk.time >= buffer[0].time + buffer_seconds:
            if is_silent:
                continue
            is_final = chunk.time - buffer[-1].end > window_size / SAMPLE_RATE  # a silence follows the buffer
            utterances, remainder = _split_buffer(buffer, window_size, is_final)
            yield from utterances
            buffer = [] if is_final or is_muted(remainder.samples) else [remainder]
            yield buffer[0].time if buffer else chunk.time
        if buffer:
            buffer.append(chunk)
        elif not is_silent:
            onset = int(np.argmax(np.abs(chunk.samples) > MUTED_PEAK))
            buffer = [AudioChunk(chunk.time + onset / SAMPLE_RATE, chunk.samples[onset:])]
    if buffer:
        utterances, _ = _split_buffer(buffer, window_size, is_final=True)
        yield from utterances
