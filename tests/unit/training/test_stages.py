"""The stages of a run, their caches and their recovery from damaged files."""

import json
import logging
import os
import shutil
import socket
import subprocess
import sys

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import avdetect
from avdetect.training.config import load_config
from avdetect.training.feature_cache import FeatureDraw
from avdetect.training.pipeline import select_stem_clips
from avdetect.training.run_directory import read_run_config
from avdetect.training.trainer import fit_stage
from avdetect.utils.errors import AvdetectError

# A stem stage, a head stage and a main stage on cached features, with stems that need no download.
STAGED = [
    "training={epochs: 1, samples: 8, batch_size: 4, probe_samples: 16, kept_samples: 8}",
    "network.stems={pose: {kind: movement}, movement: {kind: movement}}",
    "stem_training.pose={epochs: 1, samples: 8, batch_size: 4, probe_samples: 16, precision: 32-true}",
    "head_training.movement={epochs: 2, batch_size: 3}",
    "calibrate=false",
]


class Interrupted(Exception):
    pass


@pytest.fixture(scope="module")
def manifest(toy_manifest):
    rows = pd.read_csv(toy_manifest).query("group in ['toy-0', 'toy-6']")
    path = toy_manifest.with_name("stages.csv")
    rows.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def prepared_cache(manifest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prepared")
    avdetect.prepare("toy", manifest, cache=directory)
    return directory


@pytest.fixture
def cache(prepared_cache, tmp_path):
    """A cache with the prepared clips and no stage results."""
    return shutil.copytree(prepared_cache, tmp_path / "cache")


@pytest.fixture
def train(manifest, cache, tmp_path, caplog):
    caplog.set_level(logging.INFO, "avdetect")

    def train_run(name, *overrides, **options):
        model = avdetect.train("toy", manifest, tmp_path / name, [*STAGED, *overrides], cache=cache, **options)
        return load_file(model / "model.safetensors")

    return train_run


def interrupt_training(train, name, *overrides):
    """Stop a run after its last epoch, before it writes its results."""

    def raise_interrupt(*_):
        raise Interrupted

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr("avdetect.training.run.score_validation", raise_interrupt)
        train(name, *overrides)


def truncate_file(path, fraction=0.5):
    content = path.read_bytes()
    path.unlink()  # truncating in place would break the memory maps of tensors that are still alive
    path.write_bytes(content[: int(len(content) * fraction)])


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_each_stage_reports_its_clips_and_samples_and_logs_its_loss(train, tmp_path, caplog):
    train("run")
    assert [message for message in caplog.messages if message.startswith("Stage")] == [
        "Stage stem pose: 1 × 8 samples, drawn from 4 of 4 training clips",
        "Stage head movement: 2 × 9 samples, drawn from 8 cached samples of 3 of 4 training clips",
        "Stage main: 1 × 8 samples, drawn from 8 cached samples of 3 of 4 training clips",
    ]
    for directory in ("logs", "logs/pose", "logs/movement"):
        assert pd.read_csv(tmp_path / "run" / directory / "csv/version_0/metrics.csv")["train/loss"].count()


def test_seed_drives_every_stage_unless_stage_seed_is_set(train, cache):
    first = train("first")
    cached_files = set(cache.rglob("*.safetensors"))
    shared = train("shared", "training.seed=1", "training.stage_seed=0")
    assert set(cache.rglob("*.safetensors")) == cached_files
    assert torch.equal(first["stems.movement.head.weight"], shared["stems.movement.head.weight"])
    assert torch.equal(first["stems.pose.standardise.mean"], shared["stems.pose.standardise.mean"])
    assert not torch.equal(first["clip_head.weight"], shared["clip_head.weight"])

    reseeded = train("reseeded", "training.seed=1")
    assert not torch.equal(first["stems.movement.head.weight"], reseeded["stems.movement.head.weight"])
    assert not torch.equal(first["stems.pose.standardise.mean"], reseeded["stems.pose.standardise.mean"])
    new_directories = {path.parts[len(cache.parts)] for path in set(cache.rglob("*.safetensors")) - cached_files}
    assert new_directories == {"stems", "features"}


def test_stems_inherit_seed_devices_and_nodes():
    config = load_config("hashformer", ["training={seed: 3, devices: 2, nodes: 4}", "stem_training.spectrum.seed=7"])
    assert config.stem_training["spectrum"].seed == 7
    frames = config.stem_training["frames"]
    assert (frames.seed, frames.devices, frames.nodes) == (3, 2, 4)
    with pytest.raises(AvdetectError, match=r"stem_training\.frames\.devices is 2, not 1"):
        load_config("hashformer", ["stem_training.frames.devices=2"])


def test_record_of_0_5_0_matches_config_whose_stems_inherit(tmp_path):
    config = load_config("hashformer", ["training={seed: 3, devices: 2}"])
    recorded = config.get_identity()
    for settings in (recorded["training"], *recorded["stem_training"].values()):
        del settings["stage_seed"]
    for settings in recorded["stem_training"].values():
        settings.update(seed=0, devices=1)
    (tmp_path / "run.json").write_text(json.dumps({"format": 2, "config": recorded, "versions": {"avdetect": "0.5.0"}}))
    assert read_run_config(tmp_path / "run.json").get_identity() == config.get_identity()


def test_experiment_network_has_results_of_early_stages(train, manifest, cache):
    network = avdetect.Experiment("toy", manifest, STAGED, cache=cache).network
    assert len(list(cache.glob("stems/*/weights.safetensors"))) == 2
    assert not network.stems["movement"].head.weight.requires_grad
    trained = train("run")
    for name in ("stems.movement.head.weight", "stems.pose.standardise.mean"):
        assert torch.equal(network.state_dict()[name], trained[name])


def test_cached_features_equal_encoder_outputs(manifest, cache):
    overrides = [*STAGED, "stem_training=null", "head_training=null", "data.stream_dropout=0"]
    cached = avdetect.Experiment("toy", manifest, overrides, cache=cache).pipeline.main_stage
    direct = avdetect.Experiment("toy", manifest, [*overrides, "training.kept_samples=null"], cache=cache)
    expected = direct.pipeline.main_stage.data.load_batch(0, 8)
    dataset = cached.data.dataset
    actual = dataset.collate([dataset[FeatureDraw(index)] for index in range(len(dataset))])
    assert actual.batch.inputs == {}
    expected_features = cached.network.eval().extract_features(expected.batch)
    torch.testing.assert_close(actual.batch.features, expected_features, atol=1e-2, rtol=1e-3, check_dtype=False)
    for name in ("target", "stream_targets", "synced", "stream_mask", "masks"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), equal_nan=True)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_loader_workers_handle_many_cached_validation_batches(start_method, manifest, cache, tmp_path, monkeypatch):
    monkeypatch.setattr("avdetect.training.module.WORKER_START_METHOD", start_method)
    overrides = ["training={epochs: 1, samples: 4, probe_samples: 2, kept_samples: 16, loaders: 1, batch_size: 2}"]
    experiment = avdetect.Experiment("toy", manifest, overrides, cache=cache)
    clips = experiment.clips
    experiment.clips = pd.concat(
        [clips.query("split == 'train'"), *[clips.query("split == 'val'")] * 28], ignore_index=True
    )
    experiment.pipeline.run_early_stages()
    stage = experiment.pipeline.main_stage
    assert len(stage.data.validation) == 112
    assert fit_stage(stage, tmp_path, tmp_path / "logs", experiment.device).best_epoch == 0


def test_loader_workers_do_not_change_weights(train):
    expected = train("in-process", "training.epochs=3")
    assert_same_weights(train("workers", "training.epochs=3", "training.loaders=1"), expected)


@pytest.mark.parametrize("pattern", ["features/*/*/metadata.*", "features/*/*/[0-9a-f]*.*", "stems/*/weights.*"])
def test_truncated_cache_file_is_recomputed(pattern, train, cache, caplog):
    expected = train("first")
    contents = {path: path.read_bytes() for path in cache.glob(pattern)}
    assert contents
    for path in contents:
        truncate_file(path)
    assert_same_weights(train("second"), expected)
    assert {path: path.read_bytes() for path in contents} == contents
    assert "is damaged" in caplog.text


def test_truncated_stage_checkpoint_restarts_that_stage(train, cache):
    expected = train("first")
    for path in cache.glob("stems/*/weights.safetensors"):
        checkpoint = path.with_name("checkpoint.ckpt")
        torch.save(expected, checkpoint)
        truncate_file(checkpoint)
        path.unlink()
    assert_same_weights(train("second"), expected)
    assert not list(cache.rglob("checkpoint.*"))


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_run_checkpoint_is_preserved_and_reported(fraction, train, tmp_path, caplog):
    expected = train("uninterrupted")
    interrupt_training(train, "run")
    checkpoint = tmp_path / "run" / "checkpoint.ckpt"
    truncate_file(checkpoint, fraction)
    content = checkpoint.read_bytes()
    with pytest.raises(AvdetectError, match=r"checkpoint\.ckpt is damaged"):
        train("fine-tuned", init=tmp_path / "run")
    assert_same_weights(train("run"), expected)
    (renamed,) = checkpoint.parent.glob("checkpoint.damaged-*")
    assert renamed.read_bytes() == content
    assert any(str(renamed) in record.message for record in caplog.records if record.levelno == logging.WARNING)


def test_run_resumes_from_its_record_without_retraining_early_stages(train, manifest, cache, tmp_path, caplog):
    expected = train("uninterrupted")
    interrupt_training(train, "run")
    for directory in ("stems", "features"):
        shutil.rmtree(cache / directory)
    with pytest.raises(AvdetectError, match=r"run\.json as the config"):
        train("run", "training.rate=0.1")
    caplog.clear()
    model = avdetect.train(tmp_path / "run" / "run.json", manifest, tmp_path / "run", cache=cache)
    assert_same_weights(load_file(model / "model.safetensors"), expected)
    assert "Resuming" in caplog.text and not (cache / "stems").exists()


def test_voice_stem_gets_no_fake_without_stream_labels(manifest, cache, tmp_path):
    rows = pd.read_csv(manifest)[["path", "label", "split"]]
    rows.assign(path=[manifest.with_name(name) for name in rows["path"]]).to_csv(
        tmp_path / "clip-labels.csv", index=False
    )
    experiment = avdetect.Experiment("toy", tmp_path / "clip-labels.csv", STAGED, cache=cache)
    assert select_stem_clips(experiment.clips, "audio")["fake"].tolist() == [False, False]
    fake_faces = select_stem_clips(experiment.clips, "video").query("fake")
    assert len(fake_faces) == 6 and fake_faces[["video_fake", "audio_fake"]].isna().all(axis=None)
    assert experiment.pipeline.train_stem("pose") and experiment.pipeline.train_head("movement")
    with pytest.raises(AvdetectError, match="fill in the manifest's audio_fake"):
        avdetect.train("toy", tmp_path / "clip-labels.csv", tmp_path / "run", ["data.streams=[audio]"], cache=cache)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "lightning"])
def test_two_processes_run_each_stage_once(launcher, manifest, cache, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *(torchrun if launcher == "torchrun" else []), "-m", "avdetect", "train", "toy"]
    command += ["--manifest", manifest, "--out", tmp_path / "run", "--cache", cache, "--device", "cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(
        [*command, *STAGED, "training.devices=2"], env=environment, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
    stages = [line.partition(":")[0] for line in process.stderr.splitlines() if line.startswith("Stage")]
    assert stages == ["Stage stem pose", "Stage head movement", "Stage main"]
    assert len(list(cache.glob("stems/*"))) == 2
    for directory in ("logs", "logs/pose", "logs/movement"):
        assert [path.name for path in (tmp_path / "run" / directory / "csv").iterdir()] == ["version_0"]
    assert (tmp_path / "run" / "model" / "config.json").exists()
