"""Degraded copies, and the metrics with missing streams."""

import tempfile

import numpy as np
import pandas as pd
import pytest
from scipy.signal import correlate

import avdetect
from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.evaluation.degrade import write_degraded_copy
from avdetect.evaluation.perturbations import CONDITIONS, parse_conditions
from avdetect.evaluation.selection import select_rows
from avdetect.evaluation.summary import build_robustness_summary
from avdetect.media.audio import SAMPLE_RATE, assemble_waveform
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.workers import WorkerPool


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    frames = (frame[96:160, 96:160] for frame in toy_frames(1))
    waveform = synthesize_toy_voice(0.96)  # a multiple of AAC's frame size, so it is not padded
    return write_clip(tmp_path_factory.mktemp("source") / "a.mp4", frames, waveform)


def degrade_clip(source, condition_name):
    [path] = write_degraded_copy("clip", source, source.with_name(condition_name), CONDITIONS[condition_name])
    return Media(path)


def read_waveform(media, start=0):
    """Return one second of audio from `start`."""
    return assemble_waveform(media.read_audio(), start, SAMPLE_RATE)


def read_pixels(media):
    return np.stack([frame.rgb() for frame in media.frames()]).astype(float)


@pytest.mark.parametrize(
    ("condition_name", "codec", "lag"), [("opus-24", "opus", 0), ("mp3-32", "mp3", 0), ("lag-200", "aac", 0.2)]
)
def test_audio_delay_equals_lag(source, condition_name, codec, lag):
    degraded = degrade_clip(source, condition_name)
    correlation = correlate(read_waveform(degraded), read_waveform(Media(source)))
    delay_samples = correlation.argmax() - SAMPLE_RATE + 1
    assert degraded.codecs["audio"].startswith(codec)
    assert delay_samples / SAMPLE_RATE == pytest.approx(lag, abs=0.01)


def test_audio_noise_has_requested_snr(source):
    original = read_waveform(Media(source))
    noise = read_waveform(degrade_clip(source, "audio-noise-10")) - original
    assert 20 * np.log10(original.std() / noise.std()) == pytest.approx(10, abs=1.5)


@pytest.mark.parametrize("family", ["h264", "blur", "noise"])
def test_pixel_error_increases_with_level(source, family):
    original = read_pixels(Media(source))
    condition_names = parse_conditions(["copy", family])
    errors = [np.abs(read_pixels(degrade_clip(source, name)) - original).mean() for name in condition_names]
    assert (np.diff(errors) > 0).all()


def test_copy_is_downscaled(source, tmp_path):
    assert next(degrade_clip(source, "downscale-50").frames()).width == 32
    large_clip = write_clip(tmp_path / "large.mp4", np.zeros((2, 1280, 720, 3), np.uint8))
    assert next(degrade_clip(large_clip, "messenger").frames()).rgb().shape == (852, 480, 3)


def test_looped_copy_lasts_one_minute_in_sync(source, tmp_path):
    looped = degrade_clip(source, "looped")
    assert looped.video_end == pytest.approx(60)
    assert np.corrcoef(read_waveform(looped, 58), read_waveform(Media(source)))[0, 1] > 0.95
    looped_audio = degrade_clip(write_clip(tmp_path / "voice.mp4", samples=synthesize_toy_voice(1)), "looped")
    assert looped_audio.tracks == ("audio",)
    assert looped_audio.duration == pytest.approx(60, abs=0.1)


def test_subset_matches_scoring_without_other_streams(detector, toy_manifest):
    scores = avdetect.evaluate(detector, toy_manifest, limit=8)
    expected_logits = [result.logit for result in detector.score_many(scores.clips["path"], ["audio"])]
    assert scores.get_task("video+landmarks")["logit"].tolist() == pytest.approx(expected_logits, abs=1e-4)
    summary = build_robustness_summary(scores, scores.metrics)
    fake_face_count = scores.clips["method"].isin(["both", "coarse-face"]).sum()
    face_metrics = summary["subsets"]["video+landmarks"]
    assert len(summary["subsets"]) == 7
    assert face_metrics["clip_label"]["fake"] == 5
    assert face_metrics["own_label"]["fake"] == fake_face_count < 5
    assert summary["missing"][0]["auroc"] == pytest.approx(summary["auroc"])
    assert summary["missing"][-1]["coverage"] == pytest.approx(1 - 0.7**3, abs=0.12)


def test_copy_is_written_once_for_affected_models(detector, toy_shield, toy_manifest, tmp_path, monkeypatch):
    jobs = []
    stream_results = WorkerPool.stream_results

    def record_job(pool, job, *arguments):
        jobs.append(job)
        return stream_results(pool, job, *arguments)

    monkeypatch.setattr(WorkerPool, "stream_results", record_job)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options = {"conditions": "messenger,opus-24", "limit": 2, "genuine_only": True}
    summaries = avdetect.robustness([detector, toy_shield], toy_manifest, **options)
    hashformer_summary, shield_summary = summaries
    assert jobs.count(write_degraded_copy) == 4
    assert not list(tmp_path.glob("avdetect-*"))
    assert list(hashformer_summary["conditions"]) == ["original", "messenger", "opus-24"]
    assert list(shield_summary["conditions"]) == ["original", "messenger"]
    assert [shield_summary["conditions"]["messenger"][key] for key in ("genuine", "fake", "auroc")] == [2, 0, None]
    jobs.clear()
    assert avdetect.robustness([detector, toy_shield], toy_manifest, **options) == summaries
    assert not jobs


def test_failed_copy_is_reported(detector, tmp_path):
    (tmp_path / "manifest.csv").write_text("path,label\nmissing.mp4,real\n")
    [summary] = avdetect.robustness(detector, tmp_path / "manifest.csv", "all", "blur-1")
    assert summary["conditions"]["blur-1"]["failures"][0]["reason"] == "cannot write the degraded copy: no such file"


def test_limit_balances_classes_and_includes_rare_datasets():
    manifest_rows = pd.DataFrame({"fake": [True] * 90 + [False] * 10, "dataset": ["rare"] + ["common"] * 99})
    rows, _ = select_rows(manifest_rows.assign(method="", split="test"), "test", 0, limit=6)
    assert rows["fake"].sum() == 3
    assert "rare" in set(rows["dataset"])


def test_unknown_condition_is_rejected_before_loading():
    with pytest.raises(avdetect.AvdetectError, match="unknown condition 'fog'"):
        avdetect.robustness("no-model", "no-manifest.csv", conditions="h264,fog")
