"""The `plot` commands."""

from pathlib import Path
from typing import Annotated

import typer

from avdetect.cli import options
from avdetect.cli.evaluation import Models, Split, UseCache, parse_models
from avdetect.cli.output import print_escaped
from avdetect.utils.outputs import create_output_file

app = typer.Typer()
plot = typer.Typer(help="Draw t-SNE maps, attention maps and the SFA mask.", no_args_is_help=True)
app.add_typer(plot, name="plot")

ImagePath = Annotated[Path, typer.Option(help="A new .png, .jpg, .pdf or .svg file.")]


@plot.command()
@options.add_runtime_options(exclude=("batch_size",))
def tsne(
    manifest: options.Manifest,
    models: Models = None,
    out: ImagePath = Path("tsne.png"),
    split: Split = "test",
    stream: Annotated[
        str, typer.Option(help="The array of `embed` to map, such as video, audio, landmarks, fusion or codes.")
    ] = "features",
    colour: Annotated[str, typer.Option("--colour", "--color", help="Any column of the manifest.")] = "dataset",
    perplexity: Annotated[float | None, typer.Option(help="[default: 30, or a third of the clips]")] = None,
    seed: Annotated[int, typer.Option(help="Seed for the initial embedding.")] = 0,
    csv: Annotated[Path | None, typer.Option(help="A new CSV file for the points.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Use at most this many clips.")] = 2000,
    store: UseCache = True,
    *,
    runtime: options.Runtime,
) -> None:
    """Map the clips by what each model learned, one panel for each model."""
    from avdetect.reporting.plots.tsne import plot_tsne

    with create_output_file(out) as staged:
        plot_tsne(
            parse_models(models),
            manifest,
            staged,
            split,
            stream=stream,
            colour=colour,
            perplexity=perplexity,
            seed=seed,
            csv=csv,
            limit=limit,
            store=store,
            **runtime,
        )
    print_escaped(f"Wrote {out}")


@plot.command()
@options.add_runtime_options(exclude=("fast", "batch_size", "cluster"))
def attention(
    clips: Annotated[list[Path], typer.Argument(help="The clips. An image shows one window of each.")],
    model: options.Model = None,
    out: Annotated[Path, typer.Option(help="A new .png, .jpg, .pdf, .svg or .mp4 file.")] = Path("attention.png"),
    at: Annotated[float | None, typer.Option(help="The second to show. [default: the highest score's]")] = None,
    layer: Annotated[int | None, typer.Option(help="From 0; -1 is the last. [default: the mean of all]")] = None,
    head: Annotated[int | None, typer.Option(help="From 0. [default: the mean of all]")] = None,
    faces: Annotated[bool, typer.Option("--faces", help="Draw only a grid of faces.")] = False,
    row: Annotated[
        list[str] | None, typer.Option(help="With --faces: a row's title. Repeat it; the clips fill the rows in order.")
    ] = None,
    forgery: Annotated[bool, typer.Option("--forgery", help="With --faces: the forgery map beside each.")] = False,
    arrays: Annotated[Path | None, typer.Option(help="A new .npz file for the maps of every layer and head.")] = None,
    store: UseCache = True,
    *,
    runtime: options.Runtime,
) -> None:
    """Show where a model attends, where it finds forgery, and how the lips agree with the speech."""
    from avdetect.reporting.plots.attention import plot_attention

    with create_output_file(out) as staged:
        plot_attention(
            model,
            clips,
            staged,
            at=at,
            layer=layer,
            head=head,
            faces=faces,
            row_titles=row or (),
            forgery=forgery,
            arrays=arrays,
            store=store,
            **runtime,
        )
    print_escaped(f"Wrote {out}")


@plot.command()
def mask(out: ImagePath = Path("sfa-mask.png")) -> None:
    """Draw which of HashFormer's tokens may attend to which."""
    from avdetect.models.hashformer.network import STREAMS
    from avdetect.models.hashformer.sfa import build_sfa_mask
    from avdetect.reporting.plots.mask import plot_mask

    print_escaped(f"Wrote {plot_mask(build_sfa_mask, STREAMS, 'The SFA mask', out)}")
