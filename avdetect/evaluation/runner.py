"""Scoring a manifest's clips, and degraded copies of them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from avdetect.data.manifest import read_rows
from avdetect.evaluation.cached_model import AnyModel, CachedModel, Models, open_models
from avdetect.evaluation.external_scores import read_external_scores, read_scores_for_run
from avdetect.evaluation.media_jobs import MediaJobs
from avdetect.evaluation.perturbations import CONDITIONS, Condition, parse_conditions
from avdetect.evaluation.scores import Scores
from avdetect.evaluation.scores_builder import ScoresBuilder, build_clip_columns
from avdetect.evaluation.selection import select_rows
from avdetect.evaluation.summary import build_robustness_summary
from avdetect.inference.code_version import compute_code_version
from avdetect.inference.prediction import ClipPrediction
from avdetect.inference.prediction_cache import CacheEntry, PredictionCache
from avdetect.utils.errors import AvdetectError, MediaError

Properties = dict[str, Any]


def evaluate(model: AnyModel, manifest: str | Path, split: str = "test", **options: Any) -> Scores:
    """Score `split` with one model. The result's `summary()` has the metrics. `options` are for `score_manifest`."""
    return score_manifest([model], manifest, split, **options)[0]


def robustness(
    models: Models, manifest: str | Path, split: str = "test", conditions: str | Iterable[str] = (), **options: Any
) -> list[dict[str, Any]]:
    """Return each model's metrics with missing streams and under `conditions`. `options` are for `score_manifest`."""
    runs = score_manifest(models, manifest, split, conditions=conditions, **options)
    return [build_robustness_summary(run, run.metrics) for run in runs]


def read_scores(file: str | Path, manifest: str | Path, split: str = "test", name: str | None = None) -> Scores:
    """Read another tool's scores for a split, from a CSV with the columns path and score."""
    return score_manifest([], manifest, split, score_files={name or Path(file).stem: file})[0]


def score_manifest(
    models: Models,
    manifest: str | Path,
    split: str = "test",
    *,
    conditions: str | Iterable[str] = (),
    reencode: bool = False,
    limit: int | None = None,
    genuine_only: bool = False,
    score_files: Mapping[str, str | Path] | None = None,
    store: bool = True,
    **load_options: Any,
) -> list[Scores]:
    """Return each model's scores on the same clips. If `models` is a mapping, its keys are the models' names.

    `conditions` adds scores on degraded copies. `reencode` scores identically encoded copies in place of the clips.
    `score_files` names CSV files of other tools' scores, which follow the models' scores.
    If `store` is False, the cache is neither read nor written. `load_options` are for `avdetect.load`.
    """
    selected_conditions = parse_conditions(conditions)
    manifest_rows = read_rows(Path(manifest))
    files = {name: Path(file) for name, file in (score_files or {}).items()}
    if files and reencode:
        raise AvdetectError("--reencode cannot be used with --scores, because those scores are of the original clips")
    with open_models(models, store, **load_options) as cached_models:
        if not cached_models and not files:
            raise AvdetectError("models must not be empty")
        split_seed = cached_models[0].info.config.split_seed if cached_models else 0
        rows, is_drawn = select_rows(manifest_rows, split, split_seed, limit, genuine_only)
        selection = {"split": split, "drawn": is_drawn, "reencoded": reencode}
        # The files are read first, so that an error in one is reported before any clip is scored.
        external = [
            read_external_scores(file, name, build_clip_columns(rows), selection) for name, file in files.items()
        ]
        if not cached_models:
            return external
        with closing(_ManifestScorer(rows, selection, cached_models[0].info.medium, store)) as scorer:
            runs = scorer.score_reencoded(cached_models) if reencode else scorer.score_originals(cached_models)
            for name, condition in selected_conditions.items():
                affected = [model for model in cached_models if condition.affects_streams(model.info.streams)]
                for model, degraded in zip(affected, scorer.score_copies(affected, name, condition), strict=True):
                    runs[cached_models.index(model)].degraded[name] = degraded
    return runs + [read_scores_for_run(file, name, runs[0]) for name, file in files.items()]


class _ManifestScorer:
    def __init__(self, rows: pd.DataFrame, selection: dict[str, Any], medium: str, use_cache: bool) -> None:
        self._rows = rows
        self._paths = rows["path"].tolist()
        self._selection = selection
        self._medium = medium
        self._jobs = MediaJobs(medium)
        self._property_cache = PredictionCache(compute_code_version() if use_cache else None)

    def close(self) -> None:
        self._jobs.close()

    def score_originals(self, models: Sequence[CachedModel]) -> list[Scores]:
        def get_properties(path: str) -> Properties:
            entry = self._get_property_entry(path)
            return entry.read() or self._read_properties(path, entry)

        properties = list(self._jobs.map_paths(get_properties, self._paths, "audit"))
        runs = []
        for model in models:
            builder = ScoresBuilder(model, self._rows)
            with closing(model.get_predictions(self._paths)) as predictions:
                for prediction, clip_properties in zip(predictions, properties, strict=True):
                    builder.add_clip(prediction, clip_properties)
            runs.append(builder.build_scores(self._selection))
        return runs

    def score_reencoded(self, models: Sequence[CachedModel]) -> list[Scores]:
        runs = self.score_copies(models, "alike", CONDITIONS["alike"], is_main_run=True)
        return [replace(run, model=f"{run.model} (re-encoded)") for run in runs]

    def score_copies(
        self, models: Sequence[CachedModel], title: str, condition: Condition, is_main_run: bool = False
    ) -> list[Scores]:
        """Return each model's scores on degraded copies. `is_main_run` adds their properties and window scores."""
        if not models:
            return []
        builders = [ScoresBuilder(model, self._rows, include_windows=is_main_run) for model in models]
        copies = self._jobs.map_paths(
            lambda path: self._predict_copy(path, models, condition, is_main_run), self._paths, title
        )
        with closing(copies):
            for predictions, properties in copies:
                for builder, prediction in zip(builders, predictions, strict=True):
                    builder.add_clip(prediction, properties)
        return [builder.build_scores(self._selection) for builder in builders]

    def _predict_copy(
        self, path: str, models: Sequence[CachedModel], condition: Condition, needs_properties: bool
    ) -> tuple[list[ClipPrediction], Properties]:
        """Return each model's prediction for a degraded copy. The copy is written once, and only on a cache miss."""
        entries = [model.cache.get_clip_entry(path, condition) for model in models]
        cached_predictions = [entry.read_prediction(path) for entry in entries]
        property_entry = self._get_property_entry(path, condition)
        properties = property_entry.read() if needs_properties else {}
        if all(cached_predictions) and properties is not None:
            return list(filter(None, cached_predictions)), properties
        try:
            with self._jobs.create_degraded_copy(path, condition) as copy_path:
                predictions = []
                for model, entry, prediction in zip(models, entries, cached_predictions, strict=True):
                    if prediction is None:
                        prediction = model.detector.predict(copy_path)
                        entry.write_prediction(prediction)
                    predictions.append(prediction)
                if properties is None:
                    properties = self._read_properties(copy_path, property_entry)
                return predictions, properties
        except MediaError as error:
            return [ClipPrediction(path, "error", str(error))] * len(models), {}

    def _get_property_entry(self, path: str, condition: Condition | None = None) -> CacheEntry:
        return self._property_cache.get_clip_entry(path, ("properties", self._medium, condition))

    def _read_properties(self, path: str | Path, entry: CacheEntry) -> Properties:
        if properties := self._jobs.read_properties(path):
            entry.write(properties)
        return properties
