"""Conversion of decoded audio to timestamped 16 kHz samples."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import av
import numpy as np

SAMPLE_RATE = 16_000
MAX_DRIFT_SECONDS = 0.02  # a timestamp that differs more from the sample count overrides it
CHUNK_SAMPLES = SAMPLE_RATE // 4
CANCELLATION_RATIO = 0.02  # of the downmix's energy to the louder channel's

Downmix = Callable[[np.ndarray], np.ndarray]  # maps [channels, samples] to the samples of an AudioChunk


@dataclass
class AudioChunk:
    time: float
    samples: np.ndarray  # float32, nominally within ±1

    @property
    def end(self) -> float:
        return self.time + self.samples.shape[-1] / SAMPLE_RATE


def downmix_to_mono(channels: np.ndarray) -> np.ndarray:
    """Return the mean of `channels`, or the louder of two whose opposite polarity would cancel them."""
    mean = channels.mean(axis=0)
    if len(channels) == 2:
        energies = np.square(channels).sum(axis=1)
        if np.square(mean).sum() < CANCELLATION_RATIO * energies.max():
            return channels[energies.argmax()]
    return mean


def _get_audio_format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


class _SegmentResampler:
    """Resamples contiguous audio frames of one format."""

    def __init__(self, time: float, frame: av.AudioFrame, downmix: Downmix) -> None:
        self.next_input_time = time
        self._next_output_time = time
        self._format = _get_audio_format(frame)
        self._downmix = downmix
        # FFmpeg's surround downmix weights the channels that carry speech.
        layout = "mono" if frame.layout.nb_channels == 1 else "stereo"
        self._resampler = av.AudioResampler("fltp", layout, SAMPLE_RATE, frame_size=CHUNK_SAMPLES)

    def is_continued_by(self, frame: av.AudioFrame, time: float) -> bool:
        return self._format == _get_audio_format(frame) and abs(time - self.next_input_time) <= MAX_DRIFT_SECONDS

    def resample_frame(self, frame: av.AudioFrame | None) -> Iterator[AudioChunk]:
        """Yield the chunks that `frame` completes. None flushes the resampler."""
        if frame is not None:
            self.next_input_time += frame.samples / frame.sample_rate
            frame.pts = None
        for resampled in self._resampler.resample(frame):
            channels = np.nan_to_num(resampled.to_ndarray(), posinf=0, neginf=0)
            chunk = AudioChunk(self._next_output_time, self._downmix(channels))
            self._next_output_time = chunk.end
            yield chunk


def resample_audio(
    frames: Iterable[av.AudioFrame], origin: float, downmix: Downmix = downmix_to_mono
) -> Iterator[AudioChunk]:
    """Yield `frames` as chunks timed from `origin`. Their format may change, and their timestamps may have gaps."""
    resampler = None
    for frame in frames:
        expected_time = resampler.next_input_time if resampler else 0.0
        time = expected_time if frame.time is None else frame.time - origin
        if resampler is None or not resampler.is_continued_by(frame, time):
            if resampler:
                yield from resampler.resample_frame(None)
            resampler = _SegmentResampler(time, frame, downmix)
        yield from resampler.resample_frame(frame)
    if resampler:
        yield from resampler.resample_frame(None)


def assemble_waveform(chunks: Iterable[AudioChunk], start: float, length: int) -> np.ndarray:
    """Return `length` samples from the time `start`, with zeros where none of `chunks` covers them."""
    samples: np.ndarray = np.zeros(length, np.float32)
    for chunk in chunks:
        if chunk.samples.shape[:-1] > samples.shape[:-1]:  # the chunk has more channels
            samples = np.tile(samples, (len(chunk.samples), 1))
        offset = round((chunk.time - start) * SAMPLE_RATE)
        first = max(offset, 0)
        stop = min(offset + chunk.samples.shape[-1], length)
        if first < stop:
            samples[..., first:stop] = chunk.samples[..., first - offset : stop - offset]
    return samples
