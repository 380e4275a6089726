"""The commands that make manifests: `import` and `split`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from avdetect.cli.output import print_escaped
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import create_output_file

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer()

Out = Annotated[Path, typer.Option(help="The new manifest.", dir_okay=False)]


@app.command("import")
def import_(
    dataset: Annotated[
        str,
        typer.Argument(
            help="av-deepfake1m, av-deepfake1m++, celeb-df, celeb-df-all, celeba-spoof, cifake, deepspeak, df-timit, "
            "dfdc, faceforensics, fakeavceleb, kodf, lav-df, rtfs-10k, shield-v, or folders for real/ and fake/."
        ),
    ],
    root: Annotated[Path, typer.Argument(help="The directory that contains the dataset.")],
    out: Out,
    seed: Annotated[int, typer.Option(help="Seed for the splits that are drawn at random.")] = 0,
    official: Annotated[
        bool, typer.Option("--official", help="Keep the official split unchanged, even if its splits share people.")
    ] = False,
    draw_val: Annotated[
        bool, typer.Option("--draw-val", help="With --official, draw a missing val split from the training groups.")
    ] = False,
    group: Annotated[
        str | None,
        typer.Option(
            help="For folders: a regular expression that finds the person in a file's path, such as 'id\\d+'."
        ),
    ] = None,
    fake_stream: Annotated[
        list[str] | None,
        typer.Option(
            help="For folders: video, audio or both; or DIRECTORY=STREAM for the fakes in one directory. Repeatable."
        ),
    ] = None,
) -> None:
    """Write a manifest for a downloaded dataset."""
    from avdetect.data.importers import import_dataset

    options = {"official": official, "draw_val": draw_val, "group": group, "fake_streams": fake_stream or ()}
    with _create_manifest_files(out) as write_files:
        clips, skipped, notes = import_dataset(dataset, root, out.with_name(f"{out.stem}.assembled"), seed, **options)
        write_files(clips, skipped)
    _print_summary(clips, skipped, out)
    for note in notes:
        print_escaped(note)


@app.command()
def split(
    manifests: Annotated[list[Path], typer.Argument(help="One or more manifests to combine.")],
    out: Out,
    hold_out_dataset: Annotated[list[str] | None, typer.Option(help="Test on all of this dataset. Repeatable.")] = None,
    val_dataset: Annotated[list[str] | None, typer.Option(help="Validate on all of this dataset. Repeatable.")] = None,
    hold_out_method: Annotated[
        list[str] | None, typer.Option(help="Test on this method and its composites only. Repeatable.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Draw a new split by group, replacing the existing one.")] = None,
    drop_copies: Annotated[
        bool,
        typer.Option("--drop-copies", help="Only drop byte-identical files that cross splits or labels."),
    ] = False,
) -> None:
    """Combine manifests, and draw a split or hold out datasets or methods."""
    from avdetect.data.combine import combine_manifests, drop_conflicting_copies

    if drop_copies and (len(manifests) > 1 or hold_out_dataset or val_dataset or hold_out_method or seed is not None):
        raise AvdetectError("--drop-copies takes one manifest, and no other option except --out")
    if out.resolve() in [manifest.resolve() for manifest in manifests]:
        raise AvdetectError(f"{out} is also an input, and a split can drop rows; choose another --out")
    with _create_manifest_files(out, source_path=manifests[0] if drop_copies else None) as write_files:
        if drop_copies:
            clips, skipped = drop_conflicting_copies(manifests[0])
        else:
            clips, skipped = combine_manifests(
                manifests, seed, hold_out_dataset or (), val_dataset or (), hold_out_method or ()
            )
        write_files(clips, skipped)
    _print_summary(clips, skipped, out)


def _get_skipped_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.skipped.csv")


@contextmanager
def _create_manifest_files(
    out: Path, source_path: Path | None = None
) -> Iterator[Callable[["pd.DataFrame", "pd.DataFrame"], None]]:
    """Lock the manifest `out` and its list of skipped rows, and yield a function that writes both.

    With `source_path`, the rows are copied from that manifest with all of their columns.
    """
    from avdetect.data.manifest import copy_rows, write_manifest
    from avdetect.data.table import write_table

    with create_output_file(out) as manifest, create_output_file(_get_skipped_path(out)) as skipped_list:

        def write_files(clips: "pd.DataFrame", skipped: "pd.DataFrame") -> None:
            if source_path:
                copy_rows(source_path, clips, manifest)
            else:
                write_manifest(clips, manifest)
            if not skipped.empty:
                write_table(skipped_list, {"path": skipped["path"], "reason": skipped["reason"]}, escape=True)

        yield write_files


def _print_summary(clips: "pd.DataFrame", skipped: "pd.DataFrame", out: Path) -> None:
    from avdetect.data.splits import SPLITS, describe_unknown_groups

    print_escaped(f"Wrote {len(clips):,} clips to {out}")
    for split_name in SPLITS:
        is_fake = clips.loc[clips["split"] == split_name, "fake"]
        warning = {0: "  (empty)", 1: "  (lacks a class)", 2: ""}[is_fake.nunique()]
        print_escaped(f"  {split_name:<5} {(~is_fake).sum():>9,} real {is_fake.sum():>9,} fake{warning}")
    if not skipped.empty:
        print_escaped(f"Left out {len(skipped):,}, listed in {_get_skipped_path(out)}")
    for reason, count in skipped["reason"].value_counts().items():
        print_escaped(f"  {count:>9,}  {reason}")
    if group_warning := describe_unknown_groups(clips):
        print_escaped(group_warning)
