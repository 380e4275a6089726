"""The tables of one model's evaluation and robustness test. Each table of metrics is a pivot of `Scores.metrics`."""

from collections.abc import Mapping, Sequence

import pandas as pd

from avdetect.evaluation.metrics_frame import (
    CONFUSION_PREFIX,
    LIP_SYNC,
    ORIGINAL,
    SYNC_VERDICTS,
    Slice,
    pivot_metrics,
    select_metrics,
)
from avdetect.evaluation.score_tables import OVERALL, TASK_TITLES, ScoreTables
from avdetect.evaluation.scores import Scores
from avdetect.evaluation.summary import RATES
from avdetect.evaluation.table_formats import Table

# Each of these maps metrics to column titles.
RATE_TITLES = {metric: metric.replace("_", " ") for metric in RATES}
MAIN_TITLES = {"genuine": "genuine", "fake": "fake", "auroc": "AUROC"} | RATE_TITLES
RANKING_TITLES = {
    "ap": "AP",
    "eer": "EER",
    "recall_at_1": "recall at 1%",
    "recall_at_10": "recall at 10%",
    "brier": "Brier",
    "ece": "ECE",
}
CONFUSION_TITLES = {
    **{CONFUSION_PREFIX + name: name.upper() for name in ("tp", "fn", "fp", "tn")},
    **{CONFUSION_PREFIX + name: name for name in ("accuracy", "precision", "recall", "specificity")},
    **{CONFUSION_PREFIX + name: name.upper() for name in ("f1", "npv", "far", "frr")},
    "no_threshold": "no threshold",
}
FORGED_TITLES = {
    "none": "real video, real audio",
    "audio": "real video, fake audio",
    "video": "fake video, real audio",
    "both": "fake video, fake audio",
}
LABEL_TITLES = {False: "real", True: "fake"}
OFFSET_TITLE = "median offset (s)"
MISTAKE_COUNT = 10  # of each class
# Columns that would make a LaTeX table wider than a page. The CSV has them.
SECONDARY_RATES = ("fakes called real", "genuine called real", "uncertain")
OMITTED_IN_LATEX = {
    "datasets": SECONDARY_RATES,
    "methods": SECONDARY_RATES,
    "subsets": SECONDARY_RATES,
    "confusion": ("no threshold",),
    "conditions": (*SECONDARY_RATES, "genuine", "fake", "faces found", "voices found", OFFSET_TITLE),
}


def build_evaluation_tables(scores: Scores) -> list[Table]:
    frame = scores.metrics
    tasks = _select_tasks(scores)
    details = pivot_metrics(frame, "slice_value", {"mean": "mean"}, slice=Slice.DETAIL)
    return _create_tables(
        (
            "verdicts",
            "AUROC and verdicts",
            _pivot_by_task(frame, tasks, MAIN_TITLES),
            "Each stream is scored alone, against that stream's label. Intervals are 95%, from resampling groups.",
        ),
        (
            "ranking",
            "Ranking and calibration",
            _pivot_by_task(frame, tasks, RANKING_TITLES),
            "Recall at a false positive rate of 1% and 10% requires 100 and 10 real clips.",
        ),
        (
            "confusion",
            "At the saved threshold, with no uncertain band",
            _pivot_by_task(frame, tasks, CONFUSION_TITLES),
            "Fake is positive. FAR is the fraction of fakes accepted, and FRR the fraction of real clips rejected.",
        ),
        (
            "forged-streams",
            "By real or fake video with real or fake audio",
            _pivot_forged_streams(frame),
            "Each kind of fake is ranked against the clips whose video and audio are both real.",
        ),
        (
            "lip-sync",
            "Lip sync",
            _pivot_lip_sync(frame),
            "For clips with a face and speech. A fake can be synchronized, and a real clip can be dubbed.",
        ),
        ("datasets", "By dataset", _pivot_by_slice(frame, tasks, Slice.DATASET), ""),
        (
            "methods",
            "By method",
            _pivot_by_slice(frame, tasks, Slice.METHOD),
            "Fakes are ranked against the real clips of the same datasets, or all real clips if those have none.",
        ),
        (
            "shortcuts",
            "Shortcut audit: the AUROC of one property of the file, with no model",
            _pivot_shortcuts(frame, tasks),
            "",
        ),
        (
            "localisation",
            "Temporal localization",
            _pivot_localization(frame),
            "AP is at an IoU, and AR at a number of proposals for each clip, as LAV-DF reports them.",
        ),
        ("details", "Details", details.reset_index(names="detail"), ""),
        ("failures", "Clips that were not scored", _list_failures(scores), ""),
    )


def build_robustness_tables(scores: Scores) -> list[Table]:
    frame = scores.metrics
    missing_titles = {"coverage": "coverage", "auroc": "AUROC"} | RATE_TITLES
    missing = pivot_metrics(frame, "slice_value", missing_titles, slice=Slice.MISSING_RATE).rename(index=float)
    failures = {name: _list_failures(tables) for name, tables in {ORIGINAL: scores, **scores.degraded}.items()}
    return _create_tables(
        (
            "subsets",
            "Subsets of streams",
            _pivot_subsets(frame, scores.subsets),
            "A subset has a second row only if the labels of its streams differ from the clips' labels.",
        ),
        (
            "missing",
            "Streams missing at random",
            missing.drop(columns=["AUROC low", "AUROC high"]).reset_index(names="chance of loss"),
            "Coverage is the fraction of clips with at least one remaining stream.",
        ),
        ("conditions", "Degraded copies", _pivot_conditions(scores) if scores.degraded else pd.DataFrame(), ""),
        (
            "condition-failures",
            "Clips that were not scored, by condition",
            pd.concat(failures, names=["condition"]).reset_index(level=0),
            "",
        ),
    )


def build_mistake_tables(scores: ScoreTables) -> list[Table]:
    """Return a table of the clips furthest on the wrong side of their threshold, or of 0.5 if there is none."""
    task = scores.get_task().dropna(subset="score")
    mistakes = task[(task["score"] >= task["threshold"].fillna(0.5)) != task["fake"]].sort_values("logit")
    false_positives = mistakes[~mistakes["fake"]][::-1].head(MISTAKE_COUNT)
    false_negatives = mistakes[mistakes["fake"]].head(MISTAKE_COUNT)
    return _create_tables(
        ("mistakes", "Worst mistakes", _list_clips(pd.concat([false_positives, false_negatives])), "")
    )


def build_clip_table(scores: ScoreTables) -> Table:
    """Return a row for every clip, scored or not."""
    stream_scores = {f"{stream} score": scores.results[stream]["score"] for stream in scores.streams}
    table = _list_clips(scores.get_results()).assign(**stream_scores)
    table = table.join([scores.lip_sync.add_prefix("lip sync "), scores.clips[["status", "reason"]]])
    return Table("clips", "Clips", table)


def select_segment_metrics(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of AP at an IoU and of AR, with titles such as `AP@0.5` in a new column, `title`."""
    rows = select_metrics(frame, slice=[Slice.IOU, Slice.PROPOSAL_COUNT])
    return rows.assign(title=rows["metric"].str.upper() + "@" + rows["slice_value"])


def _create_tables(*specifications: tuple[str, str, pd.DataFrame, str]) -> list[Table]:
    """Return a table for each (name, title, frame, note) whose frame has rows."""
    return [
        Table(name, title, frame.reset_index(drop=True), note, omitted_latex_columns=OMITTED_IN_LATEX.get(name, ()))
        for name, title, frame, note in specifications
        if len(frame)
    ]


def _select_tasks(scores: Scores) -> list[str]:
    """Return the overall task and each stream that has labeled clips, except a sole stream that equals the overall."""
    table = pivot_metrics(scores.metrics, "subset", MAIN_TITLES, subset=[OVERALL, *scores.streams])
    if len(scores.streams) == 1:
        table = table.drop_duplicates()
    return list(dict.fromkeys([OVERALL, *table.index[table["genuine"] + table["fake"] > 0]]))


def _pivot_by_task(frame: pd.DataFrame, tasks: Sequence[str], titles: Mapping[str, str]) -> pd.DataFrame:
    return pivot_metrics(frame, "subset", titles, subset=tasks).rename(index=TASK_TITLES).reset_index(names="task")


def _pivot_by_slice(frame: pd.DataFrame, tasks: Sequence[str], slice_: Slice) -> pd.DataFrame:
    titles = MAIN_TITLES | {"ap": "AP", "eer": "EER"}
    table = pivot_metrics(frame, ["subset", "slice_value"], titles, subset=tasks, slice=slice_)
    table = table.reset_index(names=["task", str(slice_)]).replace({"task": TASK_TITLES})
    return table[table.duplicated("task", keep=False)]  # a task's only row would repeat the first table


def _pivot_forged_streams(frame: pd.DataFrame) -> pd.DataFrame:
    titles = {"clips": "clips", "auroc": "AUROC", "called_fake": "called fake", "called_real": "called real"}
    table = pivot_metrics(frame, "slice_value", titles, slice=Slice.FORGED)
    if len(set(table.index) - {"none"}) < 2:  # one kind of fake would repeat the first table
        return pd.DataFrame()
    return table.rename(index=FORGED_TITLES).reset_index(names="clips of")


def _pivot_lip_sync(frame: pd.DataFrame) -> pd.DataFrame:
    titles = {metric: metric for metric in ("clips", *SYNC_VERDICTS)} | {"offset": OFFSET_TITLE}
    table = pivot_metrics(frame, "slice_value", titles, subset=LIP_SYNC, slice=Slice.LABEL)
    return table[table["clips"] > 0].reset_index(names="label")


def _pivot_shortcuts(frame: pd.DataFrame, tasks: Sequence[str]) -> pd.DataFrame:
    model_aurocs = pivot_metrics(frame, "subset", {"auroc": "AUROC"})["AUROC"]
    titles = {"auroc": "AUROC", "suspect": "suspect"}
    audits: dict[str, pd.DataFrame] = {}
    for task in tasks:
        audit = pivot_metrics(frame, "slice_value", titles, subset=task, slice=Slice.PROPERTY)
        if not any(map(audit.equals, audits.values())):  # tasks with the same clips and labels have the same audit
            audits[task] = audit
    table = pd.concat(audits).reset_index(names=["task", "property"])
    suspect = table.pop("suspect").map({1: "yes", 0: ""})
    return table.assign(model=table["task"].map(model_aurocs), suspect=suspect).replace({"task": TASK_TITLES})


def _pivot_localization(frame: pd.DataFrame) -> pd.DataFrame:
    window_titles = {"windows": "windows", "ap": "window AP", "chance": "chance"}
    windows = pivot_metrics(frame, "slice_value", window_titles, slice=Slice.WINDOWS)
    segments = pivot_metrics(frame, "slice_value", {"segments": "segments"}, slice=Slice.WINDOWS)
    if segments.empty:  # scores of format 1 lack the positions of the spans
        return windows
    return segments.assign(**select_segment_metrics(frame).set_index("title")["value"].to_dict()).join(windows)


def _pivot_subsets(frame: pd.DataFrame, subsets: Sequence[str]) -> pd.DataFrame:
    by_label = {
        "the clip": pivot_metrics(frame, "subset", MAIN_TITLES, slice=Slice.CLIP_LABEL),
        "these streams": pivot_metrics(frame, "subset", MAIN_TITLES, subset=subsets),
    }
    table = pd.concat(by_label).reset_index(names=["label of", "streams"])
    table = table[table["genuine"] + table["fake"] > 0]
    return table.drop_duplicates(table.columns.drop("label of"))


def _pivot_conditions(scores: Scores) -> pd.DataFrame:
    def pivot_subset(subset: str, titles: Mapping[str, str]) -> pd.DataFrame:
        return pivot_metrics(scores.metrics, "condition", titles, subset=subset, condition=[ORIGINAL, *scores.degraded])

    columns = [pivot_subset(OVERALL, {"failed": "failed"} | MAIN_TITLES)]
    for stream, title in TASK_TITLES.items():
        # The count shows when a condition hides a stream from the model, which the AUROC does not.
        counts = pivot_subset(stream, {"scored": f"{title} found", "auroc": f"{title} AUROC"})
        columns.append(counts[[f"{title} found", f"{title} AUROC"]])
    columns.append(pivot_subset(LIP_SYNC, {"matched": "lips matched", "offset": OFFSET_TITLE}))
    return pd.concat([table for table in columns if len(table)], axis="columns").reset_index(names="condition")


def _list_failures(scores: ScoreTables) -> pd.DataFrame:
    failures = scores.clips[scores.clips["status"] != "ok"]
    failures = failures.assign(clip=failures["name"], label=failures["fake"].map(LABEL_TITLES))
    return failures[["clip", "label", "status", "reason"]]


def _list_clips(task: pd.DataFrame) -> pd.DataFrame:
    clips = task.assign(label=task["fake"].map(LABEL_TITLES))
    columns = ["name", "label", "dataset", "method", "score", "threshold", "real_threshold", "verdict"]
    return clips[columns].rename(columns={"name": "clip", "real_threshold": "real threshold"})
