"""Detection and concealment of dropouts: the short, abrupt silences that lost packets leave in a recording."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from avdetect.media.audio import SAMPLE_RATE

MILLISECOND = SAMPLE_RATE // 1000  # in samples
MIN_DROPOUT_MS = 8
MAX_DROPOUT_MS = 120
EDGE_MS = 8  # the time within which the level must fall and recover; a pause in speech has slower edges
MIN_DEPTH = 30  # the ratio of the amplitude at both edges to the amplitude inside
MIN_EDGE_LEVEL = 0.02  # of the peak within MAX_SPACING_MS; quieter edges are background noise
MAX_SPACING_MS = 1000  # between dropouts; an isolated silence may be a stop consonant

MIN_PERIOD = SAMPLE_RATE // 400
MAX_PERIOD = SAMPLE_RATE // 50
MATCH_SAMPLES = 10 * MILLISECOND  # compared to estimate the pitch period
HISTORY_SAMPLES = MAX_PERIOD + MATCH_SAMPLES


def find_dropouts(samples: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and end sample index of each dropout that has another within MAX_SPACING_MS."""
    block_count = len(samples) // MILLISECOND
    peaks = np.abs(samples[: block_count * MILLISECOND]).reshape(block_count, MILLISECOND).max(axis=1)
    running_peaks = sliding_window_view(np.pad(peaks, MAX_DROPOUT_MS), MAX_DROPOUT_MS).max(axis=1)
    peaks_before = running_peaks[:block_count]
    peaks_after = running_peaks[MAX_DROPOUT_MS + 1 :]
    is_quiet = MIN_DEPTH * peaks < np.minimum(peaks_before, peaks_after)

    candidates = []
    for start, end in np.flatnonzero(np.diff(is_quiet, prepend=False, append=False)).reshape(-1, 2).tolist():
        if not MIN_DROPOUT_MS <= end - start <= MAX_DROPOUT_MS:
            continue
        edge_level = min(peaks[max(start - EDGE_MS, 0) : start].max(), peaks[end : end + EDGE_MS].max())
        context_level = peaks[max(start - MAX_SPACING_MS, 0) : end + MAX_SPACING_MS].max()
        if edge_level > max(MIN_DEPTH * np.median(peaks[start:end]), MIN_EDGE_LEVEL * context_level):
            candidates.append((start, end))

    starts = np.array([-np.inf, *(start for start, _ in candidates), np.inf])
    spacings = np.minimum(starts[1:-1] - starts[:-2], starts[2:] - starts[1:-1])
    return [
        (start * MILLISECOND, end * MILLISECOND)
        for (start, end), spacing in zip(candidates, spacings, strict=True)
        if spacing <= MAX_SPACING_MS
    ]


def _extrapolate_waveform(history: np.ndarray, sample_count: int) -> np.ndarray:
    """Return `sample_count` samples that continue `history` by repeating its last pitch period."""
    history = np.pad(history[-HISTORY_SAMPLES:], (max(HISTORY_SAMPLES - len(history), 0), 0))
    lagged = sliding_window_view(history[:-MIN_PERIOD], MATCH_SAMPLES)
    correlations = lagged @ history[-MATCH_SAMPLES:] / (np.linalg.norm(lagged, axis=1) + 1e-9)
    period = MAX_PERIOD - int(correlations.argmax())
    return np.resize(history[-period:], sample_count)


def conceal_dropouts(samples: np.ndarray) -> np.ndarray:
    """Return a copy of `samples` in which each dropout is a crossfade of the waveforms on its two sides."""
    concealed = samples.copy()
    for start, end in find_dropouts(samples):
        # The blocks on either side may be partly silent.
        start -= MILLISECOND
        end += MILLISECOND
        forward = _extrapolate_waveform(concealed[:start], end - start)
        backward = _extrapolate_waveform(concealed[end:][::-1], end - start)[::-1]
        weights = np.linspace(0, 1, end - start)
        concealed[start:end] = (1 - weights) * forward + weights * backward
    return concealed
