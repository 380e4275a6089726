"""Each script, at toy size. `replay_call.py` is in test_service.py."""

import json
import re
import runpy
import sys

import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import avdetect
from avdetect.evaluation.scores import Scores
from avdetect.models.serialization import load_model
from avdetect.training.config import BUILT_IN_CONFIG_DIRECTORY
from helpers.configs import get_toy_overrides
from helpers.paths import REPOSITORY_ROOT, SHARED_DIRECTORY

SCRIPTS_DIRECTORY = REPOSITORY_ROOT / "scripts"


@pytest.fixture
def run_script(monkeypatch, capsys):
    monkeypatch.setattr("avdetect.cli.run_job", lambda job: job())  # its log handler would outlive the test

    def run_main(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            runpy.run_path(str(SCRIPTS_DIRECTORY / f"{name}.py"), run_name="__main__")
        except SystemExit as error:
            assert not error.code, capsys.readouterr().err
        return capsys.readouterr().out

    return run_main


@pytest.fixture(scope="module")
def small_manifest(toy_manifest):
    rows = pd.read_csv(toy_manifest).query(
        "group in ['toy-0', 'toy-6', 'toy-7', 'toy-8'] and method in ['real', 'both']"
    )
    rows = rows.assign(kind=rows["method"].map({"both": "swap"}))
    path = toy_manifest.with_name("small.csv")
    rows.to_csv(path, index=False)
    return path


def test_train_writes_report(run_script, toy_manifest, tmp_path):
    run_script("train", toy_manifest, tmp_path, "--config", "toy", "training.epochs=1", "training.samples=16")
    assert Scores.load(tmp_path / "report").summary()["clips"] == 12


def test_score_with_shield_prints_a_result_for_each_video(run_script, toy_manifest):
    videos = sorted(map(str, toy_manifest.parent.glob("test-9-*.mp4")))[:2]
    results = map(json.loads, run_script("score_with_shield", "shield-v-starter", *videos).splitlines())
    assert [(result["path"], result["status"]) for result in results] == [(video, "ok") for video in videos]


def test_missing_streams_has_a_row_for_each_subset(run_script, small_manifest, toy_model):
    output = run_script("missing_streams", small_manifest, toy_model, "--split", "val")
    assert all(subset in output for subset in ("video+audio", "audio+landmarks", "video+landmarks"))


@pytest.mark.slow
@pytest.mark.network
def test_draw_figures_trains_each_objective(run_script, small_manifest, tmp_path):
    clip = small_manifest.with_name("val-6-both.mp4")
    overrides = get_toy_overrides("hashformer")
    run_script("draw_figures", small_manifest, tmp_path, "--split", "val", "--clip", clip, *overrides)
    assert {figure.name for figure in tmp_path.glob("*.png")} == {"sfa-mask.png", "tsne.png", "attention.png"}
    runs = [json.loads(file.read_bytes()) for file in tmp_path.glob("*/run.json")]
    assert len({run["config"]["objective"]["alignment"] for run in runs}) == 4


@pytest.mark.slow
@pytest.mark.network
def test_ablate_compares_variants_and_draws_the_objectives(run_script, small_manifest, tmp_path):
    variants = ["starter", "cross-entropy", "contrastive", "weighted", "without-seams"]
    variant_flags = [f"--variant={variant}" for variant in variants]
    run_script("ablate", tmp_path, small_manifest, "--seeds=1", *variant_flags, *get_toy_overrides("starter"))
    table = pd.read_csv(tmp_path / "ablation.csv")
    assert table["variant"].tolist() == variants
    for row in table.itertuples():
        logits = pd.read_csv(tmp_path / row.variant / "0" / "validation.csv")
        for column, streams in {"faces": "video+landmarks", "voices": "audio", "all": "video+audio+landmarks"}.items():
            clips = logits[logits["streams"] == streams]
            assert len(clips) == 6
            assert getattr(row, column) == pytest.approx(roc_auc_score(clips["fake"], clips["logit"]), abs=1e-3)
    assert "seams" not in load_model(tmp_path / "without-seams" / "0").network.stems
    assert (tmp_path / "objectives.png").exists() and (tmp_path / "attention.png").exists()


@pytest.mark.slow
@pytest.mark.network
def test_train_starter_holds_out_its_sources_and_bundles_both_models(
    run_script, toy_manifest, small_manifest, tmp_path, monkeypatch
):
    sources = yaml.safe_load((BUILT_IN_CONFIG_DIRECTORY / "splits" / "starter.yaml").read_bytes())
    val = [name for names in sources["val"].values() for name in names]
    test = [name for names in sources["test"].values() for name in names]
    rows = pd.read_csv(toy_manifest).drop(columns="split").sort_values("method", key=lambda m: m != "real")
    rows = rows.assign(dataset=(val + test + ["new"] * len(rows))[: len(rows)], group=rows["path"])
    manifest = toy_manifest.with_name("sources.csv")
    rows.to_csv(manifest, index=False)
    train = avdetect.train
    experiment_type = avdetect.Experiment
    datasets_by_run = []

    def train_toy_model(config, manifest, out, overrides=(), **options):
        datasets_by_run.append(pd.read_csv(manifest).groupby("split")["dataset"].agg(set).to_dict())
        return train(config, small_manifest, out, [*overrides, *get_toy_overrides(config)], **options)

    def build_toy_experiment(config, manifest, overrides):
        return experiment_type(config, small_manifest, [*overrides, *get_toy_overrides(config)])

    monkeypatch.setattr(avdetect, "train", train_toy_model)
    monkeypatch.setattr(avdetect, "Experiment", build_toy_experiment)
    run_script("train_starter", tmp_path, manifest)
    assert datasets_by_run == 2 * [{"train": {"new"}, "val": set(val), "test": set(test)}]
    assert not any(load_model(tmp_path / name).config.backbones for name in ("starter", "shield-v-starter"))
    start, shield = (load_model(tmp_path / name).network for name in ("shield-start", "shield-v-starter"))
    for before, after in zip(start.cnn.parameters(), shield.cnn.parameters(), strict=True):
        assert after.requires_grad and after.allclose(before, rtol=1e-2, atol=1e-4)


def test_train_encoders_holds_out_services_and_labels_each_stream(run_script, tmp_path, monkeypatch):
    columns = ["path", "label", "video_fake", "audio_fake", "group", "dataset", "method"]
    rows = [
        ("swap.mp4", "fake", 1, 0, "a", "new", "swap"),
        ("photo.jpg", "real", 0, 0, "b", "congress", ""),
        ("service.wav", "fake", None, 1, "c", "tts-bench-hosted", "tts:xai_tts"),
        ("other-service.wav", "fake", None, 1, "ttsbench_ref", "tts-bench-hosted", "tts:giggy_tts"),
        ("shared-voice.wav", "fake", None, 1, "ttsbench_ref", "tts-bench-hosted", "tts:xai_tts"),
        ("leak.wav", "real", 0, 0, "c", "new", ""),
        *((f"call-{index}.wav", "real", 0, 0, f"caller-{index // 2}", "harper-valley", "") for index in range(60)),
    ]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "clips.csv", index=False)
    manifests = {}
    monkeypatch.setattr(avdetect, "train", lambda config, manifest, out: manifests.update({config: manifest}))
    run_script("train_encoders", tmp_path, tmp_path / "clips.csv")

    faces = pd.read_csv(manifests["face-encoder"])
    assert faces[["path", "label", "split"]].values.tolist() == [
        ["swap.mp4", "fake", "train"],
        ["photo.jpg", "real", "test"],
    ]
    voices = pd.read_csv(manifests["voice-encoder"])
    is_call = voices["dataset"] == "harper-valley"
    assert voices.loc[~is_call, ["path", "label", "split"]].values.tolist() == [
        ["swap.mp4", "real", "train"],
        ["service.wav", "fake", "val"],
        ["other-service.wav", "fake", "train"],
    ]
    assert is_call.sum() == 60
    assert set(voices.loc[is_call, "split"]) == {"train", "val", "test"}


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DIRECTORY.is_dir(), reason="needs the real clips in ../shared")
def test_measure_lip_sync_detects_dubbing(run_script, tmp_path):
    clips = sorted((SHARED_DIRECTORY / "data/clips/hidf/real").glob("*.mp4"))[:8]
    rows = pd.DataFrame({"path": clips, "label": "real", "group": range(8), "split": "test"})
    rows.to_csv(tmp_path / "speakers.csv", index=False)
    output = run_script("measure_lip_sync", tmp_path / "speakers.csv")
    assert float(re.search(r"dubbed audio: AUROC ([\d.]+)", output)[1]) > 0.9
