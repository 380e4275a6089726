"""Readers of a file's metadata and preview images. They are generators, to run in `Detector.run_in_worker`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from avdetect.media.container import open_container
from avdetect.media.frame import Frame
from avdetect.media.images import FORMATS, read_image
from avdetect.media.reader import Media
from avdetect.media.streams import sort_streams
from avdetect.recipes.base import Box
from avdetect.reporting.evidence.images import build_image_url

IMAGE_LONG_SIDE = 640  # pixels
THUMBNAIL_SIDE = 160
THUMBNAIL_MARGIN = 1.25
MAX_STILL_FRAMES = 150
MAX_STILL_FRAME_RATE = 5
STILL_FRAME_LONG_SIDE = 480


@dataclass
class FileMetadata:
    rows: list[tuple[str, str]] = field(default_factory=list)
    image_url: str | None = None  # a preview, if the file is an image


@dataclass
class Playback:
    """The properties that the page needs to play a file and draw boxes on it."""

    first_timestamp: float = 0.0
    frame_size: tuple[int, int] | None = None  # None with several video tracks, as a box does not name its track


def read_clip_metadata(path: Path) -> Iterator[FileMetadata]:
    with open_container(path) as container:
        video_streams, audio_streams, _ = sort_streams(container)
        rows = [("Container", container.format.long_name)]
        rows += [("Video", _describe_video_stream(stream)) for stream in video_streams]
        rows += [("Audio", _describe_audio_codec(stream.codec_context)) for stream in audio_streams]
    yield FileMetadata(rows)


def _describe_video_stream(stream: Any) -> str:
    codec = stream.codec_context
    rate = stream.average_rate or stream.guessed_rate
    frame_rate = f", {float(rate):.4g} frames a second" if rate else ""
    return f"{codec.codec.canonical_name}, {codec.width}×{codec.height}{frame_rate}"


def _describe_audio_codec(codec: Any) -> str:
    channel_count = codec.layout.nb_channels
    channels = "1 channel" if channel_count == 1 else f"{channel_count} channels"
    return f"{codec.codec.canonical_name}, {codec.sample_rate / 1000:g} kHz, {channels}"


def read_image_metadata(path: Path) -> Iterator[FileMetadata]:
    image, _ = read_image(path)
    with Image.open(path, formats=FORMATS) as source:
        rows = [("Image", f"{source.format}, {image.width}×{image.height}")]
    image.thumbnail((IMAGE_LONG_SIDE, IMAGE_LONG_SIDE))
    yield FileMetadata(rows, build_image_url(np.asarray(image)))


def read_frames_at(media: Media, times: list[float]) -> Iterator[Frame]:
    """Yield the first frame at or after each of the ascending `times`, until the video ends."""
    pending_times = list(reversed(times))
    for frame in media.frames(np.array(times), before=False):
        while pending_times and pending_times[-1] <= frame.time + 1e-6:
            pending_times.pop()
            yield frame
        if not pending_times:
            return


def read_thumbnails(path: Path, detections: list[tuple[float, int, Box]]) -> Iterator[tuple[int, str]]:
    """Yield a face ID and a thumbnail URL for each time, face ID and box in `detections`."""
    media = Media(path)
    if len(media.video_tracks) != 1:  # a box does not identify its video track
        return
    detections = sorted(detections)
    frames = read_frames_at(media, [time for time, _, _ in detections])
    for (_, face_id, (left, top, right, bottom)), frame in zip(detections, frames, strict=False):
        padded_side = round(THUMBNAIL_MARGIN * max(right - left, bottom - top))
        side = max(min(padded_side, frame.width, frame.height), 2)
        x = min(max(round((left + right - side) / 2), 0), frame.width - side)
        y = min(max(round((top + bottom - side) / 2), 0), frame.height - side)
        yield face_id, build_image_url(frame.crop_region(x, y, x + side, y + side, (THUMBNAIL_SIDE, THUMBNAIL_SIDE)))


def read_playback(path: Path) -> Iterator[Playback]:
    with open_container(path) as container:
        playback = Playback(first_timestamp=max((container.start_time or 0) / av.time_base, 0))
    media = Media(path)
    if len(media.video_tracks) == 1:
        for frame in read_frames_at(media, [media.video_start]):
            playback.frame_size = (frame.width, frame.height)
    yield playback


def read_still_frames(path: Path, extra_times: list[float]) -> Iterator[dict[str, Any]]:
    """Yield the `time` and `image_url` of evenly spaced frames, and of the frames at `extra_times`."""
    media = Media(path)
    if not media.video_tracks:
        return
    duration = media.video_end - media.video_start
    frame_count = min(math.ceil(duration * MAX_STILL_FRAME_RATE), MAX_STILL_FRAMES)
    even_times = np.linspace(media.video_start, media.video_end, frame_count, endpoint=False).tolist()
    for frame in read_frames_at(media, sorted({media.video_start, *even_times, *extra_times[:MAX_STILL_FRAMES]})):
        scale = min(STILL_FRAME_LONG_SIDE / max(frame.width, frame.height), 1)
        width = max(round(frame.width * scale), 1)
        height = max(round(frame.height * scale), 1)
        yield {"time": frame.time, "image_url": build_image_url(frame.rgb((width, height)))}
