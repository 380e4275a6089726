"""The commands that train a model: `demo`, `prepare` and `train`."""

from pathlib import Path
from typing import Annotated

import typer

import avdetect
from avdetect.cli import options

app = typer.Typer()

Config = Annotated[str, typer.Argument(help="A YAML file, or a built-in name such as hashformer or shield-v.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings to change, such as training.epochs=5.")]
Cache = Annotated[Path | None, typer.Option(help="The directory of prepared clips. [default: ~/.cache/avdetect]")]


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="A new directory, or that of a demo to resume.")] = Path("avdetect-demo"),
    device: options.Device = None,
) -> None:
    """Make a toy dataset, then prepare, train, evaluate and score."""
    from avdetect.cli.demo import run_demo

    run_demo(out, device)


@app.command()
def prepare(
    config: Config,
    manifest: options.Manifest,
    overrides: Overrides = None,
    cache: Cache = None,
    cluster: options.Cluster = None,
) -> None:
    """Split the training and validation clips into cached windows. Exits with 1 if any cannot be used."""
    prepared = avdetect.prepare(config, manifest, overrides or (), cache, cluster)
    typer.echo(f"{len(prepared.clips)} clips are ready, and {len(prepared.failed)} cannot be used.")
    raise typer.Exit(bool(len(prepared.failed)))


@app.command()
def train(
    config: Config,
    manifest: options.Manifest,
    out: Annotated[Path, typer.Option(help="The run's directory. Repeat the command to resume.")],
    overrides: Overrides = None,
    init: Annotated[str | None, typer.Option(help="A model to fine-tune.")] = None,
    cache: Cache = None,
    device: options.Device = None,
) -> None:
    """Prepare, train, and set the thresholds on the validation clips."""
    avdetect.train(config, manifest, out, overrides or (), init, cache, device)
