"""The built-in configs' networks, and the pixel normalization that each pretrained backbone expects."""

import json

import pytest
import timm
import torch

from avdetect.models.migrations import migrate_run_config
from avdetect.models.serialization import BUILT_IN_MODEL_DIRECTORY, build_network
from avdetect.tokenizers.tubelets import TubeletSettings
from avdetect.training.config import load_config
from avdetect.utils.backbones import DINOV2_SMALL, MOBILENET_V3, VIT_BASE

PIXELS = torch.tensor([[[[0, 100, 255]]]], dtype=torch.uint8)


def compute_expected_pixels(backbone):
    pretrained_config = timm.get_pretrained_cfg(backbone.repository.removeprefix("timm/"))
    return (PIXELS.flatten() / 255 - torch.tensor(pretrained_config.mean)) / torch.tensor(pretrained_config.std)


@pytest.mark.parametrize("name", ["hashformer", "starter"])
def test_config_has_the_bundled_network(name):
    saved_config = json.loads((BUILT_IN_MODEL_DIRECTORY / "starter" / "config.json").read_text())
    expected = migrate_run_config(saved_config, saved_config["format"])["network"]
    expected["stems"] = {
        stem_name: stem | {"pin": None} if "pin" in stem else stem for stem_name, stem in expected["stems"].items()
    }
    network = load_config(name).network
    assert network == expected
    assert list(network["stems"]) == list(expected["stems"])


def test_large_config_has_no_movement_stem_or_gain():
    network = load_config("hashformer-large").network
    assert not {"movement", "seams"} & set(network["stems"])
    assert network["video_gain"] == 1


@pytest.mark.parametrize(
    ("name", "overrides", "backbone"),
    [("vit-spoof", ["network.depth=1"], VIT_BASE), ("shield-v", [], MOBILENET_V3)],
)
def test_new_network_normalizes_as_its_backbone_expects(name, overrides, backbone):
    config = load_config(name, overrides)
    network = build_network(config.architecture, config.network, config.recipe, "test")
    assert network.backbones() == [backbone]
    torch.testing.assert_close(network.normalise(PIXELS).flatten(), compute_expected_pixels(backbone))


def test_tubelets_normalize_as_dinov2_expects():
    stem = TubeletSettings(kind="tubelets").build_stem(load_config("toy", ["recipe.size=224"]).build_recipe(), width=8)
    pixels = (PIXELS.flatten() - stem.mean[:3]) / stem.deviation[:3]
    torch.testing.assert_close(pixels, compute_expected_pixels(DINOV2_SMALL))
