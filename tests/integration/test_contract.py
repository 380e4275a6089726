"""The contract of every architecture, and a short training run of every built-in config."""

import numpy as np
import pytest
import torch
from PIL import Image

import avdetect
from avdetect.data.batch import Batch
from avdetect.models.base import subsets_of
from avdetect.models.registry import ARCHITECTURES
from avdetect.models.serialization import load_model
from avdetect.training.config import BUILT_IN_CONFIG_DIRECTORY, load_config
from helpers.configs import get_toy_overrides

pytestmark = [pytest.mark.slow, pytest.mark.network]

CONFIG_NAMES = sorted(path.stem for path in BUILT_IN_CONFIG_DIRECTORY.glob("*.yaml"))
ARCHITECTURE_CONFIGS = {"stem": "frame-classifier"}  # every other architecture has a config of the same name


@pytest.fixture(scope="module")
def manifest_directory(toy_manifest, tmp_path_factory):
    """A directory with clip.csv and image.csv, each with one real and one fake sample in train and in val."""
    directory = tmp_path_factory.mktemp("contract")
    rng = np.random.default_rng(0)
    clip_rows = ["path,label,video_fake,audio_fake,split"]
    image_rows = ["path,label,split"]
    for split, group in (("train", 0), ("val", 6)):
        for method, is_fake in (("real", 0), ("both", 1)):
            label = "fake" if is_fake else "real"
            clip_path = toy_manifest.with_name(f"{split}-{group}-{method}.mp4")
            clip_rows.append(f"{clip_path},{label},{is_fake},{is_fake},{split}")
            image_name = f"{split}{is_fake}.png"
            Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8)).save(directory / image_name)
            image_rows.append(f"{image_name},{label},{split}")
    (directory / "clip.csv").write_text("\n".join(clip_rows))
    (directory / "image.csv").write_text("\n".join(image_rows))
    return directory


def get_manifest_path(config_name, manifest_directory):
    return manifest_directory / f"{load_config(config_name).build_recipe().medium}.csv"


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_built_in_config_trains_and_scores(name, manifest_directory, toy_manifest, tmp_path):
    manifest = get_manifest_path(name, manifest_directory)
    path = manifest_directory / "val1.png" if manifest.stem == "image" else toy_manifest.with_name("val-6-both.mp4")
    model_directory = avdetect.train(name, manifest, tmp_path, get_toy_overrides(name), device="cpu")
    with avdetect.load(model_directory, "cpu", workers=1) as detector:
        result = detector.score(path)
    assert (result.status, result.verdict) == ("ok", "uncertain")  # the model is not calibrated


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture_supports_backward_reload_and_missing_streams(architecture, manifest_directory, tmp_path):
    name = ARCHITECTURE_CONFIGS.get(architecture, architecture)
    manifest = get_manifest_path(name, manifest_directory)
    experiment = avdetect.Experiment(name, manifest, get_toy_overrides(name), device="cpu")
    network = experiment.network
    dataset = experiment.dataset("val")
    assert experiment.config.architecture == architecture
    batch = dataset.collate([dataset[0], dataset[1]]).batch

    network(batch).logits.sum().backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert any(gradient.any() for gradient in gradients)

    with torch.no_grad():
        expected = network.eval()(batch).logits
        subsets = subsets_of(network.streams)
        assert expected.shape == (2, len(subsets))
        assert expected.isfinite().all()

        reloaded = load_model(experiment.save(tmp_path)).network
        torch.testing.assert_close(reloaded(batch).logits, expected)

        for column, subset in enumerate(subsets):
            subset_batch = Batch.stack_windows([dataset[0].window.select_streams(subset)], network.streams)
            torch.testing.assert_close(network(subset_batch).logits[0, -1], expected[0, column], atol=1e-4, rtol=1e-4)
