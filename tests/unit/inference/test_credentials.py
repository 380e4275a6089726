"""Content Credentials, on files that the tests sign."""

import socket

import pytest
from PIL import Image

from avdetect.cli.display import format_result
from avdetect.data.toy import load_portrait, toy_frames
from avdetect.inference.credentials import read_credentials
from avdetect.inference.results import Credentials
from avdetect.inference.verdict_rules import check_credentials
from avdetect.media.writer import write_clip
from avdetect.models.decision import Decision
from avdetect.reasons import ReasonCode
from avdetect.reporting.evidence.report import make_report
from helpers.results import build_result, make_face_windows, make_voice_windows
from helpers.service import run_server
from helpers.signing import SIGNER, flip_bit, sign_file

GENERATED_SOURCE_TYPE = "trainedAlgorithmicMedia"


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("unsigned") / "a.mp4", toy_frames(2, seed=9))


def get_credentials(path):
    return next(read_credentials(path), None)


def test_signed_file_has_credentials(clip_path, tmp_path):
    expected = Credentials(
        "intact", signer=SIGNER, tool="Test camera", actions=["c2pa.created"], source_types=["digitalCapture"]
    )
    assert get_credentials(sign_file(clip_path, tmp_path / "a.mp4")) == expected


def test_unsigned_file_has_no_credentials(clip_path, tmp_path):
    text_path = tmp_path / "text"
    text_path.write_text("some words")
    assert get_credentials(clip_path) is None
    assert get_credentials(text_path) is None


def test_generated_image_is_detected_despite_wrong_suffix(tmp_path):
    Image.fromarray(load_portrait()).save(tmp_path / "a.jpg")
    signed_path = sign_file(tmp_path / "a.jpg", tmp_path / "b.jpg", GENERATED_SOURCE_TYPE)
    assert get_credentials(signed_path.rename(tmp_path / "b.mp4")).generated


def test_generated_ingredient_marks_file_as_generated(clip_path, tmp_path):
    generated_path = sign_file(clip_path, tmp_path / "a.mp4", GENERATED_SOURCE_TYPE)
    credentials = get_credentials(sign_file(generated_path, tmp_path / "b.mp4", None, "Test editor"))
    assert (credentials.state, credentials.generated, credentials.tool) == ("intact", True, "Test editor")


@pytest.mark.parametrize(("marker", "offset"), [(b"mdat", 2000), (b"Test camera", 2)], ids=["media", "claim"])
def test_flipped_bit_is_reported_as_tampered(clip_path, tmp_path, marker, offset):
    signed_path = sign_file(clip_path, tmp_path / "a.mp4")
    credentials = get_credentials(flip_bit(signed_path, tmp_path / "b.mp4", marker, offset))
    assert credentials.state == "tampered"
    assert credentials.problems[0].endswith(".mismatch")


def test_remote_manifest_is_not_fetched(clip_path, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/manifest.c2pa"
        assert get_credentials(sign_file(clip_path, tmp_path / "a.mp4", remote=url)).state == "remote"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("credentials", "expected_codes", "expected_verdict"),
    [
        (Credentials("intact"), [], "real"),
        (Credentials("invalid", generated=True), [ReasonCode.CREDENTIALS_GENERATED], "uncertain"),
        (Credentials("tampered"), [ReasonCode.CREDENTIALS_TAMPERED], "uncertain"),
    ],
)
def test_credentials_only_rule_out_real(credentials, expected_codes, expected_verdict):
    file_reasons = check_credentials(credentials)
    real_tracks = [make_face_windows([-4, -4]), make_voice_windows([-4, -4])]
    unsigned = build_result(*real_tracks)
    signed = build_result(*real_tracks, file_reasons=file_reasons)
    assert unsigned.verdict == "real"
    assert (signed.score, signed.reason_codes) == (unsigned.score, expected_codes)
    assert {item.verdict for item in (signed, *signed.tracks)} == {expected_verdict}
    assert build_result(make_face_windows([4, 4]), file_reasons=file_reasons).verdict == "fake"


def test_generated_file_is_uncertain_in_every_interface(detector, clip_path, tmp_path, monkeypatch):
    monkeypatch.setattr(Decision, "classify_logit", lambda self, logit: "real")
    signed_path = sign_file(clip_path, tmp_path / "a.mp4", GENERATED_SOURCE_TYPE, tool="<script>\x1b[2J")
    assert [result.verdict for result in detector.score_many([clip_path, signed_path])] == ["real", "uncertain"]

    report = make_report(detector, signed_path)
    for output in (format_result(report.result), report.render_html()):
        assert "The file declares itself generated" in output
        assert "No signs found (" not in output
        assert "\\x1b[2J" in output
        assert "\x1b" not in output
    assert "<script>" not in report.render_html()

    with run_server(detector) as client:
        response = client.post("/predictions", files={"file": signed_path.read_bytes()}).json()
    assert (response["verdict"], response["credentials"]["generated"]) == ("uncertain", True)
