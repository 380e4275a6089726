"""Opening a media file without following references to other files, and reading its packets on one timeline."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import InputContainer

from avdetect.media.suffixes import HEADERLESS_FORMATS
from avdetect.reasons import ReasonCode
from avdetect.utils.errors import MediaError

MAX_BYTES = 256 * 2**30
MAX_PIXELS = 8192 * 8192
MAX_SECONDS = 12 * 3600

# Self-contained formats. Playlists and scripts, which reference other files or URLs, are excluded.
CLIP_FORMATS = (
    "mov,matroska,avi,flv,mpegts,mpeg,mpegvideo,asf,ogg,mxf,dv,rm,nut,ivf,yuv4mpegpipe,h264,hevc,m4v,gif,"
    "dhav,ifv,wtv,mjpeg,mpjpeg,h263,vvc,vc1,av1,obu,"
    "wav,w64,aiff,caf,au,nistsphere,flac,mp3,aac,ac3,eac3,dts,amr,wv"
)
# Formats with a file signature, for which FFmpeg's probe cannot mistake headerless samples.
SIGNATURE_FORMATS = "mov,matroska,avi,ogg,wav,w64,aiff,caf,au,nistsphere,flac"
IMAGE_FORMATS = "image2,jpeg_pipe,png_pipe,webp_pipe,bmp_pipe,tiff_pipe"
BROADCAST_FORMATS = ("mpegts", "mpeg")  # their timestamps may restart or jump
EXACT_DURATION_FORMATS = ("mov", "matroska", "avi", "flv", "asf", "mxf", "wav", "flac")  # FFmpeg estimates the others
TELEPHONE_RATE = 8000
JPEG_SIGNATURE = b"\xff\xd8\xff"
MIN_MJPEG_FRAMES = 8  # a photo file may hold a few extra JPEGs: previews, depth maps, gain maps or stereo views
MAX_MJPEG_PADDING = 256  # bytes before a frame
MAX_BACKWARD_STEP = 0.5  # seconds between consecutive timestamps; a larger step is a discontinuity
MAX_FORWARD_STEP = 10.0
MAX_INTERLEAVE_SECONDS = 2.0  # by which one stream's packets may lead another's

# By default PyAV 18 fails on tags that are not UTF-8. Later versions accept them, and lack the option.
_METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def check_file(path: Path) -> None:
    if not path.is_file():
        raise MediaError("not a regular file" if path.exists() else "no such file")
    size = path.stat().st_size
    if size == 0:
        raise MediaError("the file is empty")
    if size > MAX_BYTES:
        raise MediaError(f"the file is larger than the limit of {MAX_BYTES >> 30} GiB")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise MediaError(f"{width}×{height} is past the limit of 8192×8192 pixels")


def check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise MediaError(f"it lasts longer than the limit of {MAX_SECONDS // 3600} hours")


def get_declared_duration(container: InputContainer) -> float:
    """Return a lower bound in seconds on the duration in the header of `container`, or 0 if it declares none."""
    if container.format.name.split(",")[0] not in EXACT_DURATION_FORMATS:
        return 0.0
    duration = (container.duration or 0) / av.time_base
    start = (container.start_time or 0) / av.time_base
    return duration - start if 0 < start < duration else duration  # some formats measure from time 0


def _diagnose_unreadable_file(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(64).lstrip()
    if header.startswith((b"#EXTM3U", b"ffconcat")) or b"<MPD" in header:
        return "this is a playlist or script that names other files, not a recording"
    if header.startswith(b"<"):
        return "this is a web page or other markup, not video or audio"
    if header[4:8] == b"ftyp":
        return "the MP4 or MOV index is missing or damaged: the recording was never finalized or was cut short"
    return "not a video or audio file in a supported format"


def _open_formats(
    file: BinaryIO, allowed_formats: str, forced_format: str | None = None, **options: str
) -> InputContainer:
    file.seek(0)
    options |= {"format_whitelist": allowed_formats, "protocol_whitelist": "none"}
    return av.open(file, "r", format=forced_format, container_options=options, **_METADATA_OPTIONS)


def is_motion_jpeg(file: BinaryIO) -> bool:
    """Return whether `file` is a raw sequence of JPEG frames, which FFmpeg's probe identifies as one image."""
    file.seek(0)
    if file.read(len(JPEG_SIGNATURE)) != JPEG_SIGNATURE:
        return False
    with suppress(av.FFmpegError), _open_formats(file, "mjpeg", "mjpeg") as container:
        # A motion photo ends in an MP4 file, whose bytes may split into packets that are not JPEGs.
        packets = islice(container.demux(), MIN_MJPEG_FRAMES)
        return sum(JPEG_SIGNATURE in bytes(packet)[:MAX_MJPEG_PADDING] for packet in packets) == MIN_MJPEG_FRAMES
    return False


def _probe_and_open(file: BinaryIO, suffix: str) -> InputContainer:
    """Open `file` by its content. Only headerless telephone audio is identified by `suffix`."""
    headerless_format = HEADERLESS_FORMATS.get(suffix.lower())
    if headerless_format is None:
        if is_motion_jpeg(file):
            return _open_formats(file, "mjpeg", "mjpeg")
        return _open_formats(file, f"{CLIP_FORMATS},{IMAGE_FORMATS}")
    with suppress(av.FFmpegError):
        return _open_formats(file, SIGNATURE_FORMATS)
    return _open_formats(file, headerless_format, headerless_format, sample_rate=str(TELEPHONE_RATE))


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Open the video or audio file at `path`, and raise FFmpeg and OS errors as `MediaError`."""
    try:
        # Passing a file object prevents FFmpeg from parsing the name as a protocol or a pattern.
        with path.open("rb") as file:
            try:
                container = _probe_and_open(file, path.suffix)
            except (av.FFmpegError, OSError):
                raise MediaError(_diagnose_unreadable_file(path)) from None
            with container:
                if container.format.name in IMAGE_FORMATS.split(","):
                    has_image = any(stream.codec_context.width for stream in container.streams.video)
                    raise MediaError(ReasonCode.EXPECTED_CLIP if has_image else _diagnose_unreadable_file(path))
                yield container
    except (av.FFmpegError, OSError) as error:
        raise MediaError(f"cannot be read: {error.strerror}") from None


def read_packets(container: InputContainer, stream_indices: list[int]) -> Iterator[av.Packet]:
    """Yield the packets of `stream_indices`, up to the end of the file or the first demuxer error."""
    packets = (packet for packet in _demux_streams(container, stream_indices) if packet.size)
    return _remove_discontinuities(packets) if container.format.name in BROADCAST_FORMATS else packets


def _demux_streams(container: InputContainer, stream_indices: list[int]) -> Iterator[av.Packet]:
    try:
        yield from container.demux([container.streams[index] for index in stream_indices])
    # A corrupt packet size raises MemoryError, and a stream that appears midway raises IndexError.
    except (av.error.InvalidDataError, av.error.EOFError, av.error.MemoryError, IndexError):
        return


def _remove_discontinuities(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
    """Close each timestamp jump in `packets` by the same offset in every stream, so that they stay synchronized."""
    offsets = [0.0]  # in seconds, for each continuous segment
    segment_by_stream: dict[int, int] = {}
    last_time_by_stream: dict[int, float] = {}
    end = 0.0
    for packet in packets:
        if packet.dts is not None and packet.time_base:
            stream_index = packet.stream_index
            time_base = float(packet.time_base)
            time = packet.dts * time_base
            segment_by_stream.setdefault(stream_index, len(offsets) - 1)
            step = time - last_time_by_stream.get(stream_index, time)
            if not -MAX_BACKWARD_STEP < step < MAX_FORWARD_STEP:
                # A stream that paused while the others continued resumes near their current time.
                was_paused = step > 0 and abs(time + offsets[-1] - end) < MAX_INTERLEAVE_SECONDS
                if segment_by_stream[stream_index] == len(offsets) - 1 and not was_paused:
                    offsets.append(end - time)
                segment_by_stream[stream_index] = len(offsets) - 1
            last_time_by_stream[stream_index] = time
            offset = round(offsets[segment_by_stream[stream_index]] / time_base)
            packet.dts += offset
            if packet.pts is not None:
                packet.pts += offset
            end = max(end, (packet.dts + (packet.duration or 0)) * time_base)
        yield packet
