"""The `avdetect` command. Each command imports its dependencies when it runs, so that `--help` starts quickly."""

import gc
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from avdetect.cli import benchmark, datasets, doctor, evaluation, export, plots, scoring, service, training
from avdetect.utils.errors import AvdetectError, format_os_error
from avdetect.version import VERSION

GC_THRESHOLD = 50_000  # allocations between collections; the default threshold slows the import of torch

app = typer.Typer(
    help="Audio-visual deepfake detection: score, train, evaluate and serve.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (scoring, service, training, evaluation, plots, datasets, export, doctor, benchmark):
    app.add_typer(module.app)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"avdetect {VERSION}")
        raise typer.Exit


@app.callback()
def apply_global_options(
    plugins: Annotated[
        list[str] | None,
        typer.Option(
            "--plugin",
            metavar="MODULE",
            envvar="AVDETECT_PLUGINS",
            help="A module to import, which registers detectors.",
        ),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    for name in plugins or ():
        from avdetect.models.registry import load_plugin

        load_plugin(name)


def enable_console_logging() -> None:
    logger = logging.getLogger("avdetect")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    run_job(lambda: app(prog_name="avdetect"))


def run_job(job: Callable[[], object]) -> None:
    """Run `job` with console logging. On AvdetectError or OSError, exit with a message and no traceback."""
    enable_console_logging()
    try:
        job()
    except AvdetectError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {format_os_error(error)}")
