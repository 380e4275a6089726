import numpy as np
import pytest
from scipy.signal import correlate

from avdetect.data import augment, augment_audio
from avdetect.media.audio import SAMPLE_RATE

SEEDS = range(5)
NOISE_FRAMES = np.random.default_rng(0).integers(64, 192, (4, 96, 128, 3), np.uint8)
NOISE_AUDIO = np.random.default_rng(0).normal(0, 0.1, 20 * SAMPLE_RATE + 7).astype(np.float32)


def sharpen_mildly(frames, rng):
    return augment.sharpen_frames(frames, sigma=rng.uniform(0.8, 2.5), amount=0.3)


@pytest.mark.parametrize(
    "transform", [augment._mix_with_shifted_copies, sharpen_mildly, augment._simulate_screen_recapture]
)
@pytest.mark.parametrize("seed", SEEDS)
def test_video_transform_preserves_shape_dtype_and_timing(transform, seed):
    output = transform(NOISE_FRAMES, np.random.default_rng(seed))
    assert output.shape == NOISE_FRAMES.shape
    assert output.dtype == np.uint8
    # Each output frame depends only on the input frame at the same index.
    for index, frame in enumerate(NOISE_FRAMES):
        np.testing.assert_array_equal(output[index], transform(frame[None], np.random.default_rng(seed))[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_shifted_copies_blur_without_changing_brightness(seed):
    output = augment._mix_with_shifted_copies(NOISE_FRAMES, np.random.default_rng(seed))
    assert output.std() < 0.9 * NOISE_FRAMES.std()
    assert output.mean() == pytest.approx(NOISE_FRAMES.mean(), abs=0.5)


def test_sharpening_overshoots_only_near_edges():
    frames = np.full((1, 8, 64, 3), 100, np.uint8)
    frames[:, :, 32:] = 150
    row = augment.sharpen_frames(frames, sigma=1.5, amount=1)[0, 0, :, 0]
    assert row[31] < 90
    assert row[32] > 160
    assert row[[0, 20, 44, 63]].tolist() == [100, 100, 150, 150]


@pytest.mark.parametrize("seed", SEEDS)
def test_screen_recapture_adds_periodic_grid(seed):
    output = augment._simulate_screen_recapture(np.full((1, 96, 128, 3), 128, np.uint8), np.random.default_rng(seed))
    row = output[0, 0, :, 0].astype(float)
    amplitudes = np.abs(np.fft.rfft(row - row.mean()))
    assert amplitudes.max() > 10 * np.median(amplitudes)
    assert len(row) / amplitudes.argmax() < 6.5  # the period in pixels


@pytest.mark.parametrize("seed", SEEDS)
def test_reverberation_adds_decaying_tail_after_direct_path(seed):
    impulse = np.zeros(2 * SAMPLE_RATE, np.float32)
    impulse[100] = 1
    output = augment_audio._add_reverberation(impulse, np.random.default_rng(seed))
    assert output.shape == impulse.shape
    assert output.argmax() == 100
    np.testing.assert_allclose(output[:100], 0, atol=1e-6)
    tail = (output - impulse)[100:]
    assert 0.1 <= np.linalg.norm(tail) <= 1.5
    assert np.linalg.norm(tail[SAMPLE_RATE:]) < 0.02 * np.linalg.norm(tail)


@pytest.mark.parametrize("seed", SEEDS)
def test_packet_loss_silences_complete_packets(seed):
    output = augment_audio._drop_packets(NOISE_AUDIO, np.random.default_rng(seed))
    assert output.dtype == np.float32
    is_lost = np.repeat(output[:: augment_audio.PACKET_SAMPLES] == 0, augment_audio.PACKET_SAMPLES)[: len(output)]
    np.testing.assert_array_equal(output, np.where(is_lost, 0, NOISE_AUDIO))
    assert 0.01 < is_lost.mean() < 0.2


@pytest.mark.parametrize("name", ["_add_reverberation", "_drop_packets"])
def test_shared_audio_preserves_shape_dtype_and_timing(monkeypatch, name):
    samples = NOISE_AUDIO[:4000]
    transform = getattr(augment_audio, name)
    applied_seeds = []
    monkeypatch.setattr(augment_audio, name, lambda *arguments: applied_seeds.append(seed) or transform(*arguments))
    for seed in range(40):
        output = augment_audio.augment_shared_audio(samples, np.random.default_rng(seed))
        assert output.shape == samples.shape
        assert output.dtype == np.float32
        lag = correlate(output, samples).argmax() - (len(samples) - 1)
        assert abs(lag) <= 2
    assert applied_seeds
