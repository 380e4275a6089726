"""Format-1 models and runs open with the logits that their release gave.

tests/released/0.1.0 is a tiny toy run. Each JSON file in 0.3.0 describes a model whose tensors are generated here.
"""

import json
import shutil
import subprocess
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import avdetect
from avdetect.models.decision import compute_logit
from avdetect.models.serialization import load_model
from avdetect.reasons import ReasonCode
from avdetect.utils.errors import AvdetectError
from helpers.networks import compute_logits, make_window
from helpers.paths import RELEASED_DIRECTORY

RUN = RELEASED_DIRECTORY / "0.1.0"
TOY_LOGITS = [-8.50045, 4.94686, 55.74791, 5.19787, 19.61012, 56.00408, 19.61896]
STARTER_LOGITS = [-3.14392, -1.82258, -7.77838, -1.91106, -6.87893, -1.64341, -1.69548]
NO_UPDATE_OVERRIDES = [
    "training={epochs: 1, samples: 2, batch_size: 2, rate: 1.0e-12, backbone_rate: 0}",
    "calibrate=false",
]


def assert_logits(model_directory, expected):
    network = load_model(model_directory).network
    [logits] = compute_logits(network, make_window(network.recipe, 0))
    torch.testing.assert_close(logits, torch.tensor(expected), atol=1e-3, rtol=0)


def generate_tensor(name, shape):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = torch.from_numpy(rng.standard_normal(shape).astype("f4"))
    is_scale = (name.endswith("scale") and len(shape) == 1) or ("norm" in name and name.endswith("weight"))
    return 1 + 0.1 * values.abs() if is_scale else 0.03 * values


def test_released_run_logits_are_unchanged():
    assert_logits(RUN, TOY_LOGITS)


@pytest.mark.parametrize("name", ["examiners", "whisper", "tuned-whole"])
def test_format_1_model_migrates_and_round_trips(name, tmp_path):
    fixture = json.loads((RELEASED_DIRECTORY / "0.3.0" / f"{name}.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fixture["config"]))
    save_file(
        {key: generate_tensor(key, shape) for key, shape in fixture["shapes"].items()}, tmp_path / "model.safetensors"
    )
    assert_logits(tmp_path, fixture["logits"])

    model = load_model(tmp_path)
    decision = model.get_decision(("video",))
    assert [compute_logit(decision.threshold), compute_logit(decision.real_threshold)] == pytest.approx(
        [compute_logit(0.7) + 0.5, -0.5]
    )
    assert model.config.calibration_warnings == [ReasonCode.REAL_THRESHOLD_NOT_FITTED]
    model.save(tmp_path / "resaved")
    assert_logits(tmp_path / "resaved", fixture["logits"])


def test_starter_0_3_0_logits_are_unchanged(tmp_path):
    for name in ("config.json", "model.safetensors"):
        process = subprocess.run(
            ["git", "show", f"71e32bf:avdetect/weights/starter/{name}"], cwd=RELEASED_DIRECTORY, capture_output=True
        )
        if process.returncode:
            pytest.skip("needs the repository's history")
        (tmp_path / name).write_bytes(process.stdout)
    assert_logits(tmp_path, STARTER_LOGITS)


def test_training_does_not_overwrite_released_run(toy_manifest, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    with pytest.raises(AvdetectError, match="a run with another config"):
        avdetect.train("toy", toy_manifest, run)
    assert (run / "run.json").read_bytes() == (RUN / "run.json").read_bytes()
    assert_logits(run, TOY_LOGITS)


def test_init_loads_best_weights_of_unfinished_released_run(toy_manifest, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    shutil.copy(RUN / "run.json", run)
    torch.save({"best": {"state": load_file(RUN / "model" / "model.safetensors")}}, run / "checkpoint.ckpt")
    with pytest.raises(AvdetectError, match="as --init"):
        avdetect.train("toy", toy_manifest, run)
    assert_logits(avdetect.train("toy", toy_manifest, tmp_path / "new", NO_UPDATE_OVERRIDES, init=run), TOY_LOGITS)


@pytest.mark.parametrize("is_finished", [True, False])
def test_default_config_fine_tunes_format_1_run(is_finished, toy_manifest, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    if not is_finished:
        torch.save({"best": {"state": load_file(run / "model" / "model.safetensors")}}, run / "checkpoint.ckpt")
        shutil.rmtree(run / "model")
    overrides = [*NO_UPDATE_OVERRIDES, "data={windows: 2, val_windows: 1}"]
    assert_logits(avdetect.train("hashformer", toy_manifest, tmp_path / "new", overrides, init=run), TOY_LOGITS)
