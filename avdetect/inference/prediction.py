"""The network's raw outputs for one file, from which a result can be built for any subset of streams."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from avdetect.inference.results import Status
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import Window

Segments = list[list[float]]  # the start and the end of each, in seconds
TIME_EPSILON = 1e-6  # seconds


@dataclass
class WindowPrediction:
    """The network's outputs for one window."""

    window: Window  # without its input arrays
    streams: tuple[str, ...]
    logits: np.ndarray  # uncalibrated, one for each subset of the network's streams
    details: dict[str, float]
    features: dict[str, np.ndarray]
    maps: dict[str, np.ndarray] = field(default_factory=dict)  # this window's row of `Output.maps`
    agreement: dict[str, np.ndarray] = field(default_factory=dict)  # with the audio at each lag, by face stream


@dataclass
class ClipPrediction:
    path: str
    status: Status = "ok"
    reason: str | None = None
    windows: list[WindowPrediction] = field(default_factory=list)
    tracks: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    unseen: list[Window] = field(default_factory=list)  # windows without input arrays, which the network skipped
    voices: tuple[str, ...] = ()
    duration: float | None = None
    reason_code: ReasonCode | None = None  # of `reason`, where it is more specific than `status`


def merge_segments(segments: Iterable[Iterable[float]]) -> Segments:
    """Sort `segments`, and merge those that touch or overlap."""
    merged: Segments = []
    for start, end in sorted(map(tuple, segments)):
        if merged and start <= merged[-1][1] + TIME_EPSILON:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def compute_duration(windows: Iterable[WindowPrediction]) -> float:
    """Return the seconds that `windows` cover, counting overlaps once."""
    segments = merge_segments((predicted.window.start, predicted.window.end) for predicted in windows)
    return sum(end - start for start, end in segments)
