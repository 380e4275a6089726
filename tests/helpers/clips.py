"""Write small clips in which each frame encodes its index, and the audio can be located to the sample."""

from fractions import Fraction

import av
import numpy as np
from scipy.signal import butter, correlate, lfilter, resample_poly

from avdetect.data.toy import toy_frames
from avdetect.media.audio import assemble_waveform
from avdetect.recipes.base import Window
from avdetect.recipes.talking import TalkingRecipe

SKIN_COLOR = (200, 120, 90)
NOISE = lfilter(*butter(4, 0.3), np.random.default_rng(0).normal(0, 0.2, 48_000)).astype(np.float32)


def make_indexed_frame(index):
    """Return an image with `index` as eight binary stripes, above a color patch and a moving texture."""
    image = np.zeros((96, 128, 3), np.uint8)
    image[:32] = np.repeat(15 + 220 * (index >> np.arange(8) & 1), 16)[:, None]
    image[32:, :64] = SKIN_COLOR
    texture = np.random.default_rng(0).integers(0, 255, (16, 16, 1)).repeat(4, 0).repeat(4, 1)
    image[32:, 64:] = np.roll(texture, index, axis=1)
    return image


def add_blinking(frames):
    """Yield the toy portrait `frames` with a periodic shadow over one eye."""
    for index, frame in enumerate(frames):
        frame = frame.copy()
        frame[85:97, 108:122] = frame[85:97, 108:122] * (0.8 + 0.2 * np.sin(index))
        yield frame


def read_frame_index(frame):
    return int((frame.rgb((128, 96))[16, 8::16, 1] > 110) @ 2 ** np.arange(8))


def find_audio_start(media, start=0.0):
    """Return the time at which `NOISE` begins in `media`, searching the 4 s from `start`."""
    return (
        start
        + (correlate(assemble_waveform(media.read_audio(), start, 64_000), NOISE).argmax() - len(NOISE) + 1) / 16_000
    )


def write_test_clip(
    path,
    images=None,
    waveforms=(NOISE,),
    *,
    video="libx264",
    audio="aac",
    sample_rate=48_000,
    times=None,
    audio_start=0,
    options=None,
    muxer=None,
    container=None,
    pixel_format="yuv420p",
    reformat_options=None,
    configure_stream=lambda stream: None,
    edit_packets=lambda packets: packets,
):
    """Write `images` and `waveforms` to `path`. By default they are 3 s of indexed frames and `NOISE`."""
    images = [make_indexed_frame(index) for index in range(75)] if images is None else list(images)
    times = np.arange(len(images)) / 25 if times is None else times
    with path.open("wb") as file, av.open(file, "w", container, container_options=muxer or {}) as output:
        packets = []
        if images:
            stream = output.add_stream(video, 25, options=options or {})
            codec = stream.codec_context
            codec.pix_fmt = pixel_format
            codec.gop_size = 25
            codec.bit_rate = 1_500_000
            codec.thread_count = 1
            frames = [
                av.VideoFrame.from_ndarray(image, "rgb24") if isinstance(image, np.ndarray) else image
                for image in images
            ]
            codec.width = frames[0].width
            codec.height = frames[0].height
            configure_stream(stream)
        tracks = [output.add_stream(audio, sample_rate, layout="mono") for _ in waveforms]
        if images:
            for frame, time in zip(frames, times, strict=True):
                frame = frame.reformat(format=pixel_format, **reformat_options or {})
                frame.pts = round(time * 25)
                frame.time_base = Fraction(1, 25)
                packets += stream.encode(frame)
            packets = edit_packets(packets + stream.encode())
        for track, samples in zip(tracks, waveforms, strict=True):
            frame = av.AudioFrame.from_ndarray(
                resample_poly(samples, sample_rate, 16_000).astype("f4")[None], "flt", "mono"
            )
            frame.sample_rate = sample_rate
            frame.pts = round(audio_start * sample_rate)
            frame.time_base = Fraction(1, sample_rate)
            packets += track.encode(frame) + track.encode()
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def read_windows(path, limit=None, **settings):
    """Return the windows of `path`, and its notes joined into one string."""
    items = list(TalkingRecipe(**settings).read(path, limit))
    return [item for item in items if isinstance(item, Window)], "; ".join(items[-1].notes)


def make_two_person_frames(seconds=2):
    """Return frames with a real face on the left and a brighter, fake face on the right."""
    pairs = zip(toy_frames(seconds, 9), toy_frames(seconds, 10, fake=True), strict=True)
    return [np.hstack([(0.7 * left).astype(np.uint8), right]) for left, right in pairs]
