"""The demo: prepare, train, evaluate and score on toy data."""

from pathlib import Path

import typer

import avdetect
from avdetect.cli.display import format_result
from avdetect.data.toy import write_toy_dataset
from avdetect.inference.results import CAVEAT
from avdetect.utils.outputs import lock_marked_directory
from avdetect.utils.text import escape_control_characters


def _print_step(text: str) -> None:
    typer.secho(f"\n{escape_control_characters(text)}", bold=True)


def run_demo(output_directory: Path, device: str | None) -> None:
    with lock_marked_directory(output_directory, "demo"):
        _run_steps(output_directory, device)


def _run_steps(output_directory: Path, device: str | None) -> None:
    _print_step(
        f"1. Making toy clips in {output_directory / 'clips'}, from one public-domain portrait and synthetic vowels"
    )
    manifest = write_toy_dataset(output_directory / "clips")

    _print_step("2. Preparing them, and training a small HashFormer")
    overrides = ["training.epochs=8", "training.patience=8"]
    model = avdetect.train(
        "toy",
        manifest,
        output_directory / "run",
        overrides,
        cache=output_directory / "cache",
        device=device,
    )

    with avdetect.load(model, device) as detector:
        _print_step("3. Evaluating it on the test clips")
        metrics = avdetect.evaluate(detector, manifest).summary()
        typer.echo(f"AUROC {metrics['auroc']:.2f} on {metrics['clips']} clips")

        _print_step("4. Scoring a real toy clip and a fake one")
        clips = [next(manifest.parent.glob(f"test-*-{kind}.mp4")) for kind in ("real", "both")]
        for result in detector.score_many(clips):
            typer.echo(format_result(result))
    typer.echo("The data is a toy: these figures show that avdetect works here, and nothing about real deepfakes.")

    _print_step("5. Scoring the first toy clip with the starter model, which was trained on real deepfakes")
    with avdetect.load(device=device) as starter:
        typer.echo(format_result(starter.score(clips[0])))
    typer.echo(f"Outside the toy, this clip is an animated photograph with a synthetic voice. {CAVEAT}")
    typer.echo("\nNext: avdetect score YOUR-CLIP.mp4")
