"""Reason codes, and the one function that turns a reason into text. Code branches on codes, never on the text."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto


class ReasonCode(StrEnum):
    """The values are part of the JSON output."""

    # Why a window or a segment supports no verdict.
    STATIC_FACE = auto()
    FACE_OCCLUDED = auto()
    FACE_TOO_DARK = auto()
    FACE_TOO_SMALL = auto()
    FACE_TOO_BRIEF = auto()
    FACE_NOT_TRACKED = auto()
    TOO_MANY_FACES = auto()
    SECONDARY_FACE = auto()
    NO_FACE_IN_MOVING_VIDEO = auto()
    OUTSIDE_CENTRAL_WINDOW = auto()
    FRAME_RATE_TOO_LOW = auto()
    FRAMES_MISSING = auto()
    VIDEO_TOO_SHORT = auto()
    VIDEO_DAMAGED = auto()
    VIDEO_TRACK_UNREADABLE = auto()
    SPEECH_TOO_BRIEF = auto()
    AUDIO_DAMAGED = auto()
    AUDIO_TRACK_UNREADABLE = auto()
    CLIP_TOO_SHORT = auto()
    FILE_PARTLY_UNREADABLE = auto()
    TRACK_NOT_VALIDATED = auto()

    # Why a verdict is fake or uncertain.
    SCORE_ABOVE_THRESHOLD = auto()
    SCORE_BETWEEN_THRESHOLDS = auto()
    NO_FAKE_THRESHOLD = auto()
    NO_REAL_THRESHOLD = auto()
    INSUFFICIENT_DURATION = auto()
    FAKE_TRACK = auto()
    FAKE_SEGMENT = auto()
    UNCERTAIN_SEGMENT = auto()
    LIP_SYNC_MISMATCH = auto()
    LIP_SYNC_UNKNOWN = auto()
    LIP_SYNC_UNCALIBRATED = auto()
    CREDENTIALS_GENERATED = auto()
    CREDENTIALS_TAMPERED = auto()

    # Why there is no score.
    READ_ERROR = auto()
    EXPECTED_CLIP = auto()
    EXPECTED_IMAGE = auto()
    NO_USABLE_INPUT = auto()
    ALL_STREAMS_EXCLUDED = auto()
    NON_FINITE_SCORE = auto()
    SCORE_NOT_VALIDATED = auto()
    INSUFFICIENT_LIVE_INPUT = auto()
    OVERLOADED = auto()

    # Why a model's thresholds are provisional.
    CALIBRATED_ON_PSEUDO_FAKES = auto()
    REAL_THRESHOLD_NOT_FITTED = auto()


@dataclass
class Reason:
    """A code, with the track and the segment that it applies to."""

    code: ReasonCode
    face: int | None = None
    voice: int | None = None
    start: float | None = None
    end: float | None = None
    values: dict[str, float | str] = field(default_factory=dict)  # of the placeholders in the code's message


MESSAGES = {
    ReasonCode.STATIC_FACE: "the face is a still picture",
    ReasonCode.FACE_OCCLUDED: "the face is covered or turned away",
    ReasonCode.FACE_TOO_DARK: "the face is too dark",
    ReasonCode.FACE_TOO_SMALL: "the face is too small",
    ReasonCode.FACE_TOO_BRIEF: "the face is seen too briefly",
    ReasonCode.FACE_NOT_TRACKED: "the face could not be followed",
    ReasonCode.TOO_MANY_FACES: "there are too many faces",
    ReasonCode.SECONDARY_FACE: "the model judges only the largest face",
    ReasonCode.NO_FACE_IN_MOVING_VIDEO: "no face was found in the moving picture",
    ReasonCode.OUTSIDE_CENTRAL_WINDOW: "the model reads only the central part of the video",
    ReasonCode.FRAME_RATE_TOO_LOW: "the frame rate is too low",
    ReasonCode.FRAMES_MISSING: "frames are missing or late",
    ReasonCode.VIDEO_TOO_SHORT: "the video is too short for this model",
    ReasonCode.VIDEO_DAMAGED: "the video is damaged",
    ReasonCode.VIDEO_TRACK_UNREADABLE: "one of its video tracks cannot be read",
    ReasonCode.SPEECH_TOO_BRIEF: "the speech is too brief",
    ReasonCode.AUDIO_DAMAGED: "the audio is damaged",
    ReasonCode.AUDIO_TRACK_UNREADABLE: "one of its audio tracks cannot be read",
    ReasonCode.CLIP_TOO_SHORT: "the clip is too short",
    ReasonCode.FILE_PARTLY_UNREADABLE: "part of the file cannot be read",
    ReasonCode.TRACK_NOT_VALIDATED: "the model's validation does not support a score from these streams",
    ReasonCode.SCORE_ABOVE_THRESHOLD: "the score reaches the upper threshold",
    ReasonCode.SCORE_BETWEEN_THRESHOLDS: "the score lies between the two thresholds",
    ReasonCode.NO_FAKE_THRESHOLD: "the model has no threshold for {streams}: {policy}",
    ReasonCode.NO_REAL_THRESHOLD: "the model has no threshold for real on {streams}: {policy}",
    ReasonCode.INSUFFICIENT_DURATION: "there is only {seconds:.1f} s of usable face or speech",
    ReasonCode.FAKE_TRACK: "{track} scores as fake on its own",
    ReasonCode.FAKE_SEGMENT: "{segment} scores as fake on its own",
    ReasonCode.UNCERTAIN_SEGMENT: "{segment} is not clearly real on its own",
    ReasonCode.LIP_SYNC_MISMATCH: (
        "the lips{of_track} do not match the speech{at_segment}, which may be a dub or a voice-over"
    ),
    ReasonCode.LIP_SYNC_UNKNOWN: "the lips could not be matched to the speech",
    ReasonCode.LIP_SYNC_UNCALIBRATED: "the model was calibrated on too few speakers to match lips to speech",
    ReasonCode.CREDENTIALS_GENERATED: "its Content Credentials declare that it was generated, wholly or in part",
    ReasonCode.CREDENTIALS_TAMPERED: "the file or its Content Credentials were changed after signing",
    ReasonCode.READ_ERROR: "the file cannot be read",
    ReasonCode.EXPECTED_CLIP: "this is a still image; score it with a truthlens or vit-spoof model",
    ReasonCode.EXPECTED_IMAGE: "this is video or audio; score it with a hashformer or shield-v model",
    ReasonCode.NO_USABLE_INPUT: "there is no face or speech to judge",
    ReasonCode.ALL_STREAMS_EXCLUDED: "nothing is left without {streams}",
    ReasonCode.NON_FINITE_SCORE: "the model gave no finite score",
    ReasonCode.SCORE_NOT_VALIDATED: "the model's validation does not support a score from {streams}: {policy}",
    ReasonCode.INSUFFICIENT_LIVE_INPUT: "there is not enough to judge yet",
    ReasonCode.OVERLOADED: "the service is overloaded, and skipped part of the call",
    ReasonCode.CALIBRATED_ON_PSEUDO_FAKES: "The thresholds were set on pseudo-fakes; calibrate on real fakes.",
    ReasonCode.REAL_THRESHOLD_NOT_FITTED: "The threshold for real was not set on fakes; run avdetect calibrate.",
}


def format_seconds(start: float, end: float) -> str:
    return f"{start:.1f}–{end:.1f} s"


def format_reason(
    reason: Reason | ReasonCode,
    track_name: str | None = None,
    format_segment: Callable[[float, float], str] = format_seconds,
) -> str:
    """Return `reason` as a lower-case clause. `track_name` names its face or voice; without it, none is mentioned."""
    if isinstance(reason, ReasonCode):
        return MESSAGES[reason]
    segment = None if reason.start is None or reason.end is None else format_segment(reason.start, reason.end)
    message = MESSAGES[reason.code].format(
        track=track_name or "a face or voice",
        of_track=f" of {track_name}" if track_name else "",
        segment=segment,
        at_segment=f" at {segment}" if segment else "",
        **reason.values,
    )
    match reason.code:
        case ReasonCode.FAKE_TRACK | ReasonCode.LIP_SYNC_MISMATCH:
            return message
        case ReasonCode.FAKE_SEGMENT if track_name:
            return f"{track_name} scores as fake at {segment}"
        case ReasonCode.FAKE_SEGMENT | ReasonCode.UNCERTAIN_SEGMENT:
            pass
        case _ if segment:
            return f"{track_name or 'the recording'} was not judged at {segment}: {message}"
    return f"for {track_name}, {message}" if track_name else message
