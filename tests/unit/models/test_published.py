"""Loading of the published SHIELD-V and ViT checkpoints."""

import json
import struct
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from avdetect.models import published
from avdetect.models.base import Batch
from avdetect.models.published import read_published_weights
from avdetect.models.serialization import load_model
from avdetect.models.shield_v.network import ShieldSettings, ShieldV
from avdetect.recipes.base import Window
from avdetect.recipes.shield import ShieldRecipe
from avdetect.utils import backbones
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256

THRESHOLD = 0.26435837


@pytest.fixture(scope="module")
def state():
    return ShieldV(ShieldSettings(), ShieldRecipe()).state_dict()


@pytest.fixture
def flat_directory(tmp_path, state):
    """A directory with `state` in SHIELD-V's flat binary format, and its JSON sidecar."""
    tensors = {name: tensor for name, tensor in state.items() if not name.endswith("num_batches_tracked")}
    with (tmp_path / "shield_v.weights").open("wb") as file:
        file.write(b"SHLDV001" + struct.pack("<I", len(tensors)))
        for name, tensor in tensors.items():
            file.write(struct.pack("<I", len(name)) + name.encode())
            file.write(struct.pack(f"<I{tensor.ndim}IQ", tensor.ndim, *tensor.shape, tensor.numel()))
            file.write(tensor.numpy().astype("<f4").tobytes())
    (tmp_path / "shield_v.weights.json").write_text(json.dumps({"threshold": THRESHOLD}))
    return tmp_path


def save_checkpoint(path, checkpoint):
    torch.save(checkpoint, path)
    return str(path)


def assert_shield_weights(weights, expected_state):
    assert (weights.architecture, weights.threshold) == ("shield-v", THRESHOLD)
    torch.testing.assert_close(weights.state, dict(expected_state), atol=0, rtol=0)


def test_checkpoint_notes_report_checksum(tmp_path, state, monkeypatch):
    checkpoint = {"model": state, "threshold": THRESHOLD, "config": {}, "optimizer": {}}
    path = save_checkpoint(tmp_path / "best.pt", checkpoint)
    weights = read_published_weights(path)
    assert_shield_weights(weights, state)
    assert "is not the model card's" in weights.notes[0]
    assert "license" in weights.notes[1]
    monkeypatch.setattr(published, "CARD_SHA256", compute_file_sha256(tmp_path / "best.pt"))
    assert "has the SHA-256" in read_published_weights(path).notes[0]


def test_flat_weights_load_from_file_directory_or_repository(flat_directory, state, monkeypatch):
    monkeypatch.setattr(backbones, "download_file", lambda repository, filename, hint: flat_directory / filename)
    for model in (flat_directory / "shield_v.weights", flat_directory, "koreashin/shield-sisa"):
        weights = read_published_weights(str(model))
        assert_shield_weights(weights, state)
        assert "CC BY-NC 4.0" in weights.notes[0]


def test_invalid_sidecar_is_rejected(flat_directory):
    sidecar_path = flat_directory / "shield_v.weights.json"
    for text, message in [("{", "not valid JSON"), ("[]", "no threshold"), ('{"threshold": 7.0}', "no threshold")]:
        sidecar_path.write_text(text)
        with pytest.raises(AvdetectError, match=message):
            read_published_weights(str(flat_directory))
    sidecar_path.unlink()
    with pytest.raises(AvdetectError, match="json is missing"):
        read_published_weights(str(flat_directory))


def test_corrupt_flat_weights_are_rejected(flat_directory):
    weights_path = flat_directory / "shield_v.weights"
    original = weights_path.read_bytes()
    for content in (original[:-1], original[:10], original + b"x", original[:12] + b"\xff" * 40):
        weights_path.write_bytes(content)
        with pytest.raises(AvdetectError, match="truncated or damaged"):
            read_published_weights(str(flat_directory))
    weights_path.write_text("version https://git-lfs")
    with pytest.raises(AvdetectError, match="not a SHIELD-V weights file"):
        read_published_weights(str(flat_directory))


def test_vit_matches_timm_with_swapped_classes(tmp_path, monkeypatch):
    import timm

    classifier = nn.Sequential(
        nn.LayerNorm(768), nn.Dropout(), nn.Linear(768, 512), nn.GELU(), nn.Dropout(), nn.Linear(512, 2)
    )
    vit = timm.create_model("vit_base_patch16_224", num_classes=0)
    reference = nn.ModuleDict({"vit": vit, "classifier": classifier}).eval()
    metrics = {"auc": np.float64(0.9), "f1": np.float32(0.8), "errors": np.int64(3)}
    path = tmp_path / "best_model_run_eif1jakb.pth"
    save_checkpoint(path, {"model_state_dict": reference.state_dict(), "metrics": metrics})
    monkeypatch.setattr(backbones, "download_file", lambda repository, filename, hint: tmp_path / filename)
    model = load_model("ArchitRastogi/vit-spoof-detection-pda")
    path.unlink()
    network = model.network
    assert model.config.architecture == "vit-spoof"
    assert model.config.network == {"normalization": "imagenet"}
    assert sum(parameter.numel() for parameter in network.parameters()) == 86_194_946

    image = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    pixels = torch.tensor((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(2, 0, 1)
    with torch.no_grad():
        spoof_logit, live_logit = classifier(vit(pixels[None]))[0].tolist()
        logit = network(Batch.stack_windows([Window(0, 0, {"image": image})], network.streams)).logits.item()
    assert logit == pytest.approx(spoof_logit - live_logit, abs=1e-4)


def test_numpy_1_scalars_are_allowed(tmp_path, state):
    numpy_2_path = save_checkpoint(tmp_path / "numpy2.pt", {"model": state, "threshold": np.float64(THRESHOLD)})
    numpy_1_path = str(tmp_path / "numpy1.pt")
    with zipfile.ZipFile(numpy_2_path) as source, zipfile.ZipFile(numpy_1_path, "w") as destination:
        for name in source.namelist():
            destination.writestr(name, source.read(name).replace(b"numpy._core.multiarray", b"numpy.core.multiarray"))
    assert_shield_weights(read_published_weights(numpy_1_path), state)


def test_pickled_code_is_not_executed(tmp_path):
    marker_path = tmp_path / "executed"

    class CreatesMarker:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    with pytest.raises(AvdetectError, match="could run code"):
        read_published_weights(save_checkpoint(tmp_path / "best.pt", {"model": CreatesMarker()}))
    assert not marker_path.exists()


def test_torchscript_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "scripted.pt", "w") as archive:
        archive.writestr("scripted/constants.pkl", b"")  # torch identifies TorchScript by this entry
    with pytest.raises(AvdetectError, match="TorchScript"):
        read_published_weights(str(tmp_path / "scripted.pt"))


def test_invalid_checkpoint_is_rejected(tmp_path, state):
    path = tmp_path / "best.pt"
    for tensors, message in [
        ({name: tensor for name, tensor in state.items() if name != "readout"}, "does not fit.* readout"),
        (state | {"extra": torch.ones(1)}, "does not fit.* extra"),
        (state | {"readout": torch.ones(2)}, "does not fit.* readout"),
        (state | {"readout": state["readout"] * torch.nan}, "readout is not finite"),
        ("text", "not contain a state dict"),
    ]:
        with pytest.raises(AvdetectError, match=message):
            load_model(save_checkpoint(path, {"model": tensors, "threshold": THRESHOLD}))
    for checkpoint, message in [({"model": {}}, "no threshold"), ([1, 2], "not a published checkpoint")]:
        with pytest.raises(AvdetectError, match=message):
            read_published_weights(save_checkpoint(path, checkpoint))
    for content in (path.read_bytes()[:-50], b"", b"<html>"):
        path.write_bytes(content)
        with pytest.raises(AvdetectError, match="truncated, damaged or not"):
            read_published_weights(str(path))


def test_unpublished_model_returns_none(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for model in ("hashformer", "someone/else", tmp_path, tmp_path / "config.json", tmp_path / "absent.pt"):
        assert read_published_weights(str(model)) is None
