"""The evidence report of one file: its result, with the images and metadata that a reviewer needs."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from tempfile import SpooledTemporaryFile

from avdetect.inference.detector import Detector, FilePath, ProgressCallback
from avdetect.inference.fingerprints import Fingerprint
from avdetect.inference.frame_sequences import list_frames
from avdetect.inference.results import Result
from avdetect.recipes.base import Box
from avdetect.reporting.evidence import probe, wording
from avdetect.reporting.evidence.findings import Findings, build_findings
from avdetect.reporting.evidence.images import FaceCrops
from avdetect.reporting.evidence.render import render_template
from avdetect.utils.errors import MediaError
from avdetect.utils.outputs import write_output_file

MAX_CROP_MEMORY_BYTES = 32 * 2**20  # beyond this, crops are written to an anonymous temporary file


@dataclass
class Report:
    result: Result
    name: str  # of the file, without its directory
    sha256: str  # empty if the file was rejected
    findings: Findings
    file_metadata: list[tuple[str, str]]
    model_metadata: list[tuple[str, str]]
    image_url: str | None = None  # a preview, if the file is an image
    boxes: dict[int, list[tuple[float, float, Box]]] = field(default_factory=dict)  # by face: start, end and box
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    def render_html(self) -> str:
        """Return a self-contained page with no scripts."""
        return render_template("report.html", report=self)

    def save(self, path: FilePath) -> None:
        """Write the page to the new file `path`."""
        write_output_file(Path(path), self.render_html().encode())


def make_report(
    detector: Detector,
    path: FilePath,
    without: Collection[str] = (),
    progress: ProgressCallback | None = None,
    *,
    frame_rate: float | None = None,
    name: str | None = None,
) -> Report:
    """Score `path` as `detector.score` does, and return its report. If it cannot be scored, the report says why."""
    without = detector.parse_excluded_streams(without)
    fingerprint = Fingerprint(os.fspath(path))
    absolute_path = Path(path).absolute()
    with SpooledTemporaryFile(MAX_CROP_MEMORY_BYTES) as spool:
        crops = FaceCrops(spool)
        result = detector.score(path, without, progress, frame_rate=frame_rate, on_window=crops.add_window)
        metadata = _read_file_metadata(detector, absolute_path, result, frame_rate)
        thumbnails = _read_missing_thumbnails(detector, absolute_path, crops) if result.status != "error" else {}
        result, sha256 = fingerprint.verify_and_hash(result)  # after every read, so that it covers the images too
        findings = build_findings(detector, result, without)
        for subject in findings.subjects:
            if subject.face is None:
                continue
            findings.thumbnails[subject.key] = crops.read_url(subject.face) or thumbnails.get(subject.face)
            for window in subject.top_windows:
                findings.crops[subject.face, window.start] = crops.read_url(subject.face, window.start)
    report = Report(result, name or absolute_path.name, sha256, findings, [], list_model_metadata(detector, without))
    if sha256:
        report.file_metadata = metadata.rows
        report.image_url = metadata.image_url
        report.boxes = dict(crops.boxes)
    return report


def list_model_metadata(detector: Detector, without: Sequence[str] = ()) -> list[tuple[str, str]]:
    config = detector.model.config
    rows = [("Model", config.architecture), ("Weights' SHA-256", detector.model.sha256)]
    if config.datasets:
        rows.append(("Trained on", wording.format_list(config.datasets)))
    if without:
        rows.append(("Left out on request", wording.format_list(without)))
    if detector.fast:
        rows.append(("Arithmetic", "16 bits where the device has them"))
    return rows


def _read_file_metadata(detector: Detector, path: Path, result: Result, frame_rate: float | None) -> probe.FileMetadata:
    metadata = probe.FileMetadata()
    if result.status == "error":
        return metadata
    with suppress(MediaError, OSError):  # `Fingerprint` reports a file that was deleted or modified
        if path.is_dir():
            metadata.rows.append(("Frames", f"{len(list_frames(path))} images, played at {frame_rate:g} a second"))
        else:
            reader = probe.read_image_metadata if detector.recipe.medium == "image" else probe.read_clip_metadata
            (metadata,) = detector.run_in_worker(reader, path)
            metadata.rows.insert(0, ("Size", f"{path.stat().st_size:,} bytes"))
    if result.duration:
        metadata.rows.insert(0, ("Duration", wording.format_time(result.duration)))
    return metadata


def _read_missing_thumbnails(detector: Detector, path: Path, crops: FaceCrops) -> dict[int, str]:
    """Return a thumbnail URL, by face ID, for each face that has a box but no crop in `crops`."""
    detections = []
    for face_id, windows in crops.boxes.items():
        if not crops.read_url(face_id):
            start, _, box = windows[0]
            detections.append((start, face_id, box))
    with suppress(MediaError):
        return dict(detector.run_in_worker(probe.read_thumbnails, path, detections)) if detections else {}
    return {}
