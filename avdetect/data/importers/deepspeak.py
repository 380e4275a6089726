"""DeepSpeak v1.1 and v2."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from avdetect.data.importers.download import (
    UNKNOWN,
    Clip,
    Download,
    get_directory_prefix,
    lookup_choice,
    map_connected_ids,
)
from avdetect.utils.errors import AvdetectError

VOICE_CLONERS = ("elevenlabs", "playht", "speechify")


def list_deepspeak_clips(download: Download) -> Iterator[Clip]:
    for metadata_name in download.find_by_name("annotations-fake.csv"):
        directory = get_directory_prefix(metadata_name)
        real_rows = download.read_rows(f"{directory}annotations-real.csv", ("video_file", "identity"))
        fake_rows = download.read_rows(
            metadata_name,
            ("video_file", "engine", "identity_source", "identity_target"),
            ("recording_target_ai_generated", "audio_config"),
        )
        splits_by_identity = {
            row["identity"]: lookup_choice({"train": "train", "test": "test"}, row["split"], location)
            for location, row in download.read_rows(f"{directory}annotations-split-def.csv", ("identity", "split"))
        }
        group_ids = map_connected_ids((row["identity_source"], row["identity_target"]) for _, row in fake_rows)
        for _, row in real_rows:
            if name := download.find_listed_file(row["video_file"], directory):
                identity = row["identity"]
                group = f"deepspeak:{group_ids.get(identity, identity)}"
                yield Clip(name, False, group, splits_by_identity.get(identity, ""))
        for location, row in fake_rows:
            audio_fake, voice_cloner = _parse_audio_label(row, location)
            if name := download.find_listed_file(row["video_file"], directory):
                target = row["identity_target"]
                is_source_in_test = splits_by_identity.get(row["identity_source"]) == "test"
                split = "test" if is_source_in_test else splits_by_identity.get(target, "")
                method = f"{row['engine']}+{voice_cloner}" if voice_cloner else row["engine"]
                yield Clip(name, True, f"deepspeak:{group_ids[target]}", split, audio_fake=audio_fake, method=method)


def _parse_audio_label(row: dict[str, str], location: str) -> tuple[float, str]:
    """Return the audio label of `row`, and the name of its voice-cloning system or ""."""
    if row["recording_target_ai_generated"]:  # v1.1
        return lookup_choice({"false": 0, "true": 1}, row["recording_target_ai_generated"], location), ""
    if not row["audio_config"]:
        raise AvdetectError(f"{location}: neither audio-config nor recording-target-ai-generated is given")
    if row["audio_config"].lower() != "real":
        return 1, row["audio_config"]
    # Some file names end in a cloning system although the column says real. It is unknown which is correct.
    suffix = PurePosixPath(row["video_file"]).stem.rpartition("-")[2]
    if suffix in VOICE_CLONERS:
        return UNKNOWN, suffix
    return 0, ""
