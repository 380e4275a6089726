"""A result with the data that the templates need to display it, for a file or a live update."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from avdetect.inference.detector import Detector
from avdetect.inference.lip_sync import FACE_STREAMS
from avdetect.inference.results import Result
from avdetect.models.config import format_subset
from avdetect.models.decision import Decision
from avdetect.reporting.evidence import wording
from avdetect.reporting.evidence.subjects import Subject, list_subjects
from avdetect.reporting.evidence.timeline import Timeline, build_timeline

HISTOGRAM_BIN_COUNT = 20


@dataclass
class Findings:
    result: Result
    summary: wording.Summary
    subjects: list[Subject]
    timeline: Timeline | None
    decision: Decision | None  # that was applied to the overall score; None if that score is not usable
    caveats: list[str]
    thumbnails: dict[str, str | None] = field(default_factory=dict)  # by the subject's key
    crops: dict[tuple[int, float], str | None] = field(default_factory=dict)  # by a top window's face and start

    def compute_histograms(self) -> dict[str, list[float]]:
        """Return each class's histogram of validation scores, scaled to a joint maximum of 1, if they are stored."""
        if not (self.decision and self.decision.genuine_scores and self.decision.fake_scores):
            return {}
        class_scores = {"real": self.decision.genuine_scores, "fake": self.decision.fake_scores}
        histograms = {
            label: np.histogram(scores, HISTOGRAM_BIN_COUNT, (0, 1))[0] / len(scores)
            for label, scores in class_scores.items()
        }
        max_fraction = max(fractions.max() for fractions in histograms.values())
        return {label: (fractions / max_fraction).tolist() for label, fractions in histograms.items()}


def build_findings(
    detector: Detector, result: Result, without: Sequence[str] = (), extent: tuple[float, float] | None = None
) -> Findings:
    """Return the findings of `result`. `extent` is the start and end of a live update."""
    config = detector.model.config
    subjects = list_subjects(result)
    lip_sync = config.lip_sync.get("+".join(stream for stream in FACE_STREAMS if stream not in without))
    lip_sync_thresholds = (lip_sync.real_threshold, lip_sync.threshold) if lip_sync else (None, None)
    reads_full_clip = extent is not None or detector.recipe.enable_full_read() == detector.recipe
    timeline = build_timeline(result, subjects, extent, lip_sync_thresholds, without, reads_full_clip)
    decision = None
    if wording.has_usable_score(result):
        decision = config.get_supported_decision(format_subset(tuple(result.used_streams)))
    return Findings(result, wording.summarize_result(result), subjects, timeline, decision, list_caveats(detector))


def list_caveats(detector: Detector) -> list[str]:
    """Return the sentences to display with every score of `detector`."""
    return [*detector.model.config.format_notes(), wording.format_caveat(detector.model.network.detects)]
