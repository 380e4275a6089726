"""Mux video frames and an audio file into one AVI file, without re-encoding."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Literal

import av
from av.container import InputContainer, OutputContainer
from av.stream import Stream
from PIL import Image

from avdetect.media.container import open_container
from avdetect.utils.errors import MediaError
from avdetect.utils.files import replace_atomically


def has_audio(path: Path) -> bool:
    with open_container(path) as container:
        return bool(container.streams.audio)


def join_frames(jpeg_paths: Sequence[Path], frame_rate: int, audio_path: Path, output_path: Path) -> None:
    """Write the frames in `jpeg_paths` as Motion JPEG at `frame_rate`, with the audio in `audio_path`."""
    time_base = Fraction(1, frame_rate)

    def read_jpeg_packets(stream: Stream) -> Iterator[av.Packet]:
        for index, jpeg_path in enumerate(jpeg_paths):
            packet = av.Packet(jpeg_path.read_bytes())
            packet.stream = stream
            packet.time_base = time_base
            packet.is_keyframe = True
            packet.pts = index
            packet.dts = index
            yield packet

    with open_container(audio_path) as audio, _create_container(output_path) as output:
        try:
            with Image.open(jpeg_paths[0], formats=["JPEG"]) as first_frame:
                width, height = first_frame.size
        except (Image.UnidentifiedImageError, Image.DecompressionBombError):
            raise MediaError(f"{jpeg_paths[0].name} is not a JPEG frame") from None
        stream = output.add_mux_stream("mjpeg", rate=frame_rate, width=width, height=height)
        stream.time_base = time_base
        _interleave_packets(output, read_jpeg_packets(stream), _copy_stream(audio, "audio", output))


def add_audio(video_path: Path, audio_path: Path, output_path: Path) -> None:
    """Write the video stream of `video_path` with the audio stream of `audio_path`."""
    with (
        open_container(video_path) as video,
        open_container(audio_path) as audio,
        _create_container(output_path) as output,
    ):
        _interleave_packets(output, _copy_stream(video, "video", output), _copy_stream(audio, "audio", output))


@contextmanager
def _create_container(path: Path) -> Iterator[OutputContainer]:
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        av.open(file, "w", format="avi") as output,
    ):
        yield output


def _copy_stream(
    source: InputContainer, kind: Literal["video", "audio"], output: OutputContainer
) -> Iterator[av.Packet]:
    """Add the best `kind` stream of `source` to `output` immediately, and return a lazy iterator over its packets."""
    input_stream = source.streams.best(kind)
    if input_stream is None:
        raise MediaError(f"no {kind} stream")
    output_stream = output.add_stream_from_template(input_stream)
    output_stream.time_base = input_stream.time_base

    def read_packets() -> Iterator[av.Packet]:
        for packet in source.demux(input_stream):
            if packet.size:
                packet.stream = output_stream
                yield packet

    return read_packets()


def _interleave_packets(output: OutputContainer, *streams: Iterable[av.Packet]) -> None:
    for packet in heapq.merge(*streams, key=lambda packet: (packet.dts or 0) * (packet.time_base or 0)):
        output.mux(packet)
