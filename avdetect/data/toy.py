"""A toy dataset made from one public-domain portrait and a synthetic voice. It does not resemble actual deepfakes."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from matplotlib.cbook import get_sample_data
from PIL import Image

from avdetect.data.manifest import write_manifest
from avdetect.media.audio import SAMPLE_RATE
from avdetect.media.writer import write_clip

FPS = 25
SIZE = 256
# Coordinates in the resized portrait
MOUTH = (130, 140)
FACE = (slice(65, 165), slice(90, 172))
# Maps each method to (video_fake, audio_fake).
KINDS = {"real": (0, 0), "coarse-face": (1, 0), "flat-voice": (0, 1), "both": (1, 1)}
GROUP_COUNTS = {"train": 6, "val": 3, "test": 3}


@cache
def load_portrait() -> np.ndarray:
    """Load the US Navy's photograph of Grace Hopper, which matplotlib ships."""
    with Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))) as image:
        square = image.convert("RGB").crop((0, 0, 512, 512))
    return np.asarray(square.resize((SIZE, SIZE), Image.Resampling.LANCZOS))


def compute_mouth_opening(times: np.ndarray, seed: int) -> np.ndarray:
    """Return the mouth opening at each of `times`, in [0, 1]."""
    syllable_rate, phase = np.random.default_rng(seed).uniform((3, 0), (4.5, 6))
    return 0.5 + 0.5 * np.sin(2 * np.pi * syllable_rate * times + phase + np.sin(2.3 * times))


def toy_frames(seconds: float, seed: int = 0, fake: bool = False, talking: bool = True) -> Iterator[np.ndarray]:
    """Yield frames of the swaying portrait. If `talking`, its jaw moves. If `fake`, its face is pixelated."""
    rng = np.random.default_rng(seed)
    image = cv2.convertScaleAbs(load_portrait(), alpha=rng.uniform(0.85, 1.1))
    sway_phase = rng.uniform(0, 6)
    zoom = rng.uniform(1.0, 1.2)
    if fake:
        face = image[FACE]
        downscaled = cv2.resize(face, None, fx=0.3, fy=0.3, interpolation=cv2.INTER_AREA)
        image[FACE] = cv2.resize(downscaled, face.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    mouth_x, mouth_y = MOUTH
    y, x = np.mgrid[:SIZE, :SIZE].astype(np.float32)
    jaw_weight = np.exp(-(((x - mouth_x) / 22) ** 2) - ((y - mouth_y) / 30) ** 2) * (y > mouth_y)
    times = np.arange(round(seconds * FPS)) / FPS
    for time, opening in zip(times, compute_mouth_opening(times, seed) * talking, strict=True):
        source_y = y - np.float32(6 * opening) * jaw_weight
        frame = cv2.remap(image, x, source_y, cv2.INTER_LINEAR)
        is_inside_mouth = (y > mouth_y) & (source_y < mouth_y + 0.5) & (np.abs(x - mouth_x) < 13)
        frame[is_inside_mouth] //= 4
        matrix: np.ndarray = cv2.getRotationMatrix2D((SIZE / 2, SIZE / 2), 3 * np.sin(1.5 * time + sway_phase), zoom)
        matrix[:, 2] += 5 * np.sin(np.array([1.1, 0.7]) * time + sway_phase)
        yield cv2.warpAffine(frame, matrix, (SIZE, SIZE), borderMode=cv2.BORDER_REFLECT)


def synthesize_toy_voice(seconds: float, seed: int = 0, fake: bool = False) -> np.ndarray:
    """Return vowels in sync with the jaw of `toy_frames`. If `fake`, they have stronger harmonics and a flat pitch."""
    rng = np.random.default_rng(seed)
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    opening = compute_mouth_opening(times, seed)
    pitch_variation = 0.03 if fake else 0.15
    harmonic_rolloff = 0.1 if fake else 1
    pitch = rng.uniform(110, 200) * (1 + pitch_variation * np.sin(2 * np.pi * 2.5 * times))
    phase = 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE
    harmonics = np.arange(1, 33)[:, None]
    formants = (300 + 450 * opening, 1500 + 600 * np.sin(2 * np.pi * 1.7 * times + seed), 2600)
    gains = sum(1 / (1 + ((harmonics * pitch - formant) / 120) ** 2) for formant in formants)
    voice = (gains / harmonics**harmonic_rolloff * np.sin(harmonics * phase)).sum(axis=0)
    noise = rng.normal(0, 3e-4, len(times))
    return (0.1 * voice * (0.03 + opening**2) + noise).astype(np.float32)


def write_toy_dataset(directory: Path, seconds: float = 2.0, groups: dict[str, int] = GROUP_COUNTS) -> Path:
    """Write the clips that `directory` lacks, and return their manifest's path. `groups` has a count for each split."""
    group_splits = [split for split, count in groups.items() for _ in range(count)]
    rows = []
    for seed, split in enumerate(group_splits):
        for method, (video_fake, audio_fake) in KINDS.items():
            path = directory.absolute() / f"{split}-{seed}-{method}.mp4"
            if not path.exists():
                frames = toy_frames(seconds, seed, bool(video_fake))
                write_clip(path, frames, synthesize_toy_voice(seconds, seed, bool(audio_fake)))
            labels = {"fake": method != "real", "video_fake": video_fake, "audio_fake": audio_fake, "method": method}
            rows.append({"path": str(path), **labels, "group": f"toy-{seed}", "split": split, "dataset": "toy"})
    manifest_path = directory / "manifest.csv"
    write_manifest(pd.DataFrame(rows), manifest_path)
    return manifest_path
