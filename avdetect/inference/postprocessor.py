"""Building a `Result` from a file's window predictions, by the rules in `verdict_rules`."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from avdetect.inference import verdict_rules
from avdetect.inference.aggregation import Aggregator, Evidence, PooledScore
from avdetect.inference.lip_sync import FACE_STREAMS, SpeakerAssignment
from avdetect.inference.prediction import ClipPrediction, WindowPrediction, merge_segments
from avdetect.inference.results import Result, SkippedSegment, Status, TopWindow, TrackScore, TrackWindow, WindowScore
from avdetect.models.config import ModelConfig, Subset, format_subset
from avdetect.models.decision import sigmoid
from avdetect.reasons import Reason, ReasonCode, format_reason
from avdetect.recipes.base import Box, Window

TOP_WINDOWS_PER_TRACK = 3
AUDIO_CODES = {ReasonCode.AUDIO_DAMAGED, ReasonCode.AUDIO_TRACK_UNREADABLE}
TrackKey = tuple[int | None, int | None]  # the face index and the voice index; at most one is set


class Postprocessor:
    """Builds results from predictions. It needs only the model's config, so it does not import torch."""

    def __init__(self, config: ModelConfig, streams: Sequence[str], fps: float) -> None:
        """`fps` is the recipe's frame rate, which gives the step between lip-sync lags."""
        self._config = config
        self._streams = streams
        self._fps = fps
        self._aggregator = Aggregator(config, streams)

    def find_speakers(self, windows: list[WindowPrediction], enabled_streams: Collection[str]) -> SpeakerAssignment:
        """Assign the speech in `windows` to faces, using the face streams in `enabled_streams`."""
        face_subset = tuple(stream for stream in FACE_STREAMS if stream in enabled_streams)
        decision = self._config.lip_sync.get(format_subset(face_subset))
        error_rate = self._config.policy.lip_sync_errors
        decision = decision and decision.drop_unsupported_thresholds(error_rate, error_rate)
        return SpeakerAssignment(windows, enabled_streams, decision, 1 / self._fps)

    def select_evidence(self, windows: list[WindowPrediction], enabled_streams: Collection[str]) -> Evidence | None:
        """Return the `windows` that the clip's score is computed from, or None if none has an enabled stream."""
        return self._aggregator.select_evidence(self.find_speakers(windows, enabled_streams).windows, enabled_streams)

    def get_window_logit(self, predicted: WindowPrediction, subset: Subset) -> float:
        return self._aggregator.get_window_logit(predicted, subset)

    def build_result(
        self,
        prediction: ClipPrediction,
        without: Collection[str] = (),
        file_reasons: Sequence[Reason] = (),
        *,
        include_unvalidated: bool = False,
    ) -> Result:
        """Build the result from the streams that are not in `without`.

        `file_reasons` come from outside the prediction, and apply to the clip and to every track. With
        `include_unvalidated`, scores that the model's validation does not support are kept, for measuring the model.
        """
        result = Result(prediction.path, prediction.status, prediction.reason, streams=dict.fromkeys(self._streams))
        if prediction.status == "ok":
            self._score_clip(result, prediction, without, file_reasons, include_unvalidated)
        else:
            default_code = ReasonCode.READ_ERROR if prediction.status == "error" else ReasonCode.NO_USABLE_INPUT
            result.reasons = [Reason(ReasonCode(prediction.reason_code or default_code))]
        result.reasons += file_reasons
        if result.status == "ok":
            result.verdict = verdict_rules.decide_verdict(result.reasons)
            result.doubt = result.format_reason(result.reasons[0]) if result.verdict == "uncertain" else None
            result.input_notes = list(prediction.notes)
        result.notes = _format_notes(result, file_reasons)
        return result

    def _score_clip(
        self,
        result: Result,
        prediction: ClipPrediction,
        without: Collection[str],
        file_reasons: Sequence[Reason],
        include_unvalidated: bool,
    ) -> None:
        """Fill in the scores and reasons of `result`, or change its status."""
        enabled_streams = [stream for stream in self._streams if stream not in without]
        speakers = self.find_speakers(prediction.windows, enabled_streams)
        result.duration = prediction.duration
        result.unjudged = _find_skipped_segments(prediction, enabled_streams)
        evidence = self._aggregator.select_evidence(speakers.windows, enabled_streams)
        if evidence is None:
            return _set_unavailable(result, prediction, without)
        if not math.isfinite(evidence.raw_logit):
            return _set_status(result, "error", Reason(ReasonCode.NON_FINITE_SCORE))
        clip = self._aggregator.calibrate_evidence(evidence)
        if not (clip.decision.supports_score or include_unvalidated):
            values: dict[str, float | str] = {"streams": format_subset(evidence.subset), "policy": clip.decision.policy}
            return _set_status(result, "unavailable", Reason(ReasonCode.SCORE_NOT_VALIDATED, values=values))

        self._add_clip_scores(result, clip, include_unvalidated)
        evidence_by_track = self._split_tracks(speakers.windows, enabled_streams)
        for key, track_evidence in evidence_by_track.items():
            score = self._aggregator.calibrate_evidence(track_evidence)
            if score.decision.supports_score or include_unvalidated:
                self._add_track(result, key, score, file_reasons, enabled_streams)
            else:
                windows = [predicted.window for predicted in track_evidence.windows]
                result.unjudged += _merge_windows(windows, ReasonCode.TRACK_NOT_VALIDATED, *key)
        result.unjudged.sort(key=lambda gap: gap.start)
        for voice in result.voices:
            voice.name = prediction.voices[voice.index] if voice.index < len(prediction.voices) else None
        result.flagged = merge_segments(segment for track in result.tracks for segment in track.flagged)

        has_face_and_voice = len({face is None for face, _ in evidence_by_track}) == 2
        lip_sync = speakers.summarize_lip_sync() if has_face_and_voice else None
        if lip_sync:
            result.lip_sync = lip_sync.overall
            result.mismatched = lip_sync.mismatched_segments
            for face in result.faces:
                face.lip_sync = lip_sync.by_face.get(face.index)
                face.speaking = face.lip_sync is not None
                for window in face.windows:
                    window.lip_sync = lip_sync.window_scores.get((face.index, window.start))
        min_seconds = self._config.policy.min_seconds
        result.reasons = verdict_rules.check_clip(clip, min_seconds, result.tracks, result.unjudged, lip_sync)
        return None

    def _add_clip_scores(self, result: Result, clip: PooledScore, include_unvalidated: bool) -> None:
        evidence = clip.evidence
        result.logit = clip.logit
        result.score = clip.score
        result.threshold = clip.decision.threshold
        result.real_threshold = clip.decision.real_threshold
        result.used_streams = list(evidence.subset)
        for stream in evidence.subset:
            stream_evidence = self._aggregator.select_evidence(evidence.windows, [stream])
            assert stream_evidence
            stream_score = self._aggregator.calibrate_evidence(stream_evidence)
            if stream_score.decision.supports_score or include_unvalidated:
                result.streams[stream] = stream_score.score
        for name in evidence.windows[0].details:
            result.details[name] = float(np.mean([predicted.details[name] for predicted in evidence.windows]))

        highest_by_start: dict[float, WindowScore] = {}
        for predicted in evidence.windows:
            if include_unvalidated or self._aggregator.is_window_validated(predicted, evidence.subset):
                window = predicted.window
                score = sigmoid(self._aggregator.get_window_logit(predicted, evidence.subset))
                if window.start not in highest_by_start or score > highest_by_start[window.start].score:
                    highest_by_start[window.start] = WindowScore(window.start, window.end, score, window.face)
        result.windows = sorted(highest_by_start.values(), key=lambda window: window.start)

    def _split_tracks(
        self, windows: list[WindowPrediction], enabled_streams: Collection[str]
    ) -> dict[TrackKey, Evidence]:
        """Return the evidence of each face, in order of appearance, and then of each voice."""
        face_windows = defaultdict(list)
        voice_windows = defaultdict(list)
        for predicted in windows:
            if predicted.window.face is not None:
                face_windows[predicted.window.face].append(predicted)
            if "audio" in predicted.streams:
                voice_windows[predicted.window.voice or 0].append(predicted)
        tracks: dict[TrackKey, Evidence | None] = {}
        for index, track_windows in face_windows.items():
            tracks[index, None] = self._aggregator.select_evidence(track_windows, set(enabled_streams) - {"audio"})
        for index in sorted(voice_windows):
            tracks[None, index] = self._aggregator.select_evidence(
                voice_windows[index], set(enabled_streams) & {"audio"}
            )
        return {key: evidence for key, evidence in tracks.items() if evidence}

    def _add_track(
        self,
        result: Result,
        key: TrackKey,
        score: PooledScore,
        file_reasons: Sequence[Reason],
        enabled_streams: Collection[str],
    ) -> None:
        face, voice = key
        evidence = score.evidence
        reasons = verdict_rules.check_track(score, self._config.policy.min_seconds)
        windows = [
            TrackWindow(
                predicted.window.start,
                predicted.window.end,
                sigmoid(self._aggregator.get_window_logit(predicted, evidence.subset)),
                None if face is None else _convert_box(predicted.window.box),
            )
            for predicted in evidence.windows
        ]
        track = TrackScore(
            face=face,
            voice=voice,
            start=windows[0].start,
            end=windows[-1].end,
            score=score.score,
            verdict=verdict_rules.decide_verdict([*reasons, *file_reasons]),
            threshold=score.decision.threshold,
            real_threshold=score.decision.real_threshold,
            reasons=[*reasons, *file_reasons],
            judged=evidence.skip_code is None,
            box=windows[0].box,
            windows=windows,
            flagged=[] if evidence.skip_code else score.find_fake_segments(),
        )
        tracks = result.voices if face is None else result.faces
        tracks.append(track)

        ranked = sorted(zip(windows, evidence.windows, strict=True), key=lambda pair: -pair[0].score)
        for window, predicted in ranked[:TOP_WINDOWS_PER_TRACK]:
            top_window = TopWindow(window.start, window.end, window.score, face, voice)
            if face is None:
                top_window.curve = _get_forgery_map(predicted, "audio", enabled_streams)
            else:
                top_window.box = _convert_box(predicted.window.crop_box or predicted.window.box)
                top_window.map = _get_forgery_map(predicted, "video", enabled_streams)
            result.moments.append(top_window)


def _set_status(result: Result, status: Status, reason: Reason) -> None:
    result.status = status
    result.reason = format_reason(reason)
    result.reasons = [reason]


def _set_unavailable(result: Result, prediction: ClipPrediction, without: Collection[str]) -> None:
    """Set the status of `result` to "unavailable", with the reason why no window has a usable stream."""
    if without:
        values: dict[str, float | str] = {"streams": " and ".join(without)}
        _set_status(result, "unavailable", Reason(ReasonCode.ALL_STREAMS_EXCLUDED, values=values))
        return
    codes = list(dict.fromkeys(gap.code for gap in result.unjudged))
    result.status = "unavailable"
    result.reason = "; ".join([*map(format_reason, codes), *prediction.notes])
    result.reasons = [Reason(code) for code in (ReasonCode.NO_USABLE_INPUT, *codes)]


def _format_notes(result: Result, file_reasons: Sequence[Reason]) -> list[str]:
    """Return the notes on the input, the skipped segments, `file_reasons`, and the reason for an uncertain verdict."""
    uncertainty_reason = result.reasons[0] if result.verdict == "uncertain" else None
    notes = list(result.input_notes)
    if result.status == "ok":
        skip_codes = {gap.code for gap in result.unjudged if Reason(gap.code) != uncertainty_reason}
        notes += sorted(f"left out where {format_reason(code)}" for code in skip_codes)
    notes += [format_reason(reason) for reason in file_reasons if reason != uncertainty_reason]
    if uncertainty_reason:
        notes.append(f"uncertain because {result.doubt}")
    return notes


def _convert_box(box: Box | None) -> list[float] | None:
    return list(box) if box else None


def _get_forgery_map(predicted: WindowPrediction, stream: str, enabled_streams: Collection[str]) -> list | None:
    if stream not in predicted.maps or stream not in enabled_streams:
        return None
    return predicted.maps[stream].astype(float).round(2).tolist()


def _find_skipped_segments(prediction: ClipPrediction, enabled_streams: Collection[str]) -> list[SkippedSegment]:
    """Return the segments of `enabled_streams` that support no verdict."""
    face_streams = set(enabled_streams) - {"audio"}
    windows_with_streams = [(predicted.window, predicted.streams) for predicted in prediction.windows]
    windows_with_streams += [(window, ()) for window in prediction.unseen]
    groups: dict[tuple[ReasonCode, int | None, int | None], list[Window]] = defaultdict(list)
    for window, streams in windows_with_streams:
        code = window.weak
        if window.face is not None and face_streams and (code or face_streams.isdisjoint(streams)):
            groups[code or ReasonCode.FACE_NOT_TRACKED, window.face, None].append(window)
        if window.voice is not None and "audio" in enabled_streams and code:
            groups[code, None, window.voice].append(window)
        if window.face is None and window.voice is None and code and _affects_streams(code, enabled_streams):
            groups[code, None, None].append(window)
    gaps = [gap for key, windows in groups.items() for gap in _merge_windows(windows, *key)]
    return sorted(gaps, key=lambda gap: gap.start)


def _affects_streams(code: ReasonCode, enabled_streams: Collection[str]) -> bool:
    """Return whether the `code` of a window without a face or a voice concerns any of `enabled_streams`."""
    if code is ReasonCode.FILE_PARTLY_UNREADABLE:
        return True
    if code in AUDIO_CODES:
        return "audio" in enabled_streams
    return any(stream != "audio" for stream in enabled_streams)


def _merge_windows(
    windows: list[Window], code: ReasonCode, face: int | None, voice: int | None
) -> list[SkippedSegment]:
    box_by_start = {window.start: _convert_box(window.box) for window in windows if face is not None}
    segments = merge_segments((window.start, window.end) for window in windows)
    return [SkippedSegment(start, end, code, face, voice, box_by_start.get(start)) for start, end in segments]
