"""A result over time: a row for each face, voice and lip sync, as SVG paths in a box of WIDTH × HEIGHT."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from avdetect.inference.results import Result, SkippedSegment
from avdetect.inference.verdict_rules import UNSEEN_VIDEO_CODES
from avdetect.reporting.evidence import wording
from avdetect.reporting.evidence.subjects import VERDICTS_BY_SEVERITY, Subject

WIDTH = 1000
HEIGHT = 100
MIN_BAR_HEIGHT = 5  # so that a window with a score of 0 is visible
MAX_BAR_COUNT = 2000  # in a row; beyond it, each bar shows the maximum of several windows
MIN_ABSENCE_SECONDS = 1.0
TICK_STEP_SECONDS = (0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400)
MAX_TICK_COUNT = 6
ZOOM_LEVELS = (1, 4, 16, 64)
MIN_ZOOMED_SECONDS = 8.0  # the shortest visible duration that a zoom level may give

ScoredWindow = tuple[float, float, float]  # start, end and score
UnscoredSegment = tuple[float, float, str]  # start, end and reason
Thresholds = tuple[float | None, float | None]  # for real and for fake


@dataclass
class TimelineRow:
    key: str  # of its subject; empty if it has none
    name: str
    scored_windows: list[ScoredWindow] = field(default_factory=list)
    thresholds: Thresholds = (None, None)
    skipped_segments: list[UnscoredSegment] = field(default_factory=list)  # detected, but supporting no verdict
    absent_segments: list[UnscoredSegment] = field(default_factory=list)  # nothing was detected
    flagged: list[list[float]] = field(default_factory=list)
    is_lip_sync: bool = False

    def classify_score(self, score: float) -> str:
        real_threshold, fake_threshold = self.thresholds
        if fake_threshold is not None and score >= fake_threshold:
            return "mismatched" if self.is_lip_sync else "fake"
        return "real" if real_threshold is not None and score < real_threshold else "uncertain"

    @property
    def notes(self) -> list[str]:
        return wording.describe_skipped_segments([*self.skipped_segments, *self.absent_segments])


class Timeline:
    def __init__(self, start: float, end: float) -> None:
        self.start = start
        self.end = end
        self.rows: list[TimelineRow] = []

    @property
    def duration(self) -> float:
        return self.end - self.start

    @property
    def zoom_levels(self) -> list[int]:
        return [zoom for zoom in ZOOM_LEVELS if zoom == 1 or self.duration / zoom >= MIN_ZOOMED_SECONDS]

    def compute_x(self, time: float) -> float:
        return round(WIDTH * (time - self.start) / self.duration, 2)

    def compute_y(self, score: float) -> float:
        return round(HEIGHT - MIN_BAR_HEIGHT - score * (HEIGHT - MIN_BAR_HEIGHT), 1)

    def compute_percent(self, time: float) -> float:
        """Return the position of `time` as a percentage of the width."""
        return round(100 * self.compute_x(time) / WIDTH, 3)

    def list_ticks(self, zoom: int) -> list[tuple[float, str]]:
        """Return each tick's percentage and label. Both ends have a tick, and ticks close to them are omitted."""
        visible_seconds = self.duration / zoom
        usable_steps = (step for step in TICK_STEP_SECONDS if visible_seconds / step <= MAX_TICK_COUNT)
        step = next(usable_steps, TICK_STEP_SECONDS[-1])
        times = (index * step for index in range(math.ceil(self.start / step), math.ceil(self.end / step)))
        margin = visible_seconds / MAX_TICK_COUNT
        inner_times = [time for time in times if min(time - self.start, self.end - time) > margin]
        return [
            (self.compute_percent(time), wording.format_time(time, reference_seconds=self.end))
            for time in (self.start, *inner_times, self.end)
        ]

    def _downsample_windows(self, row: TimelineRow) -> Iterable[ScoredWindow]:
        columns: dict[int, ScoredWindow] = {}
        for start, end, score in row.scored_windows:
            column = int(self.compute_x(start) * MAX_BAR_COUNT / WIDTH)
            column_start, column_end, max_score = columns.get(column, (start, end, score))
            columns[column] = (min(column_start, start), max(column_end, end), max(max_score, score))
        return columns.values()

    def build_bar_paths(self, row: TimelineRow) -> list[tuple[str, str]]:
        """Return an SVG path for each verdict in `row`. The most severe is last, so it is drawn on top."""
        paths = dict.fromkeys([*reversed(VERDICTS_BY_SEVERITY), "mismatched"], "")
        for start, end, score in self._downsample_windows(row):
            paths[row.classify_score(score)] += self._build_rectangle(start, end, self.compute_y(score))
        return [(verdict, path) for verdict, path in paths.items() if path]

    def build_segment_path(self, segments: list[list[float]]) -> str:
        """Return an SVG path that fills the height of a row during `segments`."""
        return "".join(self._build_rectangle(start, end, 0) for start, end in segments)

    def _build_rectangle(self, start: float, end: float, top: float) -> str:
        return f"M{self.compute_x(start):g} {HEIGHT}V{top:g}H{self.compute_x(end):g}V{HEIGHT}z"

    def add_row(self, row: TimelineRow, absence_reason: str | None = None) -> None:
        """Append `row`. With `absence_reason`, record the gaps between its segments as absent for that reason."""
        segments = sorted((start, end) for start, end, _ in chain(row.scored_windows, row.skipped_segments))
        covered_until = self.start
        for start, end in [*segments, (self.end, self.end)]:
            if absence_reason and start - covered_until >= min(MIN_ABSENCE_SECONDS, self.duration):
                row.absent_segments.append((covered_until, start, absence_reason))
            covered_until = max(covered_until, end)
        self.rows.append(row)


def build_timeline(
    result: Result,
    subjects: list[Subject],
    extent: tuple[float, float] | None = None,
    lip_sync_thresholds: Thresholds = (None, None),
    without: Sequence[str] = (),
    reads_full_clip: bool = True,
) -> Timeline | None:
    """Return the timeline over `extent`, by default the full clip. Return None for an image or an empty result."""
    end_times = [result.duration or 0.0, *(subject.span[1] for subject in subjects)]
    start, end = extent or (0.0, max(end_times))
    if end <= start or not (subjects or result.unjudged):
        return None
    timeline = Timeline(start, end)

    people = [subject for subject in subjects if subject.face is not None]
    unread_clause = "" if reads_full_clip else ", or the model reads only the clip's center"
    for person in people:
        timeline.add_row(_build_subject_row(person), f"this face was not found{unread_clause}")
    file_segments = [segment for segment in result.unjudged if segment.face is None and segment.voice is None]
    if not people:
        # These segments explain why there is no face, so they belong in the row of the faces.
        video_segments = [segment for segment in file_segments if segment.code in UNSEEN_VIDEO_CODES]
        file_segments = [segment for segment in file_segments if segment.code not in UNSEEN_VIDEO_CODES]
        is_video_excluded = set(result.streams) - {"audio"} <= set(without)
        reason = "the picture was left out on request" if is_video_excluded else "no face was found"
        timeline.add_row(_build_row("", "Faces", video_segments), reason)

    voices = [subject for subject in subjects if subject.face is None]
    for voice in voices:
        timeline.add_row(_build_subject_row(voice), "no speech was found")
    if not voices and "audio" in result.streams:
        reason = "the sound was left out on request" if "audio" in without else "no speech was found"
        timeline.add_row(TimelineRow("", "Voice"), reason)

    for person in people:
        row = _build_lip_sync_row(person, lip_sync_thresholds, result.mismatched)
        if row.scored_windows:
            timeline.add_row(row)

    if file_segments:
        timeline.add_row(_build_row("", "Recording", file_segments))
    return timeline


def _build_row(key: str, name: str, skipped_segments: list[SkippedSegment]) -> TimelineRow:
    segments = [(segment.start, segment.end, segment.reason) for segment in skipped_segments]
    return TimelineRow(key, name, skipped_segments=segments)


def _build_subject_row(subject: Subject) -> TimelineRow:
    row = _build_row(subject.key, subject.name, subject.skipped_segments)
    if subject.track:
        row.scored_windows = [(window.start, window.end, window.score) for window in subject.track.windows]
        row.thresholds = (subject.track.real_threshold, subject.track.threshold)
        row.flagged = subject.track.flagged
    return row


def _build_lip_sync_row(person: Subject, thresholds: Thresholds, mismatched: list[list[float]]) -> TimelineRow:
    """Return the row of `person`, flagged with the segments of `mismatched` in which one of its windows starts."""
    windows = person.track.windows if person.track else []
    scored_windows = [(window.start, window.end, window.lip_sync) for window in windows if window.lip_sync is not None]
    row = TimelineRow(person.key, f"Lip sync of {person.name}", scored_windows, thresholds, is_lip_sync=True)
    row.flagged = [
        [start, end] for start, end in mismatched if any(start <= time < end for time, _, _ in scored_windows)
    ]
    return row
