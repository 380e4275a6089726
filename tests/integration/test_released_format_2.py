"""Models, runs and scores that 0.5.0 stored open with the same values, and its unfinished runs resume.

Release 0.5.0 wrote everything in tests/released/0.5.0, from the two configs there. An unfinished run was stopped after
the first of two epochs. logits.json holds that release's logits on the inputs of `compute_logits`.
evaluation/ holds its starter's scores on eight toy clips, their summary, and the columns of each CSV in its results.
"""

import json
import logging
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch

import avdetect
from avdetect.data.toy import write_toy_dataset
from avdetect.evaluation.scores import Scores
from avdetect.models.base import Batch
from avdetect.models.serialization import load_model
from avdetect.recipes.base import Window
from avdetect.training.run_directory import load_initial_model
from helpers.paths import RELEASED_DIRECTORY

RELEASE = RELEASED_DIRECTORY / "0.5.0"
RELEASE_COMMIT = "414b296"
EXPECTED_LOGITS = {name: torch.tensor(row) for name, row in json.loads((RELEASE / "logits.json").read_text()).items()}


def create_inputs(network):
    rng = np.random.default_rng(0)
    recipe = network.recipe
    if network.streams == ("image",):
        return {"image": rng.integers(0, 256, (recipe.size, recipe.size, 3), np.uint8)}
    if network.streams == ("video",):
        return {"video": rng.integers(0, 256, (recipe.frames, 180, 320, 3), np.uint8)}
    return {
        "video": rng.integers(0, 256, (len(recipe.crops), recipe.size, recipe.size, 3), np.uint8),
        "audio": rng.standard_normal(recipe.samples, np.float32) * np.linspace(0.1, 1, recipe.samples, dtype="f4"),
        "landmarks": rng.random((recipe.frames, 468, 3), np.float32),
        "mouth": rng.integers(0, 256, (recipe.frames, 48, 48), np.uint8),
    }


@torch.no_grad()
def compute_logits(model):
    network = model.network.eval()
    return network(Batch.stack_windows([Window(0, 1, create_inputs(network))], network.streams)).logits[0]


def assert_logits(model, name):
    torch.testing.assert_close(compute_logits(model), EXPECTED_LOGITS[name], atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """The manifest of the stored runs, beside its clips."""
    path = write_toy_dataset(tmp_path_factory.mktemp("clips"), groups={"train": 2, "val": 1})
    return shutil.copy(RELEASE / "manifest.csv", path)


@pytest.mark.parametrize("name", ["single-stage-finished", "vit-spoof"])
def test_model_keeps_its_logits_when_loaded_and_saved_again(name, tmp_path):
    model = load_model(RELEASE / name)
    assert_logits(model, name)
    model.save(tmp_path / "copy")
    assert_logits(load_model(tmp_path / "copy"), name)


@pytest.mark.parametrize("name", ["starter", "shield-v-starter"])
def test_bundled_model_of_the_release_keeps_its_logits(name, tmp_path):
    for file_name in ("config.json", "model.safetensors"):
        command = ["git", "show", f"{RELEASE_COMMIT}:avdetect/weights/{name}/{file_name}"]
        process = subprocess.run(command, cwd=RELEASE, capture_output=True)
        if process.returncode:
            pytest.skip("needs the repository's history")
        (tmp_path / file_name).write_bytes(process.stdout)
    assert_logits(load_model(tmp_path), name)


def test_finished_run_is_not_trained_again(manifest, tmp_path):
    run = shutil.copytree(RELEASE / "single-stage-finished", tmp_path / "run")
    model_directory = avdetect.train(RELEASE / "single-stage.yaml", manifest, run, device="cpu")
    assert_logits(load_model(model_directory), "single-stage-finished")


@pytest.mark.parametrize("name", ["single-stage-unfinished", "staged-unfinished"])
def test_unfinished_run_opens_with_its_best_weights(name):
    assert_logits(load_initial_model(RELEASE / name), name)


@pytest.mark.parametrize("config", ["single-stage", "staged"])
def test_unfinished_run_resumes_where_it_stopped(config, manifest, tmp_path, caplog):
    run = shutil.copytree(RELEASE / f"{config}-unfinished", tmp_path / "run")
    with caplog.at_level(logging.INFO, "avdetect"):
        model_directory = avdetect.train(RELEASE / f"{config}.yaml", manifest, run, device="cpu")
    assert "Epoch 1:" not in caplog.text
    assert "Epoch 2:" in caplog.text
    # The clips are encoded anew, so the result is near the uninterrupted run's, but not equal to it.
    expected = EXPECTED_LOGITS[f"{config}-finished"]
    last_epoch_change = torch.dist(EXPECTED_LOGITS[f"{config}-unfinished"], expected)
    assert torch.dist(compute_logits(load_model(model_directory)), expected) < 0.5 * last_epoch_change


def flatten_summary(summary):
    return pd.json_normalize(summary, sep="/").iloc[0].to_dict()


def test_saved_scores_keep_their_metrics():
    scores = Scores.load(RELEASE / "evaluation")
    assert list(scores.degraded) == ["opus-24"]
    actual = flatten_summary(scores.summary())
    expected = flatten_summary(json.loads((RELEASE / "evaluation" / "summary.json").read_text()))
    # The landmarks have no thresholds, so their verdict rates and confusion matrices are undefined.
    pattern = r"streams/landmarks/(.*/)?(at_threshold/(tp|fn|fp|tn)|recall|false_alarms|uncertain|\w+_called_real)"
    expected |= {key: None for key in expected if re.fullmatch(pattern, key)}
    assert actual == expected


def test_results_keep_their_csv_columns(tmp_path):
    avdetect.write_results([Scores.load(RELEASE / "evaluation")], tmp_path)
    expected = json.loads((RELEASE / "evaluation" / "columns.json").read_text())
    assert {name: list(pd.read_csv(tmp_path / name)) for name in expected} == expected
