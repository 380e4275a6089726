"""File properties that are unrelated to forgery but can correlate with the label. Worker processes read them."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

from PIL import Image

from avdetect.media.audio import SAMPLE_RATE, assemble_waveform
from avdetect.media.container import open_container
from avdetect.media.images import FORMATS
from avdetect.media.reader import Media
from avdetect.media.speech import count_leading_silence

Properties = dict[str, float | str]
MAX_SILENCE_SECONDS = 3  # of audio that are decoded to measure the leading silence


def _read_clip_properties(path: Path) -> Iterator[Properties]:
    media = Media(path)
    byte_count = path.stat().st_size
    properties: Properties = {
        "bit rate": 8 * byte_count / max(media.duration, 1e-3),
        "file size": byte_count,
        "duration": media.duration,
        "codec": "+".join(media.codecs.values()),
        "has audio": float("audio" in media.tracks),
    }
    if frame := next(media.frames(threads=1), None):
        properties["frame size"] = frame.width * frame.height
        properties["frame rate"] = round(1 / media.frame_seconds, 1)
    if "audio" in media.tracks:
        chunks = takewhile(lambda chunk: chunk.time < MAX_SILENCE_SECONDS, media.read_audio())
        waveform = assemble_waveform(chunks, 0, MAX_SILENCE_SECONDS * SAMPLE_RATE)
        properties["leading silence"] = count_leading_silence(waveform) / SAMPLE_RATE
        with open_container(path) as container:
            properties["sample rate"] = container.streams.audio[0].sample_rate
    yield properties


def _read_image_properties(path: Path) -> Iterator[Properties]:
    with Image.open(path, formats=FORMATS) as image:
        pixel_count = image.width * image.height
        byte_count = path.stat().st_size
        yield {
            "bits per pixel": 8 * byte_count / pixel_count,
            "file size": byte_count,
            "codec": str(image.format),
            "frame size": pixel_count,
        }


READERS: dict[str, Callable[[Path], Iterator[Properties]]] = {
    "clip": _read_clip_properties,
    "image": _read_image_properties,
}
