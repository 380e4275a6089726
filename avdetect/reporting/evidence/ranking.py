"""The ranking of several files' results, for the CSV file and for the index of reports."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from avdetect.inference.results import Result
from avdetect.reporting.evidence import wording
from avdetect.reporting.evidence.subjects import VERDICTS_BY_SEVERITY, format_person_name


@dataclass
class RankedFile:
    """The fields of a result that the ranking needs. Per-window scores are omitted to save memory."""

    logit: float | None
    cells: dict[str, str]
    summary: wording.Summary
    is_declared_generated: bool
    link: str | None
    thumbnail: str | None

    @property
    def score_sort_key(self) -> tuple[bool, float]:
        return self.logit is None, -(self.logit or 0)


class Ranking:
    def __init__(self, model_sha256: str) -> None:
        self._model_sha256 = model_sha256
        self._files: list[RankedFile] = []

    def add_result(self, result: Result, sha256: str, link: str | None = None, thumbnail: str | None = None) -> None:
        summary = wording.summarize_result(result)
        is_declared_generated = bool(result.credentials and result.credentials.generated)
        cells = _build_csv_cells(result, summary, sha256, self._model_sha256)
        self._files.append(RankedFile(result.logit, cells, summary, is_declared_generated, link, thumbnail))

    def sort_by_severity(self) -> list[RankedFile]:
        """Sort by verdict and then by score, since a file with a low score can be uncertain."""

        def get_sort_key(file: RankedFile) -> tuple[bool, bool, int, tuple[bool, float]]:
            verdict = file.summary.verdict
            severity_rank = VERDICTS_BY_SEVERITY.index(verdict)
            return verdict != "fake", not file.is_declared_generated, severity_rank, file.score_sort_key

        return sorted(self._files, key=get_sort_key)

    def count_verdicts(self) -> dict[str, int]:
        counts = Counter(file.summary.verdict for file in self._files)
        return {verdict: counts[verdict] for verdict in VERDICTS_BY_SEVERITY if counts[verdict]}

    def write_csv(self, path: Path) -> None:
        """Write the files to `path` by descending score, with unscored files last."""
        from avdetect.data.table import write_table

        ranked = sorted(self._files, key=lambda file: file.score_sort_key)
        ranks = ["" if file.logit is None else str(rank) for rank, file in enumerate(ranked, 1)]
        columns = {name: [file.cells[name] for file in ranked] for name in ranked[0].cells}
        write_table(path, {"rank": ranks, **columns}, escape=True)


def _format_number(value: float | None) -> str:
    """Put a space before a negative `value`, so that the CSV writer does not escape it as a formula."""
    return "" if value is None else f"{' ' if value < 0 else ''}{value:.4f}"


def _format_segments(segments: list[list[float]]) -> str:
    return ", ".join(f"{start:.1f} to {end:.1f} s" for start, end in segments)


def _build_csv_cells(result: Result, summary: wording.Summary, sha256: str, model_sha256: str) -> dict[str, str]:
    lip_sync = result.lip_sync
    credentials = result.credentials
    face_lip_syncs = (
        f"{format_person_name(face.index)} {face.lip_sync.verdict}" for face in result.faces if face.lip_sync
    )
    return {
        "path": result.path,
        "verdict": result.verdict or "",
        "score": _format_number(result.score),
        "threshold": _format_number(result.threshold),
        **{stream: _format_number(score) for stream, score in result.streams.items()},
        "flagged_times": _format_segments(result.flagged),
        "status": result.status,
        "notes": result.reason or "; ".join(result.notes),
        "sha256": sha256,
        "model_sha256": model_sha256,
        "real_threshold": _format_number(result.real_threshold),
        "lip_sync": lip_sync.verdict if lip_sync else "",
        "lip_sync_score": _format_number(lip_sync.score if lip_sync else None),
        "lip_sync_offset": _format_number(lip_sync.offset if lip_sync else None),
        "lip_sync_by_face": ", ".join(face_lip_syncs),
        "mismatched_times": _format_segments(result.mismatched),
        "credentials": credentials.state if credentials else "",
        "declared_generated": "yes" if credentials and credentials.generated else "",
        "summary": f"{summary.headline}. {summary.explanation}",
    }
