"""The `doctor` command."""

import typer

from avdetect.cli import options
from avdetect.cli.output import print_escaped

app = typer.Typer()


@app.command()
def doctor(model: options.Model = None, device: options.Device = None) -> None:
    """Check the device, decoders, models and cache, and score a toy clip. Exits with 1 if a check fails."""
    from avdetect.doctor import run_checks

    has_failure = False
    for check in run_checks(model, device):
        print_escaped(f"{'ok' if check.passed else 'FAILED':<7}{check.name:<17}{check.detail}")
        has_failure |= not check.passed
    raise typer.Exit(has_failure)
