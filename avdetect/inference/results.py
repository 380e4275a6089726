"""The result types of scoring. Their fields are the keys of the JSON output."""

from collections.abc import Callable
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from typing import Any, Literal

from avdetect.reasons import Reason, ReasonCode, format_reason, format_seconds

Status = Literal["ok", "unavailable", "error"]
Verdict = Literal["real", "fake", "uncertain"]
SyncVerdict = Literal["matched", "mismatched", "unknown"]
CredentialState = Literal["intact", "tampered", "invalid", "unreadable", "remote"]
CAVEAT = "A score is evidence, not proof."


@dataclass
class WindowScore:
    start: float
    end: float
    score: float
    face: int | None = None  # the face with the highest score in this window


@dataclass
class LipSync:
    verdict: SyncVerdict
    score: float | None = None  # higher means mismatched
    offset: float | None = None  # the audio's delay in seconds; None if mismatched or too short


@dataclass
class TrackWindow:
    """One scored window of a track."""

    start: float
    end: float
    score: float
    box: list[float] | None = None  # of the face, in the middle frame of the window
    lip_sync: float | None = None  # the mismatch score of this window and its neighbors, while the face speaks


@dataclass(kw_only=True)
class TrackScore:
    """The result of one face or one voice. Exactly one of `face` and `voice` is set."""

    face: int | None = None
    voice: int | None = None
    start: float
    end: float
    score: float
    verdict: Verdict
    threshold: float | None = None
    real_threshold: float | None = None
    doubt: str | None = field(init=False)  # the text of the first reason, if the verdict is uncertain
    reasons: list[Reason] = field(default_factory=list)  # the most severe first; empty if the verdict is real
    judged: bool = True  # False if the score comes only from windows that support no verdict
    windows: list[TrackWindow] = field(default_factory=list)
    flagged: list[list[float]] = field(default_factory=list)
    name: str | None = None  # of a voice's audio track or channel, if the file has several
    box: list[float] | None = None  # of a face in its first window: left, top, right, bottom, in upright pixels
    speaking: bool = False  # speech was assigned to this face in some window
    lip_sync: LipSync | None = None

    def __post_init__(self) -> None:
        self.doubt = format_reason(self.reasons[0]) if self.verdict == "uncertain" else None

    @property
    def index(self) -> int:
        """The index of the face or of the voice."""
        return self.voice or self.face or 0

    @property
    def reason_codes(self) -> list[ReasonCode]:
        return [reason.code for reason in self.reasons]


@dataclass
class SkippedSegment:
    """A segment of a face, of a voice or of the file that was detected and supports no verdict."""

    start: float
    end: float
    code: ReasonCode
    face: int | None = None
    voice: int | None = None
    box: list[float] | None = None
    reason: str = field(init=False)  # the code's message

    def __post_init__(self) -> None:
        self.reason = format_reason(self.code)


@dataclass
class TopWindow:
    """One of the highest-scoring windows of a track, with the model's localization of the forgery."""

    start: float
    end: float
    score: float
    face: int | None = None
    voice: int | None = None
    box: list[float] | None = None  # the region of the window's middle frame that `map` covers
    map: list[list[float]] | None = None  # forgery probabilities, as rows of cells
    curve: list[float] | None = None  # forgery probabilities for equal steps of the audio


@dataclass
class Credentials:
    """The claims in a file's Content Credentials (C2PA). The signer is not checked against a trust list."""

    state: CredentialState
    generated: bool = False  # the file or an ingredient is declared to be fully or partly computer-generated
    signer: str | None = None
    tool: str | None = None
    signed_at: str | None = None
    actions: list[str] = field(default_factory=list)
    source_types: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # the checks that failed


@dataclass(kw_only=True)
class Assessment:
    """The fields that a file's result and a live update share. A higher score always means fake."""

    score: float | None = None
    logit: float | None = None
    threshold: float | None = None  # a score at or above this is fake
    real_threshold: float | None = None  # a score below this is real, if every track is too
    verdict: Verdict | None = None
    doubt: str | None = None  # the text of the first reason, if the verdict is uncertain
    reasons: list[Reason] = field(default_factory=list)  # for the verdict or the status, the most severe first
    streams: dict[str, float | None] = field(default_factory=dict)  # None if absent, or if not validated alone
    used_streams: list[str] = field(default_factory=list)  # that `score` was computed from
    windows: list[WindowScore] = field(default_factory=list)
    faces: list[TrackScore] = field(default_factory=list)
    voices: list[TrackScore] = field(default_factory=list)
    flagged: list[list[float]] = field(default_factory=list)  # start and end of each segment that scores as fake
    lip_sync: LipSync | None = None  # None without both a face and speech
    mismatched: list[list[float]] = field(default_factory=list)  # segments in which lips and speech do not match
    unjudged: list[SkippedSegment] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # `input_notes`, then the text of `unjudged` and `doubt`
    input_notes: list[str] = field(default_factory=list)  # what was missing or damaged; not in the JSON

    @property
    def tracks(self) -> list[TrackScore]:
        return [*self.faces, *self.voices]

    @property
    def reason_codes(self) -> list[ReasonCode]:
        return [reason.code for reason in self.reasons]

    @property
    def displayed_streams(self) -> dict[str, float | None]:
        """`streams` without those that are present and have no validated score, so that None means absent."""
        withheld = {stream for stream in self.used_streams if self.streams[stream] is None}
        return {stream: score for stream, score in self.streams.items() if stream not in withheld}

    def format_reason(
        self,
        reason: Reason,
        format_face: Callable[[int], str] = "face {}".format,
        format_segment: Callable[[float, float], str] = format_seconds,
    ) -> str:
        """Return `reason` as a clause that names its track."""
        track_name = None
        if reason.face is not None:
            track_name = format_face(reason.face)
        elif reason.voice is not None:
            channel = next((voice.name for voice in self.voices if voice.voice == reason.voice), None)
            track_name = f"the voice on the {channel}" if channel else "the voice"
        return format_reason(reason, track_name, format_segment)

    def get_shared_fields(self) -> dict[str, Any]:
        return {definition.name: getattr(self, definition.name) for definition in fields(Assessment)}

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        del values["input_notes"]
        # The subclass's positional fields, such as `path` and `status`, come first in the JSON.
        leading_names = [definition.name for definition in fields(self) if not definition.kw_only]
        return {name: values[name] for name in leading_names} | values


@dataclass
class Result(Assessment):
    """Unless `status` is "ok", `reason` describes the cause and there is no score."""

    path: str
    status: Status
    reason: str | None = None
    _: KW_ONLY
    details: dict[str, float] = field(default_factory=dict)
    moments: list[TopWindow] = field(default_factory=list)
    duration: float | None = None
    credentials: Credentials | None = None  # None if the file has none
