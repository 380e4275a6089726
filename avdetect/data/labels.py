"""The labels of a clip or window, and of each subset of its streams. NaN means unknown."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from avdetect.data.manifest import parse_spans

MIN_OVERLAP_SECONDS = 0.1  # the overlap with a fake span that makes a window fake


def overlaps_spans(spans: str, start: float, end: float, min_overlap: float = MIN_OVERLAP_SECONDS) -> bool:
    """Return whether `start`..`end` covers `min_overlap` seconds of one of `spans`, or all of a shorter span."""
    for span_start, span_end in parse_spans(spans):
        overlap = min(end, span_end) - max(start, span_start)
        if overlap >= min(min_overlap, span_end - span_start) - 1e-9:
            return True
    return False


@dataclass(frozen=True)
class Labels:
    video: float
    audio: float
    landmarks: float
    joint: float  # the label of the face together with its audio

    @classmethod
    def derive_from_row(cls, row: Any, tracks: Collection[str], window: tuple[float, float] | None = None) -> "Labels":
        """Return the labels of a manifest `row`, or of its (start, end) `window`.

        `tracks` names which of "video" and "audio" can account for the row's label.
        """

        def derive_track_label(declared_label: float, spans: str, other_track: str) -> float:
            if window and spans:
                return float(overlaps_spans(spans, *window))
            if math.isnan(declared_label) and other_track not in tracks:
                return float(row.fake)
            return declared_label

        video = derive_track_label(row.video_fake, row.video_spans, "audio")
        audio = derive_track_label(row.audio_fake, row.audio_spans, "video")
        uses_spans = window and (row.video_spans or row.audio_spans)
        joint = _combine_labels([video, audio]) if uses_spans else float(row.fake)
        return cls(video=video, audio=audio, landmarks=video, joint=joint)

    @property
    def is_blend(self) -> bool:
        """Whether this is a self-blend, the only kind of sample with fake pixels and real landmarks."""
        return self.video == 1 and self.landmarks == 0

    @property
    def is_unattributed(self) -> bool:
        """Whether the label is a multiple-instance one: the face or the voice is fake, and it is unknown which."""
        return self.joint == 1 and math.isnan(self.video) and math.isnan(self.audio)

    def get_subset_label(self, streams: Collection[str]) -> float:
        """Return the target for an input that has only `streams`."""
        labels = {"video": self.video, "image": self.video, "audio": self.audio, "landmarks": self.landmarks}
        label = _combine_labels([labels[stream] for stream in streams])
        is_audiovisual = "audio" in streams and len(streams) > 1
        is_fake_in_excluded_stream = label == 0 and 1 in (self.video, self.audio)
        if not is_audiovisual or label == 1 or is_fake_in_excluded_stream:
            return label
        # Streams that are each real or unknown can still be fake in combination.
        return self.joint


def _combine_labels(labels: list[float]) -> float:
    """Return the logical OR of `labels`, in which NaN is unknown."""
    if 1 in labels:
        return 1.0
    if labels and all(label == 0 for label in labels):
        return 0.0
    return math.nan


def select_label_tracks(tracks: Collection[str], streams: Collection[str]) -> list[str]:
    """Return the file's `tracks` that can account for its label, for a detector that reads `streams`.

    A video-only detector applies the clip's label to the face. An audio-only detector does not apply it to the
    voice, because most fake videos have a real voice.
    """
    return [track for track in tracks if track in streams or track == "video"]
