"""Each clip is scored once, and `embed` reads its cached prediction."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import avdetect
from avdetect.cli import app
from avdetect.data.toy import synthesize_toy_voice
from avdetect.evaluation.cached_model import CachedModel
from avdetect.inference import prediction_cache
from avdetect.inference.detector import Detector
from avdetect.inference.prediction import ClipPrediction, WindowPrediction
from avdetect.inference.prediction_cache import CacheEntry
from avdetect.media.writer import write_clip
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import Window
from avdetect.utils.errors import MediaError


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("AVDETECT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def manifest(toy_manifest, tmp_path):
    """A real clip, a fake clip, and a voice without a face."""
    for name in ("real", "both"):
        shutil.copy(toy_manifest.with_name(f"test-9-{name}.mp4"), tmp_path / f"{name}.mp4")
    write_clip(tmp_path / "voice.mp4", samples=synthesize_toy_voice(2))
    (tmp_path / "clips.csv").write_text("path,label,split\nreal.mp4,real,test\nboth.mp4,fake,test\nvoice.mp4,real,test")
    return tmp_path / "clips.csv"


@pytest.fixture
def scored_names(monkeypatch):
    """The names of the files that `Detector.predict` is called with."""
    names = []
    predict = Detector.predict

    def record_and_predict(self, path, *arguments, **options):
        names.append(str(path).rpartition("/")[2])
        return predict(self, path, *arguments, **options)

    monkeypatch.setattr(Detector, "predict", record_and_predict)
    return names


def test_warm_cache_gives_same_results_without_torch(toy_model, manifest, tmp_path):
    expected = avdetect.evaluate(toy_model, manifest).summary()
    avdetect.plot_attention(toy_model, [tmp_path / "real.mp4"], tmp_path / "first.png")
    program = """
import json, sys, avdetect
model, manifest, clip, out = sys.argv[1:]
avdetect.robustness(model, manifest)
avdetect.embed(model, manifest)
avdetect.plot_attention(model, [clip], out)
print(json.dumps([avdetect.evaluate(model, manifest).summary(), "torch" in sys.modules]))
"""
    command = [sys.executable, "-c", program, toy_model, manifest, tmp_path / "real.mp4", tmp_path / "second.png"]
    process = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    assert json.loads(process.stdout) == [expected, False]
    assert (tmp_path / "first.png").read_bytes() == (tmp_path / "second.png").read_bytes()


def test_interrupted_run_resumes_and_scores_only_changed_clips(detector, manifest, scored_names, tmp_path):
    paths = [str(tmp_path / name) for name in ("real.mp4", "both.mp4", "voice.mp4")]
    predictions = CachedModel(detector).get_predictions(paths)
    next(predictions)
    next(predictions)
    predictions.close()
    scored_names.clear()
    avdetect.evaluate(detector, manifest)
    assert scored_names == ["voice.mp4"]
    shutil.copy(paths[0], paths[2])
    logits = avdetect.evaluate(detector, manifest).get_task()["logit"]
    assert scored_names == ["voice.mp4"] * 2
    assert logits[0] == pytest.approx(logits[2], abs=1e-4)


def test_corrupt_entries_are_recomputed_once(toy_model, manifest, scored_names, cache_directory):
    def get_logits():
        scores = avdetect.evaluate(toy_model, manifest, limit=1, conditions="opus-24")
        assert scores.properties["duration"].notna().all()
        return [run.get_task()["logit"].item() for run in (scores, scores.degraded["opus-24"])]

    expected = get_logits()
    files = list(cache_directory.rglob("*.gz"))
    assert len(files) == 4  # the model's info, the clip's properties, and the predictions of the clip and its copy
    for file in files:
        file.write_bytes(file.read_bytes()[:-20])
    scored_names.clear()
    assert get_logits() == pytest.approx(expected, abs=1e-4)
    assert get_logits() == pytest.approx(expected, abs=1e-4)
    assert len(scored_names) == 2


def test_entry_round_trips_and_detects_corruption(tmp_path):
    window = Window(0.0, 1.0, {}, face=0, box=(1.0, 2.0, 3.0, 4.0), weak=ReasonCode.FACE_TOO_DARK)
    logits = np.array([0.5, np.nan], np.float32)
    predicted = WindowPrediction(window, ("video",), logits, {"gate": 0.25}, {}, {"video": np.eye(2, dtype=np.float16)})
    prediction = ClipPrediction("a.mp4", windows=[predicted], tracks=("video",), unseen=[window])
    entry = CacheEntry(tmp_path / "entry.gz")
    entry.write_prediction(prediction)
    expected = repr(asdict(prediction))  # unlike equality, it compares NaN, dtypes and enum types
    assert repr(asdict(entry.read_prediction("a.mp4"))) == expected

    content = entry.path.read_bytes()
    for index in range(len(content)):
        entry.path.write_bytes(content[:index])
        assert entry.read_prediction("a.mp4") is None
        entry.path.write_bytes(content[:index] + bytes([content[index] ^ 0xFF]) + content[index + 1 :])
        restored = entry.read_prediction("a.mp4")
        assert restored is None or repr(asdict(restored)) == expected  # gzip's header has bytes that are never used


def test_cache_key_changes_with_settings_weights_and_code(toy_model, monkeypatch):
    def get_key(model, **options):
        cached_model = CachedModel(model, **options)
        cached_model.close()
        return cached_model.cache.key

    keys = [get_key(toy_model), get_key(toy_model, fast=True)]
    with avdetect.load(toy_model, "cpu") as modified, torch.no_grad():
        assert get_key(modified) == keys[0]
        next(modified.model.network.parameters()).add_(1)
        keys.append(get_key(modified))
        monkeypatch.setattr(prediction_cache, "compute_code_version", lambda modules: "next")
        keys.append(get_key(modified))
    assert len(set(keys) - {None}) == 4


def test_new_calibration_applies_to_cached_predictions(toy_model, manifest, scored_names, tmp_path):
    directory = shutil.copytree(toy_model, tmp_path / "model")
    before = avdetect.evaluate(directory, manifest).results["audio"]["logit"]
    config = json.loads((directory / "config.json").read_text())
    config["decisions"]["audio"]["offset"] += 1
    (directory / "config.json").write_text(json.dumps(config))
    scored_names.clear()
    after = avdetect.evaluate(directory, manifest).results["audio"]["logit"]
    assert (after - before).tolist() == pytest.approx([1, 1, 1])
    assert not scored_names


def test_score_embed_and_no_store_do_not_write_cache(detector, manifest, cache_directory):
    clip = manifest.with_name("real.mp4")
    detector.score(clip)
    detector.embed(clip)
    avdetect.evaluate(detector, manifest, limit=1, store=False)
    assert not cache_directory.exists()


def test_unwritable_cache_does_not_fail_evaluation(detector, manifest, cache_directory):
    cache_directory.write_text("not a directory")
    assert avdetect.evaluate(detector, manifest, limit=1).summary()["failed"] == 0


def test_embed_has_row_per_clip_with_nan_for_missing_streams(detector, toy_model, manifest, tmp_path):
    manifest.write_text(manifest.read_text() + "\nmissing.mp4,fake,test")
    command = ["embed", f"--model={toy_model}", f"--manifest={manifest}", f"--out={tmp_path / 'a.npz'}"]
    assert CliRunner().invoke(app, command).exit_code == 1
    arrays = dict(np.load(tmp_path / "a.npz"))
    assert arrays["paths"].tolist() == ["real.mp4", "both.mp4", "voice.mp4", "missing.mp4"]
    assert arrays["labels"].tolist() == [0, 1, 0, 1]
    assert arrays["status"].tolist() == ["ok"] * 3 + ["error"]
    is_finite = [np.isfinite(arrays[name]).all(axis=1).tolist() for name in ("video", "landmarks", "audio", "fusion")]
    assert is_finite == [[True, True, False, False]] * 2 + [[True, True, True, False]] * 2
    for name, vector in detector.embed(tmp_path / "both.mp4").items():
        np.testing.assert_allclose(arrays[name][1], vector, atol=0.05 if name == "codes" else 1e-4)
    assert "exists" in str(CliRunner().invoke(app, command).exception)
    with pytest.raises(MediaError, match="no such file"):
        detector.embed(tmp_path / "missing.mp4")


def test_window_embeddings_average_to_clip_and_include_step_codes(detector, manifest):
    clips = avdetect.embed(detector, manifest)
    windows = avdetect.embed(detector, manifest, per_window=True)
    clip_mask = windows["paths"] == "both.mp4"
    assert windows["starts"][clip_mask].tolist() == [0, 1]
    assert windows["faces"].tolist()[-1] == -1
    np.testing.assert_allclose(windows["fusion"][clip_mask].mean(axis=0), clips["fusion"][1], atol=1e-5)
    assert windows["landmarks_codes"].shape[1:] == (25, 64)
    assert set(np.unique(windows["landmarks_codes"][clip_mask])) == {-1, 1}
    assert np.isnan(windows["landmarks_codes"][-1]).all()
    assert "landmarks_codes" not in clips
    assert detector.embed(manifest.with_name("both.mp4"), per_window=True)["ends"].tolist() == [1, 2]
