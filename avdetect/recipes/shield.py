"""SHIELD-V's input: crops around the largest face, sampled at equal intervals. The defaults are the model card's."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from avdetect.faces.detect import is_same_position
from avdetect.faces.face_ids import Appearance, FaceIdAssigner
from avdetect.faces.mesh import Face
from avdetect.faces.motion import has_motion, is_static_face
from avdetect.faces.wide_crop import Rectangle, SampledFrame, interpolate_crops
from avdetect.media.audio import AudioChunk
from avdetect.media.frame import Frame
from avdetect.media.reader import Media
from avdetect.media.slots import TIMESTAMP_TOLERANCE
from avdetect.reasons import ReasonCode, format_reason
from avdetect.recipes.base import (
    LIVE_SPAN,
    LIVE_UPDATE,
    NO_FACE_NOTE,
    Box,
    LiveWindower,
    Progress,
    Recipe,
    Window,
    select_evenly_spaced,
)
from avdetect.recipes.damage import report_damaged_frames, report_unreadable_tracks
from avdetect.recipes.face_windows import round_box
from avdetect.utils.errors import AvdetectError, Unavailable
from avdetect.utils.threads import CORE_COUNT

MAX_FRAMES = 20
MAX_FRAME_DELAY = 0.25  # seconds by which a frame may follow its target time
TIME_EPSILON = 1e-6  # seconds of floating-point error
THREAD_COUNT = min(CORE_COUNT, 5)


@dataclass
class _Span[T]:
    start: float
    end: float
    samples: list[T] = field(default_factory=list)


@dataclass
class _SpanResult:
    """The windows of one span, and a note if none of them has arrays."""

    windows: list[Window]
    note: str | None = None

    @classmethod
    def from_window(cls, window: Window) -> "_SpanResult":
        return cls([window], format_reason(window.weak) if window.weak and not window.inputs else None)


class _FrameSampler[T]:
    """Gives each span the first unused frame at or after each target time. Overlapping spans share frames."""

    def __init__(
        self, recipe: "ShieldRecipe", starts: Iterable[float], seconds: float, sample_frame: Callable[[Frame, bool], T]
    ) -> None:
        self._frame_count = recipe.frames
        self._anchors = recipe.anchors
        self._starts = iter(starts)
        self._seconds = seconds
        self._sample_frame = sample_frame
        self._next_start = next(self._starts, math.inf)
        self._open_spans: deque[_Span[T]] = deque()

    def push_frame(self, frame: Frame) -> list[_Span[T]]:
        """Add `frame` to the spans that need it, and return those that have ended by its time."""
        ended_spans = self.advance_time(frame.time)
        if due_spans := [span for span in self._open_spans if self._is_due(span, frame.time)]:
            is_anchor = any(len(span.samples) in self._anchors for span in due_spans)
            sample = self._sample_frame(frame, is_anchor)
            for span in due_spans:
                span.samples.append(sample)
        return ended_spans

    def _is_due(self, span: _Span[T], time: float) -> bool:
        target_time = span.start + len(span.samples) * self._seconds / self._frame_count
        delay = time - target_time
        return len(span.samples) < self._frame_count and -TIME_EPSILON <= delay <= MAX_FRAME_DELAY + TIME_EPSILON

    def advance_time(self, time: float) -> list[_Span[T]]:
        """Return the spans that have ended by `time`, complete or not."""
        while self._next_start < math.inf and self._next_start <= time + TIME_EPSILON:
            self._open_spans.append(_Span(self._next_start, self._next_start + self._seconds))
            self._next_start = next(self._starts, math.inf)
        ended_spans = []
        while self._open_spans and self._open_spans[0].end <= time + TIME_EPSILON:
            ended_spans.append(self._open_spans.popleft())
        return ended_spans


class ShieldRecipe(Recipe):
    frames: int = Field(default=MAX_FRAMES, ge=2, le=MAX_FRAMES)
    interval: float = Field(default=0.5, ge=0.01, le=60)  # seconds between frames
    min_seconds: float | None = Field(default=None, gt=0)  # accept a clip this short by reducing the interval
    timeline: bool = False  # read the full video, not only its central window
    bt601: bool = False  # convert colors by the BT.601 matrix regardless of the tag, as the published weights expect

    @property
    def seconds(self) -> float:
        return self.frames * self.interval

    @property
    def anchors(self) -> list[int]:
        """The indices of the frames that are searched for a face: one at each quarter, and the last."""
        return sorted({min(quarter * self.frames // 4, self.frames - 1) for quarter in range(5)})

    def enable_full_read(self) -> "ShieldRecipe":
        return self.model_copy(update={"timeline": True})

    def sample_frame(self, frame: Frame, anchor: bool) -> SampledFrame:
        return SampledFrame(frame.force_bt601() if self.bt601 else frame, anchor)

    def _plan_windows(self, media: Media, track: int) -> tuple[list[float], float]:
        """Return the start times of the windows of `track`, and their duration."""
        start, end, frame_interval = media.get_video_span(track)
        duration = end - start
        min_duration = min(self.min_seconds or math.inf, self.seconds)
        if duration + TIMESTAMP_TOLERANCE < min_duration:
            raise Unavailable(f"the video lasts {duration:.2f} s, and this model needs at least {min_duration:g} s")
        if duration + TIMESTAMP_TOLERANCE < self.seconds:
            return [start], duration
        max_offset = max(duration - self.seconds, 0)
        offsets = [max_offset / 2]
        if self.timeline:
            window_count = math.floor((max_offset + TIMESTAMP_TOLERANCE) / self.seconds) + 1
            offsets = [index * self.seconds for index in range(window_count)]
            if max_offset - offsets[-1] > frame_interval / 2:
                offsets.append(max_offset)
        return [start + offset for offset in offsets], self.seconds

    def read(self, path: Path, limit: int | None = None) -> Iterator[Window | Progress]:
        media = Media(path)
        yield Progress(0, media.duration, media.tracks, list(media.notes))
        if "video" not in media.tracks:
            raise Unavailable("the file has no video")
        span_count = 0
        has_face = False
        note_counts = Counter[str]()
        secondary_ids = count(len(media.video_tracks))
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            track_count = len(media.video_tracks) if limit is None else 1
            readers = [self._read_track(media, index, limit, pool, secondary_ids) for index in range(track_count)]
            for time, result in heapq.merge(*readers, key=lambda pair: pair[0]):
                if result is None:
                    yield Progress(time, media.duration, media.tracks, list(media.notes))
                    continue
                span_count += 1
                has_face |= any(window.face is not None for window in result.windows)
                if result.note:
                    note_counts[result.note] += 1
                yield from result.windows
        if not has_face:
            raise Unavailable("; ".join([*note_counts, *media.notes]))
        if limit is None:
            yield from report_unreadable_tracks(media, include_audio=False)
        notes = [f"{note} in {note_count} of {span_count} windows" for note, note_count in note_counts.items()]
        yield Progress(media.duration, media.duration, media.tracks, media.notes + notes)

    def _read_track(
        self, media: Media, primary_id: int, limit: int | None, pool: ThreadPoolExecutor, secondary_ids: Iterator[int]
    ) -> Iterator[tuple[float, _SpanResult | None]]:
        """Yield times, each with a span's result, or with None as a heartbeat.

        `primary_id` is both the index into `media.video_tracks` and the ID of that track's largest face. Its other
        faces take their IDs from `secondary_ids`.
        """
        track = media.video_tracks[primary_id]
        video_start, video_end, frame_interval = media.get_video_span(track)
        try:
            all_starts, seconds = self._plan_windows(media, track)
        except Unavailable:
            if len(media.video_tracks) == 1:
                raise
            window = Window(video_start, video_end, {}, weak=ReasonCode.VIDEO_TOO_SHORT)
            yield video_start, _SpanResult.from_window(window)
            return
        starts = [all_starts[index] for index in select_evenly_spaced(len(all_starts), limit)]
        sampler = _FrameSampler[Future[SampledFrame]](
            self, starts, seconds, lambda frame, anchor: pool.submit(self.sample_frame, frame, anchor)
        )
        builder = _WindowBuilder(self, primary_id, secondary_ids if limit is None else None, pool.map)

        def build_result(span: _Span[Future[SampledFrame]]) -> _SpanResult:
            result = builder.build_result(span.start, span.end, [sample.result() for sample in span.samples])
            if media.has_damaged_video and all(window.face is None for window in result.windows):
                target_times = np.linspace(span.start, span.end, self.frames, endpoint=False)
                gap_times = target_times[len(span.samples) :].tolist()
                if damaged := report_damaged_frames(media, track, gap_times, MAX_FRAME_DELAY):
                    result = _SpanResult.from_window(damaged[0])
            if limit is None and not self.timeline and span.start - video_start > frame_interval:
                before = Window(video_start, span.start, {}, weak=ReasonCode.OUTSIDE_CENTRAL_WINDOW)
                after = Window(span.end, video_end, {}, weak=ReasonCode.OUTSIDE_CENTRAL_WINDOW)
                result.windows = [before, *result.windows, after]
            return result

        heartbeat_time = 0.0
        times = self._compute_decode_times(starts, seconds, frame_interval)
        for frame in media.frames(times, before=False, track=track):
            for span in sampler.push_frame(frame):
                yield span.end, build_result(span)
            if frame.time >= starts[-1] + seconds:
                break
            if frame.time >= heartbeat_time + 1:
                heartbeat_time = frame.time
                yield heartbeat_time, None
        for span in sampler.advance_time(math.inf):
            yield span.end, build_result(span)

    def _compute_decode_times(self, starts: list[float], seconds: float, frame_interval: float) -> np.ndarray:
        """Return the times to decode. If one frame could be due at two targets, the frames after it are needed too."""
        step = seconds / self.frames
        if step <= MAX_FRAME_DELAY + 2 * TIME_EPSILON:
            step = min(step, max(frame_interval, 0.004))
        return np.add.outer(starts, np.arange(0, seconds - TIME_EPSILON, step)).ravel()

    def create_live_windower(self) -> LiveWindower:
        if abs(self.seconds - LIVE_SPAN) < TIME_EPSILON:
            return _ShieldWindower(self, LIVE_UPDATE)
        if abs(math.remainder(LIVE_UPDATE, self.seconds)) < TIME_EPSILON:
            return _ShieldWindower(self, self.seconds)
        raise AvdetectError(
            f"live calls need windows that last {LIVE_SPAN:g} s or divide {LIVE_UPDATE:g} s, not {self.seconds:g} s"
        )


def _is_photograph(samples: Sequence[SampledFrame], boxes: dict[int, Box]) -> bool:
    """Return whether a face, with `boxes` by sample index, is static. A single box is used in every sample."""
    if len(boxes) == 1:
        boxes = dict.fromkeys(range(len(samples)), *boxes.values())
    return is_static_face(samples[index].crop_patch(box) for index, box in boxes.items())


class _WindowBuilder:
    """Builds windows from the spans of one video track. Without `secondary_ids`, it searches for no other faces."""

    def __init__(
        self,
        recipe: ShieldRecipe,
        primary_id: int,
        secondary_ids: Iterator[int] | None,
        map_function: Callable[..., Any] = map,
    ) -> None:
        self._recipe = recipe
        self._primary_id = primary_id
        self._id_assigner = None if secondary_ids is None else FaceIdAssigner(secondary_ids)
        self._map = map_function

    def build_result(self, start: float, end: float, samples: Sequence[SampledFrame]) -> _SpanResult:
        frame_count = self._recipe.frames
        faces = {
            index: face for index in self._recipe.anchors if index < len(samples) and (face := samples[index].face)
        }
        window = Window(start, end, {}, weak=ReasonCode.FRAMES_MISSING)
        if faces:
            middle_index = _find_nearest_index(faces, frame_count // 2)
            window.face = self._primary_id
            window.box = samples[middle_index].convert_to_box(faces[middle_index])
        if len(samples) < frame_count:
            return _SpanResult.from_window(window)
        if not faces:
            window.weak = ReasonCode.NO_FACE_IN_MOVING_VIDEO
            is_moving = has_motion([sample.create_thumbnail() for sample in samples])
            return _SpanResult([window] if is_moving else [], NO_FACE_NOTE)
        crops = interpolate_crops(faces, frame_count)
        window.inputs["video"] = np.stack(list(self._map(SampledFrame.crop_rectangle, samples, crops)))
        boxes = {index: samples[index].convert_to_box(face) for index, face in faces.items()}
        window.weak = ReasonCode.STATIC_FACE if _is_photograph(samples, boxes) else None
        return _SpanResult([window, *self._report_secondary_faces(window, samples, faces, crops)])

    def _report_secondary_faces(
        self, primary: Window, samples: Sequence[SampledFrame], faces: dict[int, Rectangle], crops: Sequence[Rectangle]
    ) -> list[Window]:
        """Return an unscored window for each person in the anchors whom `crops` do not follow."""
        if self._id_assigner is None:
            return []

        def search_anchor(index: int) -> list[Face]:
            return samples[index].find_secondary_faces(faces[_find_nearest_index(faces, index)], crops[index])

        anchors = self._recipe.anchors
        people = _group_by_position(dict(zip(anchors, self._map(search_anchor, anchors), strict=True)))
        appearances = []
        windows = []
        for detections in people:
            regions = [face.compute_region().scale_by(1 / samples[index].width) for index, face in detections.items()]
            endpoints = (regions[0], regions[-1])
            person_faces = list(detections.values())
            appearances.append(Appearance(primary.start, primary.end, endpoints, person_faces, is_clear=True))
            boxes = {index: round_box(face.box) for index, face in detections.items()}
            reason = ReasonCode.STATIC_FACE if _is_photograph(samples, boxes) else ReasonCode.SECONDARY_FACE
            box = boxes[_find_nearest_index(boxes, len(samples) // 2)]
            windows.append(Window(primary.start, primary.end, {}, box=box, weak=reason))
        for window, face_id in zip(windows, self._id_assigner.assign_ids(appearances), strict=True):
            window.face = face_id
        return windows


def _find_nearest_index(indices: Iterable[int], target: int) -> int:
    return min(indices, key=lambda index: abs(index - target))


def _group_by_position(faces_by_anchor: dict[int, list[Face]]) -> list[dict[int, Face]]:
    """Return each person's faces by anchor index. A face belongs to the person who was last at its position."""
    people: list[dict[int, Face]] = []
    for index, faces in faces_by_anchor.items():
        for face in faces:
            for person in people:
                last_face = person[max(person)]
                if index not in person and is_same_position(face.compute_region(), last_face.compute_region()):
                    person[index] = face
                    break
            else:
                people.append({index: face})
    return people


class _ShieldWindower(LiveWindower):
    def __init__(self, recipe: ShieldRecipe, hop_seconds: float) -> None:
        starts = (index * hop_seconds for index in count())
        self._builder = _WindowBuilder(recipe, 0, count(1))
        self._sampler = _FrameSampler(recipe, starts, recipe.seconds, recipe.sample_frame)

    def push(self, event: Frame | AudioChunk) -> list[Window]:
        if isinstance(event, AudioChunk):
            return self.advance(event.time)
        return self._build_windows(self._sampler.push_frame(event))

    def advance(self, time: float) -> list[Window]:
        return self._build_windows(self._sampler.advance_time(time))

    def _build_windows(self, spans: list[_Span[SampledFrame]]) -> list[Window]:
        results = (self._builder.build_result(span.start, span.end, span.samples) for span in spans)
        return [window for result in results for window in result.windows]
