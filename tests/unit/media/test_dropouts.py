"""Speech detection and concealment on audio with lost packets."""

import numpy as np
import pytest
from scipy.io import wavfile
from scipy.signal import resample_poly

from avdetect.data.toy import synthesize_toy_voice
from avdetect.media.audio import SAMPLE_RATE, assemble_waveform
from avdetect.media.dropouts import conceal_dropouts, find_dropouts
from avdetect.media.reader import Media
from avdetect.media.speech import compute_speech_fraction, find_speech_segments
from helpers.clips import NOISE, read_windows
from helpers.paths import SHARED_DIRECTORY

TIMES = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
VOICE = synthesize_toy_voice(3, seed=4)
NOTE_FREQUENCIES = 196 * 2 ** (np.floor(TIMES * 4) * 7 % 12 / 12)
NON_SPEECH = {
    "tone": 0.3 * np.sin(2 * np.pi * 440 * TIMES),
    "dtmf": 0.2 * (np.sin(2 * np.pi * 697 * TIMES) + np.sin(2 * np.pi * 1209 * TIMES)) * (TIMES % 0.2 < 0.1),
    "melody": sum(0.2 / harmonic * np.sin(2 * np.pi * harmonic * NOTE_FREQUENCIES * TIMES) for harmonic in (1, 2, 3)),
    "noise": NOISE,
}
# The packet duration in seconds, and the probability that a packet is lost.
LOSS_PATTERNS = [(0.01, 0.2), (0.02, 0.1), (0.02, 0.25), (0.03, 0.15), (0.06, 0.15)]


def drop_packets(samples, packet_seconds, loss_probability, sample_rate=SAMPLE_RATE):
    packet_indices = (np.arange(len(samples)) + 37) // round(packet_seconds * sample_rate)
    received_mask = np.random.default_rng(0).random(packet_indices[-1] + 1) >= loss_probability
    return (samples * received_mask[packet_indices]).astype(np.float32)


def measure_speech_fraction(samples):
    return compute_speech_fraction(find_speech_segments(samples), 0, len(samples))


@pytest.fixture(scope="module", params=["toy", "grid/s1/bbaf2n.mpg", "hidf/real/c00025.mp4"])
def speech(request):
    if request.param == "toy":
        return VOICE
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs the real clips in ../shared")
    return assemble_waveform(Media(SHARED_DIRECTORY / "data/clips" / request.param).read_audio(), 0, len(TIMES))


@pytest.mark.parametrize("pattern", LOSS_PATTERNS, ids=str)
def test_speech_with_lost_packets_is_found(speech, pattern):
    expected_fraction = measure_speech_fraction(speech)
    assert expected_fraction > 0.3
    assert measure_speech_fraction(drop_packets(speech, *pattern)) > 0.8 * expected_fraction


def test_packets_lost_at_telephone_rate_are_concealed(speech):
    received = drop_packets(resample_poly(speech, 1, 2), 0.02, 0.15, sample_rate=8000)
    assert measure_speech_fraction(resample_poly(received, 2, 1)) > 0.8 * measure_speech_fraction(speech)


def test_intact_speech_is_unchanged(speech):
    np.testing.assert_array_equal(conceal_dropouts(speech), speech)


@pytest.mark.parametrize("pattern", LOSS_PATTERNS, ids=str)
@pytest.mark.parametrize("name", NON_SPEECH)
def test_non_speech_with_lost_packets_is_not_speech(name, pattern):
    assert find_speech_segments(drop_packets(NON_SPEECH[name], *pattern)) == []


def test_only_short_recurring_silences_are_dropouts():
    samples = NON_SPEECH["tone"].copy()
    for start, end in [(1600, 1920), (8000, 8640), (12_000, 16_000), (40_000, 40_320)]:
        samples[start:end] = 0
    assert find_dropouts(samples) == [(1600, 1920), (8000, 8640)]
    np.testing.assert_allclose(conceal_dropouts(samples)[:12_000], NON_SPEECH["tone"][:12_000], atol=0.02)


def test_silences_in_background_noise_are_not_dropouts():
    background = drop_packets(NOISE[:8000] / 1000, 0.02, 0.25)
    assert find_dropouts(background)
    assert find_dropouts(np.r_[NON_SPEECH["tone"][:8000], np.zeros(4000), background]) == []


def test_windows_are_concealed_and_keep_the_received_packets(tmp_path):
    received = drop_packets(VOICE, 0.02, 0.15)
    wavfile.write(tmp_path / "a.wav", SAMPLE_RATE, received)
    windows, _ = read_windows(tmp_path / "a.wav")
    assert [window.weak for window in windows] == [None] * 3
    for window in windows:
        original = received[round(window.start * SAMPLE_RATE) :][:SAMPLE_RATE]
        audio = window.inputs["audio"]
        assert np.mean(audio == 0) < np.mean(original == 0) / 2
        assert np.mean(audio == original) > 0.7
