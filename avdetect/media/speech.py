"""Voice-activity and silence detection."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from avdetect.media.dropouts import conceal_dropouts
from avdetect.utils.onnx_runtime import create_onnx_session

MUTED_PEAK = 1e-4  # −80 dBFS
SILENCE_RATIO = 0.003  # of the peak amplitude
MIN_SPEECH_FRACTION = 0.3  # of a window

STEP_SAMPLES = 512  # in each step of the detector
CONTEXT_SAMPLES = 64  # that precede each step in its input
TARGET_PEAK = 0.5  # to which the detector's input is normalized
GAIN_RADIUS_STEPS = 31  # on either side of a step, whose peak sets its gain
RESET_STEPS = 64  # between resets of the detector's state, without which it treats a monotonous voice as background
WARMUP_STEPS = 16  # that follow each reset, because from a zero state the detector classifies any onset as speech
SPEECH_THRESHOLD = 0.5  # probability
CONFIDENT_THRESHOLD = 0.95
MIN_CONFIDENT_STEPS = 4  # in a segment; music and animals reach SPEECH_THRESHOLD, but are seldom confident for so long


def is_muted(samples: np.ndarray) -> bool:
    return bool(np.abs(samples).max(initial=0) <= MUTED_PEAK)


@cache
def _load_detector() -> Any:
    """Load Silero's voice-activity detector without importing its package, which would import torch."""
    spec = find_spec("silero_vad")
    assert spec and spec.origin, "silero-vad is not installed"
    model_path = Path(spec.origin).parent / "data" / "silero_vad_16k_sequence.onnx"
    return create_onnx_session(model_path.read_bytes(), thread_count=1)


def compute_speech_probabilities(samples: np.ndarray) -> np.ndarray:
    """Return the probability of speech in each 32 ms of `samples`, regardless of their level and of lost packets."""
    concealed = conceal_dropouts(samples.astype(np.float32))
    padded = np.pad(concealed, (CONTEXT_SAMPLES, -len(samples) % STEP_SAMPLES))
    steps = sliding_window_view(padded, CONTEXT_SAMPLES + STEP_SAMPLES)[::STEP_SAMPLES]
    step_peaks = np.pad(np.abs(steps).max(axis=1), GAIN_RADIUS_STEPS)
    local_peaks = sliding_window_view(step_peaks, 2 * GAIN_RADIUS_STEPS + 1).max(axis=1)
    steps = steps * (TARGET_PEAK / np.maximum(local_peaks, MUTED_PEAK))[:, None]
    zero_state = np.zeros((1, 1, 128), np.float32)
    probabilities = []
    for start in range(0, len(steps), RESET_STEPS):
        warmup = steps[max(start - WARMUP_STEPS, 0) :][:WARMUP_STEPS]
        sequence = np.concatenate([warmup, steps[start : start + RESET_STEPS]])
        outputs = _load_detector().run(["speech_probs"], {"input": sequence, "h": zero_state, "c": zero_state})
        probabilities.append(outputs[0].ravel()[len(warmup) :])
    return np.concatenate(probabilities)


def find_speech_segments(samples: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and end sample index of each contiguous speech segment in `samples`."""
    if is_muted(samples):
        return []
    probabilities = compute_speech_probabilities(samples)
    edges = np.flatnonzero(np.diff(probabilities > SPEECH_THRESHOLD, prepend=False, append=False))
    return [
        (start * STEP_SAMPLES, min(end * STEP_SAMPLES, len(samples)))
        for start, end in edges.reshape(-1, 2).tolist()
        if (probabilities[start:end] > CONFIDENT_THRESHOLD).sum() >= MIN_CONFIDENT_STEPS
    ]


def compute_speech_fraction(segments: list[tuple[int, int]], start: int, end: int) -> float:
    """Return the fraction of the samples from `start` to `end` that `segments` cover."""
    overlaps = (min(segment_end, end) - max(segment_start, start) for segment_start, segment_end in segments)
    return sum(max(overlap, 0) for overlap in overlaps) / (end - start)


def is_speech(samples: np.ndarray) -> bool:
    return compute_speech_fraction(find_speech_segments(samples), 0, len(samples)) >= MIN_SPEECH_FRACTION


def count_leading_silence(samples: np.ndarray) -> int:
    """Return the index of the first of `samples` that exceeds SILENCE_RATIO of their peak."""
    return int(np.argmax(np.abs(samples) > SILENCE_RATIO * np.abs(samples).max()))


def fill_silent_ends(samples: np.ndarray) -> np.ndarray:
    """Replace the silence at both ends of `samples` by reflection. Its length would reveal the encoding tool."""
    leading_count = count_leading_silence(samples)
    trailing_count = count_leading_silence(samples[::-1])
    audible = samples[leading_count : len(samples) - trailing_count]
    return np.pad(audible, (leading_count, trailing_count), mode="reflect")
