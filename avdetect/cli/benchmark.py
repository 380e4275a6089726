"""The `benchmark` command."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from avdetect.cli import options

app = typer.Typer()


@app.command()
def benchmark(
    clip: Annotated[Path | None, typer.Option(help="A talking-head video as the input. [default: a toy clip]")] = None,
    only: Annotated[str, typer.Option(help="The benchmarks to run, such as default,live. [default: all]")] = "",
    model: Annotated[str | None, typer.Option(help="A HashFormer to time in place of the default model.")] = None,
    device: options.Device = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only check the outputs, once, on small inputs.")] = False,
) -> None:
    """Time each operation and its unoptimized baseline. Exits with 1 if their outputs disagree."""
    from avdetect.benchmark.inputs import BenchmarkInputs
    from avdetect.benchmark.run import select_benchmarks
    from avdetect.benchmark.timing import TABLE_HEADER
    from avdetect.models.serialization import DEFAULT_MODEL
    from avdetect.utils.devices import find_device

    benchmarks = select_benchmarks(only.split(",") if only else [])
    outputs_agree = True
    logging.getLogger("avdetect").setLevel(logging.WARNING)
    with TemporaryDirectory(prefix="avdetect-") as directory:
        inputs = BenchmarkInputs(Path(directory), clip, model or DEFAULT_MODEL, find_device(device), quick)
        typer.echo(TABLE_HEADER)
        for run_benchmark in benchmarks:
            for row in run_benchmark(inputs):
                typer.echo(row.format_markdown())
                outputs_agree &= row.agrees
    raise typer.Exit(not outputs_agree)
