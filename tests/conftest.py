import pytest

import avdetect
from avdetect.data.toy import write_toy_dataset

pytest.register_assert_rewrite("helpers")


def pytest_itemcollected(item):
    if "toy_shield" in item.fixturenames:  # it downloads MobileNet
        item.add_marker("network")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AVDETECT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def toy_manifest(tmp_path_factory):
    """The manifest of 48 clips of 2 s, named SPLIT-GROUP-METHOD.mp4. Groups 9 to 11 are the test split."""
    return write_toy_dataset(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def toy_model(toy_manifest, tmp_path_factory):
    """The directory of a tiny HashFormer trained on the toy clips."""
    return avdetect.train("toy", toy_manifest, tmp_path_factory.mktemp("run"), device="cpu")


@pytest.fixture(scope="session")
def toy_shield(toy_manifest, tmp_path_factory):
    """The directory of a SHIELD-V trained for a few steps on the toy clips."""
    overrides = ["network.freeze_cnn=true", "training.epochs=1", "training.samples=16", "training.precision=32-true"]
    return avdetect.train("shield-v", toy_manifest, tmp_path_factory.mktemp("run"), overrides, device="cpu")


@pytest.fixture(scope="session")
def detector(toy_model):
    with avdetect.load(toy_model, "cpu") as loaded:
        yield loaded
