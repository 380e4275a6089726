"""The digests and the file names in the ranked CSV."""

import csv
import os
import shutil
from pathlib import Path

import pytest

import avdetect
from avdetect.data.table import read_table, write_table
from avdetect.data.toy import toy_frames
from avdetect.inference.fingerprints import score_and_hash
from avdetect.media.writer import write_clip
from avdetect.reporting.evidence.ranking import Ranking
from avdetect.utils.files import compute_file_sha256
from helpers.paths import RELEASED_DIRECTORY

NON_UTF8_NAME = os.fsdecode(b"caf\xe9.mp4")


@pytest.fixture(scope="module")
def released_detector():
    with avdetect.load(RELEASED_DIRECTORY / "0.1.0", "cpu", workers=1) as detector:
        yield detector


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "a.mp4", toy_frames(2))


def test_file_modified_during_scoring_has_no_verdict_or_digest(released_detector, clip_path, tmp_path, monkeypatch):
    path = shutil.copy(clip_path, tmp_path / "a.mp4")
    predict = released_detector.predict

    def predict_and_overwrite(*arguments, **options):
        prediction = predict(*arguments, **options)
        stat = path.stat()
        path.write_bytes(bytes(stat.st_size))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        return prediction

    monkeypatch.setattr(released_detector, "predict", predict_and_overwrite)
    [(result, digest)] = score_and_hash(released_detector, [str(path)])
    assert (result.status, result.verdict, digest) == ("error", None, "")
    assert "changed" in result.reason


def test_csv_has_special_names_and_digests_of_scored_bytes(released_detector, clip_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(clip_path, NON_UTF8_NAME)
    shutil.copy(clip_path, "a\rb.mp4")
    Path("invalid.mp4").write_text("<html>")
    ranking = Ranking("")
    for result, digest in score_and_hash(released_detector, [NON_UTF8_NAME, "a\rb.mp4", "invalid.mp4"]):
        ranking.add_result(result, digest)
    Path("a\rb.mp4").write_text("replaced later")
    ranking.write_csv(Path("ranked.csv"))
    with Path("ranked.csv").open(encoding="utf-8", newline="") as file:
        digests = {row["path"]: row["sha256"] for row in csv.DictReader(file)}
    expected_digest = compute_file_sha256(clip_path)
    assert digests == {r"caf\udce9.mp4": expected_digest, "a\rb.mp4": expected_digest, "invalid.mp4": ""}


def test_table_round_trips_line_breaks(tmp_path):
    names = ["a\rb", "a\nb", "a\r\nb"]
    write_table(tmp_path / "a.csv", {"path": names})
    assert read_table(tmp_path / "a.csv", ["path"])["path"].tolist() == names


def test_table_rejects_non_utf8_name(tmp_path):
    with pytest.raises(avdetect.AvdetectError, match="not UTF-8"):
        write_table(tmp_path / "a.csv", {"path": [NON_UTF8_NAME]})
