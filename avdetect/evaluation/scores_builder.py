"""Building `Scores` from a manifest's rows and each clip's prediction."""

import math
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import pandas as pd

from avdetect.data.labels import Labels
from avdetect.data.splits import compute_family_ids, has_known_group
from avdetect.evaluation.cached_model import CachedModel
from avdetect.evaluation.score_tables import RESULT_COLUMNS, WINDOW_COLUMNS, get_forged_streams
from avdetect.evaluation.scores import Scores
from avdetect.evaluation.selection import find_recorded_splits
from avdetect.inference.prediction import ClipPrediction
from avdetect.models.config import format_subset, subsets_of

Record = dict[str, Any]


def build_clip_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of `Scores.clips` that do not depend on a model."""
    spans = (rows["video_spans"] + " " + rows["audio_spans"]).str.strip()
    return rows[["name", "path", "fake", "group", "method", "dataset"]].assign(
        has_known_group=has_known_group(rows),
        family=compute_family_ids(rows),
        has_spans=spans != "",
        spans=spans,
        forged=get_forged_streams(rows["video_fake"], rows["audio_fake"]),
    )


class ScoresBuilder:
    """Reduces each prediction to table rows as it arrives, so that a run holds few predictions in memory."""

    def __init__(self, model: CachedModel, rows: pd.DataFrame, include_windows: bool = True) -> None:
        self._model = model
        self._rows = rows
        self._include_windows = include_windows
        self._pending_rows = rows.itertuples()
        self._results: dict[str, list[Record]] = defaultdict(list)
        self._tables: dict[str, list[Record]] = defaultdict(list)
        self._statuses: list[Record] = []
        self._has_both_tracks: list[bool] = []
        self._windows: list[tuple[float, ...]] = []

    def add_clip(self, prediction: ClipPrediction, properties: Record) -> None:
        """Add the prediction and the file properties of the next row."""
        row = next(self._pending_rows)
        # The labels depend on the file's tracks, not on the model's streams, so that all models get the same ones.
        labels = Labels.derive_from_row(row, prediction.tracks)
        for subset in subsets_of(self._model.info.streams):
            result = self._model.get_result(prediction, subset)
            label = labels.get_subset_label(result.used_streams) if result.used_streams else None
            self._results[format_subset(subset)].append(
                {
                    "logit": result.logit,
                    "score": result.score,
                    "threshold": result.threshold,
                    "real_threshold": result.real_threshold,
                    "verdict": result.verdict or "",
                    "label": label,
                }
            )
        # `result` is that of the last subset, which has every stream.
        self._statuses.append({"status": result.status, "reason": result.reason or ""})
        self._has_both_tracks.append({"video", "audio"} <= set(prediction.tracks))
        self._tables["properties"].append(properties)
        self._tables["details"].append(result.details)
        self._tables["lip_sync"].append(asdict(result.lip_sync) if result.lip_sync else {})
        for window in result.windows if self._include_windows else ():
            label = _get_window_label(row, prediction.tracks, window.start, window.end)
            self._windows.append((row.Index, window.start, window.end, window.score, label))

    def build_scores(self, selection: Record) -> Scores:
        """Return the scores of all rows. `selection` records how the rows were selected."""
        info = self._model.info
        clips = build_clip_columns(self._rows)
        clips["forged"] = clips["forged"].where(self._has_both_tracks, "")
        clips["seen"] = find_recorded_splits(info.config.groups, clips["group"])
        metadata = selection | {
            "sha256": info.sha256,
            "architecture": info.config.architecture,
            "detects": info.detects,
            "streams": list(info.streams),
            "subsets": list(self._results),
            "lip_sync_verdicts": self._model.postprocessor.find_speakers([], info.streams).possible_verdicts,
            "trained_on": info.config.datasets,
            "knows_groups": bool(info.config.groups),
            "ungrouped_clip_count": info.config.ungrouped_clip_count,
            "notes": info.config.format_notes(),
        }
        return Scores(
            model=self._model.name,
            metadata=metadata,
            clips=clips.join(self._build_table(self._statuses)),
            results={subset: self._build_table(records)[RESULT_COLUMNS] for subset, records in self._results.items()},
            windows=pd.DataFrame(self._windows, columns=WINDOW_COLUMNS),
            properties=self._build_table(self._tables["properties"]),
            details=self._build_table(self._tables["details"]),
            lip_sync=self._build_table(self._tables["lip_sync"]),
        )

    def _build_table(self, records: list[Record]) -> pd.DataFrame:
        rows = [{key: math.nan if value is None else value for key, value in record.items()} for record in records]
        return pd.DataFrame(rows, self._rows.index)


def _get_window_label(row: Any, tracks: tuple[str, ...], start: float, end: float) -> float:
    """Return 1 for a fake window, 0 for a real one, and NaN in a fake clip whose spans are unknown."""
    is_known = not row.fake or row.video_spans or row.audio_spans
    return Labels.derive_from_row(row, tracks, (start, end)).joint if is_known else math.nan
