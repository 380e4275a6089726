"""Tune large pretrained face and voice encoders on the starter's sources and the recent ones. Use a GPU. It resumes.

Usage: python scripts/train_encoders.py OUT MANIFEST...
"""

import math
import sys
import zlib
from pathlib import Path

import pandas as pd
import yaml

import avdetect
from avdetect.cli import run_job
from avdetect.data.manifest import read_rows, write_manifest
from avdetect.data.splits import drop_split_leaks
from avdetect.media.suffixes import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from avdetect.training.config import BUILT_IN_CONFIG_DIRECTORY

SPEAKER_SPLITS = ("train", "train", "train", "val", "test")


def assign_splits(clips: pd.DataFrame) -> pd.DataFrame:
    """Return `clips` with the `split` that configs/splits gives, without the rows that would leak."""
    starter = yaml.safe_load((BUILT_IN_CONFIG_DIRECTORY / "splits" / "starter.yaml").read_bytes())
    recent = yaml.safe_load((BUILT_IN_CONFIG_DIRECTORY / "splits" / "recent.yaml").read_bytes())
    services = clips["dataset"] + "/" + clips["method"]
    clips = clips.assign(split="train")
    for split in ("val", "test"):
        sources = [name for names in [*starter[split].values(), *recent[split].values()] for name in names]
        clips.loc[clips["dataset"].isin(sources) | services.isin(sources), "split"] = split
    by_speaker = clips["dataset"].isin(recent["by_speaker"])
    clips.loc[by_speaker, "split"] = [
        SPEAKER_SPLITS[zlib.crc32(group.encode()) % len(SPEAKER_SPLITS)] for group in clips.loc[by_speaker, "group"]
    ]
    is_excluded = clips["group"].isin(recent["training_groups"]) & (clips["split"] != "train")
    return drop_split_leaks(clips[~is_excluded])[0]


def write_manifests(manifests: list[Path], output_directory: Path) -> dict[str, Path]:
    """Write one manifest for each encoder, labelled by its stream alone. Return the paths by config name."""
    clips = assign_splits(pd.concat(map(read_rows, manifests), ignore_index=True))
    faces = clips[clips["video_fake"].notna() & ~clips["path"].str.endswith(tuple(AUDIO_SUFFIXES))]
    voices = clips[clips["audio_fake"].notna() & ~clips["path"].str.endswith(tuple(IMAGE_SUFFIXES))]
    paths = {name: output_directory / f"{name}.csv" for name in ("face-encoder", "voice-encoder")}
    write_manifest(faces.assign(fake=faces["video_fake"] == 1, audio_fake=math.nan), paths["face-encoder"])
    write_manifest(voices.assign(fake=voices["audio_fake"] == 1, video_fake=math.nan, kind=""), paths["voice-encoder"])
    return paths


def main(output_directory: Path, manifests: list[Path]) -> None:
    for config, manifest in write_manifests(manifests, output_directory).items():
        avdetect.train(config, manifest, output_directory / config)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    run_job(lambda: main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]))
