"""Image reading, and the two image detectors: the anti-spoofing ViT and TruthLens."""

import copy
import wave

import numpy as np
import pytest
import torch
from matplotlib import cbook
from PIL import Image, ImageOps
from scipy.fft import dctn
from torch.nn import functional as F

from avdetect.media import container
from avdetect.media.images import read_image
from avdetect.models.base import Batch
from avdetect.models.truthlens.branches import PHASE_FLOOR, FrequencyBranch
from avdetect.models.truthlens.network import TruthLens, TruthLensSettings
from avdetect.models.vit_spoof.network import VitSettings, VitSpoof
from avdetect.recipes.base import Window
from avdetect.recipes.still import StillRecipe, ThumbnailRecipe
from avdetect.utils.backbones import VIT_BASE
from avdetect.utils.errors import AvdetectError, MediaError

PHOTO = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((96, 120))
GRAY_PHOTO = PHOTO.convert("L")
EXIF_ORIENTATION_TAG = 0x0112


def read_pixels(path):
    image, _ = read_image(path)
    return np.asarray(image)


@pytest.mark.parametrize(
    ("filename", "image", "expected"),
    [
        ("rgb.webp", PHOTO, PHOTO),
        ("gray.jpg", GRAY_PHOTO, GRAY_PHOTO),
        ("cmyk.jpg", PHOTO.convert("CMYK"), PHOTO),
        ("palette.png", PHOTO.quantize(), PHOTO),
        ("1-bit.png", PHOTO.convert("1"), PHOTO.convert("1")),
        ("16-bit.png", Image.fromarray(np.asarray(GRAY_PHOTO).astype(np.uint16) * 257), GRAY_PHOTO),
    ],
)
def test_pixel_format_is_converted_to_rgb(tmp_path, filename, image, expected):
    image.save(tmp_path / filename, quality=95)
    errors = read_pixels(tmp_path / filename).astype(int) - np.asarray(expected.convert("RGB"))
    assert np.abs(errors).mean() < 5


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    for orientation in range(1, 9):
        exif[EXIF_ORIENTATION_TAG] = orientation
        PHOTO.save(path, exif=exif)
        with Image.open(path) as image:
            np.testing.assert_array_equal(read_pixels(path), ImageOps.exif_transpose(image))
    assert read_pixels(path).shape == (96, 120, 3)


def test_transparency_is_composited_on_white(tmp_path):
    Image.new("RGBA", (4, 4), (0, 0, 0, 128)).save(tmp_path / "half.png")
    Image.new("LA", (4, 4), (9, 0)).save(tmp_path / "gray.png")
    Image.new("P", (4, 4)).save(tmp_path / "palette.png", transparency=0)
    values = [np.unique(read_pixels(tmp_path / f"{name}.png")).tolist() for name in ("half", "gray", "palette")]
    assert values == [[127], [255], [255]]


def test_animation_adds_a_note(tmp_path):
    PHOTO.save(tmp_path / "a.webp", save_all=True, append_images=[PHOTO.rotate(180)])
    *_, progress = StillRecipe().read(tmp_path / "a.webp")
    assert "first frame" in progress.notes[0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_truncated_image_is_rejected(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    PHOTO.save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(MediaError, match="damaged"):
        read_image(path)


def test_unsupported_file_is_rejected(tmp_path, monkeypatch):
    with wave.open(str(tmp_path / "voice.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8000))
    (tmp_path / "text.jpg").write_text("hello")
    (tmp_path / "empty.png").touch()
    for filename in ("a.bmp", "a.gif", "large.png"):
        PHOTO.save(tmp_path / filename)
    messages = {
        "voice.wav": "hashformer or shield-v",
        "text.jpg": "not a readable",
        "empty.png": "empty",
        "a.bmp": "another format",
        "a.gif": "another format",
        "missing.png": "no such",
    }
    for filename, message in messages.items():
        with pytest.raises(MediaError, match=message):
            read_image(tmp_path / filename)
    monkeypatch.setattr(container, "MAX_PIXELS", 100)
    with pytest.raises(MediaError, match="past the limit"):
        read_image(tmp_path / "large.png")


def test_thumbnail_recipe_resizes_bilinearly(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    window, _ = ThumbnailRecipe().read(tmp_path / "a.png")
    np.testing.assert_array_equal(window.inputs["image"], PHOTO.resize((32, 32), Image.Resampling.BILINEAR))
    assert window.inputs["image"].nbytes == 32 * 32 * 3


def make_images(count):
    """Return a constant image, whose spectrum is almost all zero, followed by rotated copies of the photo."""
    rotated = [np.asarray(PHOTO.rotate(40 * index).resize((32, 32))) for index in range(count - 1)]
    return np.stack([np.full((32, 32, 3), 77, np.uint8), *rotated])


def make_batch(images):
    return Batch.stack_windows([Window(0, 0, {"image": image}) for image in images], ("image",))


def build_tiny_vit(**settings):
    return VitSpoof(VitSettings(pretrained=False, width=32, depth=2, heads=2, **settings), StillRecipe(size=32))


def build_truthlens():
    return TruthLens(TruthLensSettings(), ThumbnailRecipe())


def train_network(network):
    """Train `network` for a few bf16 steps to separate the images with odd and even indices."""
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3)
    batch = make_batch(make_images(6))
    labels = torch.arange(6.0) % 2
    for _ in range(30):
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(batch).logits[:, 0]
        loss = F.binary_cross_entropy_with_logits(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert logits.dtype == torch.float32
    assert loss < 0.3
    return network.eval()


@pytest.fixture(scope="module")
def trained_networks():
    torch.manual_seed(0)
    return {"vit": train_network(build_tiny_vit()), "truthlens": train_network(build_truthlens())}


@pytest.mark.parametrize("name", ["vit", "truthlens"])
@pytest.mark.parametrize(("fast", "tolerance"), [(False, 1e-4), (True, 0.1)])
def test_optimized_single_images_match_unoptimized_batch(trained_networks, name, fast, tolerance):
    images = make_images(5)
    expected = trained_networks[name](make_batch(images)).logits.detach()
    optimized = copy.deepcopy(trained_networks[name])
    optimized.optimise(fast)
    with torch.inference_mode():
        actual = torch.cat([optimized(make_batch([image])).logits for image in images])
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1e-4)


def test_frozen_blocks_freezes_leading_blocks():
    network = build_tiny_vit(frozen_blocks=1)
    frozen_names = {name for name, parameter in network.named_parameters() if not parameter.requires_grad}
    assert {"vit.pos_embed", "vit.patch_embed.proj.weight", "vit.blocks.0.mlp.fc2.bias"} <= frozen_names
    assert not any(name.startswith(("vit.blocks.1", "vit.norm", "classifier")) for name in frozen_names)


@pytest.mark.parametrize("settings", [{"width": 96}, {"frozen_blocks": 13}, {"pretrained": False, "heads": 7}])
def test_invalid_vit_settings_are_rejected(settings):
    with pytest.raises(AvdetectError):
        VitSettings.parse(settings, "config")


@pytest.mark.network
def test_pretrained_vit_loads_at_another_depth_and_size():
    network = VitSpoof(VitSettings(depth=1), StillRecipe(size=64))
    state = network.pretrained_state({VIT_BASE: VIT_BASE.fetch_weights()})
    missing, unexpected = network.load_state_dict(state, strict=False)
    assert not unexpected
    assert all(name.startswith("classifier.") for name in missing)


def test_truthlens_has_published_size_and_trainable_gates():
    network = build_truthlens()
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e5) == 38
    details = network(make_batch(make_images(3))).details
    assert list(details) == ["gate_spatial", "gate_frequency", "gate_noise"]
    torch.testing.assert_close(sum(details.values()), torch.ones(3))
    details["gate_noise"].sum().backward()
    assert network.detector.gate[0].weight.grad.any()


def test_spectra_match_scipy_and_are_numerically_stable():
    pixels = torch.from_numpy(make_images(3)).permute(0, 3, 1, 2) / 127.5 - 1
    branch = FrequencyBranch(32)
    spectra = branch.compute_spectra(pixels)
    dct_power = dctn(pixels.numpy(), axes=(2, 3), norm="ortho") ** 2 + PHASE_FLOOR**2
    np.testing.assert_allclose(spectra[2], np.log(dct_power) / 2 + 3, atol=1e-3)
    perturbed_spectra = branch.compute_spectra(pixels + 1e-7 * torch.randn_like(pixels))
    torch.testing.assert_close(perturbed_spectra, spectra, atol=1e-3, rtol=0)
