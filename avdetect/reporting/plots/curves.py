"""ROC curves, score histograms and robustness curves, each with a table of its data points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from avdetect.evaluation import metrics
from avdetect.evaluation.metrics_frame import ORIGINAL
from avdetect.evaluation.perturbations import CONDITION_SETS, CONDITIONS, FAMILY_AXIS_LABELS
from avdetect.evaluation.score_tables import OVERALL, TASK_TITLES, ScoreTables
from avdetect.evaluation.summary import Json
from avdetect.evaluation.tables import RATE_TITLES
from avdetect.reporting.plots.style import (
    FAKE_COLOR,
    LINE_STYLES,
    MARKERS,
    REAL_COLOR,
    create_panels,
    format_model_labels,
    get_distinct_colors,
)

BIN_EDGES = np.linspace(0, 1, 21)
# The label and the line style of each threshold, by its column
THRESHOLD_LINES = {"real_threshold": ("real below", ":"), "threshold": ("fake from", "--")}
# The line style and the marker's fill style of each metric in the robustness figure
METRIC_STYLES: dict[str, tuple[Any, Any]] = {
    "auroc": ("-", "full"),
    "false_alarms": (":", "none"),
    "fakes_called_real": ("--", "bottom"),
}
METRIC_TITLES = {"auroc": "AUROC"} | RATE_TITLES
MISSING_AXIS_LABEL = "probability that each stream is missing"
UNGRADED_AXIS_LABEL = "other conditions"

MetricsByTick = dict[str, Json]  # one run's metrics in one panel; a tick that the run lacks has an empty object


@dataclass
class Chart:
    name: str  # the stem of its file names
    title: str
    figure: Figure
    points: pd.DataFrame


class RunStyle(NamedTuple):
    name: str  # in the table of points
    label: str  # in the figure
    color: str
    line_style: str
    marker: str


def _assign_run_styles(model_names: Sequence[str]) -> list[RunStyle]:
    """Return a style for each run. Runs of the same model get the suffixes " #1", " #2" and so on."""
    labels = format_model_labels(model_names)
    colors = get_distinct_colors(len(model_names))
    styles = []
    for index, name in enumerate(model_names):
        suffix = f" #{model_names[: index + 1].count(name)}" if model_names.count(name) > 1 else ""
        line_style = LINE_STYLES[index % len(LINE_STYLES)]
        marker = MARKERS[index % len(MARKERS)]
        styles.append(RunStyle(name + suffix, labels[index] + suffix, colors[index], line_style, marker))
    return styles


def draw_roc_curves(runs: Sequence[ScoreTables]) -> Chart | None:
    """Draw a panel for the overall task, and for the faces and the voices if they differ from it.

    Return None if no task has both classes.
    """
    streams = [stream for stream in TASK_TITLES if any(run.differs_from_overall(stream) for run in runs)]
    tasks_by_title = {}
    for subset in (OVERALL, *streams):
        tasks = [run.get_task(subset) for run in runs]
        if any(metrics.has_both_classes(task["fake"].to_numpy()) for task in tasks):
            tasks_by_title[TASK_TITLES.get(subset, subset)] = tasks
    if not tasks_by_title:
        return None

    figure, panels = create_panels(len(tasks_by_title), 3, 4, 4)
    styles = _assign_run_styles([run.model for run in runs])
    points = []
    for (title, tasks), panel in zip(tasks_by_title.items(), panels, strict=True):
        panel.plot([0, 1], [0, 1], color="0.8", linewidth=1)
        panel.set(title=title, xlabel="false positive rate", ylabel="recall")
        for task, style in zip(tasks, styles, strict=True):
            fake = task["fake"].to_numpy()
            logits = task["logit"].to_numpy(float)
            if not metrics.has_both_classes(fake):
                continue
            false_positive_rates, recall = metrics.compute_roc_curve(fake, logits)
            label = f"{style.label} ({metrics.compute_auroc(fake, logits):.3f})"
            panel.plot(false_positive_rates, recall, label=label, color=style.color, linestyle=style.line_style)
            curve = {"task": title, "model": style.name, "false alarms": false_positive_rates, "recall": recall}
            points.append(pd.DataFrame(curve))
        panel.legend(loc="lower right", fontsize=8, title="model (AUROC)", title_fontsize=8)
    return Chart("roc", "ROC curves", figure, pd.concat(points))


def draw_score_histograms(runs: Sequence[ScoreTables]) -> Chart | None:
    """Draw each run's scores by class, with the most common value of each threshold."""
    return _draw_histograms("scores", "Scores of real and fake clips", runs, "score", "score", THRESHOLD_LINES)


def draw_lip_sync_histograms(runs: Sequence[ScoreTables]) -> Chart | None:
    """Draw each run's lip-sync scores by class."""
    x_label = "lip-sync score (higher means mismatched)"
    return _draw_histograms("lip-sync", "Lip sync of real and fake clips", runs, "lip_sync_score", x_label, {})


def _draw_histograms(
    name: str,
    title: str,
    runs: Sequence[ScoreTables],
    column: str,
    x_label: str,
    threshold_lines: dict[str, tuple[str, str]],
) -> Chart | None:
    """Draw a panel for each run that has values in `column`. Return None if no run has any."""
    styled_tasks = []
    for run, style in zip(runs, _assign_run_styles([run.model for run in runs]), strict=True):
        task = run.get_task().join(run.lip_sync.add_prefix("lip_sync_"))
        if column in task and task[column].notna().any():
            styled_tasks.append((style, task))
    if not styled_tasks:
        return None

    figure, panels = create_panels(len(styled_tasks), 3, 4.4, 3.3)
    points = []
    for (style, task), panel in zip(styled_tasks, panels, strict=True):
        real_counts, _ = np.histogram(task.loc[~task["fake"], column].dropna(), BIN_EDGES)
        fake_counts, _ = np.histogram(task.loc[task["fake"], column].dropna(), BIN_EDGES)
        panel.stairs(real_counts, BIN_EDGES, fill=True, color=REAL_COLOR, alpha=0.6, label="real")
        panel.stairs(fake_counts, BIN_EDGES, color=FAKE_COLOR, hatch="///", label="fake")
        columns = {
            "model": style.name,
            "from": BIN_EDGES[:-1],
            "to": BIN_EDGES[1:],
            "genuine": real_counts,
            "fake": fake_counts,
        }
        for threshold_column, (label, line_style) in threshold_lines.items():
            for threshold in task[threshold_column].mode()[:1]:
                line_label = f"{label} {threshold:.2f}"
                panel.axvline(threshold, color="black", linestyle=line_style, linewidth=1, label=line_label)
                columns[label] = threshold
        panel.set(title=style.label, xlabel=x_label, ylabel="clips")
        panel.margins(y=0.3)
        panel.locator_params(axis="y", integer=True)
        panel.legend(loc="upper center", ncols=2, fontsize=8, columnspacing=1, framealpha=1)
        points.append(pd.DataFrame(columns))
    return Chart(name, title, figure, pd.concat(points))


def draw_robustness_curves(summaries: Sequence[Json]) -> Chart | None:
    """Draw a panel for missing streams, one for each graded family that was tested, and one for other conditions.

    `summaries` has each run's result of `build_robustness_summary`. Return None if there is no data for any panel.
    """
    curves_by_axis = _collect_robustness_curves(summaries)
    if not curves_by_axis:
        return None
    panel_count = len(curves_by_axis)
    panel_width = 4 if panel_count > 1 else 6
    panel_height = 3.8 if panel_count <= 3 else 2.9
    figure, panels = create_panels(panel_count, 3, panel_width, panel_height)
    styles = _assign_run_styles([summary["model"] for summary in summaries])
    points = []
    run_handles = {}
    for panel, (axis_label, curves) in zip(panels, curves_by_axis.items(), strict=True):
        for run_index, (curve, style) in enumerate(zip(curves, styles, strict=True)):
            if not curve:
                continue
            _draw_metric_curves(panel, curve, style, run_index, is_graded=axis_label != UNGRADED_AXIS_LABEL)
            run_handles[run_index] = Line2D([], [], color=style.color, marker=style.marker, label=style.label)
            for tick, record in curve.items():
                values = {title: record.get(metric) for metric, title in METRIC_TITLES.items()}
                points.append({"model": style.name, "axis": axis_label, "level": tick} | values)
        panel.set(xlabel=axis_label, ylim=(-0.04, 1.04), ylabel="AUROC, or fraction of clips")
        panel.grid(axis="y", color="0.92")
    metric_handles = [
        Line2D([], [], color="0.4", linestyle=line_style, marker="o", fillstyle=fill_style, label=METRIC_TITLES[metric])
        for metric, (line_style, fill_style) in METRIC_STYLES.items()
    ]
    figure.legend(handles=list(run_handles.values()), loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    figure.legend(handles=metric_handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return Chart("robustness", "Robustness", figure, pd.DataFrame(points))


def _collect_robustness_curves(summaries: Sequence[Json]) -> dict[str, list[MetricsByTick]]:
    """Return a curve for each run, by the label of its panel's x axis. It is empty if the run was not tested."""
    missing_curves = [{f"{row['rate']:.0%}": row for row in summary["missing"]} for summary in summaries]
    curves_by_axis = {MISSING_AXIS_LABEL: missing_curves}
    tested_names = [name for name in CONDITIONS if any(name in summary["conditions"] for summary in summaries)]
    for family, axis_label in FAMILY_AXIS_LABELS.items():
        ticks = {name: f"{CONDITIONS[name].level:g}" for name in CONDITION_SETS[family] if name in tested_names}
        curves_by_axis[axis_label] = [_build_curve(summary["conditions"], ticks) for summary in summaries]
    ticks = {name: name for name in tested_names if not CONDITIONS[name].family}
    curves_by_axis[UNGRADED_AXIS_LABEL] = [_build_curve(summary["conditions"], ticks) for summary in summaries]
    return {axis_label: curves for axis_label, curves in curves_by_axis.items() if any(curves)}


def _build_curve(records: dict[str, Json], ticks: dict[str, str]) -> MetricsByTick:
    """Return the original clips' metrics, then those at each tick. `records` and `ticks` are keyed by condition."""
    if records.keys().isdisjoint(ticks):
        return {}
    return {ORIGINAL: records[ORIGINAL]} | {tick: records.get(name, {}) for name, tick in ticks.items()}


def _draw_metric_curves(panel: Axes, curve: MetricsByTick, style: RunStyle, run_index: int, is_graded: bool) -> None:
    """Draw one run's metrics. Unless `is_graded`, the points have no lines and are offset by `run_index`."""
    panel.set_xticks(range(len(curve)), list(curve))
    positions = np.arange(len(curve)) + (0 if is_graded else 0.06 * run_index)
    for metric, (line_style, fill_style) in METRIC_STYLES.items():
        panel.plot(
            positions,
            np.array([record.get(metric) for record in curve.values()], float),
            linestyle=line_style if is_graded else "",
            color=style.color,
            marker=style.marker,
            markersize=5,
            fillstyle=fill_style,
        )
