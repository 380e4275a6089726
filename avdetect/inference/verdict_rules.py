"""The verdict rules. Each `check_*` function is pure and returns reasons; `decide_verdict` maps them to a verdict."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from avdetect.inference.aggregation import PooledScore
from avdetect.inference.lip_sync import MIN_SPEAKING_SECONDS, LipSyncSummary
from avdetect.inference.prediction import TIME_EPSILON, merge_segments
from avdetect.inference.results import Credentials, SkippedSegment, TrackScore
from avdetect.models.decision import Verdict
from avdetect.reasons import Reason, ReasonCode

MIN_SKIPPED_SECONDS = 1.5  # a shorter skipped segment of a scored track does not affect the verdict
LIP_SYNC_CODES = {ReasonCode.LIP_SYNC_MISMATCH, ReasonCode.LIP_SYNC_UNKNOWN, ReasonCode.LIP_SYNC_UNCALIBRATED}
FILE_CODES = {ReasonCode.CREDENTIALS_GENERATED, ReasonCode.CREDENTIALS_TAMPERED, ReasonCode.OVERLOADED}
CLIP_LEVEL_CODES = FILE_CODES | {ReasonCode.FAKE_SEGMENT}  # the clip has these without copying them from its tracks
# The codes of decodable video in which no face was scored.
UNSEEN_VIDEO_CODES = {ReasonCode.NO_FACE_IN_MOVING_VIDEO, ReasonCode.OUTSIDE_CENTRAL_WINDOW, ReasonCode.FRAMES_MISSING}


def decide_verdict(reasons: Iterable[Reason]) -> Verdict:
    """Return the verdict of a track or a clip. Any reason rules out `real`."""
    codes = {reason.code for reason in reasons}
    if not codes:
        return "real"
    # A dub also raises the joint score, so with a lip-sync problem a track must be fake by itself.
    may_be_dubbed = bool(codes & LIP_SYNC_CODES) and ReasonCode.FAKE_TRACK not in codes
    return "fake" if ReasonCode.SCORE_ABOVE_THRESHOLD in codes and not may_be_dubbed else "uncertain"


def check_track(score: PooledScore, min_seconds: float) -> list[Reason]:
    """Return the reasons of one face or voice, the most severe first."""
    if score.evidence.skip_code:
        return [Reason(score.evidence.skip_code)]
    reasons = check_thresholds(score)
    # `min_seconds` does not apply to a voice that scores as real: one word must not make a real face uncertain.
    if reasons or score.evidence.subset != ("audio",):
        reasons = check_duration(score, min_seconds) or reasons
    return [*reasons, *check_fake_segments(score)] or check_uncertain_segments(score)


def check_clip(
    score: PooledScore,
    min_seconds: float,
    tracks: Sequence[TrackScore],
    skipped_segments: Sequence[SkippedSegment],
    lip_sync: LipSyncSummary | None,
) -> list[Reason]:
    """Return the reasons of a clip, the most severe first."""
    if score.evidence.skip_code:
        return [Reason(score.evidence.skip_code)]
    moving_tracks = [track for track in tracks if ReasonCode.STATIC_FACE not in track.reason_codes]
    moving_tracks.sort(key=lambda track: -track.score)
    score_reasons = check_duration(score, min_seconds) or check_thresholds(score)
    lip_sync_reasons = check_lip_sync(lip_sync) if lip_sync else []
    segment_reasons = check_flagged_tracks(moving_tracks)
    coverage_reasons = [
        *check_uncertain_tracks(moving_tracks),
        *check_skipped_segments(moving_tracks, skipped_segments),
        *check_unseen_video(moving_tracks, skipped_segments),
        *check_static_faces(moving_tracks, skipped_segments),
    ]
    if decide_verdict(score_reasons) == "fake":
        ordered = [*lip_sync_reasons, *score_reasons, *segment_reasons, *coverage_reasons]
    else:
        ordered = [*segment_reasons, *lip_sync_reasons, *coverage_reasons]
        ordered += [reason for reason in score_reasons if reason not in ordered]  # a single track has the same ones
    return [*check_fake_tracks(moving_tracks), *ordered]


def check_thresholds(score: PooledScore) -> list[Reason]:
    decision = score.decision
    match decision.classify_logit(score.logit):
        case "real":
            return []
        case "fake":
            return [Reason(ReasonCode.SCORE_ABOVE_THRESHOLD)]
    streams = "+".join(score.evidence.subset)
    if decision.threshold is None and (score.logit > 0 or decision.real_threshold is None):
        return [Reason(ReasonCode.NO_FAKE_THRESHOLD, values={"streams": streams, "policy": decision.policy})]
    if decision.real_threshold is None:
        return [Reason(ReasonCode.NO_REAL_THRESHOLD, values={"streams": streams, "policy": decision.real_policy})]
    return [Reason(ReasonCode.SCORE_BETWEEN_THRESHOLDS)]


def check_duration(score: PooledScore, min_seconds: float) -> list[Reason]:
    seconds = score.evidence.seconds
    if seconds < min_seconds:
        return [Reason(ReasonCode.INSUFFICIENT_DURATION, values={"seconds": seconds})]
    return []


def check_fake_segments(score: PooledScore) -> list[Reason]:
    return [Reason(ReasonCode.FAKE_SEGMENT, start=start, end=end) for start, end in score.find_fake_segments()]


def check_uncertain_segments(score: PooledScore) -> list[Reason]:
    segments = score.find_uncertain_segments()
    return [Reason(ReasonCode.UNCERTAIN_SEGMENT, start=start, end=end) for start, end in segments]


def check_fake_tracks(tracks: Sequence[TrackScore]) -> list[Reason]:
    return [Reason(ReasonCode.FAKE_TRACK, track.face, track.voice) for track in tracks if track.verdict == "fake"]


def check_flagged_tracks(tracks: Sequence[TrackScore]) -> list[Reason]:
    return [
        Reason(ReasonCode.FAKE_SEGMENT, track.face, track.voice, start, end)
        for track in tracks
        for start, end in track.flagged
    ]


def check_uncertain_tracks(tracks: Sequence[TrackScore]) -> list[Reason]:
    """Return the first reason of each uncertain track. It names the track if there are several."""
    return [
        replace(track.reasons[0], face=track.face, voice=track.voice) if len(tracks) > 1 else track.reasons[0]
        for track in tracks
        if track.verdict == "uncertain" and track.reasons[0].code not in CLIP_LEVEL_CODES
    ]


def check_skipped_segments(tracks: Sequence[TrackScore], skipped_segments: Sequence[SkippedSegment]) -> list[Reason]:
    """Return a reason for each damaged segment, each track that was never scored, and each long gap in `tracks`."""
    scored_keys = {(track.face, track.voice) for track in tracks}
    gaps_by_key = defaultdict(list)
    for gap in skipped_segments:
        if gap.code is not ReasonCode.STATIC_FACE and not _is_unseen_video(gap):
            gaps_by_key[gap.face, gap.voice].append(gap)
    reasons = []
    for (face, voice), gaps in gaps_by_key.items():
        code_by_start = {gap.start: gap.code for gap in reversed(gaps)}
        for start, end in merge_segments((gap.start, gap.end) for gap in gaps):
            if (face, voice) not in scored_keys or end - start >= MIN_SKIPPED_SECONDS - TIME_EPSILON:
                reasons.append(Reason(code_by_start[start], face, voice, start, end))
    return reasons


def check_unseen_video(tracks: Sequence[TrackScore], skipped_segments: Sequence[SkippedSegment]) -> list[Reason]:
    """Return reasons for moving video without a scored face. Durations are summed, so that rapid cuts count."""
    gaps = [gap for gap in skipped_segments if _is_unseen_video(gap)]
    seconds = sum(end - start for start, end in merge_segments((gap.start, gap.end) for gap in gaps))
    has_scored_face = any(track.face is not None and track.judged for track in tracks)
    if has_scored_face and seconds < MIN_SKIPPED_SECONDS - TIME_EPSILON:
        return []
    return [Reason(gap.code, start=gap.start, end=gap.end) for gap in gaps]


def check_static_faces(moving_tracks: Sequence[TrackScore], skipped_segments: Sequence[SkippedSegment]) -> list[Reason]:
    """Return a reason for a static face, unless one of `moving_tracks` is a face."""
    has_static_face = any(gap.code is ReasonCode.STATIC_FACE for gap in skipped_segments)
    has_moving_face = any(track.face is not None for track in moving_tracks)
    return [Reason(ReasonCode.STATIC_FACE)] if has_static_face and not has_moving_face else []


def check_lip_sync(summary: LipSyncSummary) -> list[Reason]:
    overall = summary.overall
    if overall.score is None:
        return []
    if overall.verdict == "mismatched":
        return [Reason(ReasonCode.LIP_SYNC_MISMATCH)]
    code = ReasonCode.LIP_SYNC_MISMATCH
    mismatches = [Reason(code, face) for face, sync in summary.by_face.items() if sync.verdict == "mismatched"]
    mismatches += [Reason(code, start=start, end=end) for start, end in summary.mismatched_segments]
    if mismatches or overall.verdict == "matched":
        return mismatches
    if summary.match_threshold is None:
        return [Reason(ReasonCode.LIP_SYNC_UNCALIBRATED)]
    # Brief speech is always "unknown", so its score decides.
    is_brief_match = summary.speaking_seconds < MIN_SPEAKING_SECONDS and overall.score < summary.match_threshold
    return [] if is_brief_match else [Reason(ReasonCode.LIP_SYNC_UNKNOWN)]


def check_credentials(credentials: Credentials | None) -> list[Reason]:
    """Return the reasons in `credentials`, which can only rule out `real`."""
    reasons = []
    if credentials and credentials.generated:
        reasons.append(Reason(ReasonCode.CREDENTIALS_GENERATED))
    if credentials and credentials.state == "tampered":
        reasons.append(Reason(ReasonCode.CREDENTIALS_TAMPERED))
    return reasons


def _is_unseen_video(gap: SkippedSegment) -> bool:
    return gap.face is None and gap.code in UNSEEN_VIDEO_CODES
