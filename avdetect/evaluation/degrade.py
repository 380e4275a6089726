"""Writing a degraded copy of a clip or an image, one frame at a time. These functions run in worker processes."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from avdetect.evaluation.perturbations import Condition
from avdetect.media.audio import SAMPLE_RATE, assemble_waveform
from avdetect.media.frame import resize_image
from avdetect.media.images import read_image
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.utils.errors import MediaError
from avdetect.utils.files import name_write_errors

MAX_SECONDS = 600  # limits the waveform in memory and the temporary file
MAX_FPS = 60
DEFAULT_FPS = 25
MAX_PADDING_SECONDS = 0.08  # by which an audio codec's padding can extend past the video


def _compute_output_size(width: int, height: int, condition: Condition) -> tuple[int, int]:
    """Return the copy's width and height. Both are even, as H.264 requires."""
    max_short_side = condition.short_side or math.inf
    scale = min(condition.scale, max_short_side / min(width, height))
    output_width = 2 * max(round(width * scale) // 2, 1)
    output_height = 2 * max(round(height * scale) // 2, 1)
    return output_width, output_height


def _degrade_pixels(pixels: np.ndarray, condition: Condition, rng: np.random.Generator) -> np.ndarray:
    if condition.blur:
        pixels = cv2.GaussianBlur(pixels, (0, 0), condition.blur)
    if condition.noise:
        noise = condition.noise * rng.standard_normal(pixels.shape, np.float32)
        pixels = np.clip(pixels + noise + 0.5, 0, 255).astype(np.uint8)
    return pixels


def _resample_frames(media: Media, fps: float, frame_count: int, condition: Condition) -> Iterator[np.ndarray]:
    """Yield `frame_count` resized frames at a constant `fps`. Each is the source frame that is nearest in time."""
    yielded_count = 0
    size = None
    for frame, next_frame in pairwise(chain(media.frames(), [None])):
        assert frame
        size = size or _compute_output_size(frame.width, frame.height, condition)
        end_index = frame_count
        if next_frame is not None:
            midpoint = (frame.time + next_frame.time) / 2
            end_index = min(math.ceil(midpoint * fps), frame_count)
        if end_index > yielded_count:
            yield from [frame.rgb(size)] * (end_index - yielded_count)
            yielded_count = end_index
    if not yielded_count:
        raise MediaError("no frame can be decoded")


def _degrade_audio(media: Media, sample_count: int, condition: Condition, rng: np.random.Generator) -> np.ndarray:
    waveform = assemble_waveform(media.read_audio(), -condition.lag, sample_count)
    if condition.snr is not None:
        noise_std = waveform.std() * 10 ** (-condition.snr / 20)
        waveform += noise_std * rng.standard_normal(sample_count, np.float32)
    return waveform


def _write_clip_copy(source: Path, target: Path, condition: Condition) -> None:
    media = Media(source)
    rng = np.random.default_rng(source.stat().st_size)
    if media.duration > MAX_SECONDS:
        raise MediaError(f"the duration must be at most {MAX_SECONDS} s, got {media.duration:.1f} s")
    source_fps = min(1 / media.frame_seconds, MAX_FPS) if media.frame_seconds else DEFAULT_FPS
    fps = condition.fps or source_fps
    ends_with_padding = media.duration - media.video_end < MAX_PADDING_SECONDS
    loop_seconds = media.video_end if ends_with_padding else media.duration
    loop_frame_count = max(round(loop_seconds * fps), 1)
    total_frame_count = max(loop_frame_count, round(condition.seconds * fps))

    loop_starts = range(0, total_frame_count, loop_frame_count) if "video" in media.tracks else ()
    frames = chain.from_iterable(
        _resample_frames(media, fps, min(loop_frame_count, total_frame_count - start), condition)
        for start in loop_starts
    )
    waveform = None
    if "audio" in media.tracks:
        # The audio is cut to the duration of one loop's frames, so that every loop stays in sync.
        loop_waveform = _degrade_audio(media, round(loop_frame_count / fps * SAMPLE_RATE), condition, rng)
        waveform = np.resize(loop_waveform, round(total_frame_count / fps * SAMPLE_RATE))
    write_clip(
        target,
        (_degrade_pixels(pixels, condition, rng) for pixels in frames),
        waveform,
        fps,
        # x264's output depends on its thread count.
        video_options={"crf": str(condition.crf), "preset": "veryfast", "threads": "1"},
        audio_codec=condition.audio_codec,
        audio_bit_rate=condition.audio_bit_rate,
    )


def _write_image_copy(source: Path, target: Path, condition: Condition) -> None:
    image = read_image(source)[0]
    rng = np.random.default_rng(source.stat().st_size)
    pixels = resize_image(np.asarray(image), _compute_output_size(*image.size, condition))
    degraded = Image.fromarray(_degrade_pixels(pixels, condition, rng))
    with name_write_errors(target):
        degraded.save(target, "JPEG" if condition.jpeg else "PNG", quality=condition.jpeg)


WRITERS: dict[str, Callable[[Path, Path, Condition], None]] = {"clip": _write_clip_copy, "image": _write_image_copy}


def write_degraded_copy(medium: str, source: Path, target: Path, condition: Condition) -> Iterator[Path]:
    """Write `source` to `target` under `condition`, and yield `target`. `medium` is "clip" or "image"."""
    WRITERS[medium](source, target, condition)
    yield target
