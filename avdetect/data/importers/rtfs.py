"""RTFS-10K: the full dataset, or the fixed subset that SHIELD-V uses."""

import re
from collections.abc import Iterator

from pydantic import AliasChoices, BaseModel, Field

from avdetect.data.importers.download import Clip, Download, get_directory_prefix, lookup_choice, parse_json
from avdetect.data.manifest import SPLIT_NAMES
from avdetect.utils.errors import AvdetectError

GENERATORS = ("inswapper", "uniface")
LABELS = {"0": False, "1": True, "real": False, "fake": True}
# A YouTube id may contain `_` and `-`, so it is delimited by its length.
YOUTUBE_ID_LENGTH = 11
FAKE_NAME_PATTERN = re.compile(rf"({'|'.join(GENERATORS)})_(.{{{YOUTUBE_ID_LENGTH}}}_[^_]+_[^_]+)_.*\.mp4")


class SelectionRecord(BaseModel):
    """A line of `selected.jsonl`. The model card does not give its keys, so `path` accepts several aliases."""

    path: str = Field(
        validation_alias=AliasChoices("path", "relative_path", "source_path", "video_path", "file", "filename")
    )
    label: int | str
    split: str


def list_rtfs_clips(download: Download) -> Iterator[Clip]:
    directory = get_directory_prefix(download.find_by_name("videos.csv")[0])
    for _, row in download.read_rows(f"{directory}videos.csv", ("filename",)):
        if name := download.find_listed_file(f"original_videos/{_get_file_name(row['filename'])}", directory):
            yield Clip(name, False, _get_group(name))
    for generator in GENERATORS:
        table = download.read_rows(f"{directory}{generator}.csv", ("filename", "generator", "video", "success"))
        # A table may repeat a file, and may contain the other generator's rows.
        rows = [row for _, row in table if row["generator"].lower() == generator]
        originals_by_swap = {
            _get_file_name(row["filename"]): _get_file_name(row["video"])
            for row in rows
            if row["success"].lower() == "true"
        }
        failed_swaps = {_get_file_name(row["filename"]) for row in rows} - originals_by_swap.keys()
        for file_name in failed_swaps:
            if name := download.find_by_suffix(f"{generator}/{file_name}", directory):
                download.skipped[name] = "the face swap is not marked as a success"
        for file_name, original_name in originals_by_swap.items():
            if name := download.find_listed_file(f"{generator}/{file_name}", directory):
                original = download.find_by_suffix(f"original_videos/{original_name}", directory)
                yield Clip(name, True, _get_group(original_name), method=generator, original=original)


def list_shield_v_clips(download: Download) -> Iterator[Clip]:
    for location, line in download.read_lines(download.find_by_name("selected.jsonl")[0]):
        record = parse_json(line, SelectionRecord, location)
        is_fake = lookup_choice(LABELS, str(record.label), location)
        split = lookup_choice(SPLIT_NAMES, record.split, location)
        file_name = _get_file_name(record.path)
        swap_match = FAKE_NAME_PATTERN.fullmatch(file_name)
        if is_fake != bool(swap_match):
            raise AvdetectError(f"{location}: the label {record.label!r} contradicts the file name {file_name}")
        method = swap_match[1] if swap_match else ""
        original_name = f"{swap_match[2]}.mp4" if swap_match else file_name
        if name := download.find_listed_file(f"{method or 'original_videos'}/{file_name}"):
            original = download.find_by_suffix(f"original_videos/{original_name}")
            yield Clip(name, is_fake, _get_group(original_name), split, method=method, original=original)


def _get_file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _get_group(original_name: str) -> str:
    return f"youtube:{_get_file_name(original_name)[:YOUTUBE_ID_LENGTH]}"
