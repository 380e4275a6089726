"""JSON for display: the page's view of a file or of a live update, and attention overlays."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from avdetect.inference.detector import Detector
from avdetect.inference.live import Update
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import Window
from avdetect.reporting.evidence import wording
from avdetect.reporting.evidence.findings import build_findings
from avdetect.reporting.evidence.images import build_image_url
from avdetect.reporting.evidence.probe import Playback, read_playback, read_still_frames
from avdetect.reporting.evidence.render import render_template
from avdetect.reporting.evidence.report import Report
from avdetect.reporting.evidence.subjects import sort_by_suspicion
from avdetect.utils.errors import MediaError

OVERLAY_WINDOW_COUNT = 6
MAX_FIRST_TIMESTAMP = 0.5  # seconds; a browser may miscalculate the duration of a file that starts later
# The default messages recommend another model, which a user of the page cannot select.
PAGE_MESSAGES = {
    ReasonCode.EXPECTED_CLIP: "this is a still image, and this server judges only video and sound",
    ReasonCode.EXPECTED_IMAGE: "this is video or sound, and this server judges only still images",
}


def build_file_view(detector: Detector, report: Report, path: Path, include_frames: bool) -> dict[str, Any]:
    """Return what the page shows of `report`. `include_frames` adds still frames of the video at `path`."""
    message = next((PAGE_MESSAGES[code] for code in report.result.reason_codes if code in PAGE_MESSAGES), None)
    if message:
        result = replace(report.result, reason=message)
        report = replace(report, result=result, findings=build_findings(detector, result))
    is_playable = report.result.status != "error" and detector.recipe.medium == "clip"
    playback = Playback()
    frames = []
    if is_playable:
        face_times = [(window.start + window.end) / 2 for window in report.result.moments if window.face is not None]
        with suppress(MediaError):
            (playback,) = detector.run_in_worker(read_playback, path)
            if include_frames or playback.first_timestamp > MAX_FIRST_TIMESTAMP:
                frames = detector.run_in_worker(read_still_frames, path, face_times)
    return {
        "verdict": report.findings.summary.verdict,
        "headline": report.findings.summary.headline,
        "html": render_template("file.html", report=report, is_standalone=False),
        "report_html": report.render_html(),
        "is_playable": is_playable,
        "duration": report.result.duration,
        "faces": _list_faces(report),
        "frames": frames,
        **asdict(playback),
    }


def _list_faces(report: Report) -> list[dict[str, Any]]:
    """Return each face's label and boxes. The most suspicious is first, so its label has priority."""
    return [
        {
            "key": subject.key,
            "verdict": subject.verdict,
            "verdict_label": wording.LABELS[subject.verdict],
            "name": subject.name,
            "number": subject.face + 1,
            "windows": [
                {"start": start, "end": end, "box": box} for start, end, box in report.boxes.get(subject.face, [])
            ],
        }
        for subject in sort_by_suspicion(report.findings.subjects)
        if subject.face is not None
    ]


def build_live_view(detector: Detector, update: Update) -> dict[str, Any]:
    findings = build_findings(detector, update.to_result(), extent=(update.start, update.end))
    if update.status == "analyzing":
        findings.summary.headline = wording.HEADLINES["analyzing"]
    summary = findings.summary
    return {
        "verdict": summary.verdict,
        "headline": summary.headline,
        "explanation": summary.explanation,
        "html": render_template("live.html", findings=findings),
    }


def generate_attention_overlays(detector: Detector, path: Path) -> Iterator[dict[str, Any]]:
    """For evenly spaced windows of the largest face, yield the crop with the most attention, and its map."""
    for window in detector.read_windows(path, OVERLAY_WINDOW_COUNT):
        if not isinstance(window, Window) or "video" not in window.inputs:
            continue
        batch_maps = detector.engine.compute_attention([window]).get("video")
        if batch_maps is None:
            continue
        maps = batch_maps[0]
        crops = window.inputs["video"]
        map_index = int(maps.sum(axis=(1, 2)).argmax())
        crop_index = int((map_index + 0.5) * len(crops) / len(maps))
        normalized_map = maps[map_index] / (maps[map_index].max() or 1)
        yield {
            "start": window.start,
            "end": window.end,
            "picture": build_image_url(crops[crop_index]),
            "map": normalized_map.astype(float).round(3).tolist(),
        }
