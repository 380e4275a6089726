"""Detection of a file's voices: each audio track with distinct speech, and each channel of a two-channel call."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from avdetect.media.audio import SAMPLE_RATE, AudioChunk, downmix_to_mono
from avdetect.media.reader import Media
from avdetect.media.slots import iterate_audio_blocks
from avdetect.media.speech import find_speech_segments, is_muted

CHANNEL_NAMES = ("left channel", "right channel")
FFT_SIZE = 500
DOMINANCE_RATIO = 10  # of one channel's power to the other's, in one time-frequency bin
MIN_DOMINANT_FRACTION = 0.6  # of an independent channel's power; diffuse stereo audio gives about 0.2
MAX_LAG_SAMPLES = SAMPLE_RATE // 10  # between two copies of a track
MIN_COPY_CORRELATION = 0.8


@dataclass(frozen=True)
class Voice:
    track: int
    channel: int | None = None  # None for the downmix
    name: str = ""

    def read_audio(self, media: Media) -> Iterator[AudioChunk]:
        channel = self.channel
        if channel is None:
            return media.read_audio(self.track)
        return media.read_audio(self.track, lambda channels: channels[channel % len(channels)])


def _find_independent_channels(channels: np.ndarray) -> list[int]:
    """Return the indices of the `channels` whose content is mostly absent from the other channel."""
    if len(channels) < 2 or np.array_equal(*channels):
        return []
    power = np.abs(np.fft.rfft(channels.reshape(2, -1, FFT_SIZE) * np.hanning(FFT_SIZE))) ** 2
    totals = power.sum(axis=(1, 2)) + 1e-12
    independent_channels = []
    for channel, other in ((0, 1), (1, 0)):
        balance = min(totals[channel] / totals[other], 1)  # compare the quieter channel at the louder one's level
        dominant_mask = power[channel] > DOMINANCE_RATIO * balance * power[other]
        if power[channel][dominant_mask].sum() > MIN_DOMINANT_FRACTION * totals[channel]:
            independent_channels.append(channel)
    return independent_channels


def _is_copy(samples: np.ndarray, original: np.ndarray) -> bool:
    """Return whether `samples` correlate with `original` at a small lag. A converted or cloned voice does not."""
    center = samples[MAX_LAG_SAMPLES:-MAX_LAG_SAMPLES].astype(float)
    cross_spectrum = np.fft.rfft(original) * np.fft.rfft(center, len(original)).conj()
    correlations = np.fft.irfft(cross_spectrum)[: 2 * MAX_LAG_SAMPLES]
    energy = np.cumsum(np.square(original, dtype=float))
    norms = np.sqrt((energy[len(center) :] - energy[: 2 * MAX_LAG_SAMPLES]) * (center @ center))
    return is_muted(center) or bool((np.abs(correlations) > MIN_COPY_CORRELATION * norms + 1e-6).any())


class VoiceScanner:
    """Finds the voices of `media` by comparing all its audio tracks, one second at a time."""

    def __init__(self, media: Media) -> None:
        self._media = media
        self._tracks = media.audio_tracks
        self._distinct_speech_tracks = set(self._tracks if len(self._tracks) == 1 else ())
        # By track: the channels with any speech, and those with speech that the other channel lacks.
        self._speech_channels: dict[int, set[int]] = {track: set() for track in self._tracks}
        self._independent_channels: dict[int, set[int]] = {track: set() for track in self._tracks}

    def scan_tracks(self) -> Iterator[int]:
        """Scan the audio, and yield each second's index as a heartbeat."""
        if len(self._tracks) < 2 and self._media.is_mono:
            return
        starts = range(math.ceil(self._media.duration))
        block_iterators = [
            iterate_audio_blocks(self._media.read_audio(track, np.asarray), starts, SAMPLE_RATE)
            for track in self._tracks
        ]
        for second, blocks in enumerate(zip(*block_iterators, strict=True)):
            self._scan_blocks([np.atleast_2d(block) for block in blocks])
            yield second

    def _scan_blocks(self, blocks: list[np.ndarray]) -> None:
        """Update the state from `blocks`, which hold the same second of each track as [channels, samples]."""
        earlier_downmixes: list[np.ndarray] = []
        for track, channels in zip(self._tracks, blocks, strict=True):
            if is_muted(channels):
                continue
            downmix = downmix_to_mono(channels)
            if (
                track not in self._distinct_speech_tracks
                and not any(_is_copy(downmix, other) for other in earlier_downmixes)
                and find_speech_segments(downmix)
            ):
                self._distinct_speech_tracks.add(track)
            if track in self._distinct_speech_tracks:
                earlier_downmixes.append(downmix)
            self._scan_channels(track, channels)

    def _scan_channels(self, track: int, channels: np.ndarray) -> None:
        speech_channels = self._speech_channels[track]
        if len(speech_channels) < len(channels):
            for channel, samples in enumerate(channels):
                if channel not in speech_channels and find_speech_segments(samples):
                    speech_channels.add(channel)
        independent_channels = self._independent_channels[track]
        if len(independent_channels) < 2:
            for channel in _find_independent_channels(channels):
                if channel not in independent_channels and find_speech_segments(channels[channel]):
                    independent_channels.add(channel)

    def get_voices(self) -> list[Voice]:
        """Return the voices that `scan_tracks` found, or the first audio track if there is no speech."""
        tracks = [track for track in self._tracks if track in self._distinct_speech_tracks] or self._tracks[:1]
        voices = []
        for track in tracks:
            name = f"audio track {self._media.audio_track_ordinals[track]}"
            channels = self._independent_channels[track]
            if len(channels) < 2:
                # If only one channel has speech, music on the other would mask it in the downmix.
                channel = min(channels) if channels and channels == self._speech_channels[track] else None
                voices.append(Voice(track, channel, name))
            else:
                prefix = f"{name}, " if len(tracks) > 1 else ""
                voices += [Voice(track, channel, prefix + CHANNEL_NAMES[channel]) for channel in (0, 1)]
        return voices
