"""Tables that compare models, with a row for each model and one value in each cell."""

from collections.abc import Sequence
from typing import Literal

import pandas as pd

from avdetect.evaluation.comparison import Entries, build_train_test_table, compare, group_runs_by_model
from avdetect.evaluation.external_scores import ALL_STREAMS
from avdetect.evaluation.metrics_frame import Slice, select_metrics
from avdetect.evaluation.score_tables import OVERALL, UNNAMED
from avdetect.evaluation.scores import Scores
from avdetect.evaluation.table_formats import STD_SUFFIX, Table
from avdetect.evaluation.tables import select_segment_metrics

FORGED_COLUMNS = {"none": "RVRA", "audio": "RVFA", "video": "FVRA", "both": "FVFA"}
FORGED_NOTE = "R is real, F fake, V video and A audio."
MAX_DATASET_COLUMNS = 8  # the table of training data by test data has no limit


def paper_tables(entries: Entries, baseline: str | None = None) -> list[Table]:
    """Return every table that compares the models and that their scores support. For the arguments, see `compare`."""
    models = group_runs_by_model(entries)
    all_runs = [run for runs in models.values() for run in runs]
    if not all_runs:
        return []
    frames = [run.metrics.assign(run=str(index)) for runs in models.values() for index, run in enumerate(runs)]
    frame = pd.concat(frames, ignore_index=True)
    tables = [compare(models, baseline)] if len(all_runs) > 1 else []
    tables += _build_stream_tables(frame, all_runs)
    tables += _build_forged_stream_tables(frame)
    tables += _build_dataset_tables(frame)
    if len(all_runs) > 1:
        tables.append(build_train_test_table(models))
    tables.append(_pivot_by_model("models-by-localisation", "Temporal localization", select_segment_metrics(frame)))
    return [table for table in tables if len(table.frame)]


def _pivot_by_model(
    name: str,
    title: str,
    rows: pd.DataFrame,
    note: str = "",
    column_order: Sequence[str] = (),
    minimized_columns: Sequence[str] = (),
) -> Table:
    """Return a row for each model in `rows`, and a column for each `title` that has a value.

    A cell is the mean over the model's runs. Several runs add a column of standard deviations.
    """
    models = rows["model"].unique()
    titles = rows.dropna(subset="value")["title"].unique().tolist()
    titles = [title for title in dict.fromkeys([*column_order, *titles]) if title in titles]
    by_model = rows.pivot(index=["model", "run"], columns="title", values="value").groupby("model")
    columns = {}
    best: dict[str, Literal["max", "min"]] = {}
    for column in titles:
        columns[column] = by_model[column].mean().reindex(models)
        std = by_model[column].std().reindex(models)
        if std.notna().any():
            columns[column + STD_SUFFIX] = std
        best[column] = "min" if column in minimized_columns else "max"
    return Table(name, title, pd.DataFrame(columns).reset_index(names="model"), note, best)


def _build_stream_tables(frame: pd.DataFrame, runs: Sequence[Scores]) -> list[Table]:
    streams = list(dict.fromkeys(stream for run in runs for stream in run.streams))
    subsets = sorted(dict.fromkeys(subset for run in runs for subset in run.subsets), key=lambda name: name.count("+"))
    if len(set(subsets) - {ALL_STREAMS}) < 2:
        return []
    letters = {stream: stream[0].upper() for stream in streams}
    if len(set(letters.values())) < len(streams):
        letters = {stream: stream for stream in streams}
    titles = {name: "+".join(map(letters.__getitem__, name.split("+"))) for name in subsets if name != ALL_STREAMS}
    by_clip_label = select_metrics(frame, metric="auroc", subset=list(titles), slice=Slice.CLIP_LABEL)
    by_subset_label = select_metrics(frame, metric="auroc", subset=list(titles))
    if ALL_STREAMS in subsets:
        # An external tool's streams are unknown, so it is compared with each model's overall AUROC.
        titles[OVERALL] = ALL_STREAMS
        overall = select_metrics(frame, metric="auroc", subset=OVERALL)
        by_clip_label = pd.concat([by_clip_label, overall]).sort_index()
        by_subset_label = pd.concat([by_subset_label, overall]).sort_index()
    by_clip_label = by_clip_label.assign(title=by_clip_label["subset"].map(titles))
    by_subset_label = by_subset_label.assign(title=by_subset_label["subset"].map(titles))

    title = "AUROC with only these streams"
    legend = ", ".join(f"{letter} is {stream}" for stream, letter in letters.items())
    order = list(titles.values())
    clip_table = _pivot_by_model("models-by-streams", title, by_clip_label, f"{legend}.", order)
    subset_table = _pivot_by_model(
        "models-by-streams-own-label",
        f"{title}, against the streams' labels",
        by_subset_label,
        "A real face with a cloned voice is labeled real in the subsets without audio.",
        order,
    )
    return [clip_table] if subset_table.frame.equals(clip_table.frame) else [clip_table, subset_table]


def _build_forged_stream_tables(frame: pd.DataFrame) -> list[Table]:
    rows = select_metrics(frame, slice=Slice.FORGED)
    if set(rows["slice_value"]) <= {"none"}:
        return []
    rows = rows.assign(title=rows["slice_value"].map(FORGED_COLUMNS))
    aurocs = rows[rows["metric"] == "auroc"]
    rates = rows[rows["metric"] == "called_fake"]
    order = list(FORGED_COLUMNS.values())
    subject = "by real or fake video with real or fake audio"
    return [
        _pivot_by_model("models-by-forged-streams", f"AUROC against RVRA, {subject}", aurocs, FORGED_NOTE, order),
        _pivot_by_model("models-called-fake", f"Fraction called fake, {subject}", rates, FORGED_NOTE, order, ["RVRA"]),
    ]


def _build_dataset_tables(frame: pd.DataFrame) -> list[Table]:
    rows = select_metrics(frame, metric="auroc", subset=OVERALL, slice=Slice.DATASET)
    datasets = set(rows["slice_value"])
    if not 1 < len(datasets) <= MAX_DATASET_COLUMNS:
        return []
    # A dataset named "model" must not collide with the first column.
    rows = rows.assign(title=rows["slice_value"].replace("model", "model (dataset)"))
    return [_pivot_by_model("models-by-dataset", "AUROC by dataset", rows, "", sorted(datasets - {UNNAMED}))]
