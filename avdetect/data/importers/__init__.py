"""Convert a downloaded dataset to a manifest. To add a dataset, write one function and list it in `IMPORTERS`."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from avdetect.data import splits
from avdetect.data.identity import hash_identical_files
from avdetect.data.importers import (
    celeb_df,
    deepspeak,
    dfdc,
    faceforensics,
    fakeavceleb,
    folders,
    kodf,
    partial,
    rtfs,
    stills,
    timit,
)
from avdetect.data.importers.download import Clip, Download, ImportOptions
from avdetect.data.manifest import fill_default_groups, format_directory_prefix
from avdetect.media.suffixes import MEDIA_SUFFIXES
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import lock_marked_directory

OFFICIAL_SPLIT_HINT = "To compare with papers, --official keeps the official split unchanged."


class Importer(NamedTuple):
    list_clips: Callable[[Download], Iterator[Clip]]
    dataset: str | None  # the manifest's `dataset` value; None uses the root directory's name
    writes_clips: bool = False  # whether it assembles clips in the workspace


IMPORTERS = {
    "av-deepfake1m": Importer(partial.list_av_deepfake1m_clips, "av-deepfake1m"),
    "av-deepfake1m++": Importer(partial.list_av_deepfake1m_clips, "av-deepfake1m++"),
    "celeb-df": Importer(celeb_df.list_celeb_df_clips, "celeb-df"),
    "celeb-df-all": Importer(celeb_df.list_all_celeb_df_clips, "celeb-df"),
    "celeba-spoof": Importer(stills.list_celeba_spoof_clips, "celeba-spoof"),
    "cifake": Importer(stills.list_cifake_clips, "cifake"),
    "deepspeak": Importer(deepspeak.list_deepspeak_clips, "deepspeak"),
    "df-timit": Importer(timit.list_df_timit_clips, "df-timit", writes_clips=True),
    "dfdc": Importer(dfdc.list_dfdc_clips, "dfdc"),
    "faceforensics": Importer(faceforensics.list_faceforensics_clips, "faceforensics"),
    "fakeavceleb": Importer(fakeavceleb.list_fakeavceleb_clips, "fakeavceleb"),
    "folders": Importer(folders.list_directory_clips, None),
    "kodf": Importer(kodf.list_kodf_clips, "kodf"),
    "lav-df": Importer(partial.list_lav_df_clips, "lav-df"),
    "rtfs-10k": Importer(rtfs.list_rtfs_clips, "rtfs-10k"),
    "shield-v": Importer(rtfs.list_shield_v_clips, "rtfs-10k"),
}


class ImportResult(NamedTuple):
    clips: pd.DataFrame  # the input of `write_manifest`
    skipped: pd.DataFrame  # with the columns `path` and `reason`
    notes: list[str]


def import_dataset(dataset: str, root: Path, workspace: Path, seed: int = 0, **options: Any) -> ImportResult:
    """Label, group and split the download of `dataset` in `root`.

    Clips whose frames and audio are separate files are assembled in `workspace`. `seed` determines the splits that
    have to be drawn. `options` are the fields of `ImportOptions`.
    """
    if dataset.lower() not in IMPORTERS:
        raise AvdetectError(f"unknown dataset {dataset!r}; choose from {', '.join(IMPORTERS)}")
    importer = IMPORTERS[dataset.lower()]
    is_generic = importer is IMPORTERS["folders"]
    settings = ImportOptions(**options)
    if (settings.group is not None or settings.fake_streams) and not is_generic:
        raise AvdetectError(f"--group and --fake-stream are for `import folders`; {dataset} provides its labels")
    if settings.draw_val and not settings.official:
        raise AvdetectError("--draw-val requires --official; without --official, a missing val split is always drawn")

    download = Download(root, workspace, settings)
    with lock_marked_directory(workspace, f"import {download.root}") if importer.writes_clips else nullcontext():
        clips = pd.DataFrame(list(importer.list_clips(download)), columns=list(Clip._fields), dtype=object)
    if clips.empty:
        message = f"found no {dataset} clips under {root}"
        if download.skipped:
            name, reason = next(iter(download.skipped.items()))
            message += f" ({name}: {reason})"
        if is_generic:
            message += f"; {folders.EXPECTED_LAYOUT}"
        raise AvdetectError(message)
    _skip_unlabeled_media(download, {*clips["name"], *download.consumed})

    frame = _build_manifest_frame(clips, download).assign(dataset=importer.dataset or download.root.name)
    frame, conflicts = splits.drop_label_conflicts(frame)
    if frame.empty:
        raise AvdetectError(f"every clip under {root} is byte-identical to a clip with the other label")
    if settings.official:
        frame, leaks = _apply_official_splits(frame, seed, settings.draw_val, download.notes)
    else:
        frame, leaks = _apply_leak_free_splits(frame, seed, download.notes)

    skipped_paths = _make_paths_absolute(download, list(download.skipped))
    skipped = pd.DataFrame({"path": skipped_paths, "reason": list(download.skipped.values())}, dtype=object)
    dropped = pd.concat([conflicts, leaks])[["path", "reason"]]
    return ImportResult(frame, pd.concat([skipped.sort_values("path"), dropped]), download.notes)


def _skip_unlabeled_media(download: Download, used_names: set[str]) -> None:
    """Record each media file of `download` that is not in `used_names` as skipped."""
    for name in download.names:
        suffix = name[name.rfind(".") :].lower()
        if name not in used_names and suffix in MEDIA_SUFFIXES:
            download.skipped.setdefault(name, "no label: outside the dataset's lists and layout")


def _build_manifest_frame(clips: pd.DataFrame, download: Download) -> pd.DataFrame:
    """Deduplicate `clips`, which has the fields of `Clip`, and convert it to a manifest's columns."""
    repeated_clips = clips.loc[clips["name"].duplicated(keep=False)].drop_duplicates(["name", "fake", "split"])
    conflicting_names = repeated_clips.loc[repeated_clips["name"].duplicated(), "name"]
    if not conflicting_names.empty:
        raise AvdetectError(f"{conflicting_names.iloc[0]} is listed with two labels or in two splits")
    clips = clips.drop_duplicates("name", ignore_index=True)
    is_fake = clips["fake"].astype(bool)
    workspace_prefix = str(download.workspace)
    frame = clips.assign(
        path=_make_paths_absolute(download, clips["name"].tolist()),
        name=[name.removeprefix(workspace_prefix) for name in clips["name"]],
        fake=is_fake,
        video_fake=clips["video_fake"].astype(float).where(is_fake, 0.0),
        audio_fake=clips["audio_fake"].astype(float).where(is_fake, 0.0),
        method=clips["method"].where(is_fake, ""),
        original=_make_paths_absolute(download, clips["original"].where(is_fake, "").tolist()),
    )
    return frame.assign(group=fill_default_groups(frame), content_digest=hash_identical_files(frame["path"]))


def _make_paths_absolute(download: Download, names: list[str]) -> pd.Series:
    prefix = format_directory_prefix(download.root)
    paths = [name if not name or splits.is_absolute(name) else prefix + name.replace("/", os.sep) for name in names]
    return pd.Series(paths, dtype=object)


def _apply_official_splits(frame: pd.DataFrame, seed: int, draw_val: bool, notes: list[str]) -> splits.Partition:
    """Use the official split, even if a person is in several splits. Append messages for the user to `notes`."""
    retained, unlisted = splits.drop_rows(frame, frame["split"] == "", "in no official split")
    if retained.empty:
        raise AvdetectError(" ".join(["no official split was found; without --official, one is drawn.", *notes]))
    retained, copies = splits.drop_leaked_copies(retained)
    notes += splits.describe_overlap(retained) or ["No group is in two of the official splits."]
    present_splits = set(retained["split"].unique())
    if "train" in present_splits and "val" not in present_splits:
        if draw_val:
            retained = splits.draw_from_train(retained, ["val"], seed)
            notes.append("No official val split was found, so training groups were drawn for it.")
        else:
            notes.append("There is no official val split. Training needs one: --draw-val takes it from train.")
    if "val" in present_splits and "test" not in present_splits:
        notes.append("There is no labeled official test split; evaluate with --split val.")
    return splits.Partition(splits.mark_overlap(retained), pd.concat([unlisted, copies]))


def _apply_leak_free_splits(frame: pd.DataFrame, seed: int, notes: list[str]) -> splits.Partition:
    """Use the official split without its leaking rows, and draw missing splits. Append messages to `notes`."""
    has_split = frame["split"] != ""
    if not has_split.any():
        notes.append("No official split was found, so one was drawn by group.")
        return splits.drop_split_leaks(splits.draw_splits(frame, seed))
    retained, leaks = splits.drop_split_leaks(frame.assign(split=frame["split"].where(has_split, "train")))
    if (leaks["split"] == "train").sum() > (retained["split"] == "train").sum():
        notes.append("Most official training clips share a group with held-out ones, so a new split was drawn.")
        notes += [*splits.describe_overlap(frame), OFFICIAL_SPLIT_HINT]
        return splits.drop_split_leaks(splits.draw_splits(frame, seed))
    present_splits = set(retained["split"].unique())
    missing_splits = []
    if "train" in present_splits:
        missing_splits = [split for split in splits.SPLITS if split not in present_splits]
    if missing_splits:
        missing_names = " or ".join(missing_splits)
        notes.append(f"No official {missing_names} split was found, so training groups were drawn for it.")
    if missing_splits or len(leaks):
        notes += [*splits.describe_overlap(frame), OFFICIAL_SPLIT_HINT]
    return splits.Partition(splits.draw_from_train(retained, missing_splits, seed), leaks)
