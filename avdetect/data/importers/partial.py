"""LAV-DF, AV-Deepfake1M and AV-Deepfake1M++, in which only short spans are fake."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import NonNegativeFloat

from avdetect.data.importers.download import Clip, Download, get_directory_prefix, lookup_choice
from avdetect.data.manifest import SPLIT_NAMES, format_spans

Spans = list[tuple[NonNegativeFloat, NonNegativeFloat]]

# Maps `modify_type` to (video_fake, audio_fake).
MODIFY_TYPES = {"real": (0, 0), "visual_modified": (1, 0), "audio_modified": (0, 1), "both_modified": (1, 1)}
# For each source dataset, the pattern that finds the person in a path. Each LRS3 video has a single speaker.
PERSON_PATTERNS = {
    "lrs3": re.compile(r"(?<![^/])lrs3/([^/]+)/"),
    "silent_videos": re.compile(r"(?<![^/])silent_videos/(subject_\d+)"),
    "voxceleb2": re.compile(r"(?<![^/])(id\d{5})/"),
}


@dataclass(slots=True)
class LavRecord:
    file: str
    split: str
    modify_video: bool
    modify_audio: bool
    fake_periods: Spans
    original: str | None = None


@dataclass(slots=True)
class AvDeepfakeRecord:
    file: str
    modify_type: str
    visual_fake_segments: Spans
    audio_fake_segments: Spans
    original: str | None = None
    audio_model: str | None = None
    video_model: str | None = None  # only in AV-Deepfake1M++


def list_lav_df_clips(download: Download) -> Iterator[Clip]:
    metadata_names = download.find_by_name("metadata.min.json", "metadata.json")
    metadata_name = max(metadata_names, key=lambda name: name.endswith(".min.json"))
    directory = get_directory_prefix(metadata_name)
    for record in download.read_json(metadata_name, list[LavRecord]):
        if name := download.find_listed_file(record.file, directory):
            yield Clip(
                name,
                fake=record.modify_video or record.modify_audio,
                group=f"lav-df:{record.original or record.file}",
                split=lookup_choice(SPLIT_NAMES, record.split, metadata_name),
                video_fake=record.modify_video,
                audio_fake=record.modify_audio,
                method=_join_methods(record.modify_video and "wav2lip", record.modify_audio and "sv2tts"),
                original=download.find_by_suffix(record.original, directory) if record.original else "",
                video_spans=format_spans(record.fake_periods) if record.modify_video else "",
                audio_spans=format_spans(record.fake_periods) if record.modify_audio else "",
            )


def list_av_deepfake1m_clips(download: Download) -> Iterator[Clip]:
    for metadata_name in download.find_by_name("train_metadata.json", "val_metadata.json"):
        split = "train" if metadata_name.endswith("train_metadata.json") else "val"
        directory = f"{get_directory_prefix(metadata_name)}{split}/"
        for record in download.read_json(metadata_name, list[AvDeepfakeRecord]):
            # The publisher uses both `both_modified` and `both-modified`.
            video_fake, audio_fake = lookup_choice(MODIFY_TYPES, record.modify_type.replace("-", "_"), metadata_name)
            if name := download.find_listed_file(record.file, directory):
                is_fake = bool(video_fake or audio_fake)
                video_model = (record.video_model or "talklip").lower()
                yield Clip(
                    name,
                    fake=is_fake,
                    group=_find_person_group(record.file),
                    split=split,
                    video_fake=video_fake,
                    audio_fake=audio_fake,
                    method=_join_methods(video_fake and video_model, audio_fake and record.audio_model),
                    # A real clip's `original` is a file of VoxCeleb2, which is not in the download.
                    original=download.find_by_suffix(record.original, directory) if is_fake and record.original else "",
                    video_spans=format_spans(record.visual_fake_segments) if video_fake else "",
                    audio_spans=format_spans(record.audio_fake_segments) if audio_fake else "",
                )


def _find_person_group(path: str) -> str:
    for source, pattern in PERSON_PATTERNS.items():
        if match := pattern.search(path):
            return f"{source}:{match[1]}"
    return f"av-deepfake1m:{get_directory_prefix(path)}"


def _join_methods(*methods: str | int | None) -> str:
    """Join the truthy `methods` into a composite name."""
    return "+".join(str(method) for method in methods if method)
