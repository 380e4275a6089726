"""The commands that measure a model: `evaluate`, `robustness`, `report`, `embed` and `calibrate`."""

import json
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import avdetect
from avdetect.cli import options
from avdetect.cli.output import print_escaped
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import create_output_directory, create_output_file

if TYPE_CHECKING:
    from avdetect.evaluation.scores import Scores
    from avdetect.evaluation.table_formats import Table

app = typer.Typer()

Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model", help=f"{options.MODEL_HELP} Repeat it to compare; NAME=MODEL names one. [default: starter]"
    ),
]
Split = Annotated[str, typer.Option(help="train, val, test or all.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Use at most this many clips, from every class and source.")]
Out = Annotated[Path | None, typer.Option(help="A new directory for the scores, tables, figures and an HTML report.")]
UseCache = Annotated[bool, typer.Option("--store/--no-store", help="Read and write each clip's outputs in the cache.")]
MAX_PRINTED_SHORTCUTS = 3  # for each task; the saved tables have all


def _split_name_and_path(argument: str) -> tuple[str | None, str]:
    """Parse PATH or NAME=PATH. A path that exists is never split."""
    name, _, path = argument.partition("=")
    return (name, path) if name and path and not Path(argument).exists() else (None, argument)


def _index_by_name(pairs: list[tuple[str, str]]) -> dict[str, str]:
    paths_by_name: dict[str, str] = {}
    for name, path in pairs:
        if name in paths_by_name:
            raise AvdetectError(f"the model {name!r} is given twice; name each one with NAME=PATH")
        paths_by_name[name] = path
    return paths_by_name


def parse_models(models: list[str] | None) -> dict[str, str] | None:
    """Return the paths of `models` by name, or None for the default model."""
    if not models:
        return None
    return _index_by_name([(name or path, path) for name, path in map(_split_name_and_path, models)])


def _score_and_write(models: Any, manifest: Path, split: str, out: Path | None, **score_options: Any) -> list["Scores"]:
    from avdetect.evaluation.runner import score_manifest

    with create_output_directory(out) if out else nullcontext() as staged:
        runs = score_manifest(models, manifest, split, **score_options)
        if out is None or staged is None:
            return runs
        if all(run.get_task().empty for run in runs):
            print_escaped(f"No clip was scored, so {out} was not written.", err=True)
            return runs
        page = avdetect.write_results(runs, staged)
    print_escaped(f"Wrote {out / page.name}", err=True)
    return runs


def _print_tables(tables: Iterable["Table"]) -> None:
    for table in tables:
        if table.name == "shortcuts":
            table.frame = table.frame.groupby("task").head(MAX_PRINTED_SHORTCUTS)
        print_escaped(f"{table}\n")


def print_run(run: "Scores", tables: Iterable["Table"]) -> None:
    from avdetect.evaluation.summary import list_warnings

    scored_count = (run.clips["status"] == "ok").sum()
    print_escaped(
        f"{run.model}: {scored_count} of {len(run.clips)} clips scored in the split '{run.metadata['split']}'\n"
    )
    _print_tables(tables)
    print_escaped("".join(f"warning: {warning}\n" for warning in list_warnings(run, run.metrics)))


def _print_evaluation(runs: list["Scores"], as_json: bool, baseline: str | None = None) -> None:
    from avdetect.evaluation.paper_tables import paper_tables
    from avdetect.evaluation.score_tables import to_json_value
    from avdetect.evaluation.tables import build_evaluation_tables

    comparisons = paper_tables(runs, baseline) if len(runs) > 1 else []
    if as_json:
        tables = {table.name: to_json_value(table.frame.to_dict("records")) for table in comparisons}
        _print_json([run.summary() for run in runs], tables)
        return
    for run in runs:
        print_run(run, build_evaluation_tables(run))
    _print_tables(comparisons)


def _print_json(summaries: list[dict[str, Any]], tables: dict[str, Any]) -> None:
    """Print the first model's summary, with the other models' under `others`."""
    first, *others = summaries
    typer.echo(json.dumps(first | ({"others": others} if others else {}) | tables, allow_nan=False))


def _get_exit_code(runs: list["Scores"]) -> int:
    """Return 1 if a clip was unreadable or a model scored none. An unavailable clip only lowers the coverage."""
    has_error = any("error" in set(scores.clips["status"]) for run in runs for scores in (run, *run.degraded.values()))
    return int(has_error or any(run.get_task().empty for run in runs))


@app.command()
@options.add_runtime_options()
def evaluate(
    manifest: options.Manifest,
    models: Models = None,
    scores: Annotated[
        list[str] | None,
        typer.Option(help="Another tool's scores: a CSV of path and score, as FILE or NAME=FILE. Repeatable."),
    ] = None,
    split: Split = "test",
    as_json: options.Json = False,
    out: Out = None,
    reencode: Annotated[bool, typer.Option("--reencode", help="Score copies that are all encoded alike.")] = False,
    limit: Limit = None,
    store: UseCache = True,
    *,
    runtime: options.Runtime,
) -> None:
    """Measure models on labeled clips, and look for shortcuts and leaks. Exits with 1 if a clip cannot be read."""
    files = _index_by_name([(name or Path(file).stem, file) for name, file in map(_split_name_and_path, scores or ())])
    model_paths = parse_models(models) or ({} if files else None)
    if duplicate_names := set(model_paths or ()) & set(files):
        raise AvdetectError(f"a model and a file of scores are both called {duplicate_names.pop()!r}; use NAME=FILE")
    score_options = {"score_files": files, "reencode": reencode, "limit": limit, "store": store}
    runs = _score_and_write(model_paths, manifest, split, out, **score_options, **runtime)
    _print_evaluation(runs, as_json)
    raise typer.Exit(_get_exit_code(runs))


@app.command()
@options.add_runtime_options()
def robustness(
    manifest: options.Manifest,
    models: Models = None,
    split: Split = "test",
    conditions: Annotated[
        str, typer.Option(help="Also score degraded copies: all, everyday, or names such as h264,blur-2,messenger.")
    ] = "",
    genuine_only: Annotated[
        bool, typer.Option("--genuine-only", help="Measure only the false positive rate, on real clips.")
    ] = False,
    as_json: options.Json = False,
    out: Out = None,
    limit: Limit = None,
    store: UseCache = True,
    *,
    runtime: options.Runtime,
) -> None:
    """Measure models with streams missing, and on degraded copies. Exits with 1 if a clip cannot be read."""
    from avdetect.evaluation.paper_tables import paper_tables
    from avdetect.evaluation.summary import build_robustness_summary
    from avdetect.evaluation.tables import build_robustness_tables

    score_options = {"conditions": conditions, "genuine_only": genuine_only, "limit": limit, "store": store}
    runs = _score_and_write(parse_models(models), manifest, split, out, **score_options, **runtime)
    if as_json:
        _print_json([build_robustness_summary(run, run.metrics) for run in runs], {})
    else:
        for run in runs:
            print_run(run, build_robustness_tables(run))
        if len(runs) > 1:
            _print_tables(table for table in paper_tables(runs) if table.name.startswith("models-by-streams"))
    if not conditions:
        typer.echo("To test compression, blur, noise and lag too, add --conditions all --limit 40.", err=True)
    raise typer.Exit(_get_exit_code(runs))


@app.command()
def report(
    scores: Annotated[
        list[str],
        typer.Argument(help="Saved scores or another tool's CSV, as PATH or NAME=PATH. Seeds share a name."),
    ],
    out: Out = None,
    baseline: Annotated[str | None, typer.Option(help="The name to compare with. [default: the first]")] = None,
    as_json: options.Json = False,
) -> None:
    """Build the tables, figures and report again from saved scores, and compare the models."""
    from avdetect.evaluation.comparison import load_runs

    runs = load_runs([_split_name_and_path(argument) for argument in scores])
    if out:
        print_escaped(f"Wrote {avdetect.write_results(runs, out, baseline)}", err=True)
    _print_evaluation(runs, as_json, baseline)


@app.command()
@options.add_runtime_options()
def embed(
    manifest: options.Manifest,
    out: Annotated[Path, typer.Option(help="A new .npz file.")],
    model: options.Model = None,
    split: Split = "test",
    per_window: Annotated[bool, typer.Option("--per-window", help="A row for each window, not each clip.")] = False,
    limit: Limit = None,
    store: UseCache = True,
    *,
    runtime: options.Runtime,
) -> None:
    """Save each clip's embeddings as named arrays. Exits with 1 if a clip cannot be read."""
    import numpy as np

    if out.suffix.lower() != ".npz":
        raise AvdetectError(f"--out must end in .npz, got {out}")
    with create_output_file(out) as staged:
        arrays = avdetect.embed(model, manifest, split, per_window=per_window, limit=limit, store=store, **runtime)
        with staged.open("wb") as file:
            np.savez(file, **arrays)
    shapes = ", ".join(f"{name} {'×'.join(map(str, rows.shape))}" for name, rows in arrays.items() if rows.ndim > 1)
    print_escaped(f"Wrote {out}: {shapes}")
    raise typer.Exit("error" in arrays["status"].tolist())


@app.command()
@options.add_runtime_options(exclude=("whole", "fast"))
def calibrate(
    manifest: options.Manifest,
    out: Annotated[Path, typer.Option(help="A new directory for the calibrated model.")],
    model: options.Model = None,
    false_alarms: Annotated[
        float | None, typer.Option(help="The fraction of real clips that may be flagged. [default: the model's]")
    ] = None,
    conditions: Annotated[
        str | None,
        typer.Option(help="Meet that rate on these degraded copies too; '' for none. [default: the model's]"),
    ] = None,
    *,
    runtime: options.Runtime,
) -> None:
    """Set a model's thresholds on the val split of a manifest. If it names no splits, they are drawn at random."""
    model_directory = avdetect.calibrate(model, manifest, out, false_alarms, conditions=conditions, **runtime)
    print_escaped(f"Wrote {model_directory}")
