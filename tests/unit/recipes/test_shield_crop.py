import subprocess
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image

from avdetect.benchmark.baseline_shield import compute_baseline_crop
from avdetect.faces import wide_crop
from avdetect.media.audio import AudioChunk
from avdetect.media.reader import Media
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import Progress, Window
from avdetect.recipes.shield import ShieldRecipe
from avdetect.utils.errors import AvdetectError, Unavailable
from helpers.clips import write_test_clip

PORTRAIT = np.asarray(Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
SHORT_RECIPE = ShieldRecipe(frames=4, timeline=True, min_seconds=1)


def draw_scene(size, time, zoom=0.9):
    """Return the portrait at `time`, oscillating over a gray background, with a mouth of varying brightness."""
    portrait = PORTRAIT.copy()
    portrait[265:295, 235:290] = portrait[265:295, 235:290] * (0.7 + 0.3 * np.cos(2 * time))
    scale = zoom * min(size) / len(PORTRAIT)
    transform = np.array([[scale, 0, size[0] * (0.15 + 0.1 * np.sin(time))], [0, scale, size[1] * 0.05]])
    return cv2.warpAffine(portrait, transform, size, borderValue=(90, 90, 90))


def write_scene_clip(
    path, seconds, size=(320, 180), fps=10, draw_frame=draw_scene, is_dropped=lambda time: False, crf=23
):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"preset": "superfast", "crf": str(crf), "g": "30"})
        stream.codec_context.width, stream.codec_context.height = size
        for index in range(round(seconds * fps)):
            if not is_dropped(index / fps):
                frame = av.VideoFrame.from_ndarray(draw_frame(size, float(index / fps)), "rgb24")
                frame.pts = index
                frame.time_base = 1 / Fraction(fps)
                container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_shield_windows(recipe, path, limit=None):
    return [item for item in recipe.read(path, limit) if isinstance(item, Window)]


def read_scored_windows(recipe, path):
    return [window for window in read_shield_windows(recipe, path) if window.inputs]


def get_spans(windows):
    return [(round(window.start, 3), round(window.end, 3)) for window in windows]


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    return write_scene_clip(tmp_path_factory.mktemp("shield") / "long.mp4", 14)


@pytest.mark.parametrize(
    ("size", "fps", "seconds"),
    [((1280, 720), 5, 10.4), ((1440, 900), 4, 10), ((270, 480), Fraction(30000, 1001), 11.3)],
)
def test_crops_match_two_pass_baseline(tmp_path, size, fps, seconds):
    path = write_scene_clip(tmp_path / "clip.mp4", seconds, size, fps)
    (window,) = read_scored_windows(ShieldRecipe(), path)
    np.testing.assert_array_equal(window.inputs["video"], compute_baseline_crop(path))
    assert window.inputs["video"].nbytes == 20 * 180 * 320 * 3
    assert (window.face, window.weak) == (0, None)


def test_window_is_central_and_box_contains_face(tmp_path):
    path = write_scene_clip(tmp_path / "clip.mp4", 3, (400, 400), draw_frame=lambda size, time: draw_scene(size, 0))
    (window,) = read_scored_windows(ShieldRecipe(frames=2), path)
    assert get_spans([window]) == [(1, 2)]
    left, top, right, bottom = window.box
    nose = 0.6 * 265 + 60, 0.6 * 220 + 20
    assert ((left + right) / 2, (top + bottom) / 2) == pytest.approx(nose, abs=15)


def test_timeline_covers_video_and_limit_samples_it(tmp_path):
    path = write_scene_clip(tmp_path / "clip.mp4", 7.5)
    all_windows = read_shield_windows(ShieldRecipe(frames=4).enable_full_read(), path)
    assert get_spans(all_windows) == [(0, 2), (2, 4), (4, 6), (5.5, 7.5)]
    for window, expected in zip(read_shield_windows(SHORT_RECIPE, path, limit=2), all_windows[1::2], strict=True):
        np.testing.assert_array_equal(window.inputs["video"], expected.inputs["video"])


def test_short_clip_requires_min_seconds(tmp_path):
    path = write_scene_clip(tmp_path / "clip.mp4", 1.5, fps=25)
    with pytest.raises(Unavailable, match=r"lasts 1\.52 s.*at least 10 s"):
        read_shield_windows(ShieldRecipe(), path)
    with pytest.raises(Unavailable, match="at least 2 s"):
        read_shield_windows(ShieldRecipe(min_seconds=2), path)
    (window,) = read_shield_windows(ShieldRecipe(min_seconds=1), path)
    assert get_spans([window]) == [(0, 1.52)]
    assert len({frame.tobytes() for frame in window.inputs["video"]}) == 20


def test_missing_frames_and_faces_are_noted(tmp_path):
    def draw_frame(size, time):
        return draw_scene(size, time) * (time < 4)

    path = write_scene_clip(tmp_path / "clip.mp4", 6, draw_frame=draw_frame, is_dropped=lambda time: 2.45 < time < 2.9)
    *items, last = SHORT_RECIPE.read(path)
    complete, incomplete = (item for item in items if isinstance(item, Window))
    assert get_spans([complete, incomplete]) == [(0, 2), (2, 4)] and complete.weak is None
    assert (incomplete.face, incomplete.weak, incomplete.inputs) == (0, ReasonCode.FRAMES_MISSING, {})
    assert isinstance(last, Progress) and last.tracks == ("video",)
    assert last.notes == [
        "frames are missing or late in 1 of 3 windows",
        "no face was found in 1 of 3 windows",
    ]
    with pytest.raises(Unavailable, match="no face was found"):
        read_shield_windows(
            SHORT_RECIPE, write_scene_clip(tmp_path / "dark.mp4", 2, draw_frame=lambda size, time: draw_frame(size, 5))
        )


def test_audio_only_file_is_unavailable(tmp_path):
    with av.open(tmp_path / "voice.wav", "w") as container:
        frame = av.AudioFrame.from_ndarray(np.ones((1, 8000), np.int16), layout="mono")
        frame.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", 8000, layout="mono").encode(frame))
    with pytest.raises(Unavailable, match="no video"):
        read_shield_windows(SHORT_RECIPE, tmp_path / "voice.wav")


def test_frozen_frame_is_static(tmp_path):
    path = write_scene_clip(tmp_path / "clip.mp4", 2, draw_frame=lambda size, time: draw_scene(size, 0), crf=0)
    assert [window.weak for window in read_shield_windows(SHORT_RECIPE, path)] == [ReasonCode.STATIC_FACE]


def test_panned_photograph_is_static(tmp_path):
    path = write_scene_clip(
        tmp_path / "clip.mp4", 2, draw_frame=lambda size, time: np.roll(draw_scene(size, 0), round(9 * time), axis=1)
    )
    assert [window.weak for window in read_shield_windows(SHORT_RECIPE, path)] == [ReasonCode.STATIC_FACE]


def test_video_outside_central_window_is_reported(tmp_path):
    path = write_scene_clip(tmp_path / "clip.mp4", 5)
    before, central, after = read_shield_windows(ShieldRecipe(frames=2), path)
    assert get_spans([before, central, after]) == [(0, 2), (2, 3), (3, 5)]
    assert before.weak is after.weak is ReasonCode.OUTSIDE_CENTRAL_WINDOW
    assert central.inputs and not before.inputs and not after.inputs


def test_faceless_motion_is_reported(tmp_path):
    def draw_frame(size, time):
        return draw_scene(size, time) if time < 1 else np.full((*size[::-1], 3), 100 * time, np.uint8)

    windows = read_shield_windows(
        ShieldRecipe(frames=2, timeline=True), write_scene_clip(tmp_path / "clip.mp4", 2, draw_frame=draw_frame)
    )
    assert [(window.face, window.weak) for window in windows] == [(0, None), (None, ReasonCode.NO_FACE_IN_MOVING_VIDEO)]


@pytest.mark.parametrize(("speed", "reason"), [(1, ReasonCode.SECONDARY_FACE), (0, ReasonCode.STATIC_FACE)])
def test_secondary_face_is_reported(tmp_path, speed, reason):
    def draw_frame(size, time):
        return np.hstack([draw_scene((320, 360), time), draw_scene((320, 360), speed * time, zoom=0.7)])

    path = write_scene_clip(tmp_path / "clip.mp4", 2, (640, 360), draw_frame=draw_frame)
    recipe = ShieldRecipe(frames=2, timeline=True)
    windows = read_shield_windows(recipe, path)
    assert [(window.face, window.weak) for window in windows] == [(0, None), (1, reason)] * 2
    assert windows[0].box[2] < 320 < windows[1].box[0] and not windows[1].inputs
    assert [window.face for window in read_shield_windows(recipe, path, limit=2)] == [0, 0]


def test_bt601_ignores_color_tag(tmp_path):
    def read_crops(matrix, bt601):
        images = [draw_scene((320, 180), index / 25) for index in range(25)]
        path = write_test_clip(tmp_path / "a.mkv", images, (), options={"colorspace": matrix, "qp": "0"})
        return read_shield_windows(ShieldRecipe(frames=2, bt601=bt601), path)[0].inputs["video"]

    assert np.array_equal(read_crops("bt709", True), read_crops("smpte170m", False))
    assert not np.array_equal(read_crops("bt709", True), read_crops("bt709", False))


def replay_live(recipe, path):
    windower = recipe.create_live_windower()
    media = Media(path)
    windows = windower.push(AudioChunk(0, np.zeros(160, np.float32)))
    for frame in media.frames():
        windows += windower.push(frame)
    return windows + windower.advance(media.duration)


def test_overlapping_live_windows_match_file_and_search_frames_once(long_clip, monkeypatch):
    (central,) = read_scored_windows(ShieldRecipe(), long_clip)
    first, last = read_shield_windows(ShieldRecipe().enable_full_read(), long_clip)
    searched = []
    search = wide_crop.detect_largest_face
    monkeypatch.setattr(wide_crop, "detect_largest_face", lambda gray: searched.append(gray.tobytes()) or search(gray))
    live = replay_live(ShieldRecipe(), long_clip)
    assert get_spans(live) == [(0, 10), (2, 12), (4, 14)]
    assert len(searched) == len(set(searched))
    for actual, expected in zip(live, (first, central, last), strict=True):
        np.testing.assert_array_equal(actual.inputs["video"], expected.inputs["video"])
        assert actual.box == expected.box


@pytest.mark.parametrize("recipe", [SHORT_RECIPE, ShieldRecipe(frames=10, interval=0.2, timeline=True)])
def test_tiled_live_windows_match_file(tmp_path, recipe):
    path = write_scene_clip(tmp_path / "clip.mp4", 4, fps=25)
    live = replay_live(recipe, path)
    assert get_spans(live) == [(0, 2), (2, 4)]
    for actual, expected in zip(live, read_shield_windows(recipe, path), strict=True):
        np.testing.assert_array_equal(actual.inputs["video"], expected.inputs["video"])


def test_incompatible_window_duration_rejects_live():
    with pytest.raises(AvdetectError, match="not 3 s"):
        ShieldRecipe(frames=6).create_live_windower()


def test_recipe_does_not_import_torch():
    check = "import sys, avdetect.recipes.shield; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
