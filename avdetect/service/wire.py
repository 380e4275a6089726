"""The live protocol. A message is V or A, a timestamp in seconds, and then an image or float32 samples."""

import io
import struct

import numpy as np
from PIL import Image

from avdetect.inference.live_input import Event, check_frame_size
from avdetect.media.audio import AudioChunk
from avdetect.media.frame import Frame
from avdetect.reporting.evidence.images import encode_image
from avdetect.utils.errors import AvdetectError

HEAD = struct.Struct("<cd")
VIDEO = b"V"
AUDIO = b"A"
END = "end"  # the only text message
PROTOCOL = "avdetect"


def encode_event(event: Event, lossless: bool = False) -> bytes:
    if isinstance(event, AudioChunk):
        return HEAD.pack(AUDIO, event.time) + event.samples.astype("<f4").tobytes()
    return HEAD.pack(VIDEO, event.time) + encode_image(event.rgb(), lossless)


def read_timestamp(message: bytes) -> float:
    if len(message) <= HEAD.size or message[:1] not in (VIDEO, AUDIO):
        raise AvdetectError("a message must be V or A, a float64 timestamp, and then an image or samples")
    return HEAD.unpack_from(message)[1]


def decode_event(message: bytes) -> Event:
    timestamp = read_timestamp(message)
    body = message[HEAD.size :]
    if message[:1] == AUDIO:
        if len(body) % 4:
            raise AvdetectError(f"audio must be float32 samples of 4 bytes each, got {len(body)} bytes")
        return AudioChunk(timestamp, np.frombuffer(body, "<f4"))
    try:
        with Image.open(io.BytesIO(body), formats=("JPEG", "PNG")) as image:
            check_frame_size(*image.size)  # before any pixel is decoded
            return Frame.from_rgb(timestamp, np.asarray(image.convert("RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise AvdetectError("a frame is not a readable JPEG or PNG") from None
