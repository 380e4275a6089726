"""Pooling the window logits of a face, a voice or a full clip into one calibrated score."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from avdetect.inference.prediction import TIME_EPSILON, Segments, WindowPrediction, compute_duration, merge_segments
from avdetect.models.config import ModelConfig, Subset, format_subset, subsets_of
from avdetect.models.decision import Decision, Verdict, pool_logits, sigmoid
from avdetect.reasons import ReasonCode

MIN_FLAGGED_SECONDS = 1.5  # a shorter segment above the threshold is usually noise
SEGMENT_SECONDS = 10.0  # each segment of a track, up to this length, must be real by itself


@dataclass
class Evidence:
    """The windows that a score is computed from, the streams that they have, and their uncalibrated logits."""

    windows: list[WindowPrediction]
    subset: Subset
    window_logits: np.ndarray
    temperature: float

    @property
    def raw_logit(self) -> float:
        return float(pool_logits(self.window_logits, self.temperature))

    @property
    def seconds(self) -> float:
        return compute_duration(self.windows)

    @property
    def skip_code(self) -> ReasonCode | None:
        """The reason why the windows support no verdict. Either all of them have a skip code or none has."""
        return self.windows[0].window.weak


@dataclass
class PooledScore:
    """Evidence with the calibration and thresholds of its subset of streams."""

    evidence: Evidence
    decision: Decision

    @property
    def logit(self) -> float:
        return self.decision.calibrate_logit(self.evidence.raw_logit)

    @property
    def score(self) -> float:
        return sigmoid(self.logit)

    def find_fake_segments(self) -> Segments:
        """Return the segments in which a long window, or the mean of two adjacent short ones, reaches the threshold."""
        windows = [predicted.window for predicted in self.evidence.windows]
        logits = self.evidence.window_logits.tolist()
        segments = [(window.start, window.end, logit) for window, logit in zip(windows, logits, strict=True)]
        if windows[0].end - windows[0].start < MIN_FLAGGED_SECONDS:
            segments = [
                (start, next_end, (logit + next_logit) / 2)
                for (start, end, logit), (next_start, next_end, next_logit) in pairwise(sorted(segments))
                if next_start <= end + TIME_EPSILON
            ]
        fake_segments = merge_segments(
            (start, end) for start, end, logit in segments if self._classify_raw_logit(logit) == "fake"
        )
        return [[start, end] for start, end in fake_segments if end - start >= MIN_FLAGGED_SECONDS - TIME_EPSILON]

    def find_uncertain_segments(self) -> Segments:
        """Split the windows into equal segments of up to `SEGMENT_SECONDS`, and return those that are not real."""
        windows = self.evidence.windows
        segment_count = math.ceil(self.evidence.seconds / SEGMENT_SECONDS - TIME_EPSILON)
        segment_count = min(max(segment_count, 1), len(windows))
        boundaries = [index * len(windows) // segment_count for index in range(segment_count + 1)]
        segments = []
        for start_index, end_index in pairwise(boundaries):
            raw_logit = float(
                pool_logits(self.evidence.window_logits[start_index:end_index], self.evidence.temperature)
            )
            if self._classify_raw_logit(raw_logit) != "real":
                segments.append([windows[start_index].window.start, windows[end_index - 1].window.end])
        return segments

    def _classify_raw_logit(self, raw_logit: float) -> Verdict:
        return self.decision.classify_logit(self.decision.calibrate_logit(raw_logit))


class Aggregator:
    """Selects and calibrates the window logits of a model with the given config and streams."""

    def __init__(self, config: ModelConfig, streams: Sequence[str]) -> None:
        self._config = config
        self._streams = streams
        self._columns = {subset: column for column, subset in enumerate(subsets_of(self._streams))}

    def select_evidence(self, windows: list[WindowPrediction], enabled_streams: Collection[str]) -> Evidence | None:
        """Select the `windows` that have a stream in `enabled_streams`, or return None if there are none.

        Windows with a skip code are selected only if every window has one.
        """
        usable = [predicted for predicted in windows if any(stream in enabled_streams for stream in predicted.streams)]
        usable = [predicted for predicted in usable if not predicted.window.weak] or usable
        if not usable:
            return None
        present_streams = {stream for predicted in usable for stream in predicted.streams}
        subset = tuple(stream for stream in self._streams if stream in enabled_streams and stream in present_streams)
        logits = np.array([self._get_raw_logit(predicted, subset) for predicted in usable])
        return Evidence(usable, subset, logits, self._config.policy.temperature)

    def calibrate_evidence(self, evidence: Evidence) -> PooledScore:
        return PooledScore(evidence, self._config.get_supported_decision(format_subset(evidence.subset)))

    def get_window_logit(self, predicted: WindowPrediction, subset: Subset) -> float:
        """Return the calibrated logit of `predicted`, from the streams of `subset` that it has."""
        decision = self._get_stored_decision(_intersect_streams(predicted, subset))
        return decision.calibrate_logit(self._get_raw_logit(predicted, subset))

    def is_window_validated(self, predicted: WindowPrediction, subset: Subset) -> bool:
        return self._get_stored_decision(_intersect_streams(predicted, subset)).supports_score

    def _get_stored_decision(self, subset: Subset) -> Decision:
        return self._config.decisions[format_subset(subset)]

    def _get_raw_logit(self, predicted: WindowPrediction, subset: Subset) -> float:
        return float(predicted.logits[self._columns[_intersect_streams(predicted, subset)]])


def _intersect_streams(predicted: WindowPrediction, subset: Subset) -> Subset:
    return tuple(stream for stream in subset if stream in predicted.streams)
