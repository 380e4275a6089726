"""The custom detector and the custom training loop of docs/extending.md."""

import json
import os
import re
import socket
import subprocess
import sys
import time

import httpx
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import avdetect
from avdetect.models.registry import load_plugin
from avdetect.models.serialization import load_model
from avdetect.research import register
from avdetect.utils.errors import AvdetectError
from helpers.paths import REPOSITORY_ROOT

MANUAL = (REPOSITORY_ROOT / "docs" / "extending.md").read_text()


def find_code_blocks(language):
    return re.findall(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A directory with the manual's detector, and a function that starts the CLI in it."""
    directory = tmp_path_factory.mktemp("package")
    (directory / "my_detector.py").write_text(find_code_blocks("python")[0])
    (directory / "small-cnn.yaml").write_text(find_code_blocks("yaml")[0])
    path = os.pathsep.join([str(directory), *filter(None, [os.environ.get("PYTHONPATH")])])

    def start_cli(*arguments):
        command = [sys.executable, "-m", "avdetect", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=directory, env=os.environ | {"PYTHONPATH": path}, text=True, **pipes)

    return directory, start_cli


def wait_for_output(process, code=0):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == code, stderr
    return stdout or stderr


@pytest.mark.slow
def test_plugin_detector_works_in_each_command(package, toy_manifest):
    directory, start_cli = package
    plugin = ("--plugin", "my_detector")
    model = ("--model", "run", "--manifest", toy_manifest)
    assert "training loss" in wait_for_output(
        start_cli(*plugin, "train", "small-cnn.yaml", "--manifest", toy_manifest, "--out", "run", "training.samples=64")
    )
    clip = toy_manifest.with_name("test-9-real.mp4")
    assert "--plugin" in wait_for_output(start_cli("score", "--model", "run", clip), code=1)
    assert json.loads(wait_for_output(start_cli(*plugin, "evaluate", *model, "--json")))["clips"] == 12

    # From here on it is an installed package.
    info = directory / "my_detector-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-detector\nVersion: 1\n")
    entry = find_code_blocks("toml")[0].replace('project.entry-points."', "").replace('"', "")
    (info / "entry_points.txt").write_text(entry)
    assert "video" in wait_for_output(start_cli("robustness", *model))
    wait_for_output(start_cli("plot", "tsne", *model, "--out", "tsne.png"))
    assert (directory / "tsne.png").stat().st_size > 10_000

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = start_cli("serve", "--model", "run", "--port", port)
    try:
        while server.poll() is None:
            try:
                files = {"file": (clip.name, clip.read_bytes())}
                response = httpx.post(f"http://127.0.0.1:{port}/predictions", files=files, timeout=120, trust_env=False)
                break
            except httpx.ConnectError:
                time.sleep(0.2)
        assert server.poll() is None, server.stderr.read()
        assert response.status_code == 200 and '"status":"ok"' in response.text.replace(" ", "")
    finally:
        server.terminate()
        server.communicate()


def test_model_config_cannot_trigger_import(toy_model, tmp_path, monkeypatch):
    (tmp_path / "intruder.py").write_text("class Net: ...")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "model.safetensors").symlink_to(toy_model / "model.safetensors")
    config = json.loads((toy_model / "config.json").read_text())
    for name in ("intruder", "intruder:Net", "intruder.Net"):
        (tmp_path / "config.json").write_text(json.dumps(config | {"architecture": name}))
        with pytest.raises(AvdetectError, match="unknown architecture"):
            load_model(tmp_path)
    assert "intruder" not in sys.modules
    with pytest.raises(AvdetectError, match="built-in"):
        register("hashformer")


def test_documented_loop_trains_and_saves_calibrated_model(toy_manifest, toy_model, tmp_path):
    example = {}
    exec(find_code_blocks("python")[1], example)
    before = load_model(toy_model)
    after = load_model(example["fine_tune"](toy_manifest, tmp_path, toy_model, 1))
    old_parameters = dict(before.network.named_parameters())
    new_parameters = {name: parameter for name, parameter in after.network.named_parameters() if parameter.numel()}
    unchanged = {name for name, new in new_parameters.items() if torch.equal(old_parameters[name], new)}
    # The toy's video stem has no token for each step, so no loss uses the video's hash head.
    assert unchanged == {name for name in old_parameters if name.startswith("hash_heads.0.")}
    old, new = (model.config.decisions["audio"] for model in (before, after))
    assert new.threshold is not None and new.slope != old.slope


def test_inference_network_has_no_gradients(detector, toy_manifest):
    windows = avdetect.Experiment("toy", toy_manifest).dataset("val")
    with pytest.raises(RuntimeError, match="does not require grad"):
        detector.model.network(windows.collate([windows[0]]).batch).logits.sum().backward()


def test_dataset_has_unique_windows_and_supports_spawn(toy_manifest):
    experiment = avdetect.Experiment("toy", toy_manifest, ["data.augmentation=sharing", "network.codes=windows"])
    held_out = experiment.dataset("val")
    training = experiment.dataset("train")
    assert len({(path, held_out[n].window.start) for n, path in enumerate(held_out.paths)}) == len(held_out) == 24
    assert (held_out[0].window.inputs["video"] == held_out[0].window.inputs["video"]).all()
    assert (training[0].window.inputs["video"] != training[0].window.inputs["video"]).any()
    loader = DataLoader(training, 4, collate_fn=training.collate, num_workers=1, multiprocessing_context="spawn")
    assert [len(example.target) for example in loader] == [8] * 12  # two views of each window


def test_run_logs_learning_rate_losses_and_config(toy_model):
    logs = toy_model.parent / "logs" / "csv" / "version_0"
    curves = pd.read_csv(logs / "metrics.csv")
    assert curves["val/loss"].count() == 4 and curves["train/rate"].nunique() > 1 and curves["train/loss"].count()
    assert "architecture: hashformer" in (logs / "hparams.yaml").read_text()


def test_plugin_is_found_in_working_directory_without_shadowing_libraries(tmp_path, monkeypatch):
    (tmp_path / "local_plugin.py").write_text("import colorsys\nRESULT = colorsys.rgb_to_hsv(0, 0, 0)")
    (tmp_path / "colorsys.py").write_text("raise RuntimeError('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])  # as the `avdetect` script has it
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    load_plugin("json")
    assert str(tmp_path) not in sys.path
    load_plugin("local_plugin")
    assert sys.modules.pop("local_plugin").RESULT == (0, 0, 0)
