"""The JSON objects of `evaluate` and `robustness`, and their warnings, from the metrics frame."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from avdetect.evaluation import metrics
from avdetect.evaluation.metrics_frame import (
    CONFUSION_PREFIX,
    LIP_SYNC,
    ORIGINAL,
    SYNC_VERDICTS,
    Slice,
    pivot_metrics,
)
from avdetect.evaluation.score_tables import OVERALL, TASK_TITLES, ScoreTables, to_json_value

Json = dict[str, Any]
RATES = ("recall", "false_alarms", "fakes_called_real", "genuine_called_real", "uncertain")
MAIN_METRICS = ("genuine", "fake", "auroc", *RATES)
DETAILED_METRICS = (*MAIN_METRICS, "ap", "eer", "recall_at_1", "recall_at_10", "brier", "ece")
CONFUSION_METRICS = (
    *("tp", "fn", "fp", "tn", "accuracy", "f1", "f1_genuine"),
    *("precision", "recall", "specificity", "npv", "far", "frr"),
)
LIP_SYNC_METRICS = ("clips", *SYNC_VERDICTS, "offset")


def build_evaluation_summary(scores: ScoreTables, frame: pd.DataFrame) -> Json:
    forged_metrics = ("clips", "auroc", "called_fake", "called_real")
    summary = {
        **_get_identity(scores),
        **_get_coverage(scores, frame),
        **_get_task_summary(frame, OVERALL),
        "streams": {stream: _get_task_summary(frame, stream) for stream in scores.streams},
        "by_forged_streams": _get_records(frame, forged_metrics, slice=Slice.FORGED),
        "lip_sync": _get_lip_sync(frame),
        "localisation": _get_localization(frame),
        "details": _get_values(frame, "mean", slice=Slice.DETAIL),
        "leak": _get_leak(frame) if scores.metadata["knows_groups"] else None,
        "warnings": list_warnings(scores, frame),
    }
    return to_json_value(summary)


def build_robustness_summary(scores: ScoreTables, frame: pd.DataFrame) -> Json:
    by_clip_label = _get_records(frame, MAIN_METRICS, "subset", slice=Slice.CLIP_LABEL)
    by_subset_label = _get_records(frame, MAIN_METRICS, "subset")
    missing = _get_records(frame, ("coverage", "auroc", *RATES), has_interval=False, slice=Slice.MISSING_RATE)
    conditions = {ORIGINAL: scores, **scores.degraded}
    summary = {
        **_get_identity(scores),
        **_get_coverage(scores, frame),
        **by_subset_label[OVERALL],
        "subsets": {
            subset: {"clip_label": by_clip_label[subset], "own_label": by_subset_label[subset]}
            for subset in scores.subsets
        },
        "missing": [{"rate": float(rate)} | record for rate, record in missing.items()],
        "conditions": {name: _get_condition_summary(tables, frame, name) for name, tables in conditions.items()},
        "warnings": list_warnings(scores, frame),
    }
    return to_json_value(summary)


def list_warnings(scores: ScoreTables, frame: pd.DataFrame) -> list[str]:
    """Return the problems with the clips that affect how every metric must be read."""
    warnings = _list_leak_warnings(scores, frame)
    if scores.metadata["drawn"]:
        warnings.append("The manifest names no splits, so this one was drawn. --split all uses every clip.")
    if failed_count := (scores.clips["status"] != "ok").sum():
        warnings.append(
            f"{failed_count} of {len(scores.clips)} clips were not scored, and are excluded from the metrics."
        )
    task = scores.get_task()
    group_count = metrics.count_min_groups(task["fake"].to_numpy(), task["family"].to_numpy())
    if 0 < group_count < metrics.MIN_GROUPS:
        warnings.append(
            f"Intervals need {metrics.MIN_GROUPS} groups in each class, and one class has only {group_count}."
        )
    return warnings + scores.metadata["notes"] + _list_shortcut_warnings(scores, frame)


def _list_leak_warnings(scores: ScoreTables, frame: pd.DataFrame) -> list[str]:
    if not scores.metadata["knows_groups"]:
        return ["The model does not record its training groups, so a leak cannot be ruled out."]
    clip_count = len(scores.clips)
    leak = _get_leak(frame)
    warnings = []
    if leak["train"]:
        warnings.append(f"Leak: {leak['train']} of {clip_count} clips are from groups in the model's training set.")
    if leak["val"]:
        warnings.append(f"{leak['val']} of {clip_count} clips are from groups that the model's thresholds were set on.")
    if ungrouped_count := (~scores.clips["has_known_group"]).sum():
        warnings.append(
            f"Leak unknown: {ungrouped_count} of {clip_count} clips have no group, so their people may be in the "
            "model's training set. Name each clip's person in the manifest's group column."
        )
    if ungrouped_count := scores.metadata.get("ungrouped_clip_count"):
        warnings.append(
            f"Leak unknown: {ungrouped_count} of the model's training and validation clips had no group, so they "
            "may show the people in these clips."
        )
    return warnings


def _list_shortcut_warnings(scores: ScoreTables, frame: pd.DataFrame) -> list[str]:
    warnings = []
    for task in (OVERALL, *filter(scores.differs_from_overall, TASK_TITLES)):
        suspects = [f"{row['fact']} {row['auroc']:.2f}" for row in _get_shortcuts(frame, task) if row["suspect"]]
        if suspects:
            model_auroc = _get_values(frame, "auroc", subset=task)[""]
            warnings.append(
                f"Shortcut ({TASK_TITLES.get(task, task)}): the model's AUROC is {model_auroc:.2f}, "
                f"and with no model: {', '.join(suspects)}."
            )
    return warnings


def _get_records(
    frame: pd.DataFrame,
    keys: Iterable[str] | Mapping[str, str],
    index: str = "slice_value",
    *,
    has_interval: bool = True,
    **filters: str | Sequence[str],
) -> dict[str, Json]:
    """Return a JSON object for each value of the `index` column. `keys` lists metrics, or maps them to JSON keys."""
    titles = keys if isinstance(keys, Mapping) else {metric: metric for metric in keys}
    records = {}
    for name, row in pivot_metrics(frame, index, titles, **filters).to_dict("index").items():
        record: Json = {}
        for key in titles.values():
            record[key] = row[key]
            if key == "auroc" and has_interval:
                record["interval"] = [row["auroc low"], row["auroc high"]]
        records[name] = record
    return records


def _get_record(frame: pd.DataFrame, keys: Iterable[str] | Mapping[str, str], **filters: Any) -> Json:
    """Return the JSON object of a slice that has no values, or an empty one if the frame lacks its metrics."""
    return _get_records(frame, keys, **filters).get("", {})


def _get_values(frame: pd.DataFrame, metric: str, **filters: str) -> dict[str, float]:
    """Return one metric by slice value."""
    return pivot_metrics(frame, "slice_value", {metric: metric}, **filters)[metric].to_dict()


def _get_identity(scores: ScoreTables) -> Json:
    return {"model": scores.model, **{key: scores.metadata[key] for key in ("sha256", "split", "reencoded")}}


def _get_coverage(scores: ScoreTables, frame: pd.DataFrame, condition: str = ORIGINAL) -> Json:
    failures = scores.clips.loc[scores.clips["status"] != "ok", ["name", "fake", "status", "reason"]]
    counts = _get_record(frame, ("clips", "failed", "coverage"), subset=OVERALL, condition=condition)
    return counts | {"failures": failures.to_dict("records")}


def _get_leak(frame: pd.DataFrame) -> Json:
    return _get_record(frame, {"leak_train": "train", "leak_val": "val"})


def _get_detailed_records(frame: pd.DataFrame, subset: str, slice_: Slice) -> dict[str, Json]:
    confusion_keys = {CONFUSION_PREFIX + name: name for name in CONFUSION_METRICS} | {"no_threshold": "no_threshold"}
    confusions = _get_records(frame, confusion_keys, subset=subset, slice=slice_)
    records = _get_records(frame, DETAILED_METRICS, subset=subset, slice=slice_)
    return {name: record | {"at_threshold": confusions[name]} for name, record in records.items()}


def _get_task_summary(frame: pd.DataFrame, subset: str) -> Json:
    by_method = _get_detailed_records(frame, subset, Slice.METHOD)
    for method, is_same in _get_values(frame, "against_same_datasets", subset=subset, slice=Slice.METHOD).items():
        by_method[method]["against"] = "same datasets" if is_same else "all datasets"
    return _get_detailed_records(frame, subset, Slice.ALL)[""] | {
        "by_dataset": _get_detailed_records(frame, subset, Slice.DATASET),
        "by_method": by_method,
        "shortcuts": _get_shortcuts(frame, subset),
    }


def _get_shortcuts(frame: pd.DataFrame, subset: str) -> list[Json]:
    records = _get_records(frame, ("auroc", "suspect"), subset=subset, slice=Slice.PROPERTY)
    return [{"fact": name} | record | {"suspect": bool(record["suspect"])} for name, record in records.items()]


def _get_lip_sync(frame: pd.DataFrame, condition: str = ORIGINAL) -> Json | None:
    overall = _get_record(frame, (*LIP_SYNC_METRICS, "auroc"), has_interval=False, subset=LIP_SYNC, condition=condition)
    by_label = _get_records(frame, LIP_SYNC_METRICS, subset=LIP_SYNC, condition=condition, slice=Slice.LABEL)
    return overall | by_label or None


def _get_localization(frame: pd.DataFrame) -> Json | None:
    record = _get_record(frame, ("ap", "chance", "windows"), slice=Slice.WINDOWS)
    if segments := _get_record(frame, ["segments"], slice=Slice.WINDOWS):
        record |= segments
        record["ap_at_iou"] = _get_values(frame, "ap", slice=Slice.IOU)
        record["ar_at"] = _get_values(frame, "ar", slice=Slice.PROPOSAL_COUNT)
    return record or None


def _get_condition_summary(scores: ScoreTables, frame: pd.DataFrame, condition: str) -> Json:
    by_subset = _get_records(frame, MAIN_METRICS, "subset", condition=condition)
    return {
        **_get_coverage(scores, frame, condition),
        **by_subset[OVERALL],
        "streams": {stream: by_subset[stream] for stream in scores.streams},
        "lip_sync": _get_lip_sync(frame, condition),
    }
