"""The Deepfake Detection Challenge: the training parts, the Kaggle sample, and the validation and test sets."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from avdetect.data.importers.download import Clip, Download, get_directory_prefix, lookup_choice
from avdetect.utils.errors import AvdetectError

LABELS = {"real": False, "fake": True, "0": False, "1": True}
MIN_PART_COUNT = 3  # with fewer parts as groups, one of train, val and test would be empty
VALIDATION_PATTERN = re.compile(r"(?<![a-z])val(id|idation)?(?![a-z])")


@dataclass(slots=True)
class Record:
    label: str = ""  # in the training set
    original: str | None = None
    is_fake: int | None = None  # in the validation and test sets


def list_dfdc_clips(download: Download) -> Iterator[Clip]:
    part_names = {
        name: _find_part_name(download, name) for name in download.find_by_name("metadata.json", "labels.csv")
    }
    is_grouped_by_part = len(set(part_names.values()) - {""}) >= MIN_PART_COUNT
    clips: dict[str, Clip] = {}
    # The training parts are read before the Kaggle sample, which repeats some of their videos.
    for metadata_name in sorted(part_names, key=lambda name: not part_names[name]):
        directory = get_directory_prefix(metadata_name)
        part_group = part_names[metadata_name] if is_grouped_by_part else ""
        held_out_split = "val" if VALIDATION_PATTERN.search(directory.lower() or download.root.name) else "test"
        for location, file_name, record in _read_records(download, metadata_name):
            is_fake = lookup_choice(LABELS, record.label or str(record.is_fake), location)
            if file_name in clips and clips[file_name].fake != is_fake:
                raise AvdetectError(f"{location}: another label file gives {file_name} the opposite label")
            name = download.find_listed_file(file_name, directory)
            if not name:
                continue
            group = f"dfdc:{part_group or record.original or file_name}"
            split = "train" if record.label else held_out_split
            original = download.find_by_suffix(record.original, directory) if record.original else ""
            first_clip = clips.setdefault(file_name, Clip(name, is_fake, group, split, original=original))
            if first_clip.name != name:
                download.skipped[name] = "the same video is in another directory"
    if not is_grouped_by_part and any(clip.split == "train" for clip in clips.values()):
        download.notes.append(
            f"With fewer than {MIN_PART_COUNT} parts, clips are grouped by original, "
            "so an actor may be in several splits."
        )
    yield from clips.values()


def _read_records(download: Download, metadata_name: str) -> Iterator[tuple[str, str, Record]]:
    """Yield (location, file name, record) for each video in the CSV or JSON file `metadata_name`."""
    if metadata_name.endswith(".csv"):
        for location, row in download.read_rows(metadata_name, ("filename", "label")):
            yield location, row["filename"], Record(is_fake=int(lookup_choice(LABELS, row["label"], location)))
    else:
        for file_name, record in download.read_json(metadata_name, dict[str, Record]).items():
            yield f"{metadata_name}, {file_name}", file_name, record


def _find_part_name(download: Download, metadata_name: str) -> str:
    """Return the training part that contains `metadata_name`, such as `part_7`, or "" if there is none."""
    part_ids = re.findall(r"dfdc_train_part_(\d+)/", f"{download.root.name}/{metadata_name}")
    return f"part_{int(part_ids[-1])}" if part_ids else ""
