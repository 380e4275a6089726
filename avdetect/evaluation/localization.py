"""Temporal localization: proposed segments, with the AP and AR at an IoU that LAV-DF's benchmark defines."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from avdetect.data.manifest import parse_spans
from avdetect.evaluation import metrics
from avdetect.evaluation.score_tables import ScoreTables

AP_IOUS = (0.5, 0.75, 0.95)
AR_IOUS = np.linspace(0.5, 0.95, 10).round(2)
AR_PROPOSALS = (100, 50, 20, 10)  # proposal counts for each clip; the first is also the maximum


def propose_segments(windows: np.ndarray) -> np.ndarray:
    """Return one clip's segments in descending score, given its windows. Both are rows of start, end and score.

    A segment is a run of windows that some threshold separates from both of its neighbors. Its score is the width of
    the range of such thresholds: its lowest window score minus the higher of its neighbors' scores.
    """
    starts, ends, scores = windows[np.argsort(windows[:, 0], kind="stable")].T
    segments = []
    gap_indices = np.flatnonzero(starts[1:] > ends[:-1] + 1e-6) + 1
    for window_indices in np.split(np.arange(len(scores)), gap_indices):
        open_segments = [(0, 0.0)]  # a stack of (first index, lowest score)
        for index, score in enumerate([*scores[window_indices].tolist(), 0.0]):  # the final 0 closes every segment
            first_index = index
            while score < open_segments[-1][1]:
                first_index, lowest_score = open_segments.pop()
                neighbor_score = max(score, open_segments[-1][1])
                start = starts[window_indices[first_index]]
                end = ends[window_indices[index - 1]]
                segments.append((start, end, lowest_score - neighbor_score))
            if score > open_segments[-1][1]:
                open_segments.append((first_index, score))
    segments.sort(key=lambda segment: -segment[2])
    return np.array(segments[: AR_PROPOSALS[0]]).reshape(-1, 3)


def _propose_segments_by_clip(scores: ScoreTables) -> dict[int, np.ndarray]:
    windows = scores.windows[["start", "end", "score"]].to_numpy(float)
    return {int(clip): propose_segments(windows[rows]) for clip, rows in scores.windows.groupby("clip").indices.items()}


def list_proposed_segments(scores: ScoreTables) -> pd.DataFrame:
    names = scores.clips["name"].tolist()
    by_clip = _propose_segments_by_clip(scores)
    rows = [(names[clip], *segment) for clip, proposals in by_clip.items() for segment in proposals.tolist()]
    return pd.DataFrame(rows, columns=["clip", "start", "end", "score"])


def parse_segments(spans: str) -> np.ndarray:
    """Return rows of start and end. Spans that overlap, such as a face's and its voice's, are one segment."""
    segments: list[list[float]] = []
    for start, end in sorted(parse_spans(spans)):
        if segments and start < segments[-1][1]:
            segments[-1][1] = max(segments[-1][1], end)
        else:
            segments.append([start, end])
    return np.array(segments).reshape(-1, 2)


def compute_ious(proposals: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the intersection over the union as [proposals, true segments]."""
    starts = proposals[:, :1]
    ends = proposals[:, 1:2]
    intersection = (np.minimum(ends, truth[:, 1]) - np.maximum(starts, truth[:, 0])).clip(min=0)
    union = ends - starts + truth[:, 1] - truth[:, 0] - intersection
    return intersection / union


def compute_average_precision(proposals: Sequence[np.ndarray], truths: Sequence[np.ndarray], iou: float) -> float:
    """Return the AP over all clips' proposals, ranked together.

    A true segment matches its highest-scoring proposal above `iou`.
    The precision at each recall is the best that any higher recall has.
    """
    hits = []
    for clip_proposals, truth in zip(proposals, truths, strict=True):
        is_hit = np.zeros(len(clip_proposals), bool)
        for overlaps in compute_ious(clip_proposals, truth).T:
            is_hit[np.flatnonzero((overlaps > iou) & ~is_hit)[:1]] = True
        hits.append(is_hit)
    ranked = np.concatenate(hits)[np.argsort(-np.concatenate(proposals)[:, 2], kind="stable")]
    precision = ranked.cumsum() / np.arange(1, len(ranked) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return metrics.compute_fraction(envelope[ranked].sum(), sum(map(len, truths)))


def compute_average_recall(proposals: Sequence[np.ndarray], truths: Sequence[np.ndarray], count: int) -> float:
    """Return the fraction of true segments matched by their clip's top `count` proposals, averaged over `AR_IOUS`."""
    pairs = zip(proposals, truths, strict=True)
    best = np.concatenate(
        [compute_ious(clip_proposals[:count], truth).max(axis=0, initial=0) for clip_proposals, truth in pairs]
    )
    return float((best[:, None] > AR_IOUS).mean())


def compute_window_metrics(scores: ScoreTables) -> dict[str, float]:
    """Return the AP of single windows and the counts, or an empty dict if no scored clip has fake spans."""
    windows, clips = _select_labeled_windows(scores)
    if not clips["has_spans"].any():
        return {}
    fake = windows["fake"].to_numpy() == 1
    precision = metrics.compute_average_precision(fake, windows["score"].to_numpy())
    values = {"ap": precision, "chance": fake.mean(), "windows": len(fake)}
    if segment_count := sum(len(parse_segments(spans)) for spans in clips["spans"]):
        values["segments"] = segment_count
    return values


def compute_segment_metrics(scores: ScoreTables) -> tuple[dict[float, float], dict[int, float]]:
    """Return the AP by IoU and the AR by proposal count. Both are empty if no scored clip has fake spans."""
    _, clips = _select_labeled_windows(scores)
    truths = list(map(parse_segments, clips["spans"]))
    if not any(map(len, truths)):
        return {}, {}
    proposals_by_clip = _propose_segments_by_clip(scores)
    proposals = [proposals_by_clip[index] for index in clips.index]
    precisions = {iou: compute_average_precision(proposals, truths, iou) for iou in AP_IOUS}
    recalls = {count: compute_average_recall(proposals, truths, count) for count in AR_PROPOSALS}
    return precisions, recalls


def _select_labeled_windows(scores: ScoreTables) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the windows of the scored clips that are real or have fake spans, and those clips."""
    windows = scores.windows.dropna()
    return windows, scores.clips.loc[windows["clip"].unique().astype(int)]
