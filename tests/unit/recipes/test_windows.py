from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.media.audio import AudioChunk, assemble_waveform, resample_audio
from avdetect.media.frame import Frame
from avdetect.media.reader import Media
from avdetect.media.slots import MAX_HOLD_SECONDS, TIMESTAMP_TOLERANCE, SlotBuffer
from avdetect.media.speech import is_speech
from avdetect.media.writer import write_clip
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import select_evenly_spaced
from avdetect.recipes.talking import MIN_TAIL_FRACTION, TalkingRecipe
from helpers.clips import NOISE, make_indexed_frame, read_frame_index, read_windows, write_test_clip

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
FACES = list(toy_frames(4))
VOICE = synthesize_toy_voice(4)


@seeded
@given(st.floats(0.01, 500), st.integers(4, 60), st.sampled_from([10, 25, 29.97]))
def test_windows_tile_any_duration(duration, frames, fps):
    recipe = TalkingRecipe(fps=fps, frames=frames, crop_frames=None)
    starts = recipe.compute_window_starts(duration)
    assert starts[0] == 0 and all(0 < b - a <= recipe.seconds + 1e-6 for a, b in pairwise(starts))
    assert duration - (starts[-1] + recipe.seconds) < max(MIN_TAIL_FRACTION * recipe.seconds, 1 / fps) + 1e-6
    assert len(starts) == 1 or starts[-1] + recipe.seconds <= duration + 1 / fps + 1e-6


@seeded
@given(st.integers(1, 500), st.integers(1, 50))
def test_sampled_indices_are_distinct_and_evenly_spaced(count, limit):
    indices = select_evenly_spaced(count, limit)
    assert len(set(indices)) == min(count, limit) and indices[0] >= 0 and indices[-1] < count
    assert np.diff([-1, *indices, count]).max() <= count / limit + 1


@seeded
@given(st.lists(st.integers(11, 700), min_size=1, max_size=60), st.integers(0, 5000), st.integers(100, 9000))
def test_slot_has_nearest_frames_and_exact_audio(gaps, delay, chunk):
    times = np.cumsum(gaps) / 1000
    ramp = np.arange(1, 48_001, dtype=np.float32)
    events = [Frame.from_rgb(time, np.zeros((2, 2, 3), np.uint8)) for time in times]
    events += [
        AudioChunk((delay + offset) / 16_000, ramp[offset : offset + chunk]) for offset in range(0, len(ramp), chunk)
    ]
    slots = list(SlotBuffer([0, 1, 1.6], 25, 25, 16_000).split_events(sorted(events, key=lambda event: event.time)))
    assert [slot.start for slot in slots] == [0, 1, 1.6]
    for slot in slots:
        guaranteed_count = round((1 - TIMESTAMP_TOLERANCE) * 16_000)
        expected = np.pad(ramp, (delay, 0))[round(slot.start * 16_000) :]
        assert np.array_equal(slot.samples[:guaranteed_count], expected[:guaranteed_count])
        inside = times[(times >= slot.start - TIMESTAMP_TOLERANCE) & (times < slot.start + 1 - TIMESTAMP_TOLERANCE)]
        for step, frame in zip(slot.start + np.arange(25) / 25, slot.frames, strict=True):
            min_distance = np.abs(inside - step).min(initial=np.inf)
            if frame:
                assert abs(frame.time - step) <= min(min_distance + 2 * TIMESTAMP_TOLERANCE, MAX_HOLD_SECONDS)
            else:
                assert min_distance > MAX_HOLD_SECONDS - 2 * TIMESTAMP_TOLERANCE


@seeded
@given(st.lists(st.tuples(st.sampled_from([8000, 16_000, 44_100]), st.sampled_from([0, 0.05, 1])), max_size=6))
def test_audio_timing_survives_gaps_and_rate_changes(segments):
    frames = []
    clicks = []
    time = 7.0
    for rate, gap in segments:
        time += gap
        samples = np.zeros((1, rate // 10), np.float32)
        samples[0, rate // 20] = 1
        frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
        frame.sample_rate = rate
        frame.pts = round(time * rate)
        frame.time_base = Fraction(1, rate)
        frames.append(frame)
        clicks.append(round((time - 7 + 0.05) * 16_000))
        time += 0.1
    waveform = assemble_waveform(resample_audio(frames, 7.0), 0, 7 * 16_000)
    assert all(abs(waveform[click - 700 : click + 700].argmax() - 700) <= 2 for click in clicks)


@settings(seeded, max_examples=20)
@given(
    st.lists(st.integers(1, 6), min_size=5, max_size=60),
    st.integers(0, 100_000),
    st.sampled_from(["mp4", "mkv", "ts"]),
    st.lists(st.floats(0, 1), min_size=1, max_size=4),
)
def test_variable_frame_rate_in_each_container(tmp_path_factory, gaps, start, suffix, fractions):
    times = (np.cumsum(gaps) - gaps[0]) / 25
    path = tmp_path_factory.mktemp("uneven") / f"a.{suffix}"
    media = Media(write_test_clip(path, map(make_indexed_frame, range(len(gaps))), (), times=times + start / 25))
    assert [frame.time for frame in media.frames()] == pytest.approx(times, abs=0.002)
    targets = np.array(fractions) * times[-1]
    sampled = {read_frame_index(frame): frame.time for frame in media.frames(targets)}
    for index in np.abs(times - targets[:, None]).argmin(axis=1):
        assert sampled[index] == pytest.approx(times[index], abs=0.002)


def test_window_audio_matches_its_span(tmp_path):
    windows, notes = read_windows(
        write_test_clip(tmp_path / "a.mkv", FACES[:75], [VOICE[:32_000]], audio="flac", audio_start=1)
    )
    assert ["audio" in window.inputs for window in windows] == [False, True, True] and notes == ""
    assert windows[2].inputs["audio"][20:-20] == pytest.approx(VOICE[16_020:31_980], abs=0.003)


@pytest.mark.parametrize("fps", [25, 30])
def test_sampled_windows_match_full_read(tmp_path, fps):
    path = write_clip(tmp_path / "a.mp4", FACES, VOICE[: 1_600_000 // fps], fps, video_options={"g": "20"})
    windows_by_start = {window.start: window for window in read_windows(path)[0]}
    sampled, _ = read_windows(path, limit=2)
    assert len(sampled) == 2 < len(windows_by_start)
    for window in sampled:
        assert list(window.inputs) == ["video", "landmarks", "audio"]
        assert all(
            np.array_equal(value, windows_by_start[window.start].inputs[name]) for name, value in window.inputs.items()
        )


def test_live_windows_match_file_windows(tmp_path):
    path = write_clip(tmp_path / "a.mp4", FACES[:50], VOICE[:32_000])
    windower = TalkingRecipe().create_live_windower()
    live = [window for event in Media(path).read_events() for window in windower.push(event)] + windower.advance(2)
    for actual, expected in zip(live, read_windows(path)[0], strict=True):
        assert all(np.array_equal(value, actual.inputs[name]) for name, value in expected.inputs.items())


@pytest.mark.parametrize(
    ("samples", "note"),
    [
        (None, "the file has no audio"),
        (0 * VOICE[:16_000], "the audio is muted"),
        (NOISE[:16_000], "the audio holds no speech"),
        (VOICE[:16_000] / 100, ""),
    ],
    ids=["absent", "muted", "noise", "quiet"],
)
def test_missing_audio_is_noted_and_quiet_audio_is_used(tmp_path, samples, note):
    (window,), notes = read_windows(write_clip(tmp_path / "a.mp4", FACES[:25], samples))
    assert notes == note and ("audio" in window.inputs) == (not note)


def test_hum_and_click_are_not_speech():
    hum = np.sin(np.arange(16_000) / 50)
    assert not is_speech(hum) and not is_speech(hum / 1000 + np.pad(NOISE[:2000], 7000))


@pytest.mark.parametrize(("step", "skip_reason"), [(3, None), (12, ReasonCode.FRAME_RATE_TOO_LOW)])
def test_low_frame_rates(tmp_path, step, skip_reason):
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", FACES[:50:step], fps=25 / step))
    assert windows[0].weak == skip_reason


def test_slide_show_faces_are_reported(tmp_path):
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", FACES[::25], fps=1))
    assert [(window.face, window.weak) for window in windows] == [(0, ReasonCode.FRAME_RATE_TOO_LOW)] * 4


def test_small_moving_face_on_static_background_is_not_static(tmp_path):
    frames = np.full((25, 1080, 1920, 3), 110, np.uint8)
    frames[:, 400:656, 800:1056] = FACES[0]
    frames[:, 500:570, 900:960] = [frame[100:170, 100:160] for frame in toy_frames(1)]
    (window,), _ = read_windows(write_clip(tmp_path / "a.mp4", frames))
    assert window.weak is None


def test_long_gap_is_skipped_and_noted(tmp_path):
    times = np.arange(100) / 25 + 40_000 * (np.arange(100) >= 50)
    path = write_test_clip(tmp_path / "a.mkv", FACES, (), times=times)
    windows, notes = read_windows(path)
    assert [window.start for window in windows] == [0, 1, 40_002, 40_003] and "nothing is recorded" in notes
    assert len(read_windows(path, limit=2)[0]) == 2
