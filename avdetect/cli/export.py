"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from avdetect.cli import options
from avdetect.cli.output import print_escaped
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import create_output_file

app = typer.Typer()


@app.command()
def export(
    out: Annotated[Path, typer.Option(help="The new .onnx file.")],
    model: options.Model = None,
) -> None:
    """Write a model as one ONNX file, for other runtimes or for a quicker start with --model."""
    if out.suffix.lower() != ".onnx":
        raise AvdetectError(f"--out must end in .onnx, got {out}")

    from avdetect.export import export_onnx
    from avdetect.models.serialization import load_model

    with create_output_file(out) as staged:  # rejects an existing path before the model loads
        export_onnx(load_model(model), staged)
    print_escaped(f"Wrote {out}")
