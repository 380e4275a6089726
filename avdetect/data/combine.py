"""Merge and repair manifests, with an optional split for cross-dataset or cross-method evaluation."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from avdetect.data import splits
from avdetect.data.identity import hash_identical_files, unify_spellings
from avdetect.data.manifest import parse_manifest
from avdetect.utils.errors import AvdetectError


def combine_manifests(
    manifests: Sequence[Path],
    seed: int | None = None,
    test_datasets: Sequence[str] = (),
    val_datasets: Sequence[str] = (),
    test_methods: Sequence[str] = (),
) -> splits.Partition:
    """Concatenate `manifests`, and drop the rows that would leak across splits.

    Existing splits are preserved unless `seed`, `test_datasets` or `val_datasets` is given. With `test_methods`, the
    test split has only those methods' fakes, and the other splits have none of them.
    """
    frame = pd.concat([_read_with_dataset_name(path) for path in manifests], ignore_index=True)
    _check_repeated_paths(frame)
    frame = frame.assign(group=unify_spellings(frame["group"]), content_digest=hash_identical_files(frame["path"]))
    frame, conflicts = _drop_label_conflicts(frame)
    if test_datasets or val_datasets:
        frame, leaks = splits.by_source(frame, val_datasets, test_datasets)
        datasets_by_split = {"val": val_datasets, "test": test_datasets}
        missing_splits = [split for split, datasets in datasets_by_split.items() if not datasets]
        frame = splits.draw_from_train(frame, missing_splits, seed or 0)
    elif seed is None:
        frame, leaks = splits.drop_split_leaks(splits.fill_missing_splits(frame))
    else:
        frame, leaks = splits.drop_split_leaks(splits.draw_splits(frame, seed))
    frame, duplicates = splits.drop_rows(frame, frame["path"].duplicated(), "listed in an earlier manifest")
    dropped = [conflicts, leaks, duplicates]
    if test_methods:
        frame, excluded_fakes = splits.hold_out_methods(frame, test_methods)
        dropped.append(excluded_fakes)
    return splits.Partition(frame, pd.concat(dropped, ignore_index=True))


def drop_conflicting_copies(manifest: Path) -> splits.Partition:
    """Drop the rows of `manifest` that have a byte-identical file with the other label or in a more held-out split.

    Unlike `combine_manifests`, this accepts missing labels, and preserves an official split whose groups overlap.
    """
    frame = parse_manifest(manifest, unlabelled=True)
    frame, conflicts = _drop_label_conflicts(frame.assign(content_digest=hash_identical_files(frame["path"])))
    frame, copies = splits.drop_leaked_copies(frame)
    return splits.Partition(splits.fill_missing_splits(frame), pd.concat([conflicts, copies], ignore_index=True))


def _drop_label_conflicts(frame: pd.DataFrame) -> splits.Partition:
    partition = splits.drop_label_conflicts(frame)
    if partition.retained.empty:
        raise AvdetectError("every clip is byte-identical to a clip with the other label")
    return partition


def _read_with_dataset_name(path: Path) -> pd.DataFrame:
    """Parse the manifest at `path`, with its name as the default `dataset`, and without overlap marks."""
    frame = parse_manifest(path)
    default_name = path.absolute().parent.name if path.stem == "manifest" else path.stem
    datasets = frame["dataset"].where(frame["dataset"] != "", default_name)
    return frame.assign(dataset=datasets, group=splits.strip_overlap_marks(frame["group"]))


def _check_repeated_paths(frame: pd.DataFrame) -> None:
    repeated_rows = frame[frame["path"].duplicated(keep=False)].drop_duplicates(["path", "fake"])
    conflicting_paths = repeated_rows.loc[repeated_rows["path"].duplicated(), "path"]
    if not conflicting_paths.empty:
        raise AvdetectError(f"{conflicting_paths.iloc[0]} is real in one manifest and fake in another")
