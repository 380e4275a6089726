"""Assigning speech to faces and measuring lip sync, from the agreement of the audio and face hash codes."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from avdetect.inference.prediction import TIME_EPSILON, Segments, WindowPrediction, compute_duration, merge_segments
from avdetect.inference.results import LipSync, SyncVerdict
from avdetect.models.config import LIP_SYNC_WINDOW_COUNT
from avdetect.models.decision import Decision, Verdict, sigmoid

FACE_STREAMS = ("video", "landmarks")
SYNC_VERDICTS: dict[Verdict, SyncVerdict] = {"real": "matched", "fake": "mismatched", "uncertain": "unknown"}
MIN_SPEAKING_SECONDS = 1.5  # with less speech, the lip-sync verdict is "unknown"
MIN_MISMATCH_SECONDS = 3.0  # a shorter mismatched segment is not reported


@dataclass
class LipSyncSummary:
    overall: LipSync
    by_face: dict[int, LipSync]  # of the faces that speak
    window_scores: dict[tuple[int | None, float], float | None]  # by the face index and the window's start
    mismatched_segments: Segments
    speaking_seconds: float
    match_threshold: float | None  # None if the model cannot confirm a match


class SpeakerAssignment:
    """Assigns each window of speech in a clip to one face.

    `speaking_windows` are the windows in which the face is the speaker. `windows` are all of the clip's windows, with
    the audio stream removed from those of the listeners.
    """

    def __init__(
        self,
        windows: list[WindowPrediction],
        enabled_streams: Collection[str],
        decision: Decision | None,
        lag_step_seconds: float,
    ) -> None:
        """`decision` is the model's lip-sync decision for the face streams in `enabled_streams`, if it has one."""
        self._enabled_streams = enabled_streams
        self._decision = decision
        self._lag_step_seconds = lag_step_seconds
        self.can_match = decision is not None and decision.real_threshold is not None

        candidates = list(filter(_is_speaker_candidate, windows))
        self._agreement_by_id = self._compute_local_agreement(candidates)
        candidates_by_speech = defaultdict(list)
        for predicted in candidates:
            candidates_by_speech[predicted.window.start, predicted.window.voice].append(predicted)
        self.speaking_windows = [max(group, key=self._get_speaker_rank) for group in candidates_by_speech.values()]
        listener_ids = set(map(id, candidates)) - set(map(id, self.speaking_windows))
        self.windows = [
            _remove_audio(predicted) if id(predicted) in listener_ids else predicted for predicted in windows
        ]

    @property
    def possible_verdicts(self) -> list[SyncVerdict]:
        """The lip-sync verdicts that the model's thresholds can distinguish."""
        verdicts: list[SyncVerdict] = ["matched"] if self.can_match else []
        if self._decision and self._decision.threshold is not None:
            verdicts.append("mismatched")
        return [*verdicts, "unknown"] if verdicts else []

    def score_window(self, predicted: WindowPrediction) -> float | None:
        """Return the mismatch score of `predicted`, which is one of `speaking_windows`."""
        if self._decision is None:
            return None
        return sigmoid(self._decision.calibrate_logit(-self._agreement_by_id[id(predicted)]))

    def measure_lip_sync(self, windows: list[WindowPrediction]) -> LipSync:
        """Return the lip sync of `windows`, a subset of `speaking_windows`, at the lag with the highest agreement."""
        if not windows or self._decision is None:
            return LipSync("unknown")
        agreement_by_lag = self._average_agreement(windows)
        logit = self._decision.calibrate_logit(-float(agreement_by_lag.max()))
        if compute_duration(windows) < MIN_SPEAKING_SECONDS:
            return LipSync("unknown", sigmoid(logit))
        verdict = SYNC_VERDICTS[self._decision.classify_logit(logit)]
        best_lag = int(agreement_by_lag.argmax()) - len(agreement_by_lag) // 2
        offset = None if verdict == "mismatched" else round(best_lag * self._lag_step_seconds, 3)
        return LipSync(verdict, sigmoid(logit), offset)

    def find_mismatched_segments(self) -> Segments:
        threshold = self._decision.threshold if self._decision else None
        if not threshold:
            return []
        segments = merge_segments(
            (predicted.window.start, predicted.window.end)
            for predicted in self.speaking_windows
            if (self.score_window(predicted) or 0) >= threshold
        )
        return [[start, end] for start, end in segments if end - start >= MIN_MISMATCH_SECONDS - TIME_EPSILON]

    def summarize_lip_sync(self) -> LipSyncSummary:
        windows_by_face = defaultdict(list)
        for predicted in sorted(self.speaking_windows, key=lambda predicted: predicted.window.start):
            windows_by_face[predicted.window.face or 0].append(predicted)
        return LipSyncSummary(
            overall=self.measure_lip_sync(self.speaking_windows),
            by_face={face: self.measure_lip_sync(windows) for face, windows in windows_by_face.items()},
            window_scores={
                (predicted.window.face, predicted.window.start): self.score_window(predicted)
                for predicted in self.speaking_windows
            },
            mismatched_segments=self.find_mismatched_segments(),
            speaking_seconds=compute_duration(self.speaking_windows),
            match_threshold=self._decision.real_threshold if self._decision else None,
        )

    def _average_agreement(self, windows: list[WindowPrediction]) -> np.ndarray:
        """Return the agreement at each lag, averaged over `windows` and the enabled streams."""
        agreements = [
            agreement_by_lag
            for predicted in windows
            for stream, agreement_by_lag in predicted.agreement.items()
            if stream in self._enabled_streams
        ]
        return np.mean(agreements, axis=0) if agreements else np.zeros(1)

    def _compute_local_agreement(self, candidates: list[WindowPrediction]) -> dict[int, float]:
        """Return, by the `id` of each of `candidates`, the peak agreement of it and its neighbors of the same face."""
        windows_by_face = defaultdict(list)
        for predicted in candidates:
            windows_by_face[predicted.window.face].append(predicted)
        agreement_by_id = {}
        for face_windows in windows_by_face.values():
            last_start_index = len(face_windows) - LIP_SYNC_WINDOW_COUNT
            for index, predicted in enumerate(face_windows):
                start_index = max(min(index - LIP_SYNC_WINDOW_COUNT // 2, last_start_index), 0)
                neighbors = face_windows[start_index : start_index + LIP_SYNC_WINDOW_COUNT]
                agreement_by_id[id(predicted)] = float(self._average_agreement(neighbors).max())
        return agreement_by_id

    def _get_speaker_rank(self, predicted: WindowPrediction) -> tuple[float, float]:
        """Return a sort key: the agreement, if the model can confirm a match, and then the lip motion."""
        agreement = self._agreement_by_id[id(predicted)] if self.can_match else 0.0
        return agreement, predicted.window.lip_motion


def _is_speaker_candidate(predicted: WindowPrediction) -> bool:
    window = predicted.window
    return window.face is not None and "audio" in predicted.streams and not window.voice_over and not window.weak


def _remove_audio(predicted: WindowPrediction) -> WindowPrediction:
    return replace(predicted, streams=tuple(stream for stream in predicted.streams if stream != "audio"))
