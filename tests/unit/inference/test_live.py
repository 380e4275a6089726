"""Live sessions: agreement with file scoring, missing or late input, and input validation."""

import numpy as np
import pytest

import avdetect
from avdetect.data.toy import FPS, synthesize_toy_voice, toy_frames
from avdetect.inference.live_input import MAX_EVENTS_PER_SECOND
from avdetect.inference.prediction import ClipPrediction
from avdetect.media.audio import SAMPLE_RATE, AudioChunk
from avdetect.media.frame import Frame
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import Window
from avdetect.recipes.shield import ShieldRecipe
from avdetect.utils.errors import AvdetectError

BLANK_FRAME = np.zeros((64, 64, 3), np.uint8)
CHUNK_SAMPLES = 1600


def make_events(frames=(), waveform=(), origin=0.0, audio_lag=0.0):
    """Return the events of a call in arrival order, with the audio arriving `audio_lag` seconds late."""
    events = [Frame.from_rgb(origin + index / FPS, rgb) for index, rgb in enumerate(frames)]
    for offset in range(0, len(waveform), CHUNK_SAMPLES):
        events.append(AudioChunk(origin + offset / SAMPLE_RATE, waveform[offset : offset + CHUNK_SAMPLES]))
    return sorted(events, key=lambda event: event.time + audio_lag * isinstance(event, AudioChunk))


def run_session(session, events):
    updates = [update for event in events for update in session.add_event(event)]
    return updates + session.finish()


@pytest.fixture(scope="module")
def fake_frames():
    return list(toy_frames(4, fake=True))


@pytest.fixture(scope="module")
def fake_waveform():
    return synthesize_toy_voice(4, fake=True)


@pytest.fixture(scope="module")
def shield_detector(toy_shield):
    with avdetect.load(toy_shield, "cpu") as detector:
        yield detector


@pytest.mark.parametrize("fixture_name", ["detector", pytest.param("shield_detector", marks=pytest.mark.network)])
def test_live_scores_match_file_scores(fixture_name, request, fake_frames, fake_waveform, tmp_path):
    detector = request.getfixturevalue(fixture_name)
    clip_path = write_clip(tmp_path / "a.mp4", fake_frames, fake_waveform)
    expected = detector.score(clip_path)
    updates = run_session(detector.live(), Media(clip_path).read_events())
    assert [(update.status, update.start, update.end) for update in updates] == [("valid", 0, 2), ("valid", 0, 4)]
    last_update = updates[-1]
    assert last_update.logit == pytest.approx(expected.logit, abs=1e-4)
    assert last_update.streams == pytest.approx(expected.streams, abs=1e-5)
    expected_scores = [window.score for window in expected.windows]
    assert [window.score for window in last_update.windows] == pytest.approx(expected_scores, abs=1e-5)
    assert last_update.verdict == expected.verdict


def test_sliding_windows_reuse_cnn_features(shield_detector, tmp_path, monkeypatch):
    monkeypatch.setattr(shield_detector, "recipe", ShieldRecipe())
    # The face is static and a corner of its crop changes, so every frame differs while the crop box stays fixed.
    monkeypatch.setattr("avdetect.recipes.shield.is_static_face", lambda patches: False)
    frames = [next(toy_frames(1)).copy() for _ in range(24)]
    for index, frame in enumerate(frames):
        frame[110:116, :6] = 10 * index
    options = {"fps": 2, "video_options": {"qp": "0"}}
    call_path = write_clip(tmp_path / "call.mp4", frames, **options)
    last_window_path = write_clip(tmp_path / "last-window.mp4", frames[4:], **options)
    [window] = [item for item in shield_detector.recipe.read(last_window_path) if isinstance(item, Window)]
    predicted = shield_detector.engine.submit_window(window).result()
    expected = shield_detector.postprocessor.build_result(ClipPrediction("", windows=[predicted]))

    batch_sizes = []
    first_layer = shield_detector.model.network.cnn[0]
    with first_layer.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))):
        updates = run_session(shield_detector.live(), Media(call_path).read_events())
    assert [update.status for update in updates] == ["analyzing"] * 4 + ["valid"] * 2
    assert [update.score for update in updates[:4]] == [None] * 4
    assert (updates[-1].start, updates[-1].end) == (2, 12)
    assert updates[-1].logit == pytest.approx(expected.logit, abs=1e-4)
    assert sum(batch_sizes) == 24


def test_audio_lag_and_unix_timestamps_do_not_change_scores(detector, fake_frames, fake_waveform):
    frames = fake_frames[: 2 * FPS]
    waveform = fake_waveform[: 2 * SAMPLE_RATE]
    [expected] = run_session(detector.live(), make_events(frames, waveform))
    [update] = run_session(detector.live(), make_events(frames, waveform, origin=1.7e9, audio_lag=0.6))
    assert update.streams == pytest.approx(expected.streams, abs=1e-5)
    assert update.notes == expected.notes


def test_audio_beyond_max_lag_is_reported(detector, fake_waveform):
    updates = run_session(detector.live(), make_events([BLANK_FRAME] * 4 * FPS, fake_waveform, audio_lag=1.5))
    assert "too late" in " ".join(updates[0].notes)


@pytest.mark.parametrize(
    ("waveform", "expected_note"),
    [(np.zeros(2 * SAMPLE_RATE, np.float32), "the audio is muted"), ((), "no audio arrived")],
    ids=["muted", "absent"],
)
def test_video_is_scored_without_audio(detector, fake_frames, waveform, expected_note):
    [update] = run_session(detector.live(), make_events(fake_frames[: 2 * FPS], waveform))
    assert update.status == "valid"
    assert expected_note in update.notes
    assert update.streams["audio"] is None
    assert update.streams["video"] is not None


def test_frozen_video_scores_only_audio(detector, fake_frames, fake_waveform):
    frozen_frames = [fake_frames[0]] * 2 * FPS
    [update] = run_session(detector.live(), make_events(frozen_frames, fake_waveform[: 2 * SAMPLE_RATE]))
    assert update.status == "valid"
    assert "left out where the face is a still picture" in update.notes
    assert update.streams["video"] is None
    assert update.streams["audio"] is not None


def test_frozen_video_without_audio_is_unavailable(detector, fake_frames):
    [update] = run_session(detector.live(), make_events([fake_frames[0]] * 2 * FPS))
    assert (update.status, update.score, update.verdict) == ("unavailable", None, None)
    assert update.reason == "the face is a still picture; no audio arrived"


def test_gaps_are_reported_and_old_windows_expire(detector):
    waveform = synthesize_toy_voice(14)
    waveform[2 * SAMPLE_RATE : 12 * SAMPLE_RATE] = 0
    updates = run_session(detector.live(), make_events(waveform=waveform))
    assert [update.status for update in updates] == ["valid", *["unavailable"] * 5, "valid"]
    assert updates[1].reason == "no video arrived; the audio is muted"
    assert [window.start for window in updates[-1].windows] == [12, 13]
    assert "8.0 s of the last 10 s had nothing to judge" in updates[-1].notes


def test_dropped_input_is_reported_and_rules_out_real(detector):
    session = detector.live()
    session.add_frame(0, BLANK_FRAME)
    updates = session.record_dropped_input(4.5)
    assert [(update.status, update.reason_codes) for update in updates] == [
        ("unavailable", [ReasonCode.OVERLOADED])
    ] * 2
    [update] = run_session(session, make_events(waveform=synthesize_toy_voice(1.5), origin=4.5))
    assert update.status == "valid"
    assert ReasonCode.OVERLOADED in update.reason_codes
    assert update.verdict != "real"


def test_invalid_input_is_rejected_and_session_continues(detector):
    session = detector.live()
    waveform = synthesize_toy_voice(2)
    session.add_frame(100, BLANK_FRAME)
    cases = [
        ("finite", session.add_frame, float("nan"), BLANK_FRAME),
        ("finite", session.add_audio, float("inf"), waveform[:100]),
        ("gap between timestamps", session.add_frame, 1e6, BLANK_FRAME),
        ("gap between timestamps", session.add_audio, 0, waveform[:100]),
        ("must not decrease", session.add_frame, 99, BLANK_FRAME),
        ("uint8", session.add_frame, 100, BLANK_FRAME / 255),
        ("1920×1080", session.add_frame, 100, np.zeros((2160, 3840, 3), np.uint8)),
        ("finite", session.add_audio, 100, np.full(100, np.nan)),
        ("within ±1", session.add_audio, 100, waveform[:8000] * 32767),
        ("at most 1 s", session.add_audio, 100, waveform),
        ("mono", session.add_audio, 100, np.zeros((100, 2))),
    ]
    for message, add_input, time, array in cases:
        with pytest.raises(AvdetectError, match=message):
            add_input(time, array)
    updates = run_session(session, make_events(waveform=waveform, origin=100))
    assert [update.status for update in updates] == ["valid"]


@pytest.mark.parametrize(("shape", "max_frame_count"), [((64, 64, 3), MAX_EVENTS_PER_SECOND), ((1080, 1920, 3), 32)])
def test_repeated_timestamp_reaches_rate_limit(detector, shape, max_frame_count):
    session = detector.live()
    frame = Frame.from_rgb(0, np.zeros(shape, np.uint8))
    for _ in range(max_frame_count):
        session.add_event(frame)
    with pytest.raises(AvdetectError, match="too much video"):
        session.add_event(frame)
