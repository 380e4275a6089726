"""The results directory: the scores, each table and figure as separate files, and one self-contained HTML page."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from avdetect.data.table import write_frame
from avdetect.evaluation.localization import list_proposed_segments
from avdetect.evaluation.paper_tables import paper_tables
from avdetect.evaluation.scores import SCORES_FILE_NAME, Scores
from avdetect.evaluation.summary import Json, build_robustness_summary
from avdetect.evaluation.table_formats import Table
from avdetect.evaluation.tables import (
    build_clip_table,
    build_evaluation_tables,
    build_mistake_tables,
    build_robustness_tables,
)
from avdetect.inference.results import CAVEAT
from avdetect.reporting.evidence.images import build_data_url
from avdetect.reporting.evidence.render import render_template
from avdetect.reporting.plots import curves
from avdetect.reporting.plots.style import render_figure, save_figure
from avdetect.utils.files import write_atomic
from avdetect.utils.outputs import create_output_directory

PAGE_FILE_NAME = "report.html"
VECTOR_FORMATS = (".pdf", ".svg")
MAX_DIRECTORY_NAME_LENGTH = 60  # without the index prefix
CSS_PIXELS_PER_INCH = 96


@dataclass
class ModelSection:
    """One run's section of the page."""

    scores: Scores
    summary: Json
    robustness: Json
    tables: list[Table]

    @classmethod
    def from_scores(cls, scores: Scores) -> "ModelSection":
        tables = build_evaluation_tables(scores) + _select_robustness_tables(scores) + build_mistake_tables(scores)
        return cls(scores, scores.summary(), build_robustness_summary(scores, scores.metrics), tables)


def _select_robustness_tables(scores: Scores) -> list[Table]:
    """Return the robustness tables that do not repeat an evaluation table."""
    is_repeat = {"condition-failures": not scores.degraded, "subsets": len(scores.subsets) == 1}
    return [table for table in build_robustness_tables(scores) if not is_repeat.get(table.name)]


def write_results(runs: Sequence[Scores], out: str | Path, baseline: str | None = None) -> Path:
    """Write the results of `runs` to the new or empty directory `out`, and return the path of the HTML page.

    With several runs, each has a subdirectory, and `baseline` names the model that the others are compared with.
    """
    with create_output_directory(Path(out)) as staged:
        _write_result_files(runs, staged, baseline)
    return Path(out) / PAGE_FILE_NAME


def _write_result_files(runs: Sequence[Scores], output_directory: Path, baseline: str | None) -> None:
    sections = [ModelSection.from_scores(run) for run in runs]
    comparison_tables = paper_tables(runs, baseline)
    for index, section in enumerate(sections, 1):
        subdirectory = _format_directory_name(index, section.scores.model) if len(runs) > 1 else ""
        _write_model_files(section, output_directory / subdirectory)
    _write_tables(comparison_tables, output_directory / "tables")

    charts = [
        curves.draw_roc_curves(runs),
        curves.draw_score_histograms(runs),
        curves.draw_lip_sync_histograms(runs),
        curves.draw_robustness_curves([section.robustness for section in sections]),
    ]
    figures = {chart.title: _write_chart(chart, output_directory / "figures") for chart in charts if chart}
    page = render_template(
        "results.html", sections=sections, comparison_tables=comparison_tables, figures=figures, caveat=CAVEAT
    )
    write_atomic(output_directory / PAGE_FILE_NAME, page)


def _format_directory_name(index: int, model_name: str) -> str:
    slug = re.sub(r"[^\w-]+", "-", model_name)[-MAX_DIRECTORY_NAME_LENGTH:].strip("-")
    return f"{index}-{slug}"


def _write_model_files(section: ModelSection, directory: Path) -> None:
    scores = section.scores
    scores.save(directory / SCORES_FILE_NAME)
    write_atomic(directory / "summary.json", json.dumps(section.summary, indent=1))
    write_frame(directory / "metrics.csv", scores.metrics)
    build_clip_table(scores).write_csv(directory / "clips.csv")
    if section.summary["localisation"]:
        write_frame(directory / "segments.csv", list_proposed_segments(scores))
    _write_tables(section.tables, directory / "tables")


def _write_tables(tables: list[Table], directory: Path) -> None:
    for table in tables:
        table.write_csv(directory / f"{table.name}.csv")
        write_atomic(directory / f"{table.name}.tex", table.latex())


def _write_chart(chart: curves.Chart, directory: Path) -> tuple[str, int]:
    """Write the chart's files, and return the data URL of its PNG and its width in CSS pixels."""
    png = render_figure(chart.figure, "png")
    chart.figure.set_layout_engine(None)  # reuse the PNG's layout
    for suffix in VECTOR_FORMATS:
        save_figure(chart.figure, directory / f"{chart.name}{suffix}")
    write_frame(directory / f"{chart.name}.csv", chart.points)
    return build_data_url(png, "png"), round(CSS_PIXELS_PER_INCH * chart.figure.get_figwidth())
