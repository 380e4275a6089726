"""The rules that turn window logits into a verdict. A logit of at least 1 is fake, and one below -1 is real."""

import json

import numpy as np
import pytest

from avdetect.inference.postprocessor import Postprocessor
from avdetect.inference.prediction import ClipPrediction
from avdetect.inference.verdict_rules import UNSEEN_VIDEO_CODES
from avdetect.models.config import ModelConfig
from avdetect.models.decision import Decision
from avdetect.models.serialization import BUILT_IN_MODEL_DIRECTORY
from avdetect.reasons import MESSAGES, Reason, ReasonCode
from avdetect.recipes.base import Window
from helpers.paths import REPOSITORY_ROOT
from helpers.results import (
    DECISION,
    STREAMS,
    build_result,
    make_face_windows,
    make_speaker_windows,
    make_voice_windows,
)

FACE_STREAMS = ["video", "landmarks"]
CHANCE_LEVEL_DECISION = Decision(policy="its validation AUROC is only 0.53")  # as 0.5.0 stored it


def make_video_gap(start, end, code=ReasonCode.NO_FACE_IN_MOVING_VIDEO):
    return Window(start, end, {}, weak=code)


def load_bundled_config(name):
    return ModelConfig.model_validate_json((BUILT_IN_MODEL_DIRECTORY / name / "config.json").read_text())


def test_fake_face_beside_real_face_is_fake():
    result = build_result(make_face_windows([-4, -4]), make_face_windows([2, 2], 1))
    assert result.verdict == "fake"
    assert [face.verdict for face in result.faces] == ["real", "fake"]


def test_fake_face_among_many_real_faces_is_uncertain():
    faces = [make_face_windows([2, 2] if face_id == 7 else [-5, -5], face_id) for face_id in range(25)]
    result = build_result(*faces)
    assert result.verdict == "uncertain"
    assert result.notes == ["uncertain because face 7 scores as fake on its own"]


def test_short_voice_is_real_only_beside_face():
    short_voice = make_voice_windows([-4])
    assert build_result(make_face_windows([-4, -4]), short_voice, min_seconds=1.5).verdict == "real"
    assert build_result(short_voice, min_seconds=1.5).doubt == "there is only 1.0 s of usable face or speech"


def test_short_voice_is_never_fake():
    result = build_result(make_face_windows([-4, -4]), make_voice_windows([2]), min_seconds=1.5)
    assert result.voices[0].verdict == "uncertain"


@pytest.mark.parametrize(
    ("uncertain_track", "track_name"),
    [(make_face_windows([0, 0], 99), "face 99"), (make_voice_windows([0, 0], 1), "the voice on the right channel")],
    ids=["face", "voice"],
)
def test_uncertain_track_rules_out_real(uncertain_track, track_name):
    real_tracks = [make_face_windows([-6, -6], face_id) for face_id in range(9)]
    real_tracks.append(make_voice_windows([-6, -6]))
    assert build_result(*real_tracks).verdict == "real"
    result = build_result(*real_tracks, uncertain_track)
    assert result.score < result.real_threshold
    assert result.verdict == "uncertain"
    assert result.doubt.startswith(f"for {track_name}, the score lies")


@pytest.mark.parametrize("make_windows", [make_face_windows, make_voice_windows])
def test_two_fake_seconds_in_long_clip_are_flagged(make_windows):
    result = build_result(make_windows([-5] * 300 + [2] * 2 + [-5] * 300))
    assert (result.verdict, result.flagged) == ("uncertain", [[300, 302]])
    assert "300.0–302.0 s" in result.doubt
    assert result.moments[0].start == 300


@pytest.mark.parametrize("make_windows", [make_face_windows, make_voice_windows])
def test_single_outlier_window_is_not_flagged(make_windows):
    result = build_result(make_windows([-5] * 300 + [1] + [-5] * 300))
    assert (result.verdict, result.flagged) == ("real", [])


def test_uncertain_segment_rules_out_real():
    result = build_result(make_face_windows([-6] * 100 + [0] * 10 + [-6] * 90))
    assert (result.verdict, result.doubt) == ("uncertain", "100.0–110.0 s is not clearly real on its own")


def test_duration_and_face_count_do_not_make_real_clip_fake():
    rng = np.random.default_rng(0)
    long_track = make_face_windows(rng.normal(-2, 1.5, 3600))
    assert build_result(long_track).verdict != "fake"
    faces = [make_face_windows(rng.normal(rng.normal(-2, 1.5), 1, 5), face_id) for face_id in range(60)]
    assert build_result(*faces).verdict != "fake"


@pytest.mark.parametrize("is_scored", [True, False])
def test_skipped_face_rules_out_real(is_scored):
    small_face = make_face_windows([9, 9], skip_reason=ReasonCode.FACE_TOO_SMALL)
    face_windows = small_face if is_scored else []
    unseen = [] if is_scored else [predicted.window for predicted in small_face]
    voice_windows = make_voice_windows([-4, -4])

    result = build_result(voice_windows, face_windows, unseen=unseen)
    assert result.verdict == "uncertain"
    assert "the face is too small" in result.doubt
    assert [(gap.start, gap.end, gap.face) for gap in result.unjudged] == [(0, 2, 0)]
    assert build_result(voice_windows, face_windows, unseen=unseen, without=FACE_STREAMS).verdict == "real"

    face_only = build_result(face_windows, unseen=unseen)
    assert face_only.verdict == ("uncertain" if is_scored else None)
    assert (face_only.doubt or face_only.reason) == "the face is too small"


@pytest.mark.parametrize(("seconds", "expected"), [(1, "real"), (2, "uncertain")])
def test_only_short_gap_in_scored_face_is_ignored(seconds, expected):
    dark_windows = make_face_windows([0] * seconds, skip_reason=ReasonCode.FACE_TOO_DARK, first_start=5)
    assert build_result(make_face_windows([-4] * 5), dark_windows).verdict == expected


def test_static_face_does_not_change_speaker_verdict():
    static_face = make_face_windows([9, 9], 1, ReasonCode.STATIC_FACE)
    assert build_result(make_speaker_windows([0.5, 0.5]), static_face).verdict == "real"


def test_static_face_without_moving_face_is_uncertain():
    static_face = make_face_windows([9, 9], 1, ReasonCode.STATIC_FACE)
    assert build_result(static_face).doubt == "the face is a still picture"
    assert build_result(make_voice_windows([-4, -4]), static_face).doubt == "the face is a still picture"


def test_matched_lip_sync_reports_offset():
    result = build_result(make_speaker_windows([0.5] * 3, lag=4))
    assert (result.verdict, result.lip_sync.verdict, result.lip_sync.offset) == ("real", "matched", 0.16)
    assert result.faces[0].lip_sync == result.lip_sync
    assert result.faces[0].windows[0].lip_sync < 0.1


@pytest.mark.parametrize("fusion", [0, 8])
@pytest.mark.parametrize(
    ("agreement", "expected_verdict", "expected_offset", "expected_text"),
    [(0.0, "mismatched", None, "may be a dub"), (0.2, "unknown", 0, "could not be matched")],
)
def test_unmatched_lip_sync_is_uncertain_unless_track_is_fake(
    agreement, expected_verdict, expected_offset, expected_text, fusion
):
    result = build_result(make_speaker_windows([agreement] * 3, fusion_logit=fusion))
    assert result.verdict == "uncertain"
    assert (result.lip_sync.verdict, result.lip_sync.offset) == (expected_verdict, expected_offset)
    assert expected_text in result.doubt
    assert build_result(make_speaker_windows([agreement] * 3, audio_logit=3, fusion_logit=fusion)).verdict == "fake"


def test_dubbed_segment_is_reported():
    result = build_result(make_speaker_windows([0.5] * 20 + [0] * 6 + [0.5] * 20))
    assert (result.verdict, result.lip_sync.verdict, result.mismatched) == ("uncertain", "matched", [[21, 25]])


@pytest.mark.parametrize(("agreement", "expected"), [(0.4, "real"), (0.2, "uncertain")])
def test_short_speech_is_uncertain_only_with_low_agreement(agreement, expected):
    result = build_result(make_speaker_windows([agreement]))
    assert (result.verdict, result.lip_sync.verdict) == (expected, "unknown")


def test_voice_over_is_not_a_mismatch():
    result = build_result(make_speaker_windows([0] * 3, voice_over=True))
    assert (result.verdict, result.lip_sync.verdict, result.faces[0].speaking) == ("real", "unknown", False)


def test_lip_sync_is_none_without_audio():
    assert build_result(make_face_windows([-4, -4])).lip_sync is None
    assert build_result(make_speaker_windows([0] * 3), without=["audio"]).lip_sync is None


def test_speaker_is_selected_by_agreement_before_lip_motion():
    faces = [
        make_speaker_windows([0] * 4 + [0.5] * 4, 0, lip_motion=0.03),
        make_speaker_windows([0.5] * 4 + [0] * 4, 1),
    ]
    result = build_result(*faces)
    starts_by_face = {face.face: [window.start for window in face.windows if window.lip_sync] for face in result.faces}
    assert starts_by_face == {0: [4, 5, 6, 7], 1: [0, 1, 2, 3]}
    assert result.verdict == "real"
    assert len(result.voices[0].windows) == 8
    assert [face.speaking for face in build_result(*faces, lip_sync_decision=None).faces] == [True, False]


@pytest.mark.parametrize("seconds", [1, 4])
def test_moving_video_without_face_rules_out_real(seconds):
    gaps = [make_video_gap(0, seconds)]
    result = build_result(make_voice_windows([-4] * 4), unseen=gaps)
    assert result.verdict == "uncertain"
    assert result.reasons == [Reason(ReasonCode.NO_FACE_IN_MOVING_VIDEO, start=0, end=seconds)]
    assert build_result(make_voice_windows([4] * 4), unseen=gaps).verdict == "fake"
    assert build_result(make_voice_windows([-4] * 4), unseen=gaps, without=FACE_STREAMS).verdict == "real"


@pytest.mark.parametrize("code", sorted(UNSEEN_VIDEO_CODES))
@pytest.mark.parametrize(("gap_starts", "expected"), [([9], "real"), ([9, 10], "uncertain"), ([9, 11], "uncertain")])
def test_unseen_video_beside_scored_face_is_summed(code, gap_starts, expected):
    gaps = [make_video_gap(start, start + 1, code) for start in gap_starts]
    assert build_result(make_face_windows([-4] * 9), unseen=gaps).verdict == expected


def test_skipped_second_face_rules_out_real():
    second_face = Window(0, 1, {}, face=1, weak=ReasonCode.SECONDARY_FACE)
    result = build_result(make_face_windows([-4] * 9), unseen=[second_face])
    assert (result.verdict, result.reasons) == ("uncertain", [Reason(ReasonCode.SECONDARY_FACE, 1, None, 0, 1)])


def test_json_has_reason_codes_and_text():
    result = build_result(make_face_windows([-4, -4]), make_face_windows([0, 0], 1), unseen=[make_video_gap(2, 4)])
    values = json.loads(json.dumps(result.to_dict()))
    assert list(values)[:3] == ["path", "status", "reason"]
    assert values["doubt"] == "for face 1, the score lies between the two thresholds"
    clip_reasons = [(reason["code"], reason["face"]) for reason in values["reasons"][:2]]
    assert clip_reasons == [("score_between_thresholds", 1), ("no_face_in_moving_video", None)]
    codes_by_face = [[reason["code"] for reason in face["reasons"]] for face in values["faces"]]
    assert codes_by_face == [[], ["score_between_thresholds"]]
    [gap] = values["unjudged"]
    assert (gap["code"], gap["reason"]) == ("no_face_in_moving_video", "no face was found in the moving picture")


def test_every_reason_code_has_message_and_documentation():
    manual = (REPOSITORY_ROOT / "docs" / "scoring.md").read_text()
    assert set(MESSAGES) == set(ReasonCode)
    assert [code for code in ReasonCode if f"`{code}`" not in manual] == []


def test_verdicts_do_not_depend_on_message_text(monkeypatch):
    for code in ReasonCode:
        monkeypatch.setitem(MESSAGES, code, "reworded")
    speaker = make_speaker_windows([0.5, 0.5])
    assert build_result(speaker, make_face_windows([9, 9], 1, ReasonCode.STATIC_FACE)).verdict == "real"
    assert build_result(speaker, make_face_windows([9, 9], 1, ReasonCode.FACE_TOO_DARK)).verdict == "uncertain"


def test_chance_level_stream_has_no_score_except_for_evaluation():
    speaker = make_speaker_windows([0.5] * 3)
    decisions = {"landmarks": CHANCE_LEVEL_DECISION}
    result = build_result(speaker, decisions=decisions)
    assert (result.verdict, result.streams["landmarks"], result.used_streams) == ("real", None, list(STREAMS))
    assert list(result.displayed_streams) == ["video", "audio"]

    withheld = build_result(speaker, without=["video", "audio"], decisions=decisions)
    assert (withheld.status, withheld.score, withheld.faces, withheld.windows) == ("unavailable", None, [], [])
    assert withheld.reason_codes == [ReasonCode.SCORE_NOT_VALIDATED]

    measured = build_result(speaker, without=["video", "audio"], decisions=decisions, include_unvalidated=True)
    assert (measured.logit, measured.verdict) == (pytest.approx(-4), "uncertain")


def test_chance_level_track_is_skipped():
    decisions = {"landmarks": CHANCE_LEVEL_DECISION}
    result = build_result(make_speaker_windows([0.5] * 3), without=["video"], decisions=decisions)
    assert (result.verdict, result.faces, result.lip_sync.verdict) == ("uncertain", [], "matched")
    assert [(gap.face, gap.code) for gap in result.unjudged] == [(0, ReasonCode.TRACK_NOT_VALIDATED)]
    assert {top_window.face for top_window in result.moments} == {None}


@pytest.mark.parametrize(("hit_count", "expected"), [(12, ["uncertain", "uncertain"]), (40, ["fake", "real"])])
def test_threshold_needs_more_validation_hits_than_its_error_rate(hit_count, expected):
    # The policy allows 10% false positives and 5% false negatives.
    fake_scores = [0.9] * hit_count + [0.5] * (100 - hit_count)
    real_scores = [0.1] * (hit_count // 2) + [0.5] * (100 - hit_count // 2)
    decisions = {"video": DECISION.model_copy(update={"fake_scores": fake_scores, "genuine_scores": real_scores})}
    verdicts = [build_result(make_face_windows([logit] * 2), decisions=decisions).verdict for logit in (5, -5)]
    assert verdicts == expected


@pytest.mark.parametrize("logit", [-9, 9])
def test_bundled_shield_v_gives_score_without_verdict(logit):
    postprocessor = Postprocessor(load_bundled_config("shield-v-starter"), ("video",), 1)
    result = postprocessor.build_result(ClipPrediction("a", windows=make_face_windows([logit] * 4)))
    assert (result.verdict, result.threshold, result.real_threshold) == ("uncertain", None, None)
    assert (result.score > 0.5) == (logit > 0)


def test_default_model_withholds_only_landmarks():
    config = load_bundled_config("starter")
    assert [name for name, decision in config.decisions.items() if not decision.supports_score] == ["landmarks"]
    for decision in [*config.decisions.values(), *config.lip_sync.values()]:
        assert decision.drop_unsupported_thresholds(config.policy.false_alarms, config.policy.misses) == decision
