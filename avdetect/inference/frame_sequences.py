"""Finding a sequence of numbered frames in a directory, and encoding it as a clip."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from avdetect.media.suffixes import IMAGE_SUFFIXES
from avdetect.utils.errors import MediaError
from avdetect.utils.files import name_write_errors

DIGITS_PATTERN = re.compile(r"[0-9]+")
MIN_FRAME_RATE = 0.1
MAX_FRAME_RATE = 1000


def find_frame_sequences(file_names: Iterable[str]) -> list[list[str]]:
    """Return each group of two or more images in `file_names` that differ only in their digits, in numeric order."""
    names_by_pattern = defaultdict(list)
    for name in file_names:
        if not name.startswith(".") and Path(name).suffix.lower() in IMAGE_SUFFIXES and DIGITS_PATTERN.search(name):
            pattern = tuple(DIGITS_PATTERN.split(name.lower()))
            names_by_pattern[pattern].append(name)
    return [sorted(names, key=_parse_integers) for names in names_by_pattern.values() if len(names) > 1]


def _parse_integers(name: str) -> tuple[int, ...]:
    return tuple(map(int, DIGITS_PATTERN.findall(name)))


def list_frames(directory: Path) -> list[Path]:
    """Return the frames in `directory` in order. Raise `MediaError` unless it contains exactly one sequence."""
    try:
        sequences = find_frame_sequences(entry.name for entry in directory.iterdir())
    except OSError as error:
        raise MediaError(f"cannot be read: {error.strerror}") from None
    if not sequences:
        raise MediaError("this directory contains no numbered JPEG, PNG or WebP frames")
    sort_keys = [_parse_integers(name) for name in sequences[0]]
    varying_field_count = sum(len(set(values)) > 1 for values in zip(*sort_keys, strict=True))
    has_duplicates = len(set(sort_keys)) < len(sort_keys)
    if len(sequences) > 1 or varying_field_count > 1 or has_duplicates:
        raise MediaError("this directory contains several frame sequences; move each to a separate directory")
    return [directory / name for name in sequences[0]]


def format_frame_rate_hint(frame_count: int) -> str:
    return (
        f"{frame_count} numbered frames; "
        "to score them as one clip, give `score` --frame-rate FPS (frame_rate= in Python)"
    )


def encode_frames(frame_paths: list[Path], frame_rate: float, output_path: Path) -> Iterator[None]:
    """Write `frame_paths` losslessly to the MP4 file `output_path`. Yield after each, to reset the worker's timeout."""
    import av

    from avdetect.media.images import read_image

    rational_rate = Fraction(frame_rate).limit_denominator(1001)
    with name_write_errors(output_path, output_path), av.open(str(output_path), "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264rgb", rational_rate, options={"qp": "0", "preset": "ultrafast"})
        codec = stream.codec_context
        codec.pix_fmt = "rgb24"
        for index, path in enumerate(frame_paths):
            try:
                image, _ = read_image(path)
            except MediaError as error:
                raise MediaError(f"the frame {path.name}: {error}") from None
            if index == 0:
                codec.width, codec.height = image.size
            elif image.size != (codec.width, codec.height):
                raise MediaError(
                    f"the frames differ in size: {path.name} is {image.width}×{image.height}, "
                    f"expected {codec.width}×{codec.height}"
                )
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
            yield
        container.mux(stream.encode())
