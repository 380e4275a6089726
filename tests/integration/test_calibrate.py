"""Calibrating the toy model on a manifest, and evaluating the result."""

import numpy as np
import pytest
from typer.testing import CliRunner

import avdetect
from avdetect.cli import app
from avdetect.data.manifest import read_manifest
from avdetect.data.toy import toy_frames
from avdetect.evaluation.runner import score_manifest
from avdetect.media.writer import write_clip
from avdetect.models.decision import UNTRAINED_DECISION, build_abstaining_decision, compute_logit
from avdetect.models.serialization import load_model
from helpers.manifests import write_test_manifest

ALL_STREAMS = "video+audio+landmarks"


@pytest.fixture(scope="module")
def rows(toy_manifest):
    return read_manifest(toy_manifest)


def load_video_threshold(model_directory):
    return load_model(model_directory).get_decision(("video",)).threshold


def test_calibrate_uses_val_split_and_skips_untrained_subsets(toy_model, rows, tmp_path):
    initial = load_model(toy_model)
    initial.config.decisions["landmarks"] = UNTRAINED_DECISION
    initial.save(tmp_path / "initial")
    manifest = write_test_manifest(rows, tmp_path)
    output_directory = avdetect.calibrate(tmp_path / "initial", manifest, tmp_path / "out", 0.3)
    calibrated = load_model(output_directory)
    assert calibrated.sha256 == initial.sha256
    assert calibrated.config.decisions["landmarks"] == UNTRAINED_DECISION
    previous = initial.get_decision(initial.network.streams)
    current = calibrated.get_decision(calibrated.network.streams)
    # Reading any other split would increase these counts.
    assert current.policy == "at most 30% false positives on 3 real clips"
    assert len(current.fake_scores) == 9
    assert (current.slope, current.offset) == pytest.approx((previous.slope, previous.offset), abs=0.02)
    with pytest.raises(avdetect.AvdetectError, match="exists"):
        avdetect.calibrate(toy_model, manifest, output_directory, 0.3)
    with pytest.raises(avdetect.AvdetectError, match="requires at least 99 real clips, got 3"):
        avdetect.calibrate(toy_model, manifest, tmp_path / "other", 0.01)


def test_real_clips_alone_raise_threshold(toy_model, rows, tmp_path):
    high_scoring = rows.query("method == 'both' and split == 'val'").assign(fake=False, video_fake=0.0, audio_fake=0.0)
    manifest = write_test_manifest(high_scoring, tmp_path)
    model_directory = avdetect.calibrate(toy_model, manifest, tmp_path / "out", 0.25)
    clips = avdetect.evaluate(model_directory, manifest, "all").get_task()
    previous = load_model(toy_model).config.decisions[ALL_STREAMS]
    current = load_model(model_directory).config.decisions[ALL_STREAMS]
    assert len(clips) == 3
    assert "fake" not in set(clips["verdict"])
    assert previous.threshold < clips["score"].min()
    assert clips["score"].max() < current.threshold


def test_fakes_without_stream_labels_set_no_stream_threshold(toy_model, rows, tmp_path):
    validation_rows = rows.query("split == 'val'").assign(video_fake=np.nan, audio_fake=np.nan)
    manifest = write_test_manifest(validation_rows, tmp_path)
    initial = load_model(toy_model)
    initial.config.decisions["audio"] = build_abstaining_decision("it was not calibrated")
    initial.save(tmp_path / "initial")
    decisions = load_model(avdetect.calibrate(tmp_path / "initial", manifest, tmp_path / "out")).config.decisions
    audio = decisions["audio"]
    assert (audio.real_threshold, audio.fake_scores, len(audio.genuine_scores)) == (None, [], 3)
    assert audio.threshold > max(audio.genuine_scores)
    assert len(decisions[ALL_STREAMS].fake_scores) == 9


def test_threshold_covers_degraded_copies_and_conditions_persist(toy_model, rows, tmp_path):
    manifest = write_test_manifest(rows[(rows["split"] == "val") & ~rows["fake"]], tmp_path)
    command = ["calibrate", "--model", toy_model, "--manifest", manifest, "--false-alarms", 0.25]
    command += ["--out", tmp_path / "robust", "--conditions", "h264-44,jpeg"]
    result = CliRunner().invoke(app, list(map(str, command)))
    assert result.exit_code == 0, result.output
    recalibrated = avdetect.calibrate(tmp_path / "robust", manifest, tmp_path / "recalibrated")
    baseline = avdetect.calibrate(recalibrated, manifest, tmp_path / "baseline", conditions="")
    assert load_model(recalibrated).config.conditions == ["h264-44"]
    assert load_model(baseline).config.conditions == []

    [scores] = score_manifest([toy_model], manifest, "val", conditions="h264-44")
    max_original_score = scores.results["video"]["score"].max()
    max_degraded_score = scores.degraded["h264-44"].results["video"]["score"].max()
    margin = load_model(toy_model).config.policy.margin
    for model_directory, max_score in (
        (recalibrated, max(0.5, max_original_score, max_degraded_score)),
        (baseline, max(0.5, max_original_score)),
    ):
        threshold = load_video_threshold(model_directory)
        assert compute_logit(threshold) == pytest.approx(compute_logit(max_score) + margin, abs=0.01)


def test_audio_condition_on_silent_clips_keeps_threshold(toy_model, tmp_path):
    for seed in range(3):
        write_clip(tmp_path / f"{seed}.mp4", toy_frames(2, seed))
    manifest = tmp_path / "silent.csv"
    manifest.write_text("path,label,split\n0.mp4,real,val\n1.mp4,real,val\n2.mp4,real,val\n")
    baseline = avdetect.calibrate(toy_model, manifest, tmp_path / "baseline", 0.25, conditions="")
    robust = avdetect.calibrate(toy_model, manifest, tmp_path / "robust", 0.25, conditions="opus-24")
    assert load_video_threshold(robust) == pytest.approx(load_video_threshold(baseline), abs=1e-4)
