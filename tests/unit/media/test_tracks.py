"""Files with several tracks or channels, copies in other containers, and segments that do not decode."""

from contextlib import ExitStack
from fractions import Fraction

import av
import numpy as np
import pytest
from scipy.io import wavfile

from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import Window
from avdetect.recipes.shield import ShieldRecipe
from avdetect.recipes.talking import TalkingRecipe
from helpers.clips import NOISE, read_windows, write_test_clip

FACES = list(toy_frames(3))
VOICE = synthesize_toy_voice(2)
OTHER_VOICE = synthesize_toy_voice(2, seed=3)
ALTERNATING = np.r_[VOICE, 0 * OTHER_VOICE], np.r_[0 * VOICE, OTHER_VOICE]


def copy_streams(target, *sources):
    with ExitStack() as stack:
        inputs = [stack.enter_context(av.open(source)) for source in sources]
        output = stack.enter_context(av.open(target, "w"))
        streams = [{s.index: output.add_stream_from_template(s) for s in source.streams} for source in inputs]
        packets = []
        for source, copies in zip(inputs, streams, strict=True):
            for packet in source.demux():
                if packet.size:
                    packet.stream = copies[packet.stream.index]
                    packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return target


def read_voices(path, limit=None):
    items = list(TalkingRecipe().read(path, limit))
    return sorted({item.voice for item in items if isinstance(item, Window)} - {None}), items[-1].voices


@pytest.mark.parametrize(
    ("left", "right", "is_call"),
    [
        (VOICE, OTHER_VOICE, True),
        (VOICE, OTHER_VOICE / 10, True),
        (*ALTERNATING, True),
        (ALTERNATING[0] + ALTERNATING[1] / 10, ALTERNATING[1] + ALTERNATING[0] / 10, True),
        (VOICE, VOICE, False),
        (VOICE, np.roll(VOICE, 40) / 5, False),
        (VOICE, -VOICE, False),
        (VOICE, 0 * VOICE, False),
    ],
    ids=["simultaneous", "quiet-channel", "alternating", "crosstalk", "centered", "spaced", "inverted", "one-sided"],
)
def test_call_has_two_voices_and_stereo_has_one(tmp_path, left, right, is_call):
    wavfile.write(tmp_path / "a.wav", 16_000, np.stack([left, right], axis=1))
    assert read_voices(tmp_path / "a.wav") == (([0, 1], ("left channel", "right channel")) if is_call else ([0], ()))


def test_speech_channel_is_not_mixed_with_noise_channel(tmp_path):
    noise = np.random.default_rng(0).normal(0, VOICE.std(), len(VOICE)).astype(np.float32)
    wavfile.write(tmp_path / "mono.wav", 16_000, VOICE)
    wavfile.write(tmp_path / "stereo.wav", 16_000, np.stack([noise, VOICE], axis=1))
    expected = read_windows(tmp_path / "mono.wav")[0][0].inputs["audio"]
    actual = read_windows(tmp_path / "stereo.wav")[0][0].inputs["audio"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_each_track_with_distinct_speech_is_a_voice(tmp_path):
    waveforms = [NOISE[:32_000], VOICE, np.roll(VOICE, 300) / 2, np.r_[VOICE[:16_000], OTHER_VOICE[16_000:]]]
    path = write_test_clip(tmp_path / "a.mkv", FACES[:50], waveforms, sample_rate=16_000)
    assert read_voices(path) == ([0, 1], ("audio track 2", "audio track 4"))
    assert [(window.face, window.voice) for window in read_windows(path)[0]] == [(0, 0), (None, 1)] * 2
    assert read_voices(path, limit=2) == ([0], ())


def test_video_tracks_are_read_except_thumbnails(tmp_path):
    thumbnail = write_clip(tmp_path / "thumbnail.mp4", FACES[:1])
    previews = write_clip(tmp_path / "previews.mp4", [frame[::2, ::2] for frame in FACES[:2]], fps=1)
    video = write_clip(tmp_path / "video.mp4", FACES[:50])
    path = copy_streams(tmp_path / "a.mkv", thumbnail, previews, video, video)
    assert Media(path).video_tracks == [2, 3]
    assert [(window.face, window.weak) for window in read_windows(path)[0]] == [(0, None), (1, None)] * 2
    assert [item.face for item in ShieldRecipe(frames=4).read(path) if isinstance(item, Window)] == [0, 1]


@pytest.mark.parametrize("fps", [25, Fraction(30_000, 1001)])
def test_remuxing_preserves_frames(tmp_path, fps):
    path = write_clip(tmp_path / "a.mp4", FACES[:45], VOICE[: int(45 / fps * 16_000)], fps)
    original = read_windows(path)[0]
    for suffix in ("mkv", "ts", "flv"):
        for expected, actual in zip(
            original, read_windows(copy_streams(tmp_path / f"a.{suffix}", path))[0], strict=True
        ):
            assert np.array_equal(expected.inputs["landmarks"], actual.inputs["landmarks"])
            assert np.array_equal(expected.inputs["video"], actual.inputs["video"])


def test_windows_align_to_first_frame_when_audio_starts_earlier(tmp_path):
    path = write_test_clip(
        tmp_path / "a.mkv", FACES[:25], [VOICE[:25_600]], audio="flac", times=np.arange(25) / 25 + 0.6
    )
    assert [(window.start, window.face) for window in read_windows(path)[0] if window.inputs] == [(0, None), (0.6, 0)]


@pytest.mark.parametrize(("kind", "reason"), [("video", ReasonCode.VIDEO_DAMAGED), ("audio", ReasonCode.AUDIO_DAMAGED)])
def test_damaged_segment_is_reported(tmp_path, kind, reason):
    path = write_test_clip(tmp_path / "a.mp4", FACES, [synthesize_toy_voice(3)], options={"x264-params": "scenecut=0"})
    with av.open(path) as source:
        packets = [p for p in source.demux(**{kind: 0}) if p.size and 1 <= p.pts * p.time_base < 2]
    with path.open("r+b") as file:
        for packet in packets:
            file.seek(packet.pos)
            file.write(b"\xff" * packet.size)
    damaged = [window for window in read_windows(path)[0] if window.weak == reason]
    assert all(window.face is window.voice is None and not window.inputs for window in damaged)
    assert (damaged[0].start, damaged[-1].end) == pytest.approx((1, 2), abs=0.3)


@pytest.mark.parametrize("tag", [b"none", b"dvh1"], ids=["unknown-codec", "dolby-vision-only"])
def test_undecodable_track_is_reported(tmp_path, tag):
    path = write_clip(tmp_path / "a.mp4", FACES[:50], VOICE)
    before, _, after = path.read_bytes().rpartition(b"avc1")
    path.write_bytes(before + tag + after)
    *audio_windows, unreadable = read_windows(path)[0]
    assert all(window.voice == 0 for window in audio_windows) and unreadable.weak == ReasonCode.VIDEO_TRACK_UNREADABLE
