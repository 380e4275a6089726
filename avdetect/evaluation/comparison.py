"""Comparing models: their runs' mean metrics on shared clips, and paired differences from a baseline."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from avdetect.evaluation import metrics
from avdetect.evaluation.external_scores import SUFFIXES, read_scores_for_run
from avdetect.evaluation.metrics_frame import (
    MetricGroup,
    MetricValues,
    Slice,
    build_frame,
    compute_verdict_rates,
    pivot_metrics,
)
from avdetect.evaluation.score_tables import OVERALL, TASK_TITLES, UNNAMED
from avdetect.evaluation.scores import Scores
from avdetect.evaluation.table_formats import Table
from avdetect.evaluation.tables import RATE_TITLES
from avdetect.utils.errors import AvdetectError

Source = Scores | str | Path
Entries = Mapping[str, Source | Sequence[Source]] | Iterable[Source]
MEAN_RUN = "mean"  # the `run` of a metric that is averaged over a model's runs
MAX_LISTED_DATASETS = 3  # for a model that was trained on more, the table gives their count
TITLES = {
    **{metric: metric for metric in ("runs", "genuine", "fake")},
    "auroc": "AUROC",
    "deviation": "deviation",
    **RATE_TITLES,
    **{metric: metric for metric in ("shared", "difference")},
}


def load_runs(sources: Sequence[tuple[str | None, Source]]) -> list[Scores]:
    """Load each (name, source): scores, their file, or an external CSV, which takes its clips from the first scores."""
    loaded = {
        index: source if isinstance(source, Scores) else Scores.load(source)
        for index, (_, source) in enumerate(sources)
        if isinstance(source, Scores) or Path(source).suffix.lower() not in SUFFIXES
    }
    if sources and not loaded:
        raise AvdetectError("a CSV of scores has no labels; pass it to `evaluate --scores` with a manifest")
    runs = []
    for index, (name, source) in enumerate(sources):
        run = loaded.get(index)
        if run is None:
            csv_path = Path(str(source))
            run = read_scores_for_run(csv_path, csv_path.stem, loaded[min(loaded)])
        runs.append(replace(run, model=name) if name and name != run.model else run)
    return runs


def group_runs_by_model(entries: Entries) -> dict[str, list[Scores]]:
    """Load the entries. Scores that share a name are runs of one model, such as its seeds."""
    sources: list[tuple[str | None, Source]] = []
    named_entries = entries.items() if isinstance(entries, Mapping) else ((None, source) for source in entries)
    for name, entry in named_entries:
        entry_sources = [entry] if isinstance(entry, Source) else entry
        sources += [(name, source) for source in entry_sources]
    models: dict[str, list[Scores]] = {}
    for run in load_runs(sources):
        models.setdefault(run.model, []).append(run)
    return models


def compare(entries: Entries, baseline: str | None = None, tasks: Sequence[str] = (OVERALL, *TASK_TITLES)) -> Table:
    """Return each model's AUROC and its paired difference from `baseline`, by default the first, with 95% intervals.

    `entries` holds `Scores`, their files, or CSV files of another tool's scores. In a mapping, a list holds one
    model's runs, which are averaged. `tasks` are "overall" and subsets of streams, each with its streams' label.
    """
    models = group_runs_by_model(entries)
    baseline = baseline or next(iter(models), "")
    all_runs = [run for runs in models.values() for run in runs]
    if baseline not in models:
        raise AvdetectError(f"baseline must be one of the models {', '.join(models)}, got {baseline!r}")
    known_tasks = {OVERALL, *TASK_TITLES}.union(*(run.subsets for run in all_runs))
    if unknown_tasks := set(tasks) - known_tasks:
        raise AvdetectError(f"unknown task {unknown_tasks.pop()!r}; use {', '.join(sorted(known_tasks))}")
    groups = []
    for subset in dict.fromkeys(tasks):
        if OVERALL in tasks and subset != OVERALL and not any(run.differs_from_overall(subset) for run in all_runs):
            continue
        by_model = {name: _align_tasks([run.get_task(subset) for run in runs]) for name, runs in models.items()}
        by_model = {name: run_tasks for name, run_tasks in by_model.items() if len(run_tasks[0])}
        for name, run_tasks in by_model.items():
            groups.append((name, MetricGroup(subset, _compute_mean_metrics(run_tasks))))
            if name != baseline and baseline in by_model:
                groups.append((name, MetricGroup(subset, _compute_paired_metrics(run_tasks, by_model[baseline]))))
    table = _pivot_models(groups, "subset", Slice.ALL).reset_index(names=["task", "model"])
    note = f"The difference is a model's AUROC minus that of {baseline}, on the clips that both scored (shared)."
    return _create_table("comparison", "Models side by side", table.replace({"task": TASK_TITLES}), note)


def build_train_test_table(entries: Entries) -> Table:
    """Return each model's AUROC on each dataset, beside the datasets that it was trained on."""
    models = group_runs_by_model(entries)
    by_model = {name: [run.get_task() for run in runs] for name, runs in models.items()}
    datasets = {dataset for run_tasks in by_model.values() for task in run_tasks for dataset in task["dataset"]}
    groups = []
    training_data = []
    for dataset in sorted(datasets):
        for name, runs in models.items():
            run_tasks = [task[task["dataset"] == dataset] for task in by_model[name]]
            run_tasks = [task for task in run_tasks if len(task)]
            if run_tasks:
                values = _compute_mean_metrics(_align_tasks(run_tasks))
                groups.append((name, MetricGroup(OVERALL, values, Slice.DATASET, dataset or UNNAMED)))
                training_data.append(_describe_training_data(runs, dataset))
    table = _pivot_models(groups, "slice_value", Slice.DATASET).reset_index(names=["tested on", "model"])
    table.insert(2, "trained on", training_data)
    return _create_table("train-by-test", "Training data by test data", table, "")


def _align_tasks(tasks: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Return the tasks with only the clips that all of them have, in the same order."""
    tasks = [task.set_index(task["dataset"] + "\n" + task["name"]) for task in tasks]
    shared_keys = sorted(set.intersection(*(set(task.index) for task in tasks)))
    tasks = [task.loc[shared_keys] for task in tasks]
    if any((task["fake"] != tasks[0]["fake"]).any() for task in tasks):
        raise AvdetectError("the scores have different labels for the same clip; evaluate all models on one manifest")
    return tasks


def _stack_tasks(tasks: list[pd.DataFrame]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, the logits as [runs, clips], and the groups of aligned tasks."""
    logits = np.stack([task["logit"].to_numpy(float) for task in tasks])
    return tasks[0]["fake"].to_numpy(), logits, tasks[0]["family"].to_numpy()


def _compute_mean_metrics(tasks: list[pd.DataFrame]) -> MetricValues:
    fake, logits, groups = _stack_tasks(tasks)
    return {
        "runs": len(tasks),
        "genuine": (~fake).sum(),
        "fake": fake.sum(),
        "auroc": metrics.estimate_auroc(fake, logits, groups),
        "deviation": pd.Series([metrics.compute_auroc(fake, run_logits) for run_logits in logits]).std(),
        **pd.DataFrame(map(compute_verdict_rates, tasks)).mean().to_dict(),
    }


def _compute_paired_metrics(tasks: list[pd.DataFrame], baseline_tasks: list[pd.DataFrame]) -> MetricValues:
    fake, logits, groups = _stack_tasks(_align_tasks(tasks + baseline_tasks))
    model_logits, baseline_logits = np.split(logits, [len(tasks)])
    return {"shared": len(fake), "difference": metrics.estimate_difference(fake, model_logits, baseline_logits, groups)}


def _pivot_models(groups: list[tuple[str, MetricGroup]], index: str, slice_: Slice) -> pd.DataFrame:
    """Return a row for each value of the `index` column and each model, without the columns that do not apply."""
    frames = [build_frame(model, [group], run=MEAN_RUN) for model, group in groups]
    frame = pd.concat(frames or [build_frame("", [])])
    present_metrics = set(frame["metric"])
    titles = {metric: title for metric, title in TITLES.items() if metric in present_metrics} or TITLES
    table = pivot_metrics(frame, [index, "model"], titles, slice=slice_)
    return table.drop(columns=["runs", "deviation"]) if (table["runs"] == 1).all() else table


def _create_table(name: str, title: str, frame: pd.DataFrame, note: str) -> Table:
    omitted_columns = (*RATE_TITLES.values(), "shared")
    return Table(
        name,
        title,
        frame,
        note,
        best={"AUROC": "max"},
        group_column=frame.columns[0],
        omitted_latex_columns=omitted_columns,
    )


def _describe_training_data(runs: list[Scores], test_dataset: str) -> str:
    datasets = sorted({dataset for run in runs for dataset in run.metadata["trained_on"]})
    if len(datasets) <= MAX_LISTED_DATASETS:
        return ", ".join(datasets) or "unknown"
    return f"it and {len(datasets) - 1} others" if test_dataset in datasets else f"{len(datasets)} others"
