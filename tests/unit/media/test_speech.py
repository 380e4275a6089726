import numpy as np
import pytest
from scipy.io import wavfile

from avdetect.data.toy import synthesize_toy_voice
from avdetect.reasons import ReasonCode
from avdetect.utils.errors import Unavailable
from helpers.clips import NOISE, read_windows

VOICE = synthesize_toy_voice(3)
TIMES = np.arange(64_000) / 16_000
PITCH = 220 * 2 ** (np.floor(TIMES * 3) * 5 % 12 / 12)


def read_waveform_windows(directory, samples, limit=None):
    wavfile.write(directory / "a.wav", 16_000, samples.astype(np.float32))
    return read_windows(directory / "a.wav", limit)[0]


@pytest.mark.parametrize(
    "samples",
    [
        0.4 * np.sin(2 * np.pi * PITCH * TIMES) * np.exp(-9 * (TIMES % (1 / 3))),
        0.3 * np.sin(2 * np.pi * (3000 * TIMES + 20 * np.sin(40 * TIMES))) * (TIMES % 0.5 < 0.2),
        NOISE * (TIMES[:48_000] % 0.6 < 0.25),
    ],
    ids=["tune", "birdsong", "bursts"],
)
def test_non_speech_audio_is_unavailable(tmp_path, samples):
    with pytest.raises(Unavailable, match="holds no speech"):
        read_waveform_windows(tmp_path, samples)


def test_speech_is_found_in_white_noise(tmp_path):
    noise = np.random.default_rng(0).normal(0, VOICE.std() / 10, len(VOICE))
    assert sum(not window.weak for window in read_waveform_windows(tmp_path, VOICE + noise)) >= 2


@pytest.mark.parametrize(("repeats", "before", "after"), [(1, 9601, 16_000), (1, 0, 400_000), (15, 333_333, 777)])
def test_silence_padding_does_not_change_windows(tmp_path, repeats, before, after):
    voice = np.tile(VOICE, repeats)
    unpadded = read_waveform_windows(tmp_path, voice)
    padded = read_waveform_windows(tmp_path, np.pad(voice, (before, after)))
    assert len(unpadded) >= 2.5 * repeats
    for expected, actual in zip(unpadded, padded, strict=True):
        assert np.array_equal(expected.inputs["audio"], actual.inputs["audio"])
        assert actual.start - expected.start == pytest.approx(before / 16_000)


def test_sparse_and_quiet_speech_is_located(tmp_path):
    samples = np.zeros(60 * 16_000)
    for second, gain in ((2, 1), (12, 0.03), (21.5, 1), (57, 1)):
        samples[round(second * 16_000) :][:16_000] = gain * VOICE[:16_000]
    windows = read_waveform_windows(tmp_path, samples)
    assert [window.start for window in windows] == pytest.approx([2, 12, 21.5, 57], abs=0.3)
    assert not any(window.weak for window in windows)
    assert [window.start for window in read_waveform_windows(tmp_path, samples, limit=2)] == [
        window.start for window in windows[1::2]
    ]


def test_single_word_is_too_brief(tmp_path):
    (window,) = read_waveform_windows(tmp_path, np.pad(VOICE[:8000], 20_000))
    assert (window.voice, window.weak) == (0, ReasonCode.SPEECH_TOO_BRIEF)
