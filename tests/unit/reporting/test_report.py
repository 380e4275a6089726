"""The wording, timeline and report of a result."""

import base64
import csv
import io
import re
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from avdetect.cli.display import format_result
from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.inference.results import Credentials, Result
from avdetect.media.writer import write_clip
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import Window
from avdetect.reporting.evidence import wording
from avdetect.reporting.evidence.batch import write_report
from avdetect.reporting.evidence.ranking import Ranking
from avdetect.reporting.evidence.report import make_report
from avdetect.reporting.evidence.subjects import find_positions, list_subjects
from avdetect.reporting.evidence.timeline import build_timeline
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256
from helpers.clips import make_two_person_frames
from helpers.results import build_result, make_face_windows, make_speaker_windows, make_voice_windows


def measure_brightness(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))).mean()


def test_summary_names_fake_subject_and_segment():
    summary = wording.summarize_result(
        build_result(make_face_windows([-4] * 4), make_face_windows([-4, -4, 6, 6], 1), make_voice_windows([-4] * 4))
    )
    assert summary.headline == "Signs of manipulation found"
    assert summary.explanation == (
        "The model finds signs of manipulation in the face of Person 2 (1.0–4.0 s). "
        "No signs were found in the face of Person 1 or the voice on the left channel."
    )


@pytest.mark.parametrize("swapped_index", [0, 1])
def test_summary_names_the_higher_scoring_uncertain_person_first(swapped_index):
    real_index = 1 - swapped_index
    result = build_result(make_face_windows([-0.9] * 2, real_index), make_face_windows([0.3] * 2, swapped_index))
    assert wording.summarize_result(result).explanation == (
        f"For Person {swapped_index + 1}, the score lies between the two thresholds. "
        f"Manipulation cannot be ruled out in the face of Person {real_index + 1}."
    )
    assert result.reasons[0].face == swapped_index


@pytest.mark.parametrize(
    "other_windows",
    [
        make_face_windows([-5] * 30 + [2] * 2 + [-5] * 30),
        make_face_windows([5] * 4),
        make_speaker_windows([0] * 4),
        make_face_windows([-4] * 4) + make_voice_windows([0.9] * 4),
    ],
    ids=["flagged-segment", "fake-face", "lip-mismatch", "uncertain-voice"],
)
def test_summary_does_not_omit_an_uncertain_person(other_windows):
    assert (
        "Person 2" in wording.summarize_result(build_result(other_windows, make_face_windows([0.3] * 4, 1))).explanation
    )


def test_summary_does_not_name_a_real_person_as_manipulated():
    result = build_result(make_face_windows([-4] * 2), make_face_windows([0.5] * 2, 1))
    result.verdict = "fake"  # as when only the joint score reaches the threshold
    sentence = wording.summarize_result(result).explanation
    assert "Person 2" in sentence
    assert "Person 1" not in sentence


def make_moving_face(face_id, left_edges):
    """Return one window of a real face for each of `left_edges`."""
    return [
        replace(prediction, window=replace(prediction.window, box=(left, 0, left + 9, 9)))
        for prediction, left in zip(make_face_windows([-4] * len(left_edges), face_id), left_edges, strict=True)
    ]


@pytest.mark.parametrize(
    ("left_edges", "other_left_edges", "expected"),
    [
        ([90, 80, 70], [10, 10, 10], "0.0–3.0 s, on the right"),
        ([90, 50, 10], [10, 50, 90], "0.0–3.0 s, on the right at 0.0–1.0 s, on the left at 2.0–3.0 s"),
        ([90, 50, 10], [10], "0.0–3.0 s, on the right at 0.0–1.0 s"),
        ([90, 10, 90, 10], [50] * 4, "0.0–4.0 s"),
    ],
    ids=["constant", "crossing", "then-alone", "alternating"],
)
def test_position_is_stated_only_for_the_times_that_it_holds(left_edges, other_left_edges, expected):
    result = build_result(make_moving_face(0, left_edges), make_moving_face(1, other_left_edges))
    assert f"No signs found ({expected})" in format_result(result)


def test_unseen_video_is_explained_once():
    result = build_result(
        make_voice_windows([-4] * 3), unseen=[Window(0, 3, {}, weak=ReasonCode.NO_FACE_IN_MOVING_VIDEO)]
    )
    notes = [note for row in build_timeline(result, list_subjects(result)).rows for note in row.notes]
    assert notes == ["Not judged at 0.0–3.0 s: no face was found in the moving picture."]


def test_index_and_report_show_file_names_unchanged(detector, tmp_path):
    name = "会议 9.41\u202fAM a\u200cb.mp4"
    for file_name in (name, "\u202egpj.mp4"):
        (tmp_path / file_name).touch()
    write_report(detector, sorted(tmp_path.iterdir(), reverse=True), tmp_path / "index.html")
    index = (tmp_path / "index.html").read_text()
    assert name in index
    assert "\u202e" not in index
    link = unquote(re.search(r'href="(index-reports[^"]*)"', index)[1])
    assert link == "index-reports/0001-会议-9-41-AM-a-b-mp4.html"
    assert f"<h1>{name}</h1>" in (tmp_path / link).read_text()


def test_real_verdict_states_coverage():
    result = build_result(make_voice_windows([-4, -4, -4]))
    result.duration = 11
    summary = wording.summarize_result(result)
    assert summary.headline == "No signs of manipulation found in the voice"
    assert "No face was judged" in summary.explanation and "Only 3.0 s of 11.0 s" in summary.explanation
    assert summary.score == "Overall score 0.02 (no signs below 0.27, signs from 0.73)."


def test_headline_is_consistent_with_scores():
    assert wording.format_score_and_thresholds(
        Result("", "ok", score=0.8106, threshold=0.8149, real_threshold=0.2)
    ) == (
        "0.811",
        "no signs below 0.200, signs from 0.815",
    )
    photograph = format_result(build_result(make_face_windows([5, 5], skip_reason=ReasonCode.STATIC_FACE)))
    assert "Cannot tell" in photograph and "still picture" in photograph and "0.99" not in photograph
    edited = wording.summarize_result(build_result(make_voice_windows([-5] * 300 + [2] * 2 + [-5] * 300)))
    assert edited.headline == "Cannot tell, but a part is suspicious" and "5:00–5:02" in edited.explanation
    assert "That is low, but it does not decide" in edited.score


def test_lip_sync_is_shown_for_each_face_and_over_time(tmp_path):
    result = build_result(make_speaker_windows([0.6] * 12 + [0] * 6, lag=2))
    output = format_result(result)
    assert "sound 80 ms late" in output and "dub" in output and re.search(r"▁+.*[▆▇█]+ lip mismatch", output)
    dubbed = build_result(make_speaker_windows([0] * 4))
    ranking = Ranking("")
    ranking.add_result(result, "")
    ranking.add_result(dubbed, "")
    ranking.write_csv(tmp_path / "a.csv")
    rows = {row["lip_sync"]: row for row in csv.DictReader((tmp_path / "a.csv").read_text().splitlines())}
    assert rows["matched"]["lip_sync_offset"] == "0.0800" and rows["matched"]["mismatched_times"].endswith("to 18.0 s")
    assert rows["mismatched"]["lip_sync_by_face"] == "Person 1 mismatched" and "dub" in rows["mismatched"]["summary"]
    assert "may be a dub" in wording.summarize_result(dubbed).lip_sync


def test_timeline_covers_clip_and_explains_unscored_segments():
    dark = Window(3, 5, {}, 0, (0, 0, 9, 9), weak=ReasonCode.FACE_TOO_DARK)
    result = build_result(make_face_windows([-4, 0, 1.1]), unseen=[dark])
    result.duration = 11
    timeline = build_timeline(result, list_subjects(result))
    person, voice = timeline.rows
    assert timeline.end == 11 and [verdict for verdict, _ in timeline.build_bar_paths(person)] == [
        "real",
        "uncertain",
        "fake",
    ]
    assert person.notes == [
        "Not judged at 3.0–5.0 s: the face is too dark.",
        "Not judged at 5.0–11.0 s: this face was not found.",
    ]
    assert voice.notes == ["Not judged at 0.0–11.0 s: no speech was found."]
    assert "▁▅▇??······ score" in format_result(result)


def test_downsampled_timeline_keeps_maximum():
    result = build_result(make_voice_windows([-5] * 3000 + [5] + [-5] * 3000))
    timeline = build_timeline(result, list_subjects(result))
    bars = dict(timeline.build_bar_paths(timeline.rows[-1]))
    assert bars["fake"].count("M") == 1 and bars["real"].count("M") < 3000


def test_score_frequency_counts_more_extreme_validation_scores():
    real_scores = [0.1, 0.2, 0.3, 0.8]
    fake_scores = [0.4, 0.7, 0.9, 0.95]
    high, low = (
        wording.describe_score_frequency(Result("", "ok", score=score), real_scores, fake_scores)
        for score in (0.7, 0.2)
    )
    assert re.search("high or higher to about 25% of its real.*about 75% of the fake", high)
    assert re.search("low or lower to about 50% of its real.*none of the fake", low)
    assert "does not record" in wording.describe_score_frequency(Result("", "ok", score=0.5), [], [])


def test_index_ranks_declared_generated_file_above_higher_scores():
    ranking = Ranking("")
    declared = build_result(make_face_windows([0, 0]))
    declared.credentials = Credentials("intact", generated=True)
    results = [
        Result("", "error", "empty"),
        build_result(make_face_windows([-4, -4])),
        build_result(make_face_windows([0.5, 0.5])),
        declared,
    ]
    for index, result in enumerate([*results, build_result(make_face_windows([4, 4]))]):
        ranking.add_result(result, "", link=index)
    assert [file.link for file in ranking.sort_by_severity()] == [4, 3, 2, 1, 0]


def test_report_matches_crops_to_faces(detector, tmp_path):
    clip = write_clip(tmp_path / "two.mp4", make_two_person_frames(), synthesize_toy_voice(2, 9))
    report = make_report(detector, clip)
    assert report.result.logit == pytest.approx(detector.score(clip).logit, abs=1e-4)
    findings = report.findings
    html = report.render_html()
    people = {find_positions(person, findings.subjects)[0].position: person for person in findings.subjects[:2]}

    def list_brightnesses(person):
        crops = [findings.crops[person.face, window.start] for window in person.top_windows]
        return [measure_brightness(url) for url in [findings.thumbnails[person.key], *crops]]

    assert max(list_brightnesses(people["on the left"])) < min(list_brightnesses(people["on the right"]))
    assert html.count('class="forgery-map"') == 4 and 'class="curve"' in html and 'class="histogram"' in html
    assert all(
        text in html for text in (compute_file_sha256(clip), detector.model.sha256, "h264, 512×256", "says nothing")
    )
    assert str(tmp_path) not in html and "<script" not in html
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="([^"]*)"', html))
    report.save(tmp_path / "a.html")
    with pytest.raises(AvdetectError, match="exists"):
        write_report(detector, clip, tmp_path / "a.html")


def test_unscored_face_has_thumbnail(detector, tmp_path):
    frames = [frame if 10 <= index < 18 else frame * 0 for index, frame in enumerate(toy_frames(2))]
    findings = make_report(detector, write_clip(tmp_path / "a.mp4", frames)).findings
    (person,) = findings.subjects
    assert person.verdict == "unjudged" and measure_brightness(findings.thumbnails[person.key]) > 50


def test_frame_directory_has_one_report(detector, tmp_path):
    directory = tmp_path / "frames"
    directory.mkdir()
    for index, frame in enumerate(toy_frames(1)):
        Image.fromarray(frame).save(directory / f"{index}.jpg")
    write_report(detector, directory, tmp_path / "a.html", frame_rate=12.5)
    assert "25 images, played at 12.5 a second" in (tmp_path / "a.html").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.html", "frames"]
