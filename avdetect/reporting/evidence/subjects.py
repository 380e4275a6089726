"""The people and voices of a result: their names, their order of suspicion, and their positions in the frame."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from avdetect.inference.results import LipSync, Result, SkippedSegment, TopWindow, TrackScore
from avdetect.reasons import ReasonCode

VERDICTS_BY_SEVERITY = ("fake", "uncertain", "real", "unjudged")  # the most severe first
SKIPPED_BOX_SECONDS = 1.0  # a skipped segment records only its first box, which is valid for this long


class BoxSegment(NamedTuple):
    start: float
    end: float
    box: list[float] | None  # None if the face is present at an unknown position


class PositionSegment(NamedTuple):
    start: float
    end: float
    position: str | None  # such as "on the left"; None if the face is alone, or the order is unknown


def format_person_name(face_id: int) -> str:
    return f"Person {face_id + 1}"


@dataclass
class Subject:
    """One face or one voice."""

    face: int | None
    voice: int | None
    name: str  # as a heading, such as "Person 1"
    noun_phrase: str  # within a sentence, such as "the face of Person 1"
    track: TrackScore | None  # None if none of its windows supports a verdict
    skipped_segments: list[SkippedSegment]
    top_windows: list[TopWindow]

    @property
    def key(self) -> str:
        return f"voice-{self.voice}" if self.face is None else f"face-{self.face}"

    @property
    def verdict(self) -> str:
        return self.track.verdict if self.track else "unjudged"

    @property
    def lip_sync(self) -> LipSync | None:
        return self.track.lip_sync if self.track else None

    @property
    def flagged(self) -> list[list[float]]:
        return self.track.flagged if self.track else []

    @property
    def span(self) -> tuple[float, float]:
        segments: list[TrackScore | SkippedSegment] = [*self.skipped_segments, *filter(None, [self.track])]
        return min(segment.start for segment in segments), max(segment.end for segment in segments)

    @cached_property
    def box_segments(self) -> list[BoxSegment]:
        """The face's boxes in time order. A voice has none."""
        if self.face is None:
            return []
        windows = self.track.windows if self.track else []
        segments = [BoxSegment(window.start, window.end, window.box) for window in windows]
        for skipped in self.skipped_segments:
            box_end = (
                skipped.end
                if skipped.code is ReasonCode.STATIC_FACE
                else min(skipped.start + SKIPPED_BOX_SECONDS, skipped.end)
            )
            segments.append(BoxSegment(skipped.start, box_end, skipped.box))
            if box_end < skipped.end:
                segments.append(BoxSegment(box_end, skipped.end, None))
        return sorted(segments, key=attrgetter("start"))

    def find_box_segment(self, time: float) -> BoxSegment | None:
        """Return the segment that contains `time`, or None if the face is absent then."""
        index = bisect_right(self.box_segments, time, key=attrgetter("start")) - 1
        return self.box_segments[index] if index >= 0 and time < self.box_segments[index].end else None


def list_subjects(result: Result) -> list[Subject]:
    """Return the people in order of their indices, and then the voices."""
    subjects = []
    faces = {face.index: face for face in result.faces}
    for index in sorted({*faces, *(skipped.face for skipped in result.unjudged if skipped.face is not None)}):
        name = format_person_name(index)
        subjects.append(_build_subject(result, index, None, name, f"the face of {name}", faces.get(index)))

    voices = {voice.index: voice for voice in result.voices}
    voice_indices = sorted({*voices, *(skipped.voice for skipped in result.unjudged if skipped.voice is not None)})
    for index in voice_indices:
        track = voices.get(index)
        if track and track.name:
            name = f"Voice on the {track.name}"
            noun_phrase = f"the voice on the {track.name}"
        elif len(voice_indices) == 1:
            name = "Voice"
            noun_phrase = "the voice"
        else:
            name = f"Voice {index + 1}"
            noun_phrase = name
        subjects.append(_build_subject(result, None, index, name, noun_phrase, track))
    return subjects


def _build_subject(
    result: Result, face: int | None, voice: int | None, name: str, noun_phrase: str, track: TrackScore | None
) -> Subject:
    skipped_segments = [skipped for skipped in result.unjudged if (skipped.face, skipped.voice) == (face, voice)]
    if track is None or not track.judged:
        return Subject(face, voice, name, noun_phrase, None, skipped_segments, [])
    top_windows = [window for window in result.moments if (window.face, window.voice) == (face, voice)]
    return Subject(face, voice, name, noun_phrase, track, skipped_segments, top_windows)


def sort_by_suspicion(subjects: list[Subject]) -> list[Subject]:
    def get_sort_key(subject: Subject) -> tuple[int, bool, float]:
        score = subject.track.score if subject.track else 0
        return VERDICTS_BY_SEVERITY.index(subject.verdict), not subject.flagged, -score

    return sorted(subjects, key=get_sort_key)


def find_positions(subject: Subject, subjects: Sequence[Subject]) -> list[PositionSegment]:
    """Split the time in which `subject` is visible by its position among the other faces of `subjects`."""
    others = [other for other in subjects if other is not subject]
    window_positions = []
    for start, end, box in subject.box_segments:
        other_segments = (other.find_box_segment((start + end) / 2) for other in others)
        other_boxes = [segment.box for segment in other_segments if segment]
        window_positions.append(PositionSegment(start, end, _describe_position(box, other_boxes)))
    runs = [list(run) for _, run in groupby(window_positions, attrgetter("position"))]
    return [run[0]._replace(end=run[-1].end) for run in runs]


def _describe_position(box: list[float] | None, other_boxes: list[list[float] | None]) -> str | None:
    """Return None unless every other box is known, and lies entirely to one side of the center of `box`."""
    if not box or not other_boxes:
        return None
    center_x = (box[0] + box[2]) / 2
    left_count = sum(other[2] < center_x for other in other_boxes if other)
    right_count = sum(other[0] > center_x for other in other_boxes if other)
    if left_count + right_count < len(other_boxes):
        return None
    if left_count and right_count:
        return f"number {left_count + 1} from the left"
    return "on the right" if left_count else "on the left"
