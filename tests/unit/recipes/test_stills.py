import cv2
import numpy as np
import pytest
from PIL import Image

from avdetect.data.toy import load_portrait, synthesize_toy_voice, toy_frames
from avdetect.media.writer import write_clip
from avdetect.reasons import ReasonCode
from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.errors import MediaError, Unavailable
from helpers.clips import read_windows


def warp_portrait(index, rotation=0.0, zoom=0.0, pan=0.0):
    transform = cv2.getRotationMatrix2D((128, 110), rotation * np.sin(index / 5), 1 + zoom * index)
    transform[0, 2] += pan * index
    return cv2.warpAffine(load_portrait(), transform, (256, 256), borderMode=cv2.BORDER_REFLECT)


def add_portrait_noise(index):
    return (load_portrait() + np.random.default_rng(index).normal(0, 8, (256, 256, 3))).clip(0, 255).astype(np.uint8)


PHOTOGRAPH_CLIPS = {
    "frozen": (lambda index: load_portrait(), {"qp": "0"}),
    "zoom": (lambda index: warp_portrait(index, zoom=0.01), None),
    "pan": (lambda index: warp_portrait(index, pan=1.7), None),
    "sway": (lambda index: warp_portrait(index, rotation=4, pan=0.3), None),
    "noise": (add_portrait_noise, None),
    "keyframes": (add_portrait_noise, {"crf": "26", "g": "4"}),
}


@pytest.mark.parametrize("kind", PHOTOGRAPH_CLIPS)
def test_filmed_photograph_is_static(tmp_path, kind):
    draw_frame, options = PHOTOGRAPH_CLIPS[kind]
    (window,), _ = read_windows(write_clip(tmp_path / "a.mp4", map(draw_frame, range(25)), video_options=options))
    assert window.weak == ReasonCode.STATIC_FACE


def test_static_face_beside_speaker_gets_no_audio(tmp_path):
    frames = (np.hstack([frame, warp_portrait(index, rotation=2)]) for index, frame in enumerate(toy_frames(1)))
    windows, _ = read_windows(write_clip(tmp_path / "a.mp4", frames, synthesize_toy_voice(1)))
    speaker, poster = sorted(windows, key=lambda window: window.box)
    assert (speaker.weak, speaker.voice, poster.weak, poster.voice) == (None, 0, ReasonCode.STATIC_FACE, None)


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("name", ["a.png", "a.JPG"])
def test_photograph_is_one_window_of_identical_frames(tmp_path, name, limit):
    Image.fromarray(load_portrait()[:255, :253]).save(tmp_path / name)
    (window,), _ = read_windows(tmp_path / name, limit, photographs=True)
    assert (window.start, window.end, window.face, window.weak) == (0, 1, 0, ReasonCode.STATIC_FACE)
    assert window.streams == ("video", "landmarks")
    crops = window.inputs["video"]
    assert crops.shape == (4, 224, 224, 3)
    assert (crops == crops[0]).all()
    (expected,), _ = read_windows(write_clip(tmp_path / "a.mp4", [load_portrait()] * 25), photographs=True)
    assert window.box == pytest.approx(expected.box, abs=3)


def test_photograph_without_face_is_unavailable(tmp_path):
    Image.new("RGB", (256, 256), "gray").save(tmp_path / "a.png")
    with pytest.raises(Unavailable, match="no face was found"):
        read_windows(tmp_path / "a.png", photographs=True)


def test_photograph_is_rejected_by_default(tmp_path):
    Image.fromarray(load_portrait()).save(tmp_path / "a.png")
    with pytest.raises(MediaError) as error:
        read_windows(tmp_path / "a.png")
    assert error.value.code is ReasonCode.EXPECTED_CLIP


def test_photographs_is_serialized_only_if_true():
    """Cache keys and run identities hash the serialized recipe, so those of earlier releases must not change."""
    config = {"fps": 25, "frames": 25, "crop_frames": [6, 7, 18, 19], "size": 224, "margin": 1.25, "mouth": False}
    assert TalkingRecipe.parse(config, "config.json").model_dump(mode="json") == config
    enabled = config | {"photographs": True}
    assert TalkingRecipe.parse(enabled, "config.json").model_dump(mode="json") == enabled
