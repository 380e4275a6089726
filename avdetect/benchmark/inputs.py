"""The benchmark's input files, which are all generated from one talking-head clip."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.media.audio import SAMPLE_RATE, assemble_waveform
from avdetect.media.frame import resize_image
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.models.base import Batch, Network
from avdetect.recipes.base import Window
from avdetect.utils.errors import AvdetectError


class ClipSize(NamedTuple):
    seconds: float
    width: int
    height: int
    bit_rate: str


SMALL = ClipSize(3, 224, 224, "300k")
MEDIUM = ClipSize(10.4, 1280, 720, "2500k")
LARGE = ClipSize(60, 1920, 1080, "5000k")
QUICK = ClipSize(10.4, 480, 270, "500k")
FPS = 25
SOURCE_SECONDS = 4
MAX_BACKGROUND_SHIFT = 64  # pixels


class _Source(NamedTuple):
    frames: list[np.ndarray]
    waveform: np.ndarray


@dataclass
class BenchmarkInputs:
    directory: Path
    source: Path | None  # None for the toy portrait
    model: str
    device: torch.device
    quick: bool = False

    def get_round_count(self, default_count: int) -> int:
        return 1 if self.quick else default_count

    @property
    def sizes(self) -> list[ClipSize]:
        """The sizes of the clips that are timed from file to verdict."""
        return [MEDIUM] if self.quick else [MEDIUM, LARGE]

    def get_size(self, default_size: ClipSize) -> ClipSize:
        return min(default_size, QUICK) if self.quick else default_size

    def describe_size(self, default_size: ClipSize) -> str:
        size = self.get_size(default_size)
        return f"{size.seconds:.0f} s of {size.height}p"

    @cached_property
    def _decoded_source(self) -> _Source:
        if self.source is None:
            return _Source(list(toy_frames(SOURCE_SECONDS)), synthesize_toy_voice(SOURCE_SECONDS))
        media = Media(self.source)
        frames = [frame.rgb() for frame in islice(media.frames(), SOURCE_SECONDS * FPS)]
        if len(frames) < 2 or "audio" not in media.tracks:
            raise AvdetectError(f"{self.source} needs both video and speech")
        return _Source(frames, assemble_waveform(media.read_audio(), 0, len(frames) * SAMPLE_RATE // FPS))

    def _generate_frames(self, count: int, width: int, height: int) -> Iterator[np.ndarray]:
        """Yield the source, looped forward and backward, over a moving texture that gives a realistic decoding load."""
        frames = self._decoded_source.frames
        noise = np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8)
        background = cv2.resize(noise, (width + MAX_BACKGROUND_SHIFT, height))
        source_width = min(round(height * frames[0].shape[1] / frames[0].shape[0]), width)
        left = (width - source_width) // 2
        last_index = len(frames) - 1
        for index in range(count):
            shift = abs(index % (2 * MAX_BACKGROUND_SHIFT) - MAX_BACKGROUND_SHIFT)
            canvas = background[:, shift : shift + width].copy()
            frame = frames[abs(index % (2 * last_index) - last_index)]
            canvas[:, left : left + source_width] = resize_image(frame, (source_width, height))
            yield canvas

    def get_clip(self, default_size: ClipSize) -> Path:
        """Return a clip of `default_size`, or a smaller one in quick mode. It is written on first use."""
        size = self.get_size(default_size)
        path = self.directory / f"{size.height}.mp4"
        if not path.exists():
            frames = self._generate_frames(round(FPS * size.seconds), size.width, size.height)
            samples = np.resize(self._decoded_source.waveform, round(size.seconds * SAMPLE_RATE))
            write_clip(path, frames, samples, video_options={"b": size.bit_rate, "preset": "veryfast"})
        return path

    def write_recording(self, seconds: int) -> Path:
        """Write the source's speech, looped for `seconds`."""
        samples = np.resize(self._decoded_source.waveform, seconds * SAMPLE_RATE)
        return write_clip(self.directory / "speech.flac", samples=samples, audio_codec="flac", container="flac")

    def load_batch(self, network: Network, batch_size: int) -> Batch:
        """Return `batch_size` windows that have every stream of `network`."""
        events = network.recipe.read(self.get_clip(MEDIUM), batch_size)
        required_streams = set(network.streams)
        windows = [event for event in events if isinstance(event, Window) and required_streams <= set(event.streams)]
        if not windows:
            raise AvdetectError(f"--clip needs a clearly visible face that speaks, got {self.source}")
        return Batch.stack_windows(list(islice(cycle(windows), batch_size)), network.streams).to(self.device)

    def write_copies(self, file: Path, count: int) -> list[Path]:
        """Write `count` copies of `file` that decode alike. Each ends in a different MP4 padding box.

        Byte-identical files would be rejected as leaks in a manifest.
        """
        directory = self.directory / f"{count}-of-{file.stem}"
        directory.mkdir(exist_ok=True)
        paths = [directory / f"{index:04}{file.suffix}" for index in range(count)]
        for index, path in enumerate(paths):
            path.write_bytes(file.read_bytes() + struct.pack(">I4sI", 12, b"free", index))
        return paths

    def write_image(self, side: int) -> Path:
        path = self.directory / f"image-{side}.jpg"
        cv2.imwrite(str(path), resize_image(self._decoded_source.frames[0], (side, side))[..., ::-1])
        return path
