"""Augmentations that simulate rooms, microphones and calls. They preserve timing, which the lip-sync loss needs."""

import numpy as np
from scipy.fft import irfft, rfft, rfftfreq
from scipy.ndimage import uniform_filter1d
from scipy.signal import fftconvolve, istft, stft

from avdetect.media.audio import SAMPLE_RATE
from avdetect.media.speech import fill_silent_ends
from avdetect.media.writer import roundtrip_audio_codec

RandomGenerator = np.random.Generator
BIT_RATES = {"libopus": (8_000, 40_000), "libmp3lame": (24_000, 64_000), "aac": (20_000, 64_000)}
PACKET_SAMPLES = SAMPLE_RATE // 50  # 20 ms
EQUALIZER_FREQUENCIES = (0, 150, 500, 1500, 3500, 8000)


def mix_at_snr(samples: np.ndarray, background: np.ndarray, snr_db: float) -> np.ndarray:
    """Add `background` to `samples`, scaled to be `snr_db` decibels below them."""
    gain = samples.std() / (background.std() + 1e-9) * 10 ** (-snr_db / 20)
    return samples + background * gain


def _truncate_speech(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Remove up to half of `samples` from one end, as when the speech starts or ends inside the window."""
    removed_count = int(rng.integers(len(samples) // 2))
    retained = slice(removed_count, None) if rng.random() < 0.5 else slice(len(samples) - removed_count)
    truncated = np.zeros_like(samples)
    truncated[retained] = samples[retained]
    return fill_silent_ends(truncated) if truncated.any() else samples


def _synthesize_music(sample_count: int, rng: RandomGenerator) -> np.ndarray:
    """Return decaying and sustained notes, sometimes with drums."""
    times = np.arange(sample_count, dtype=np.float32) / SAMPLE_RATE
    music = np.zeros(sample_count, np.float32)
    note_count = rng.integers(3, 10)
    for semitone, start, decay in rng.uniform((-24, -0.8, 0), (30, 0.8, 8), (note_count, 3)).tolist():
        sine = np.sin(2 * np.pi * 220 * 2 ** (round(semitone) / 12) * times)
        tone = sine + 0.6 * sine**2 - 0.3 + 0.4 * sine**5
        music += tone * np.exp(-decay * np.abs(times - start)) * (times > start)
    drum_decay = rng.uniform(10, 40)
    beat_offset = rng.random()
    beat_period = rng.uniform(0.2, 0.6)
    drum_gain = max(rng.uniform(-1, 1), 0)
    drum_envelope = np.exp(-drum_decay * ((times + beat_offset) % beat_period))
    return music + drum_gain * drum_envelope * rng.standard_normal(sample_count, np.float32)


def _add_reverberation(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Convolve with a room response that decays by 60 dB in 0.1 to 1.5 s, as in a small office up to a hall."""
    decay_samples = SAMPLE_RATE * np.exp(rng.uniform(np.log(0.1), np.log(1.5)))
    offsets = np.arange(min(int(decay_samples), len(samples)))
    response = rng.standard_normal(len(offsets)) * 10 ** (-3 * offsets / decay_samples)
    response = uniform_filter1d(response, int(rng.integers(1, 4)))  # walls absorb high frequencies
    response *= rng.uniform(0.1, 1.5) / np.linalg.norm(response)
    return samples + fftconvolve(samples, response)[: len(samples)]


def _add_colored_noise(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Add noise whose spectrum is between white and brown."""
    frequencies = rfftfreq(len(samples), 1 / SAMPLE_RATE)
    spectrum = rfft(rng.standard_normal(len(samples)))
    exponent = max(rng.uniform(-0.4, 1), 0)
    noise = irfft(spectrum / (frequencies + 50) ** exponent, len(samples))
    return mix_at_snr(samples, noise, snr_db=rng.uniform(3, 40))


def _suppress_noise(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Apply spectral subtraction, then a noise gate."""
    _, _, spectrum = stft(samples, nperseg=512)
    power = np.abs(spectrum) ** 2 + 1e-20
    noise_floor = np.quantile(power, rng.uniform(0.2, 0.5), axis=1, keepdims=True)
    gain = np.maximum(1 - noise_floor / power, rng.uniform(0.03, 0.3))
    _, denoised = istft(spectrum * gain)
    denoised = denoised[: len(samples)]
    envelope = uniform_filter1d(np.abs(denoised), 320)
    is_gate_open = envelope > envelope.max() * rng.uniform(0, 0.1)
    return denoised * (1e-3 + uniform_filter1d(is_gate_open.astype(np.float32), 160))


def _drop_packets(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Silence each 20 ms packet with one probability, which is between 0.02 and 0.15."""
    packet_count = len(samples) // PACKET_SAMPLES + 1
    is_received = rng.random(packet_count) >= rng.uniform(0.02, 0.15)
    return samples * np.repeat(is_received, PACKET_SAMPLES)[: len(samples)]


def augment_shared_audio(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Simulate a room, a microphone, a codec and packet loss, in that order."""
    sample_count = len(samples)
    if rng.random() < 0.1:
        samples = _truncate_speech(samples, rng)
    if rng.random() < 0.15:
        music = _synthesize_music(sample_count, rng)
        samples = mix_at_snr(samples, music, snr_db=rng.uniform(0, 20))
    if rng.random() < 0.25:
        samples = _add_reverberation(samples, rng)
    if rng.random() < 0.3:
        samples = _add_colored_noise(samples, rng)
    if rng.random() < 0.12:
        samples = _suppress_noise(samples, rng)

    frequencies = rfftfreq(sample_count, 1 / SAMPLE_RATE)
    band_gains_db = rng.uniform(-5, 5, len(EQUALIZER_FREQUENCIES))
    gain = 10 ** (np.interp(frequencies, EQUALIZER_FREQUENCIES, band_gains_db) / 20)
    is_telephone = rng.random() < 0.1
    if is_telephone or rng.random() < 0.2:
        cutoff_frequency = rng.uniform(3400, 3900) if is_telephone else rng.uniform(4000, 7900)
        gain = gain / (1 + (frequencies / cutoff_frequency) ** 60)
    samples = irfft(rfft(samples) * gain, sample_count)
    if rng.random() < 0.1:
        clipping_level = np.abs(samples).max() * rng.uniform(0.4, 0.9)
        samples = np.clip(samples, -clipping_level, clipping_level)

    if is_telephone:  # at these bit rates, Opus is a narrowband predictive codec, like GSM
        samples = roundtrip_audio_codec(samples, "libopus", int(rng.integers(7_000, 13_000)))
    elif rng.random() < 0.35:
        codec = str(rng.choice(list(BIT_RATES), p=[0.5, 0.2, 0.3]))
        samples = roundtrip_audio_codec(samples, codec, int(rng.integers(*BIT_RATES[codec])))
    if rng.random() < 0.06:
        samples = _drop_packets(samples, rng)
    return samples.astype(np.float32)
