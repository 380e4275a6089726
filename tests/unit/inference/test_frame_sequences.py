"""Scoring a directory of numbered frames as one clip."""

import csv
import hashlib
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import avdetect
from avdetect.cli import app
from avdetect.data.toy import toy_frames
from avdetect.inference.file_discovery import find_files
from avdetect.inference.frame_sequences import encode_frames, list_frames
from helpers.paths import RELEASED_DIRECTORY

MODEL_PATH = str(RELEASED_DIRECTORY / "0.1.0")


@pytest.fixture(scope="module")
def released_detector():
    with avdetect.load(MODEL_PATH, "cpu", workers=1) as detector:
        yield detector


def save_frames(directory, images):
    directory.mkdir()
    for index, image in enumerate(images, 1):
        Image.fromarray(image).save(directory / f"take2_{index}.png", compress_level=1)
    return directory


def test_frames_are_encoded_losslessly_in_numeric_order(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (12, 33, 47, 3), np.uint8)
    frame_paths = list_frames(save_frames(tmp_path / "frames", images))
    list(encode_frames(frame_paths, 29.97, tmp_path / "a.mp4"))
    with av.open(tmp_path / "a.mp4") as container:
        frames = list(container.decode(video=0))
    assert np.array_equal([frame.to_ndarray(format="rgb24") for frame in frames], images)
    assert frames[-1].time == pytest.approx(11 / 29.97)


def test_frame_directory_is_scored_as_one_clip(released_detector, tmp_path):
    directory = save_frames(tmp_path / "frames", toy_frames(2))
    result = released_detector.score(directory, frame_rate=25)
    assert (result.status, result.path) == ("ok", str(directory))
    assert result.windows[-1].end == pytest.approx(2, abs=0.1)

    csv_path = tmp_path / "ranked.csv"
    arguments = ["score", str(tmp_path), "--model", MODEL_PATH, "--frame-rate", "25", "--csv", str(csv_path)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    [row] = csv.DictReader(csv_path.read_text().splitlines())
    assert float(row["score"]) == pytest.approx(result.score, abs=1e-3)
    content = b"".join(path.read_bytes() for path in list_frames(directory))
    assert row["sha256"] == hashlib.sha256(content).hexdigest()


def test_frame_directory_without_frame_rate_gives_one_hint(released_detector, tmp_path):
    directory = save_frames(tmp_path / "frames", toy_frames(2))
    assert "--frame-rate" in released_detector.score(directory).reason
    clip_paths, [(skipped_path, reason)] = find_files([str(tmp_path)], "clip")
    assert (clip_paths, skipped_path) == ([], str(directory))
    assert "--frame-rate" in reason
    image_paths, _ = find_files([str(tmp_path)], "image")
    assert len(image_paths) == 50


def test_invalid_frame_directory_reports_cause(released_detector, tmp_path):
    def get_reason(directory):
        return released_detector.score(directory, frame_rate=25).reason

    assert "no numbered" in get_reason(tmp_path)
    directory = save_frames(tmp_path / "frames", [np.zeros((side, side, 3), np.uint8) for side in (32, 32, 48)])
    assert "take2_3.png is 48×48, expected 32×32" in get_reason(directory)
    (directory / "take2_2.png").write_text("damaged")
    assert "the frame take2_2.png" in get_reason(directory)
    shutil.copy(directory / "take2_1.png", directory / "take3_1.png")
    assert "several frame sequences" in get_reason(directory)


@pytest.mark.parametrize("frame_rate", [0, float("nan")])
def test_invalid_frame_rate_is_rejected(released_detector, tmp_path, frame_rate):
    with pytest.raises(avdetect.AvdetectError, match=f"frame rate must be between .* got {frame_rate}"):
        released_detector.score(tmp_path, frame_rate=frame_rate)
