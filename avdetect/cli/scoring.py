"""The `score` command."""

import json
from collections.abc import Generator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import avdetect
from avdetect.cli import options
from avdetect.cli.output import print_escaped
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import create_output_file
from avdetect.utils.text import escape_control_characters

if TYPE_CHECKING:
    from avdetect.inference.detector import Detector
    from avdetect.inference.results import Result

app = typer.Typer()


@app.command()
@options.add_runtime_options()
def score(
    paths: Annotated[list[str], typer.Argument(help="Files, or directories to search.")],
    model: options.Model = None,
    without: Annotated[str, typer.Option(help="Streams to ignore, such as audio,landmarks.")] = "",
    as_json: options.Json = False,
    csv: Annotated[Path | None, typer.Option(help="Write a ranked CSV to this new file.")] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="Write an evidence report; for several files, a ranked index of theirs."
        ),
    ] = None,
    frame_rate: Annotated[
        float | None,
        typer.Option(metavar="FPS", help="Score each directory of numbered frames as one clip at this rate."),
    ] = None,
    *,
    runtime: options.Runtime,
) -> None:
    """Look for signs of manipulation in clips or images. Exits with 1 if any file was not scored."""
    from avdetect.cli.display import format_result
    from avdetect.reporting.evidence.ranking import Ranking

    if report and runtime["cluster"]:
        raise AvdetectError("--report extracts its images on this machine, so it cannot be used with --ray")
    if report:
        with create_output_file(report):  # rejects an existing path before the model loads
            pass
    with (
        create_output_file(csv) if csv else nullcontext() as staged_csv,
        avdetect.load(model, **runtime) as detector,
    ):
        from avdetect.reporting.evidence.findings import list_caveats

        ranking = Ranking(detector.model.sha256)
        statuses = set()

        def print_result(result: "Result", sha256: str) -> None:
            print_escaped(json.dumps(result.to_dict()) if as_json else format_result(result))
            statuses.add(result.status)
            if staged_csv:
                ranking.add_result(result, sha256)

        if report:
            from avdetect.reporting.evidence.batch import write_report

            write_report(
                detector,
                paths,
                report,
                without,
                frame_rate=frame_rate,
                on_report=lambda file_report: print_result(file_report.result, file_report.sha256),
                on_skip=_print_skipped,
            )
        else:
            with closing(
                _score_inputs(detector, paths, without, frame_rate, include_hashes=bool(staged_csv))
            ) as scored:
                for result, sha256 in scored:
                    print_result(result, sha256)
        if staged_csv:
            ranking.write_csv(staged_csv)
    if "ok" in statuses:
        for caveat in list_caveats(detector):
            print_escaped(escape_control_characters(caveat), err=as_json)
    if report:
        print_escaped(f"Wrote {escape_control_characters(str(report))}", err=as_json)
    raise typer.Exit(statuses != {"ok"})


def _print_skipped(path: str, reason: str) -> None:
    print_escaped(f"skipped {escape_control_characters(path)}: {reason}", err=True)


def _score_inputs(
    detector: "Detector", paths: list[str], without: str, frame_rate: float | None, include_hashes: bool
) -> Generator[tuple["Result", str], None, None]:
    from avdetect.inference.file_discovery import collect_input_files
    from avdetect.inference.fingerprints import score_and_hash

    files = collect_input_files(paths, detector.recipe.medium, frame_rate is not None, _print_skipped)
    if include_hashes:
        return score_and_hash(detector, files, without, frame_rate)
    return ((result, "") for result in detector.score_many(files, without, frame_rate=frame_rate))
