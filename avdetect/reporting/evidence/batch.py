"""Write one report for one file, or a ranked index and a directory of reports for several."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from urllib.parse import quote

from avdetect.inference.detector import Detector, FilePath
from avdetect.inference.file_discovery import collect_input_files
from avdetect.reporting.evidence.findings import list_caveats
from avdetect.reporting.evidence.ranking import Ranking
from avdetect.reporting.evidence.render import render_template
from avdetect.reporting.evidence.report import Report, list_model_metadata, make_report
from avdetect.reporting.evidence.subjects import sort_by_suspicion
from avdetect.utils.files import write_atomic
from avdetect.utils.outputs import create_output_directory, create_output_file

MAX_NAME_BYTES = 150  # of the scored file's name within its report's name, in UTF-8


def write_report(
    detector: Detector,
    paths: FilePath | Iterable[FilePath],
    out: FilePath,
    without: Collection[str] = (),
    *,
    frame_rate: float | None = None,
    on_report: Callable[[Report], None] = lambda report: None,
    on_skip: Callable[[str, str], None] = lambda path, reason: None,
) -> None:
    """Score the files and directories in `paths`, and write the new HTML file `out`.

    For several files, `out` is a ranked index, and their reports are written to `STEM-reports` beside it.
    """
    inputs = [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]
    output_path = Path(out)
    without = detector.parse_excluded_streams(without)
    skipped = []

    def record_skipped(path: str, reason: str) -> None:
        skipped.append((path, reason))
        on_skip(path, reason)

    build_report = partial(make_report, detector, without=without, frame_rate=frame_rate)
    with create_output_file(output_path) as staged_page:
        files = collect_input_files(inputs, detector.recipe.medium, frame_rate is not None, record_skipped)
        if len(inputs) == 1 and files == inputs:
            report = build_report(files[0])
            on_report(report)
            write_atomic(staged_page, report.render_html())
            return

        report_directory = output_path.with_name(f"{output_path.stem}-reports")
        ranking = Ranking(detector.model.sha256)
        with (
            create_output_directory(report_directory) as staged_directory,
            closing(detector.map_paths(build_report, files)) as reports,
        ):
            for index, report in enumerate(reports, 1):
                on_report(report)
                file_name = f"{index:04d}-{_slugify_name(report.name)}.html"
                write_atomic(staged_directory / file_name, report.render_html())
                link = quote(os.fsencode(f"{report_directory.name}/{file_name}"))
                ranking.add_result(report.result, report.sha256, link, _select_thumbnail(report))
            index_html = render_template(
                "index.html",
                ranking=ranking,
                skipped=skipped,
                created_at=datetime.now(UTC),
                model_metadata=list_model_metadata(detector, without),
                caveats=list_caveats(detector),
            )
            write_atomic(staged_page, index_html)


def _slugify_name(name: str) -> str:
    """Keep the letters, combining marks and digits of any script, and replace each other run with a hyphen."""
    slug = "".join(char if unicodedata.category(char)[0] in "LMN" or char == "_" else "-" for char in name)
    return re.sub("-+", "-", slug).encode()[:MAX_NAME_BYTES].decode(errors="ignore")


def _select_thumbnail(report: Report) -> str | None:
    """Return the thumbnail of the most suspicious person who has one."""
    findings = report.findings
    thumbnails = (findings.thumbnails.get(subject.key) for subject in sort_by_suspicion(findings.subjects))
    return next(filter(None, thumbnails), None)
