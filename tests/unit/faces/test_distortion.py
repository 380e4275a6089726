"""Squeezed and stretched video, moving video without a face, and face ids across cuts."""

from itertools import islice

import cv2
import numpy as np
import pytest

from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.faces import aspect
from avdetect.media.frame import Frame, resize_image
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.reasons import ReasonCode
from avdetect.recipes.talking import TalkingRecipe
from helpers.clips import read_windows
from helpers.paths import SHARED_DIRECTORY

TALKER = list(toy_frames(1))
COVER = cv2.resize(np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8), (128, 128))
SHORT_WINDOWS = {"frames": 8, "crop_frames": (4,)}
needs_clips = pytest.mark.skipif(not SHARED_DIRECTORY.is_dir(), reason="needs the real clips in ../shared")


def read_grid_frames(name, frame_count=8):
    return [
        frame.rgb() for frame in islice(Media(SHARED_DIRECTORY / f"data/clips/grid/{name}.mpg").frames(), frame_count)
    ]


@pytest.mark.parametrize(
    ("x_scale", "y_scale"), [(1, 3.5), (1, 2), (2, 1), (3.5, 1)], ids=["squeezed", "narrow", "wide", "stretched"]
)
def test_distorted_face_is_cropped_at_restored_proportions(tmp_path, x_scale, y_scale):
    (expected,), _ = read_windows(write_clip(tmp_path / "a.mp4", TALKER[:8]), **SHORT_WINDOWS)
    size = int(256 * x_scale), int(256 * y_scale)
    (window,), _ = read_windows(
        write_clip(tmp_path / "b.mp4", (resize_image(image, size) for image in TALKER[:8])), **SHORT_WINDOWS
    )
    assert window.weak is None
    scale = np.array([x_scale, y_scale] * 2)
    assert window.box / scale == pytest.approx(expected.box, abs=5)
    # The correction aims at a mean face, and this portrait's is about a fifth wider.
    left, top, right, bottom = window.crop_box / scale
    assert (right - left) / (bottom - top) == pytest.approx(1.2, abs=0.2)
    assert (top, bottom) == pytest.approx(expected.crop_box[1::2], abs=10)


def test_undistorted_face_needs_no_further_search(tmp_path, monkeypatch):
    monkeypatch.setattr(Frame, "correct_stretch", lambda *_: pytest.fail("a distorted aspect ratio was searched"))
    (window,), _ = read_windows(write_clip(tmp_path / "a.mp4", TALKER[:8]), **SHORT_WINDOWS)
    assert window.weak is None


def test_trial_stretches_leave_an_undistorted_face_uncorrected():
    assert aspect.estimate_stretch([Frame.from_rgb(0, TALKER[0])], tracks=[]) is None


@needs_clips
@pytest.mark.parametrize("stretch", [0.35, 0.5, 2, 2.8])
def test_stretch_of_a_real_face_is_estimated(stretch):
    frame = next(Media(SHARED_DIRECTORY / "data/clips/hidf/real/c00025.mp4").frames())
    distorted = Frame.from_rgb(0, frame.correct_stretch(1 / stretch).rgb())
    assert aspect.estimate_stretch([distorted], tracks=[]) == pytest.approx(stretch, rel=0.2)


@pytest.mark.parametrize("brightness", [1, 0.15])
@pytest.mark.parametrize("fps", [25, 1])
def test_faceless_motion_is_reported(tmp_path, fps, brightness):
    images = ((brightness * np.roll(COVER, 50 * index // fps, axis=1)).astype(np.uint8) for index in range(2 * fps))
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", images, synthesize_toy_voice(2), fps))
    unscored = [window for window in windows if window.weak is ReasonCode.NO_FACE_IN_MOVING_VIDEO]
    assert [(window.start, window.end) for window in unscored] == ([(0, 1), (1, 2)] if fps > 1 else [(1, 2)])
    assert all(window.face is window.voice is None and not window.inputs for window in unscored)


def test_static_cover_is_not_reported(tmp_path):
    path = write_clip(tmp_path / "a.mp4", [COVER] * 50, synthesize_toy_voice(2), video_options={"crf": "30", "g": "10"})
    assert [(window.voice, window.weak) for window in read_windows(path)[0]] == [(0, None)] * 2


def test_live_faceless_motion_is_reported():
    windower = TalkingRecipe().create_live_windower()
    for index in range(25):
        windower.push(Frame.from_rgb(index / 25, np.roll(COVER, index, axis=1)))
    assert [window.weak for window in windower.advance(1)] == [ReasonCode.NO_FACE_IN_MOVING_VIDEO]


@needs_clips
def test_people_in_consecutive_shots_on_one_set_get_different_ids(tmp_path):
    names = ["s1/bbaf2n", "other/sbia1a", "s30/bwwy5n", "other/sbwe5n", "s1/swbo8n"]
    images = [image for name in names for image in read_grid_frames(name)]
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", images), **SHORT_WINDOWS)
    assert [window.face for window in windows] == [0, 1, 2, 3, 0]


@needs_clips
@pytest.mark.parametrize("brightness", [1, 0.45])
def test_cut_inside_a_window_separates_two_people(tmp_path, brightness):
    images = read_grid_frames("s1/bbaf2n", 13) + read_grid_frames("other/sbia1a", 11)
    path = write_clip(tmp_path / "a.mp4", ((brightness * image).astype(np.uint8) for image in images))
    assert [window.face for window in read_windows(path, **SHORT_WINDOWS)[0] if window.inputs] == [0, 0, 1]
