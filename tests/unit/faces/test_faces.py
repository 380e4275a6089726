import subprocess
import sys

import cv2
import numpy as np
import pytest

from avdetect.benchmark.baseline_faces import crop_face, prepare_baseline_faces
from avdetect.data.toy import load_portrait, synthesize_toy_voice, toy_frames
from avdetect.faces import search
from avdetect.faces.detect import find_faces
from avdetect.faces.search import search_window
from avdetect.media.frame import Frame, resize_image
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.reasons import ReasonCode
from helpers.clips import add_blinking, read_windows
from helpers.paths import REFERENCE_DIRECTORY

TALKER = list(toy_frames(3))
LISTENER = list(add_blinking(toy_frames(3, seed=1, talking=False)))
OTHER_PERSON = [np.ascontiguousarray(frame[..., ::-1]) for frame in TALKER]  # the same pose in other colors
VOICE = synthesize_toy_voice(3)


def compose_canvas(size, *images):
    canvas = np.full((size[1], size[0], 3), 110, np.uint8)
    for image, left, top, side in images:
        canvas[top : top + side, left : left + side] = resize_image(image, (side, side))
    return canvas


def convert_to_frames(images):
    return [Frame.from_rgb(index / 25, image) for index, image in enumerate(images)]


def measure_landmark_error(points, reference):
    """Return the mean distance from `points` to `reference`, as a fraction of the face's width."""
    return np.linalg.norm((points - reference)[..., :2], axis=-1).mean() / np.ptp(reference[..., 0], axis=-1).mean()


@pytest.fixture
def mediapipe_landmarks():
    """[25, 468, 2] pixel coordinates on `TALKER[:25]`, as `write_clip` encodes it.

    They are the output of mediapipe 0.10.14's `FaceMesh(max_num_faces=5, refine_landmarks=True)`.
    """
    return np.load(REFERENCE_DIRECTORY / "mediapipe_landmarks.npy").astype(np.float32)


def test_landmarks_and_crops_agree_with_mediapipe(tmp_path, mediapipe_landmarks):
    path = write_clip(tmp_path / "a.mp4", TALKER[:25])
    frames = list(Media(path).frames())
    (track,), _ = search_window(frames)
    assert measure_landmark_error(np.stack([face.points[:, :2] for face in track.faces]), mediapipe_landmarks) < 0.02
    (window,), _ = read_windows(path, crop_frames=None)
    expected_crops = [crop_face(frame.rgb(), points) for frame, points in zip(frames, mediapipe_landmarks, strict=True)]
    assert np.abs(window.inputs["video"].astype(int) - expected_crops).mean() < 12


def test_benchmark_baseline_agrees_with_mediapipe(tmp_path, mediapipe_landmarks):
    baseline = prepare_baseline_faces(write_clip(tmp_path / "a.mp4", TALKER[:25]))
    assert baseline.times == pytest.approx(np.arange(25) / 25)
    assert baseline.crops.shape == (25, 224, 224, 3)
    assert measure_landmark_error(baseline.landmarks, mediapipe_landmarks) < 0.02


def test_network_loading_is_silent():
    code = (
        "import numpy; from avdetect.faces import networks; "
        "networks.run_network(networks.MESH, numpy.zeros((192, 192, 3), 'u1')); exit('after')"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == "after\n"


def test_landmarks_agree_across_tight_and_wide_framing():
    (reference,) = find_faces(Frame.from_rgb(0, load_portrait()))
    left, top, right, bottom = reference.box.astype(int)
    (tight,) = find_faces(Frame.from_rgb(0, load_portrait()[top - 4 : bottom + 4, left - 6 : right + 6]))
    assert measure_landmark_error(tight.points + np.array([left - 6, top - 4, 0]), reference.points) < 0.04
    (far,) = find_faces(Frame.from_rgb(0, compose_canvas((1920, 1080), (load_portrait(), 1500, 200, 128))))
    assert measure_landmark_error(2 * (far.points - (1500, 200, 0)), reference.points) < 0.03


def test_grid_of_25_faces_keeps_ids(tmp_path):
    cells = [(56 + 256 * column, 144 * row, 144) for row in range(5) for column in range(5)]
    frames = (compose_canvas((1280, 720), *((image, *cell) for cell in cells)) for image in TALKER[:8])
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", frames), frames=4, crop_frames=(0,))
    assert len(windows) == 50
    assert len({(w.face, w.box[0] // 256, w.box[1] // 144) for w in windows}) == len({w.face for w in windows}) == 25


def test_small_face_beside_large_face(tmp_path):
    frames = (compose_canvas((1280, 720), (image, 0, 0, 720), (image, 900, 400, 150)) for image in TALKER[:25])
    path = write_clip(tmp_path / "a.mp4", frames)
    (large, small), _ = read_windows(path)
    assert large.box[2] < 720 < 900 < small.box[0] and not small.weak
    assert [window.box for window in read_windows(path, limit=1)[0]] == [large.box]


def test_track_ends_at_cut_to_other_face(tmp_path):
    tracks, _ = search_window(convert_to_frames(TALKER[:8] + OTHER_PERSON[8:25]))
    assert [track.frame_indices for track in tracks] == [range(8, 25), range(8)]
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", TALKER[:33] + OTHER_PERSON[33:]))
    assert [window.face for window in windows] == [0, 1, 0, 1]
    assert (windows[2].weak, windows[2].inputs, windows[2].end) == (ReasonCode.FACE_TOO_BRIEF, {}, pytest.approx(1.32))
    red_minus_blue = windows[1].inputs["video"].mean(axis=(1, 2)) @ (1, 0, -1)
    assert (red_minus_blue < 0).all()


def test_camera_shake_is_not_a_cut():
    (track,), _ = search_window(convert_to_frames(TALKER[:8] + [np.roll(frame, 4, axis=1) for frame in TALKER[8:25]]))
    assert len(track.faces) == 25


def test_returning_face_keeps_id(tmp_path):
    frames = TALKER[:25] + [np.full_like(TALKER[0], 110)] * 25 + TALKER[50:]
    windows, notes = read_windows(write_clip(tmp_path / "a.mp4", frames, VOICE))
    assert [window.face for window in windows] == [0, None, 0] and list(windows[1].inputs) == ["audio"]
    assert notes == "no face was found in 1 of 3 windows"


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_untagged_rotation_is_corrected(tmp_path, turns):
    (upright,), _ = read_windows(write_clip(tmp_path / "a.mp4", TALKER[:25]))
    (rotated,), _ = read_windows(write_clip(tmp_path / "b.mp4", (np.rot90(frame, turns) for frame in TALKER[:25])))
    assert measure_landmark_error(rotated.inputs["landmarks"], upright.inputs["landmarks"]) < 0.02
    assert cv2.absdiff(rotated.inputs["video"][0], upright.inputs["video"][0]).mean() < 20


@pytest.mark.parametrize(("frames", "voice_over"), [(TALKER, False), (LISTENER, True)], ids=["talker", "voice-over"])
def test_static_lips_mark_voice_over(tmp_path, frames, voice_over):
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", frames, VOICE))
    assert [("audio" in window.inputs, window.voice_over) for window in windows] == [(True, voice_over)] * 3


@pytest.mark.parametrize(
    ("larger", "has_audio"), [(LISTENER, [False, True]), (TALKER, [True, True])], ids=["one", "both"]
)
def test_audio_is_attached_to_faces_with_lip_motion(tmp_path, larger, has_audio):
    frames = (
        compose_canvas((640, 360), (a, 0, 0, 360), (b, 380, 50, 256)) for a, b in zip(larger[:25], TALKER, strict=False)
    )
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", frames, VOICE[:16_000]))
    assert ["audio" in window.inputs for window in windows] == has_audio and not any(
        window.voice_over for window in windows
    )


@pytest.mark.parametrize("fill_level", [0, 255], ids=["cuts", "flashes"])
def test_face_absent_from_middle_frame_is_reported(tmp_path, fill_level):
    frames = [np.full_like(frame, fill_level) if 9 <= index % 25 < 16 else frame for index, frame in enumerate(TALKER)]
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", frames[:50]))
    assert [(window.face, window.weak, window.inputs) for window in windows] == [(0, ReasonCode.FACE_TOO_BRIEF, {})] * 2
    assert all(window.box and window.end - window.start == pytest.approx(1) for window in windows)


def test_brief_face_beside_tracked_face_is_reported(tmp_path):
    inset = [[(frame, 380, 50, 256)] if index < 9 else [] for index, frame in enumerate(OTHER_PERSON[:25])]
    frames = (
        compose_canvas((640, 360), (frame, 0, 0, 360), *other) for frame, other in zip(TALKER, inset, strict=False)
    )
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", frames))
    assert [(window.face, window.weak) for window in windows] == [(0, None), (1, ReasonCode.FACE_TOO_BRIEF)]


def test_small_moving_face_in_large_frame_is_reported(tmp_path):
    small = [np.roll(frame, 2 * index, axis=1) for index, frame in enumerate(TALKER[:25])]
    frames = (
        compose_canvas((1280, 720), (a, 0, 0, 720), (b, 1100, 40, 90)) for a, b in zip(TALKER, small, strict=False)
    )
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", frames))
    assert [window.weak for window in windows] == [None, ReasonCode.FACE_TOO_SMALL]


@pytest.mark.parametrize("brightness", [0.15, 0.05])
def test_dark_face_is_reported(tmp_path, brightness):
    (window,), _ = read_windows(
        write_clip(tmp_path / "a.mp4", ((brightness * frame).astype(np.uint8) for frame in TALKER[:25]))
    )
    assert (window.face, window.weak) == (0, ReasonCode.FACE_TOO_DARK)


def test_faces_beyond_limit_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MAX_FACES", 1)
    frames = (compose_canvas((640, 360), (frame, 0, 0, 360), (frame, 380, 50, 256)) for frame in TALKER[:25])
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", frames))
    assert [(window.face, window.weak) for window in windows] == [(0, None), (1, ReasonCode.TOO_MANY_FACES)]


def test_face_id_persists_across_cuts_and_mirroring(tmp_path):
    shots = [(TALKER[:25], 0, 256), (OTHER_PERSON[:25], 0, 256), ([frame[:, ::-1] for frame in TALKER[50:]], 280, 360)]
    frames = (compose_canvas((640, 360), (frame, left, 0, side)) for shot, left, side in shots for frame in shot)
    assert [window.face for window in read_windows(write_clip(tmp_path / "a.mp4", frames))[0]] == [0, 1, 0]
