import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

import avdetect
from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.media.writer import write_clip
from avdetect.models.serialization import load_model, load_pretrained_state
from avdetect.reasons import ReasonCode
from avdetect.training.config import BUILT_IN_CONFIG_DIRECTORY, load_config
from avdetect.utils.devices import explain_out_of_memory
from avdetect.utils.errors import AvdetectError

SHORT_RUN = ["training.probe_samples=32", "training.epochs=1", "training.samples=16"]


def write_manifest_variant(toy_manifest, directory, transform):
    rows = pd.read_csv(toy_manifest)
    rows = rows.assign(path=[str(toy_manifest.with_name(name)) for name in rows.path])
    path = directory / "manifest.csv"
    transform(rows).to_csv(path, index=False)
    return path


def write_small_manifest(toy_manifest, directory):
    return write_manifest_variant(toy_manifest, directory, lambda rows: rows[rows.group.isin(["toy-0", "toy-6"])])


def build_command(manifest, run_directory, overrides):
    arguments = ["train", "toy", "--manifest", manifest, "--out", run_directory, "--device", "cpu", *overrides]
    return [sys.executable, "-m", "avdetect", *map(str, arguments)]


def load_weights(run_directory):
    return load_file(run_directory / "model" / "model.safetensors")


@pytest.mark.parametrize("name", sorted(path.stem for path in BUILT_IN_CONFIG_DIRECTORY.glob("*.yaml")))
def test_built_in_config_loads(name):
    config = load_config(name)
    assert config.build_recipe().model_dump(mode="json") == config.recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.epoks=3", "training.epoks: unknown key"),
        ("network.dept=3", "network.dept: unknown key"),
        ("recipe.frames=8", "crop_frames"),
        ("training.batch_size=3", "multiple of 2"),
        ("network.backbone=dinov2-small", "dinov2-small requires"),
        ("network.stems.frames.tun=all", "frames.image.tun: unknown key"),
        ("conditions=[fog]", "unknown condition"),
        ("data.augmentation=flips", "lacks: image"),
        ("architecture=other", "known: hashformer"),
        ("epochs", "not key=value"),
    ],
)
def test_invalid_override_error_names_key(override, message):
    with pytest.raises(AvdetectError, match=message):
        load_config("hashformer", [override])


def test_config_file_extends_and_rejects_duplicate_keys(tmp_path):
    file = tmp_path / "custom.yaml"
    file.write_text("extends: hashformer\ntraining: {rate: 3e-4}\n")
    config = load_config(file)
    assert (config.training.rate, config.data) == (3e-4, load_config("hashformer").data)
    file.write_text("extends: hashformer\ntraining: {rate: 1}\ntraining: {epochs: 1}\n")
    with pytest.raises(AvdetectError, match="training appears twice"):
        load_config(file)


def test_run_records_config_manifest_and_groups(toy_model):
    record = json.loads((toy_model.parent / "run.json").read_text())
    assert record["config"]["network"]["depth"] == 2
    assert len(record["manifest"]) == 64
    assert list(toy_model.parent.glob("logs/events.out.tfevents.*"))
    group_counts = {split: len(groups) for split, groups in load_model(toy_model).config.groups.items()}
    assert group_counts == {"train": 6, "val": 3}


def test_run_does_not_overwrite_directory(toy_manifest, toy_model, tmp_path):
    before = (toy_model / "model.safetensors").stat().st_mtime_ns
    assert avdetect.train("toy", toy_manifest, toy_model.parent) == toy_model
    with pytest.raises(AvdetectError, match="a run with another config"):
        avdetect.train("toy", toy_manifest, toy_model.parent, SHORT_RUN)
    assert (toy_model / "model.safetensors").stat().st_mtime_ns == before
    with FileLock(tmp_path / ".lock"), pytest.raises(AvdetectError, match="another run is using"):
        avdetect.train("toy", toy_manifest, tmp_path, SHORT_RUN)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(AvdetectError, match="not empty"):
        avdetect.train("toy", toy_manifest, tmp_path, SHORT_RUN)


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(toy_manifest, tmp_path):
    overrides = [
        "training.samples=48",
        "training.probe_samples=32",
        "data.augmentation=sharing",
        "data.pseudo_share=0.5",
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    uninterrupted = subprocess.Popen(
        build_command(toy_manifest, tmp_path / "uninterrupted", overrides), env=environment
    )
    interrupted = subprocess.Popen(build_command(toy_manifest, tmp_path / "killed", overrides), env=environment)
    while not (tmp_path / "killed" / "checkpoint.ckpt").exists() and interrupted.poll() is None:
        time.sleep(0.01)
    interrupted.send_signal(signal.SIGKILL)
    assert interrupted.wait() == -signal.SIGKILL
    with pytest.raises(AvdetectError, match="no finished model"):
        load_model(tmp_path / "killed")
    resumed = subprocess.run(interrupted.args, env=environment, capture_output=True, text=True, check=True)
    assert "Resuming" in resumed.stderr
    assert "Epoch 1:" not in resumed.stderr
    assert uninterrupted.wait() == 0
    torch.testing.assert_close(
        load_weights(tmp_path / "killed"), load_weights(tmp_path / "uninterrupted"), atol=0, rtol=0
    )


@pytest.mark.slow
def test_ddp_matches_single_process_when_rank_lacks_audio(toy_manifest, tmp_path):
    def remove_audio_from_half(rows):
        for index in rows.index[rows.group.isin(["toy-0", "toy-1", "toy-2"])]:
            frames = toy_frames(1, index // 4, bool(rows.video_fake[index]))
            rows.loc[index, "path"] = str(write_clip(tmp_path / f"{index}.mp4", frames))
        return rows[rows.audio_fake == 0]

    manifest = write_manifest_variant(toy_manifest, tmp_path, remove_audio_from_half)
    # Dropout, token masks and mismatched pairs are drawn per process, so they are off.
    overrides = [
        *SHORT_RUN,
        "training.samples=24",
        "network.dropout=0",
        "network.stems={lips: null, landmarks: {kind: landmark-frames}}",
        "objective={distillation_weight: 0, mismatch_weight: 0}",
        "calibrate=false",
    ]
    overrides += ["objective.alignment=weighted", "objective.alignment_weight=1", "training.rate=0.001"]
    avdetect.train("toy", manifest, tmp_path / "one", [*overrides, "training.batch_size=4"], device="cpu")
    command = build_command(manifest, tmp_path / "two", [*overrides, "training.batch_size=2", "training.devices=2"])
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    expected = parameters_to_vector(load_weights(tmp_path / "one").values())
    actual = parameters_to_vector(load_weights(tmp_path / "two").values())
    # Adam turns rounding in a gradient of 0, such as a key bias's, into a full step.
    assert ((actual - expected).abs() > 1e-4).float().mean() < 0.005


def test_untrained_subset_gives_no_score(toy_manifest, tmp_path):
    manifest = write_manifest_variant(toy_manifest, tmp_path, lambda rows: rows[rows.audio_fake == 0])
    detector = avdetect.load(avdetect.train("toy", manifest, tmp_path / "run", SHORT_RUN))
    result = detector.score(write_clip(tmp_path / "voice.m4a", samples=synthesize_toy_voice(3, fake=True)))
    assert (result.status, result.verdict, result.score) == ("unavailable", None, None)
    assert "training did not have both" in result.reason


def test_pretraining_needs_no_labels_or_test_clips(toy_manifest, tmp_path):
    def select_unlabeled_real_rows(rows):
        rows = rows.loc[rows.label == "real", ["path", "split"]]
        return rows.assign(path=rows.path.mask(rows.split == "test", rows.path + ".gone"))

    manifest = write_manifest_variant(toy_manifest, tmp_path, select_unlabeled_real_rows)
    model = load_model(
        avdetect.train("toy", manifest, tmp_path / "run", [*SHORT_RUN, "data={pseudo_share: 1, unlabelled: true}"])
    )
    assert model.get_decision(("audio",)).learned and model.get_decision(("audio",)).real_threshold is None
    assert model.config.calibration_warnings == [ReasonCode.CALIBRATED_ON_PSEUDO_FAKES]
    assert not (tmp_path / "run" / "failed.json").exists()


def test_init_loads_model_weights(toy_manifest, toy_model, tmp_path):
    avdetect.train("toy", toy_manifest, tmp_path / "a", [*SHORT_RUN, "training.rate=1e-7"], init=toy_model)
    torch.testing.assert_close(load_weights(tmp_path / "a"), load_weights(toy_model.parent), atol=1e-5, rtol=0)
    with pytest.raises(AvdetectError, match="is a hashformer model"):
        avdetect.train("shield-v", toy_manifest, tmp_path / "b", init=toy_model)


def test_out_of_memory_error_has_hint():
    with pytest.raises(AvdetectError, match="lower the batch"), explain_out_of_memory("lower the batch"):
        raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("truthlens", []),
        ("vit-spoof", ["recipe.size=32", "network={pretrained: false, width: 32, depth: 1, heads: 2}"]),
    ],
)
def test_image_detector_trains_and_scores(config, overrides, toy_manifest, tmp_path):
    rng = np.random.default_rng(0)
    lines = ["path,label"]
    for index in range(60):
        pixels = rng.integers(0, 100, (40, 40, 3)) + np.array([150, 0, 0]) * (index % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{index}.png")
        lines.append(f"{index}.png,{'fake' if index % 2 else 'real'}")
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("\n".join(lines))
    overrides = [*overrides, "training={epochs: 4, batch_size: 8, rate: 0.001, precision: 32-true}"]
    detector = avdetect.load(avdetect.train(config, manifest, tmp_path / "run", overrides))
    assert avdetect.evaluate(detector, manifest).summary()["auroc"] > 0.9
    assert "hashformer" in detector.score(toy_manifest.with_name("test-9-real.mp4")).reason


def test_init_supplies_unset_config_keys(toy_model):
    start = load_model(toy_model).config
    start = start.model_copy(
        update={"conditions": ["call"], "policy": start.policy.model_copy(update={"temperature": 3})}
    )
    config = load_config("hashformer", ["decision.margin=1"], start)
    assert (config.network, config.recipe, config.conditions) == (start.network, start.recipe, ["call"])
    assert (config.decision.temperature, config.decision.margin) == (3, 1)


def test_bundled_starter_matches_config():
    config = load_config("starter").pin_revisions()
    bundled = load_model().config
    assert (config.network, config.recipe, config.decision) == (bundled.network, bundled.recipe, bundled.policy)
    assert load_config("hashformer", start=bundled).network == bundled.network


@pytest.mark.slow
def test_default_config_fine_tunes_starter(toy_manifest, tmp_path):
    minimal_training = "{epochs: 1, samples: 2, batch_size: 2}"
    overrides = [f"training={minimal_training}", "training.kept_samples=4", "data.windows=1", "conditions=[]"]
    overrides += [f"stem_training.{name}={minimal_training}" for name in ("frames", "seams", "spectrum")]
    manifest = write_small_manifest(toy_manifest, tmp_path)
    tuned = load_model(avdetect.train("hashformer", manifest, tmp_path / "run", overrides, "starter"))
    before, after = (model.network.stems["frames"].head.weight for model in (load_model(), tuned))
    assert 0 < (before - after).abs().max() < 0.01


@pytest.mark.slow
@pytest.mark.network
def test_runs_share_trained_stems_and_features(toy_manifest, tmp_path):
    stem = "{kind: image, backbone: timm/mobilenetv3_large_100.ra_in1k, depth: 2, tune: all, field: 64, cells: 2}"
    overrides = [*SHORT_RUN, f"network.stems.frames={stem}", "training.kept_samples=16", "training.extra_speakers=2"]
    manifest = write_small_manifest(toy_manifest, tmp_path)
    cache = tmp_path / "cache"
    with pytest.raises(AvdetectError, match=r"add stem_training\.frames"):
        avdetect.train("toy", manifest, tmp_path / "a", overrides, cache=cache)
    overrides.append("stem_training.frames={epochs: 1, samples: 16, probe_samples: 16}")
    first = load_model(avdetect.train("toy", manifest, tmp_path / "a", overrides, cache=cache)).network
    modification_times = {file: file.stat().st_mtime_ns for file in cache.rglob("*.safetensors")}
    overrides += ["training.seed=1", "training.stage_seed=0"]
    second = load_model(avdetect.train("toy", manifest, tmp_path / "b", overrides, cache=cache)).network
    assert {file: file.stat().st_mtime_ns for file in cache.rglob("*.safetensors")} == modification_times
    name = "stems.frames.encoder.model.conv_stem.weight"
    assert torch.equal(first.get_parameter(name), second.get_parameter(name))
    assert not torch.equal(first.get_parameter(name), load_pretrained_state(first)[name])
    assert not torch.equal(first.clip_head.weight, second.clip_head.weight)
    # Validation read cached features, whereas scoring decodes the clip.
    row = pd.read_csv(tmp_path / "a" / "validation.csv").query("streams == 'video+audio+landmarks'").iloc[0]
    with avdetect.load(tmp_path / "a") as detector:
        evidence = detector.postprocessor.select_evidence(detector.predict(row["name"]).windows, detector.streams)
    assert evidence.raw_logit == pytest.approx(row["logit"], abs=0.02)


def test_head_uses_plain_samples_and_is_shared_between_seeds(toy_manifest, tmp_path):
    manifest = write_small_manifest(toy_manifest, tmp_path)

    def train_head(*extra_overrides):
        overrides = [*SHORT_RUN, "training.kept_samples=8", "head_training.movement.epochs=2", *extra_overrides]
        overrides.append("network.stems.movement={kind: movement}")
        experiment = avdetect.Experiment("toy", manifest, overrides, cache=tmp_path)
        parameters = list(experiment.network.get_stem("movement").head.parameters())
        assert parameters and not any(parameter.requires_grad for parameter in parameters)
        weights = torch.cat([parameter.flatten() for parameter in parameters])
        return weights, len(experiment.pipeline.main_stage.data.dataset)

    weights, sample_count = train_head()
    assert sample_count == 8
    assert torch.equal(weights, train_head("training.seed=1", "training.stage_seed=0")[0])
    assert not torch.equal(weights, train_head("head_training.movement.plain_samples=4")[0])
    assert train_head("training.plain_samples=4")[1] == 12


def test_trained_thresholds_match_calibrate(toy_manifest, toy_model, tmp_path):
    trained = load_model(toy_model).config
    recalibrated = load_model(avdetect.calibrate(toy_model, toy_manifest, tmp_path)).config
    for name, decision in trained.decisions.items():
        assert recalibrated.decisions[name].threshold == pytest.approx(decision.threshold, abs=1e-3)
        assert recalibrated.decisions[name].real_threshold == pytest.approx(decision.real_threshold, abs=1e-3)
    assert trained.decisions["audio"].real_threshold and set(trained.lip_sync) == {"landmarks", "video+landmarks"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("methods", "sample_count"),
    [
        pytest.param(["real", "coarse-face"], 3072, id="swaps"),
        # On these clips the toy's video stem has not learned the swaps after 2,048 samples, even with stream labels.
        pytest.param(["real", "coarse-face", "flat-voice", "both"], 6144, id="mixed"),
    ],
)
def test_clip_labels_alone_identify_fake_stream(methods, sample_count, toy_manifest, tmp_path):
    def drop_stream_labels(rows):
        return rows.loc[rows["method"].isin(methods), ["path", "label", "split"]]

    manifest = write_manifest_variant(toy_manifest, tmp_path, drop_stream_labels)
    overrides = ["training.epochs=1", f"training.samples={sample_count}"]
    model_directory = avdetect.train("toy", manifest, tmp_path / "run", overrides)
    network = load_model(model_directory).network
    dataset = avdetect.Experiment("toy", toy_manifest).dataset("test")
    suffixes = tuple(f"{method}.mp4" for method in methods)
    example = dataset.collate([dataset[index] for index, path in enumerate(dataset.paths) if path.endswith(suffixes)])
    with torch.no_grad():
        logits = network(example.batch).logits

    def select_probabilities(stream, label):
        column = network.streams.index(stream)
        return logits[example.stream_targets[:, column] == label, column].sigmoid()

    assert select_probabilities("video", 1).min() > select_probabilities("video", 0).max()
    # If every stream of a fake clip were labeled fake, a real voice would tend to 0.25 or more.
    assert select_probabilities("audio", 0).mean() < 0.1
    assert select_probabilities("video", 0).mean() < 0.1
    assert select_probabilities("video", 1).mean() > 0.8
    if "flat-voice" in methods:
        assert select_probabilities("audio", 1).mean() > 0.8
    assert logits[example.target == 1, -1].min() > logits[example.target == 0, -1].max()

    with avdetect.load(model_directory) as detector:
        real = detector.score(toy_manifest.with_name("test-9-real.mp4"))
        swap = detector.score(toy_manifest.with_name("test-9-coarse-face.mp4"))
    assert swap.streams["video"] > 0.5 > real.streams["video"]
    assert swap.score > real.score
    assert "fake" not in [voice.verdict for voice in swap.voices]


def test_launcher_world_size_mismatch_is_rejected(toy_manifest, tmp_path, monkeypatch):
    for name, value in {"NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_NAME": "train"}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(AvdetectError, match="is 2, but the launcher started 1"):
        avdetect.train("toy", toy_manifest, tmp_path, [*SHORT_RUN, "training.devices=2"], device="cpu")
