"""An edit to any code that a detector runs invalidates its cached predictions."""

import importlib
import math
import sys

import numpy as np
import pytest
from PIL import Image

import avdetect
from avdetect.inference import code_version
from avdetect.inference.code_version import compute_code_version
from avdetect.inference.detector import Detector
from avdetect.models.config import ModelConfig
from avdetect.models.decision import Decision, Policy
from avdetect.models.serialization import Model, build_network

BRIGHTNESS_PLUGIN = """
import sample_helper

from avdetect.research import Network, Output, Settings, StillRecipe, register


@register("brightness")
class Brightness(Network):
    streams = ("image",)
    settings_type = Settings
    recipe_type = StillRecipe
    detects = "bright images"

    def forward(self, batch):
        brightness = batch.inputs["image"].flatten(1).float().mean(dim=1, keepdim=True) / 255
        return Output(sample_helper.SIGN * brightness, {"features": brightness})
"""


@pytest.fixture
def write_modules(tmp_path, monkeypatch):
    """A function that writes modules named sample_*, and unloads them as a restart of the process would."""

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith("sample_")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def write_sources(sources):
        for name, source in sources.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(source)
        unload_modules()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(code_version, "IMPORT_TIME_NS", math.inf)
    monkeypatch.setattr("avdetect.models.registry._registered", {})
    yield write_sources
    unload_modules()


def get_plugin_version():
    importlib.import_module("sample_plugin")
    return compute_code_version(["sample_plugin"])


@pytest.mark.parametrize(
    ("sources", "helper_file"),
    [
        ({"sample_plugin.py": "import sample_helper"}, "sample_helper.py"),
        ({"sample_plugin.py": "from sample_helper import SIGN"}, "sample_helper.py"),
        ({"sample_plugin.py": "def forward():\n    import sample_helper"}, "sample_helper.py"),
        ({"sample_plugin.py": "import importlib\nimportlib.import_module('sample_helper')"}, "sample_helper.py"),
        ({"sample_plugin.py": "import sample_other", "sample_other.py": "import sample_helper"}, "sample_helper.py"),
        ({"sample_plugin.py": "import sample_namespace.helper"}, "sample_namespace/helper.py"),
        ({"sample_plugin/__init__.py": "from . import helper"}, "sample_plugin/helper.py"),
    ],
    ids=["import", "constant", "lazy", "dynamic", "transitive", "namespace", "relative"],
)
def test_code_version_changes_with_an_imported_helper(write_modules, sources, helper_file):
    write_modules(sources | {helper_file: "SIGN = 1"})
    version = get_plugin_version()
    write_modules({"sample_unrelated.py": "SIGN = 3"})
    assert get_plugin_version() == version
    write_modules({helper_file: "SIGN = 2"})
    assert get_plugin_version() not in (version, None)


def test_code_version_changes_with_a_library_upgrade(write_modules, monkeypatch):
    monkeypatch.setattr(code_version, "LIBRARIES", ("sample_library",))
    write_modules({"sample_library/__init__.py": "VERSION = 9"})
    version = compute_code_version()
    write_modules({"sample_library/__init__.py": "VERSION = 10"})
    assert compute_code_version() != version


def test_code_version_is_none_if_source_changed_after_import(write_modules, tmp_path, monkeypatch):
    write_modules({"sample_plugin.py": "import sample_helper", "sample_helper.py": "SIGN = 1"})
    assert get_plugin_version()
    monkeypatch.setattr(code_version, "IMPORT_TIME_NS", (tmp_path / "sample_helper.py").stat().st_mtime_ns - 1)
    assert get_plugin_version() is None


def test_code_version_is_none_for_a_class_without_a_source_file():
    notebook_class = type("Network", (), {"__module__": "sample_notebook"})
    assert compute_code_version(code_version.find_plugin_modules([notebook_class()])) is None


def test_evaluate_scores_again_after_a_plugin_helper_is_edited(write_modules, tmp_path, monkeypatch):
    def evaluate_auroc():
        importlib.import_module("sample_plugin")
        return avdetect.evaluate(tmp_path / "model", tmp_path / "images.csv", "all").summary()["auroc"]

    for name, level in (("real", 50), ("fake", 200)):
        Image.fromarray(np.full((64, 64, 3), level, np.uint8)).save(tmp_path / f"{name}.png")
    (tmp_path / "images.csv").write_text("path,label\nreal.png,real\nfake.png,fake\n")
    write_modules({"sample_plugin.py": BRIGHTNESS_PLUGIN, "sample_helper.py": "SIGN = +1"})
    importlib.import_module("sample_plugin")
    decisions = {"image": Decision(policy="none")}
    config = ModelConfig(architecture="brightness", network={}, recipe={}, policy=Policy(), decisions=decisions)
    Model(build_network("brightness", {}, {}, "test"), config).save(tmp_path / "model")

    assert evaluate_auroc() == 1
    with monkeypatch.context() as patch:
        patch.delattr(Detector, "predict")  # so the result must come from the cache
        assert evaluate_auroc() == 1
    write_modules({"sample_helper.py": "SIGN = -1"})
    assert evaluate_auroc() == 0
