"""Calibrating a model on a manifest's validation clips, which are scored through the same path as in `score`."""

import logging
import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import avdetect
from avdetect.calibration.fitting import (
    ValidationLogits,
    count_required_clips,
    defer_to_tracks,
    fit_decision,
    refit_decision,
)
from avdetect.data.labels import Labels, overlaps_spans, select_label_tracks
from avdetect.data.manifest import read_rows
from avdetect.data.splits import has_known_group, hash_group
from avdetect.evaluation.media_jobs import predict_copies, show_progress
from avdetect.evaluation.perturbations import Condition, parse_conditions
from avdetect.evaluation.selection import find_recorded_splits, select_rows
from avdetect.inference.detector import Detector
from avdetect.inference.lip_sync import FACE_STREAMS
from avdetect.inference.prediction import ClipPrediction
from avdetect.models.codes import FaceCodes, compute_agreement_distributions
from avdetect.models.config import LIP_SYNC_WINDOW_COUNT, ModelConfig, Subset, format_subset, subsets_of
from avdetect.models.decision import Decision, Policy
from avdetect.models.serialization import load_model
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import create_output_directory

log = logging.getLogger(__name__)
MAX_CLIP_COUNT = 5000  # more clips would hardly move a threshold
MAX_DEGRADED_CLIP_COUNT = 500  # for each condition


def calibrate(
    model: str | Path | None,
    manifest: str | Path,
    out: str | Path,
    false_alarms: float | None = None,
    *,
    conditions: str | Iterable[str] | None = None,
    **load_options: Any,
) -> Path:
    """Write to `out` a copy of `model` whose decisions are fitted on the val split of `manifest`.

    `false_alarms` overrides the model's false positive rate. The thresholds also hold on clips degraded by
    `conditions`, which default to the model's. A subset of streams with too few clips keeps its decision.
    `load_options` are passed to `avdetect.load`.
    """
    manifest_rows = read_rows(Path(manifest))
    with create_output_directory(Path(out)) as staging_directory:
        output_model = load_model(model)  # a detector's network is optimized for inference, and cannot be saved
        previous = output_model.config
        overrides = {} if false_alarms is None else {"false_alarms": false_alarms}
        policy = Policy.parse(previous.policy.model_dump() | overrides, "calibrate")
        condition_names = list(parse_conditions(previous.conditions if conditions is None else conditions))
        requested = previous.model_copy(update={"policy": policy, "conditions": condition_names})
        rows = select_calibration_rows(manifest_rows, requested)
        with avdetect.load(model, **load_options) as detector:
            calibrated = calibrate_config(detector, requested, rows)
        had_threshold = any(decision.threshold for decision in previous.decisions.values())
        if calibrated.decisions == previous.decisions and not had_threshold:
            raise AvdetectError(f"cannot calibrate: too few of the {len(rows)} validation clips could be scored")
        ungrouped_clip_count = previous.ungrouped_clip_count + int((~has_known_group(rows)).sum())
        output_model.config = calibrated.model_copy(update={"ungrouped_clip_count": ungrouped_clip_count})
        output_model.write_files(staging_directory)
    return Path(out)


def select_calibration_rows(manifest_rows: pd.DataFrame, config: ModelConfig) -> pd.DataFrame:
    """Return the val rows of `manifest_rows` that are outside the training groups of `config`.

    A manifest without splits gets the split that `train` and `evaluate` draw, so its test rows stay held out.
    """
    rows, is_split_drawn = select_rows(manifest_rows, "val", config.split_seed)
    is_trained = find_recorded_splits(config.groups, rows["group"]) == "train"
    warnings = []
    if is_split_drawn:
        warnings.append(
            f"The manifest names no splits, so {len(rows)} of its {len(manifest_rows)} clips were drawn for val; "
            "to calibrate on all of them, set the column split to val."
        )
    if is_trained.any():
        warnings.append(f"{is_trained.sum()} val clips are from the model's training groups, and were skipped.")
    rows = rows[~is_trained].reset_index(drop=True)

    real_count = int((~rows["fake"]).sum())
    error_rate = config.policy.false_alarms
    required_count = count_required_clips(error_rate)
    if real_count < required_count:
        problem = f"false_alarms={error_rate:g} requires at least {required_count} real clips, got {real_count}."
        raise AvdetectError(" ".join(["cannot calibrate:", problem, *warnings]))
    for warning in warnings:
        log.warning(warning)
    return rows


def calibrate_config(detector: Detector, config: ModelConfig, rows: pd.DataFrame) -> ModelConfig:
    """Score `rows` with `detector`, and return `config` with decisions refitted for its policy and conditions."""
    conditions = {
        name: condition
        for name, condition in parse_conditions(config.conditions).items()
        if condition.affects_streams(detector.streams)
    }
    rows, _ = select_rows(rows, "all", 0, MAX_CLIP_COUNT)
    with closing(detector.predict_many(rows["path"], features=True)) as predictions:
        table = _build_logit_table(detector, rows, show_progress(predictions, len(rows), "calibrating"))
    degraded_tables = {name: _score_degraded(detector, rows, name, condition) for name, condition in conditions.items()}

    policy = config.policy
    decisions = dict(config.decisions)
    for subset in subsets_of(detector.streams):
        name = format_subset(subset)
        degraded_logits = {
            condition_name: degraded_table.get_logits(subset)
            for condition_name, degraded_table in degraded_tables.items()
            if conditions[condition_name].affects_streams(subset)
        }
        decision = refit_decision(decisions[name], table.get_logits(subset), degraded_logits, policy)
        if "audio" in subset and len(subset) > 1 and decision.threshold is not None:
            decision = defer_to_tracks(decision)
        decisions[name] = decision
        title = f"{name}, unchanged" if decision == config.decisions[name] else name
        _log_decision(title, decision.drop_unsupported_thresholds(policy.false_alarms, policy.misses))

    has_fakes = any(len(table.get_logits(subset).fake) for subset in table.rows)
    validation_groups = {*config.groups.get("val", []), *map(hash_group, rows["group"])}
    update = {
        "decisions": decisions,
        "lip_sync": config.lip_sync | _fit_lip_sync(table.speaker_codes, config),
        "groups": config.groups | {"val": sorted(validation_groups)},
        "conditions": list(conditions),
        "calibration_warnings": [] if has_fakes else config.calibration_warnings,
    }
    return config.model_copy(update=update)


def _fit_lip_sync(speaker_codes: list[dict[str, torch.Tensor]], config: ModelConfig) -> dict[str, Decision]:
    """Fit a lip-sync decision for each subset of the face's streams.

    Each face in `speaker_codes` is a matched example with its original audio, and mismatched with other speakers'.
    """
    error_rate = config.policy.lip_sync_errors
    policy = Policy(false_alarms=error_rate, misses=error_rate, margin=0)
    has_enough_speakers = len(speaker_codes) >= count_required_clips(error_rate)
    decisions = {}
    for subset in subsets_of(FACE_STREAMS):
        name = format_subset(subset)
        streams = [stream for stream in subset if speaker_codes and stream in speaker_codes[0]]
        if not streams or (name in config.lip_sync and not has_enough_speakers):
            continue
        pairs = [
            FaceCodes(torch.stack([codes[stream] for stream in streams]), codes["audio"]) for codes in speaker_codes
        ]
        matched, mismatched = compute_agreement_distributions(pairs)
        decisions[name] = fit_decision(ValidationLogits(real=-matched, fake=-mismatched), policy)
        _log_decision(f"lip sync from {name}", decisions[name].drop_unsupported_thresholds(error_rate, error_rate))
    return decisions


def _format_threshold(threshold: float | None) -> str:
    return "never" if threshold is None else f"{threshold:.3f}"


def _log_decision(title: str, decision: Decision) -> None:
    log.info(
        f"{title}: fake from {_format_threshold(decision.threshold)} ({decision.policy}); "
        f"real below {_format_threshold(decision.real_threshold)} ({decision.real_policy})"
    )


class _LogitRow(NamedTuple):
    logit: float
    label: float  # NaN if unknown
    is_unattributed: bool
    dataset: str


@dataclass
class _LogitTable:
    """The validation data that decisions are fitted on."""

    rows: dict[Subset, list[_LogitRow]]  # one row for each clip that has the subset's streams
    speaker_codes: list[dict[str, torch.Tensor]] = field(default_factory=list)  # of each real speaker, by stream

    def add_clip(self, detector: Detector, row: Any, prediction: ClipPrediction) -> None:
        """Add the pooled logit of `prediction`, with the label in the manifest's `row`, for each subset."""
        labels = Labels.derive_from_row(row, select_label_tracks(prediction.tracks, detector.streams))
        for subset, subset_rows in self.rows.items():
            windows = prediction.windows
            spans = " ".join(row.audio_spans if stream == "audio" else row.video_spans for stream in subset).strip()
            if spans:  # a partly fake clip is represented by the windows in its fake spans
                windows = [
                    predicted
                    for predicted in windows
                    if overlaps_spans(spans, predicted.window.start, predicted.window.end)
                ]
            evidence = detector.postprocessor.select_evidence(windows, subset)
            if evidence and evidence.subset == subset and not evidence.skip_code and math.isfinite(evidence.raw_logit):
                label = labels.get_subset_label(subset)
                subset_rows.append(_LogitRow(evidence.raw_logit, label, labels.is_unattributed, row.dataset))

    def add_speaker(self, detector: Detector, prediction: ClipPrediction) -> None:
        """Add the hash codes of the central speaking windows of `prediction`, if it has at least two."""
        speakers = detector.postprocessor.find_speakers(prediction.windows, detector.streams)
        windows = [predicted for predicted in speakers.speaking_windows if predicted.agreement and predicted.features]
        if len(windows) < 2:
            return
        start_index = max(len(windows) - LIP_SYNC_WINDOW_COUNT, 0) // 2
        central_windows = windows[start_index : start_index + LIP_SYNC_WINDOW_COUNT]
        codes = {}
        for stream in [*windows[0].agreement, "audio"]:
            stacked = np.stack([predicted.features[f"{stream}_codes"] for predicted in central_windows])
            codes[stream] = torch.from_numpy(stacked).to(torch.int8)
        self.speaker_codes.append(codes)

    def get_logits(self, subset: Subset) -> ValidationLogits:
        rows = self.rows[subset]
        return ValidationLogits(
            real=np.array([row.logit for row in rows if row.label == 0]),
            fake=np.array([row.logit for row in rows if row.label == 1]),
            fake_datasets=np.array([row.dataset for row in rows if row.label == 1], str),
            unattributed=np.array([row.logit for row in rows if row.is_unattributed and math.isnan(row.label)]),
        )


def _build_logit_table(
    detector: Detector, rows: pd.DataFrame, predictions: Iterable[ClipPrediction], condition_name: str = ""
) -> _LogitTable:
    table = _LogitTable({subset: [] for subset in subsets_of(detector.streams)})
    for row, prediction in zip(rows.itertuples(), predictions, strict=True):
        if prediction.status != "ok":
            suffix = f" under {condition_name}" if condition_name else ""
            log.warning(f"skipped '{row.name}'{suffix}: {prediction.reason}")
            continue
        table.add_clip(detector, row, prediction)
        if not row.fake:
            table.add_speaker(detector, prediction)
    return table


def _score_degraded(detector: Detector, rows: pd.DataFrame, condition_name: str, condition: Condition) -> _LogitTable:
    rows, _ = select_rows(rows, "all", 0, MAX_DEGRADED_CLIP_COUNT)
    with closing(predict_copies(detector, rows["path"].tolist(), condition_name, condition)) as predictions:
        return _build_logit_table(detector, rows, predictions, condition_name)
