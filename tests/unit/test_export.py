"""ONNX export, and inference on the exported file."""

import numpy as np
import pytest
import torch

import avdetect
from avdetect.benchmark.models import build_untrained_model
from avdetect.data.toy_file import write_toy_file
from avdetect.export import export_onnx
from avdetect.models.base import Batch
from avdetect.models.onnx_network import OnnxNetwork
from avdetect.models.serialization import load_model
from avdetect.recipes.base import Window
from avdetect.utils.errors import AvdetectError

SIZE_OVERRIDES = {
    "truthlens": [],
    "vit-spoof": ["network.pretrained=false", "network.width=32", "network.depth=1", "network.heads=2"],
    "shield-v-card": ["recipe.frames=5"],  # 81 tokens, which need two chunks of the delta rule
    "voice-classifier": ["network.stem.depth=1"],
}


def shift_window(window, offset):
    """Return `window` with its images rolled horizontally, and its waveform in time, by `offset`."""
    inputs = {name: np.roll(array, offset, axis=-2 if array.ndim > 1 else -1) for name, array in window.inputs.items()}
    return Window(0, 1, inputs)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("name", SIZE_OVERRIDES)
def test_onnx_outputs_match_torch_at_any_batch_size(name, tmp_path):
    model = build_untrained_model(name, SIZE_OVERRIDES[name])
    network = model.network
    export_onnx(model, tmp_path / "model.onnx")
    exported = OnnxNetwork(tmp_path / "model.onnx")
    events = network.recipe.read(write_toy_file(network.recipe, tmp_path))
    window = next(event for event in events if isinstance(event, Window) and event.inputs)
    windows = [shift_window(window, 9 * index) for index in range(3)]
    for batch_size in (1, 3):
        batch = Batch.stack_windows(windows[:batch_size], network.streams)
        expected = network(batch)
        actual = exported(batch)
        torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=0)
        torch.testing.assert_close(actual.features, expected.features, atol=1e-3, rtol=1e-3)
    assert (exported.recipe, exported.streams) == (network.recipe, network.streams)


@pytest.fixture(scope="module")
def toy_onnx(toy_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "toy.onnx"
    export_onnx(load_model(toy_model), path)
    return path


@pytest.mark.parametrize("without", ["", "audio", "video,landmarks", "video"])
def test_onnx_result_matches_torch(toy_onnx, detector, toy_manifest, without):
    clip_path = toy_manifest.with_name("test-9-both.mp4")
    with avdetect.load(toy_onnx) as onnx_detector:
        actual = onnx_detector.score(clip_path, without)
    expected = detector.score(clip_path, without)
    assert (actual.verdict, actual.threshold) == (expected.verdict, expected.threshold)
    assert actual.logit == pytest.approx(expected.logit, abs=2e-3)
    assert actual.streams == pytest.approx(expected.streams, abs=1e-3)


def test_onnx_file_contains_no_local_path(toy_onnx):
    assert torch.__path__[0].encode() not in toy_onnx.read_bytes()


def test_export_does_not_overwrite(toy_onnx, toy_model):
    with pytest.raises(AvdetectError, match="exists"):
        export_onnx(load_model(toy_model), toy_onnx)


def test_onnx_model_cannot_be_saved(toy_onnx, tmp_path):
    with pytest.raises(AvdetectError, match="supports only inference"):
        load_model(toy_onnx).save(tmp_path / "model")


def test_invalid_onnx_file_is_rejected(toy_onnx, tmp_path):
    truncated_path = tmp_path / "truncated.onnx"
    truncated_path.write_bytes(toy_onnx.read_bytes()[:1000])
    with pytest.raises(AvdetectError, match="cannot load"):
        load_model(truncated_path)
    foreign_path = tmp_path / "foreign.onnx"
    foreign_path.write_bytes(toy_onnx.read_bytes().replace(b"\n\x08avdetect", b"\n\x08somebody"))
    with pytest.raises(AvdetectError, match="not written by"):
        load_model(foreign_path)
