"""The long frame that holds every metric. Each table, and the JSON, is a filter and a pivot of it.

A row is one metric of one model's run, under one condition, from one subset of streams, on one slice of the clips:

    model    run  condition  subset   slice    slice_value  metric  value  low   high
    starter  0    original   overall  dataset  north        auroc   0.91   0.84  0.96

`value` is NaN if the metric is undefined. `low` and `high` are the 95% interval of the `INTERVAL_METRICS`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np
import pandas as pd

from avdetect.evaluation import metrics
from avdetect.evaluation.localization import compute_segment_metrics, compute_window_metrics
from avdetect.evaluation.metrics import Estimate
from avdetect.evaluation.score_tables import FORGED_STREAMS, OVERALL, UNNAMED, ScoreTables
from avdetect.evaluation.shortcut_audit import audit_properties

COLUMNS = ["model", "run", "condition", "subset", "slice", "slice_value", "metric", "value", "low", "high"]
ORIGINAL = "original"  # the condition of clips that are not degraded
LIP_SYNC = "lip_sync"  # the subset of the lip-sync metrics
SYNC_VERDICTS = ("matched", "mismatched", "unknown")
CONFUSION_PREFIX = "at_threshold_"
INTERVAL_METRICS = {"auroc", "difference"}
COUNT_METRICS = {
    *("clips", "failed", "scored", "genuine", "fake", "windows", "segments", "runs", "shared"),
    *("leak_train", "leak_val", "no_threshold"),
    *(CONFUSION_PREFIX + cell for cell in ("tp", "fn", "fp", "tn")),
}
MISSING_RATES = (0.0, 0.1, 0.3, 0.5, 0.7)
MISSING_DRAW_COUNT = 20

MetricValues = Mapping[str, float | Estimate]


class Slice(StrEnum):
    ALL = auto()
    CLIP_LABEL = auto()  # every clip, with the clip's label in place of that of the subset's streams
    DATASET = auto()
    METHOD = auto()
    FORGED = auto()
    LABEL = auto()
    PROPERTY = auto()
    DETAIL = auto()
    MISSING_RATE = auto()
    WINDOWS = auto()
    IOU = auto()
    PROPOSAL_COUNT = auto()


class MetricGroup(NamedTuple):
    """The metrics that share a subset and a slice."""

    subset: str
    values: MetricValues
    slice: Slice = Slice.ALL
    slice_value: str = ""


def build_frame(model: str, groups: Iterable[MetricGroup], condition: str = ORIGINAL, run: str = "0") -> pd.DataFrame:
    rows = []
    for group in groups:
        for metric, value in group.values.items():
            estimate = value if isinstance(value, Estimate) else Estimate(float(value))
            rows.append((model, run, condition, group.subset, str(group.slice), group.slice_value, metric, *estimate))
    return pd.DataFrame(rows, columns=COLUMNS)


def select_metrics(frame: pd.DataFrame, **filters: str | Sequence[str]) -> pd.DataFrame:
    """Return the rows whose columns have the given values. By default: the original condition and every clip."""
    defaults: dict[str, str | Sequence[str]] = {"condition": ORIGINAL, "slice": Slice.ALL}
    for column, values in (defaults | filters).items():
        frame = frame[frame[column].isin([values] if isinstance(values, str) else values)]
    return frame


def pivot_metrics(
    frame: pd.DataFrame, index: str | list[str], titles: Mapping[str, str], **filters: str | Sequence[str]
) -> pd.DataFrame:
    """Return a row for each value of the `index` columns, in the frame's order, and a column for each metric.

    `titles` maps the metrics to column names. An interval adds the columns `TITLE low` and `TITLE high`.
    """
    rows = select_metrics(frame, metric=list(titles), **filters)
    columns = {}
    for metric, title in titles.items():
        columns[title] = ("value", metric)
        if metric in INTERVAL_METRICS:
            columns |= {f"{title} {bound}": (bound, metric) for bound in ("low", "high")}
    table = rows.pivot(index=index, columns="metric", values=["value", "low", "high"])
    table = table.reindex(index=rows.set_index(index).index.unique(), columns=list(columns.values()))
    table = table.set_axis(list(columns), axis="columns").astype(float)
    return table.astype({title: "Int64" for metric, title in titles.items() if metric in COUNT_METRICS})


def compute_metrics_frame(scores: ScoreTables) -> pd.DataFrame:
    """Return every metric of one run."""
    frames = [build_frame(scores.model, _compute_original_metrics(scores))]
    for condition, degraded in scores.degraded.items():
        frames.append(build_frame(scores.model, _compute_condition_metrics(degraded, degraded.streams), condition))
    return pd.concat(frames, ignore_index=True)


def compute_verdict_rates(task: pd.DataFrame) -> dict[str, float]:
    columns = ("fake", "verdict", "can_be_fake", "can_be_real")
    return metrics.compute_verdict_rates(*(task[column].to_numpy() for column in columns))


def _compute_condition_metrics(scores: ScoreTables, subsets: Sequence[str]) -> Iterator[MetricGroup]:
    """Yield the metrics that every condition has."""
    clip_count = len(scores.clips)
    failed_count = (scores.clips["status"] != "ok").sum()
    yield MetricGroup(OVERALL, {"clips": clip_count, "failed": failed_count, "coverage": 1 - failed_count / clip_count})
    for subset in (OVERALL, *subsets):
        yield MetricGroup(subset, {"scored": scores.get_results(subset)["logit"].count()})
        yield MetricGroup(subset, _compute_main_metrics(scores.get_task(subset)))
    yield from _compute_lip_sync_metrics(scores)


def _compute_original_metrics(scores: ScoreTables) -> Iterator[MetricGroup]:
    yield from _compute_condition_metrics(scores, scores.subsets)
    yield MetricGroup(OVERALL, _count_leaked_clips(scores))
    for subset in (OVERALL, *scores.streams):
        task = scores.get_task(subset)
        yield MetricGroup(subset, _compute_detailed_metrics(task))
        yield from _compute_slice_metrics(subset, task)
        for name, values in audit_properties(task, scores.properties).items():
            yield MetricGroup(subset, values, Slice.PROPERTY, name)
    for subset in scores.subsets:
        yield MetricGroup(subset, _compute_main_metrics(scores.get_task(subset, use_clip_label=True)), Slice.CLIP_LABEL)
    yield from _compute_forged_stream_metrics(scores.get_task())
    yield from _compute_missing_stream_metrics(scores)
    yield MetricGroup(OVERALL, compute_window_metrics(scores), Slice.WINDOWS)
    precisions, recalls = compute_segment_metrics(scores)
    yield from (MetricGroup(OVERALL, {"ap": value}, Slice.IOU, str(iou)) for iou, value in precisions.items())
    for count, value in recalls.items():
        yield MetricGroup(OVERALL, {"ar": value}, Slice.PROPOSAL_COUNT, str(count))
    for name, column in scores.details.items():
        yield MetricGroup(OVERALL, {"mean": column.mean()}, Slice.DETAIL, str(name))


def _estimate_auroc(task: pd.DataFrame) -> Estimate:
    return metrics.estimate_auroc(task["fake"].to_numpy(), task["logit"].to_numpy(float), task["family"].to_numpy())


def _compute_main_metrics(task: pd.DataFrame) -> MetricValues:
    """Return the class counts, the AUROC and the verdict rates."""
    fake_count = task["fake"].sum()
    counts = {"genuine": len(task) - fake_count, "fake": fake_count}
    return {**counts, "auroc": _estimate_auroc(task), **compute_verdict_rates(task)}


def _compute_detailed_metrics(task: pd.DataFrame) -> dict[str, float]:
    """Return the other ranking metrics, the calibration errors and the confusion matrix."""
    fake = task["fake"].to_numpy()
    logits = task["logit"].to_numpy(float)
    thresholded = task[task["threshold"].notna()]
    flagged = (thresholded["verdict"] == "fake") | (thresholded["score"] >= thresholded["threshold"])
    confusion = metrics.compute_confusion_metrics(thresholded["fake"].to_numpy(), flagged.to_numpy())
    lacks_threshold = thresholded.empty and not task.empty
    return {
        "ap": metrics.compute_average_precision(fake, logits),
        "eer": metrics.compute_equal_error_rate(fake, logits),
        "recall_at_1": metrics.compute_recall_at(fake, logits, 0.01),
        "recall_at_10": metrics.compute_recall_at(fake, logits, 0.1),
        **metrics.compute_calibration_errors(fake, task["score"].to_numpy(float)),
        **{CONFUSION_PREFIX + name: math.nan if lacks_threshold else value for name, value in confusion.items()},
        "no_threshold": len(task) - len(thresholded),
    }


def _compute_slice_metrics(subset: str, task: pd.DataFrame) -> Iterator[MetricGroup]:
    """Yield the metrics by dataset and by method.

    A method's fakes are ranked against the real clips of the same datasets, or all real clips if those have none.
    """
    for dataset, clips in task.groupby("dataset"):
        values = {**_compute_main_metrics(clips), **_compute_detailed_metrics(clips)}
        yield MetricGroup(subset, values, Slice.DATASET, str(dataset) or UNNAMED)
    reals = task[~task["fake"]]
    for method, fakes in task[task["fake"]].groupby("method"):
        dataset_reals = reals[reals["dataset"].isin(fakes["dataset"])]
        clips = pd.concat([fakes, reals if dataset_reals.empty else dataset_reals])
        values = {**_compute_main_metrics(clips), **_compute_detailed_metrics(clips)}
        values["against_same_datasets"] = not dataset_reals.empty
        yield MetricGroup(subset, values, Slice.METHOD, str(method) or UNNAMED)


def _compute_forged_stream_metrics(task: pd.DataFrame) -> Iterator[MetricGroup]:
    """Yield the metrics by which streams are fake. Each combination is ranked against the real clips."""
    reals = task[task["forged"] == "none"]
    for kind in FORGED_STREAMS.values():
        clips = task[task["forged"] == kind]
        if clips.empty:
            continue
        rates = compute_verdict_rates(clips.assign(fake=True))
        values: dict[str, float | Estimate] = {
            "clips": len(clips),
            "auroc": _estimate_auroc(clips if kind == "none" else pd.concat([clips, reals])),
            "called_fake": rates["recall"],
            "called_real": rates["fakes_called_real"],
        }
        yield MetricGroup(OVERALL, values, Slice.FORGED, kind)


def _compute_lip_sync_metrics(scores: ScoreTables) -> Iterator[MetricGroup]:
    """Yield the lip-sync verdict rates of all clips and of each class, if any clip has a lip-sync score."""
    clips = scores.lip_sync.reindex(columns=["verdict", "score", "offset"]).assign(fake=scores.clips["fake"])
    clips = clips.dropna(subset="score")
    if clips.empty:
        return
    supported_verdicts = scores.metadata.get("lip_sync_verdicts", SYNC_VERDICTS)

    def compute_rates(rows: pd.DataFrame) -> dict[str, float]:
        rates = {verdict: (rows["verdict"] == verdict).mean() for verdict in supported_verdicts}
        return {
            "clips": len(rows),
            **dict.fromkeys(SYNC_VERDICTS, math.nan),
            **rates,
            "offset": rows["offset"].dropna().median(),
        }

    auroc = metrics.compute_auroc(clips["fake"].to_numpy(), clips["score"].to_numpy(float))
    yield MetricGroup(LIP_SYNC, compute_rates(clips) | {"auroc": auroc})
    yield MetricGroup(LIP_SYNC, compute_rates(clips[~clips["fake"]]), Slice.LABEL, "genuine")
    yield MetricGroup(LIP_SYNC, compute_rates(clips[clips["fake"]]), Slice.LABEL, "fake")


def _count_leaked_clips(scores: ScoreTables) -> dict[str, float]:
    """Count the clips from the model's training and validation groups.

    If a group is unknown, in the manifest or the model's training data, a count of 0 is inconclusive and becomes NaN.
    """
    metadata = scores.metadata
    is_conclusive = (
        metadata["knows_groups"] and not metadata.get("ungrouped_clip_count") and scores.clips["has_known_group"].all()
    )
    counts = {f"leak_{split}": (scores.clips["seen"] == split).sum() for split in ("train", "val")}
    return {metric: count if count or is_conclusive else math.nan for metric, count in counts.items()}


def _compute_missing_stream_metrics(scores: ScoreTables) -> Iterator[MetricGroup]:
    """Yield the mean metrics over draws that drop each stream of each clip with the same probability."""
    if not scores.streams:  # external scores
        return
    stream_bits = {stream: 1 << index for index, stream in enumerate(scores.streams)}
    columns = ["fake", "logit", "verdict", "can_be_fake", "can_be_real"]
    results = pd.concat(
        {
            sum(stream_bits[stream] for stream in subset.split("+")): scores.get_results(subset)[columns]
            for subset in scores.subsets
        }
    ).dropna(subset="logit")
    # A draw that leaves only subsets without thresholds counts in the mean, if any other subset has them.
    results = results.assign(**results[["can_be_fake", "can_be_real"]].any().to_dict())
    masks = results.index.get_level_values(0).to_numpy()
    clip_indices = scores.clips.index.get_indexer(results.index.get_level_values(1))
    rng = np.random.default_rng(0)
    draws = rng.random((MISSING_DRAW_COUNT, len(scores.clips), len(stream_bits)))
    for rate in MISSING_RATES:
        records = []
        for remaining_masks in (draws >= rate) @ list(stream_bits.values()):
            task = results[masks == remaining_masks[clip_indices]]
            auroc = metrics.compute_auroc(task["fake"].to_numpy(), task["logit"].to_numpy(float))
            records.append({"coverage": len(task) / len(scores.clips), "auroc": auroc} | compute_verdict_rates(task))
        yield MetricGroup(OVERALL, pd.DataFrame(records).mean().to_dict(), Slice.MISSING_RATE, str(rate))
