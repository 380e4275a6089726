"""Encoding of frames and audio, to a file or in memory for a round trip through a codec."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from avdetect.media.audio import SAMPLE_RATE
from avdetect.utils.files import replace_atomically

# Each codec's round-trip delay in samples. It depends on PyAV's version, so it is measured on first use.
AUDIO_DELAYS: dict[str, int | None] = dict.fromkeys(("libopus", "libmp3lame", "aac"))


def write_clip(
    path: Path,
    frames: Iterable[np.ndarray] = (),
    samples: np.ndarray | None = None,
    fps: float | Fraction = 25,
    *,
    video_codec: str = "libx264",
    video_options: dict[str, str] | None = None,
    audio_codec: str = "aac",
    audio_bit_rate: int = 96_000,
    container: str = "mp4",
) -> Path:
    """Encode uint8 RGB `frames` of one even size and 16 kHz mono `samples` to `path`. Either may be omitted."""
    images = iter(frames)
    image = next(images, None)
    with replace_atomically(path) as temporary_path, av.open(str(temporary_path), "w", format=container) as output:
        video: Any = None
        if image is not None:
            options = {"crf": "18", "preset": "veryfast"} if video_options is None else video_options
            video = output.add_stream(video_codec, Fraction(fps).limit_denominator(1001), options=options)
            video.codec_context.height, video.codec_context.width = image.shape[:2]
            video.codec_context.pix_fmt = "yuv420p"
        audio_packets = []  # in reverse order
        if samples is not None:
            audio: Any = output.add_stream(audio_codec, SAMPLE_RATE, layout="mono", bit_rate=audio_bit_rate)
            audio_frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
            audio_frame.sample_rate = SAMPLE_RATE
            audio_frame.pts = 0
            audio_frame.time_base = Fraction(1, SAMPLE_RATE)
            audio_packets = [*audio.encode(audio_frame), *audio.encode()][::-1]
        frame_count = 0
        while image is not None:
            output.mux(video.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")))
            frame_count += 1
            # Interleave the streams.
            while audio_packets and audio_packets[-1].pts * audio_packets[-1].time_base < frame_count / fps:
                output.mux(audio_packets.pop())
            image = next(images, None)
        if video:
            output.mux(video.encode())
        output.mux(audio_packets[::-1])
    return path


def roundtrip_h264(frames: np.ndarray, quantizer: int) -> np.ndarray:
    """Encode and decode uint8 RGB `frames` [count, even height, even width, 3] at a constant `quantizer`."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = frames.shape[1:3]
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, 25)
    encoder.thread_count = 1
    encoder.options = {"qp": str(quantizer), "preset": "superfast", "tune": "zerolatency"}
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count = 1
    rgb_frames = [av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24") for frame in frames]
    yuv_frames = [frame.reformat(format="yuv420p", threads=1) for frame in rgb_frames]
    packets = [packet for frame in [*yuv_frames, None] for packet in encoder.encode(frame)]
    decoded = [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
    return np.stack([frame.reformat(format="rgb24", threads=1).to_ndarray() for frame in decoded])


def _encode_and_decode(samples: np.ndarray, codec: str, bit_rate: int) -> np.ndarray:
    """Return `samples` after a round trip through `codec`, including its delay and padding."""
    encoder = av.CodecContext.create(codec, "w")
    assert isinstance(encoder, av.AudioCodecContext) and encoder.codec.audio_formats
    encoder.sample_rate = SAMPLE_RATE
    encoder.layout = "mono"
    encoder.bit_rate = bit_rate
    encoder.format = encoder.codec.audio_formats[0].name
    encoder.options = {"aac_coder": "fast"} if codec == "aac" else {"compression_level": "5"}
    gain = 0.7 / max(float(np.abs(samples).max()), 1e-9)
    frame = av.AudioFrame.from_ndarray((gain * samples[None]).astype(np.float32), "flt", "mono")
    frame.sample_rate = SAMPLE_RATE
    packets = encoder.encode(frame) + encoder.encode(None)
    decoder = av.CodecContext.create(encoder.codec.canonical_name, "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.extradata = encoder.extradata
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    frames = [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
    chunks = [chunk.to_ndarray()[0] for frame in [*frames, None] for chunk in resampler.resample(frame)]
    return np.concatenate(chunks) / gain


def _measure_delay(codec: str) -> int:
    noise = np.random.default_rng(0).normal(size=SAMPLE_RATE // 4)
    decoded = _encode_and_decode(np.pad(noise, (0, len(noise))), codec, 64_000)
    return int(np.correlate(decoded, noise).argmax())


def roundtrip_audio_codec(samples: np.ndarray, codec: str, bit_rate: int) -> np.ndarray:
    """Encode and decode 16 kHz mono `samples` with a `codec` in AUDIO_DELAYS, preserving length and alignment."""
    if AUDIO_DELAYS[codec] is None:
        AUDIO_DELAYS[codec] = _measure_delay(codec)
    decoded = _encode_and_decode(samples, codec, bit_rate)[AUDIO_DELAYS[codec] :][: len(samples)]
    return np.pad(decoded, (0, len(samples) - len(decoded)))
