"""The stems' features, their pretrained encoders and their auxiliary heads."""

import json

import cv2
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from avdetect.models.base import Batch, subsets_of
from avdetect.models.hashformer.network import STREAMS
from avdetect.models.serialization import Model, build_network, load_model, load_pretrained_state
from avdetect.tokenizers.flow import build_pyramid, estimate_flow
from avdetect.tokenizers.movement import remove_head_pose
from avdetect.tokenizers.texture import compute_texture_features
from avdetect.utils.errors import AvdetectError
from helpers.networks import build_hashformer, compute_logits, encode_batch, make_example, make_window

LOCAL_REPOSITORY = "local/tiny"


@pytest.fixture(scope="module")
def network_and_config():
    """The default network, plus the `movement` stem, a second auxiliary video head and a video gain."""
    stems = "{movement: {kind: movement}, seams: {share: 0.2}, texture: {share: 0.4}}"
    return build_hashformer("hashformer", [f"network.stems={stems}", "network.video_gain=2.5"])


@pytest.fixture
def default_network(network_and_config):
    return network_and_config[0]


def make_texture(seed, x_offset=0, y_offset=0):
    """Return a 224×224 crop of multi-scale noise, displaced from the center by the offsets."""
    noise = np.random.default_rng(seed).standard_normal((300, 300), np.float32)
    image = 128 + sum(25 * sigma * cv2.GaussianBlur(noise, (0, 0), sigma) for sigma in (1, 3, 9))
    return image[38 + y_offset : 262 + y_offset, 38 + x_offset : 262 + x_offset]


def measure_brightness_change(frames):
    gray = torch.from_numpy(np.stack(frames).clip(0, 255).astype(np.uint8))
    crops = gray[None, ..., None].expand(-1, -1, -1, -1, 3)
    return compute_texture_features(crops)[..., 0].median().exp()


@pytest.mark.parametrize("shift", [(0, 0), (1, 0), (-3, 5), (12, -9)])
def test_flow_recovers_translation(shift):
    target = torch.from_numpy(make_texture(0, *shift))[None, None]
    source = torch.from_numpy(make_texture(0))[None, None]
    flow = 2 * estimate_flow(build_pyramid(target), build_pyramid(source))[0, :, 20:-20, 20:-20]
    assert (flow - torch.tensor(shift)[:, None, None]).abs().mean() < 0.1


def test_regenerated_texture_changes_more_than_moving_texture():
    moving = [make_texture(0, step, -step) for step in range(6)]
    regenerated = [0.8 * frame + 0.2 * make_texture(index + 1) for index, frame in enumerate(moving)]
    assert measure_brightness_change(regenerated) > 5 * measure_brightness_change(moving)


@pytest.mark.network
@pytest.mark.parametrize("value", [0, 255])
def test_constant_input_gives_finite_logits(default_network, value):
    window = make_window(default_network.recipe, 0)
    for array in window.inputs.values():
        array[:] = value
    assert compute_logits(default_network, window).isfinite().all()


def test_head_coordinates_are_invariant_to_pose():
    face = torch.rand(468, 3, generator=torch.Generator().manual_seed(0))
    rotation_vectors = np.linspace(0, 0.4, 25)[:, None] * [1, 0.5, -1]
    rotations = torch.from_numpy(Rotation.from_rotvec(rotation_vectors).as_matrix()).float()
    ramp = torch.linspace(1, 1.2, 25)[:, None, None]  # both the scale and the translation
    points, pose = remove_head_pose((face @ rotations * ramp + ramp)[None])
    assert points.std(dim=1).max() < 1e-5
    assert (pose.std(dim=1) > 1e-3).all()


def build_stem_classifier(stem, **recipe):
    network = build_network("stem", {"stem": stem}, recipe, "test")
    network.load_state_dict(network.state_dict() | load_pretrained_state(network))
    return network.eval()


def extract_features(network, window):
    return network.stem.extract_features(Batch.stack_windows([window], network.streams).inputs)


@pytest.mark.network
def test_whisper_stem_matches_transformers():
    import transformers

    network = build_stem_classifier({"kind": "speech-late-merge", "backbone": "openai/whisper-tiny"})
    snapshot_directory = network.stem.get_backbone().fetch_weights().parent
    whisper = transformers.WhisperModel.from_pretrained(snapshot_directory).encoder.eval()
    whisper.config.max_source_positions = 50
    whisper.embed_positions = torch.nn.Embedding.from_pretrained(whisper.embed_positions.weight[:50])
    window = make_window(network.recipe, 0)
    audio = window.inputs["audio"]
    waveform = 0.05 * (audio - audio.mean()) / audio.std()
    mel = transformers.WhisperFeatureExtractor(chunk_length=1)(waveform, sampling_rate=16000, return_tensors="pt")
    expected = whisper(mel.input_features).last_hidden_state
    actual = whisper.layer_norm(extract_features(network, window)[..., -384:])
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.fixture
def backbone_directory(tmp_path, monkeypatch):
    """The directory from which the backbone `LOCAL_REPOSITORY` is loaded."""
    monkeypatch.setenv("AVDETECT_BACKBONES", str(tmp_path))
    return tmp_path / LOCAL_REPOSITORY


def save_tiny_backbone(directory, model_type, as_pickle=False, **overrides):
    """Save a tiny random transformers model to `directory`, and return it."""
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(model_type, **sizes | overrides)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(directory)
    if as_pickle:
        (directory / "model.safetensors").unlink()
        torch.save(model.state_dict(), directory / "pytorch_model.bin")
    return model


@pytest.mark.parametrize("model_type", ["wav2vec2", "wavlm", "hubert"])
def test_waveform_stem_matches_transformers_and_trains_lora(backbone_directory, model_type):
    reference = save_tiny_backbone(backbone_directory, model_type, as_pickle=model_type == "wavlm", conv_dim=[16] * 7)
    network = build_stem_classifier({"kind": "speech-late-merge", "backbone": LOCAL_REPOSITORY, "tune": "low-rank"})
    window = make_window(network.recipe, 0)
    waveform = torch.from_numpy(window.inputs["audio"])[None]
    states = extract_features(network, window)
    expected = reference((waveform - waveform.mean()) / waveform.std()).last_hidden_state
    torch.testing.assert_close(states[..., -32:], expected, atol=2e-3, rtol=0)

    states.sin().sum().backward()
    parameters = network.stem.encoder.named_parameters()
    trainable = {name: parameter for name, parameter in parameters if parameter.requires_grad}
    assert all(name.endswith((".up", ".down")) or "norm" in name for name in trainable)
    assert all(parameter.grad.any() for name, parameter in trainable.items() if name.endswith(".up"))


def test_image_stem_resizes_its_field(backbone_directory):
    reference = save_tiny_backbone(backbone_directory, "dinov2")
    stem = {"kind": "image", "backbone": LOCAL_REPOSITORY, "field": 56, "size": 28, "cells": 2, "crops": [2]}
    network = build_stem_classifier(stem, size=56)
    color = (200, 90, 30)
    window = make_window(network.recipe, 0)
    window.inputs["video"][:] = color
    pixel = ((torch.tensor(color) - network.stem.mean) / network.stem.deviation)[None, :, None, None]
    expected = reference(pixel.expand(-1, -1, 28, 28)).last_hidden_state[:, 1:]
    torch.testing.assert_close(extract_features(network, window), expected, atol=1e-4, rtol=0)


def test_image_stem_matches_transformers_and_ignores_code_keys(backbone_directory):
    reference = save_tiny_backbone(backbone_directory, "dinov2")
    config_path = backbone_directory / "config.json"
    config = json.loads(config_path.read_text()) | {"_attn_implementation": "someone/their-kernel"}
    config_path.write_text(json.dumps(config))
    stem = {"kind": "image", "backbone": LOCAL_REPOSITORY, "field": 56, "cells": 4, "crops": [2]}
    network = build_stem_classifier(stem, size=56)
    window = make_window(network.recipe, 0)
    pixels = (torch.from_numpy(window.inputs["video"][2:3]) - network.stem.mean) / network.stem.deviation
    expected = reference(pixels.permute(0, 3, 1, 2)).last_hidden_state[:, 1:]
    torch.testing.assert_close(extract_features(network, window), expected, atol=1e-4, rtol=0)


def test_unsupported_model_type_is_rejected(backbone_directory):
    save_tiny_backbone(backbone_directory, "dinov2")
    with pytest.raises(AvdetectError, match="has model_type 'dinov2', but this stem supports: whisper"):
        build_stem_classifier({"kind": "speech", "backbone": LOCAL_REPOSITORY})


@pytest.mark.network
@pytest.mark.parametrize(
    ("backbone", "tune"), [("timm/resnet18.a1_in1k", "low-rank"), ("timm/vit_small_patch14_dinov2.lvd142m", "frozen")]
)
def test_saved_model_omits_frozen_timm_weights(backbone, tune, tmp_path):
    stem = f"{{kind: image, backbone: {backbone}, depth: 3, tune: {tune}, field: 56, cells: 2}}"
    network, config = build_hashformer(overrides=["network.stems.tubelets=null", f"network.stems.frames={stem}"])
    windows = [make_window(network.recipe, seed) for seed in range(2)]
    objective = config.objective.build_objective(network)
    objective(network.train(), make_example(windows, [0, 1]), 0, 0)["loss"].backward()
    torch.optim.SGD(network.parameters(), 0.1).step()

    model_config = config.build_model_config().model_copy(update={"decisions": load_model().config.decisions})
    Model(network, model_config).save(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size < 1e6
    expected = compute_logits(network.eval(), windows[0])
    torch.testing.assert_close(compute_logits(load_model(tmp_path).network, windows[0]), expected)


@pytest.mark.network
def test_mouth_stem_ignores_static_appearance(default_network):
    original = make_window(default_network.recipe, 0)
    original.inputs["mouth"] //= 2
    modified = make_window(default_network.recipe, 0)
    modified.inputs["mouth"] = original.inputs["mouth"] + np.arange(48, dtype=np.uint8)
    batches = [Batch.stack_windows([window], STREAMS) for window in (original, modified)]
    tokens = [default_network.run_stems(batch)["mouth"].content for batch in batches]
    torch.testing.assert_close(*tokens, atol=1e-3, rtol=0)


@pytest.mark.network
def test_stream_logit_blends_auxiliary_heads(default_network):
    window = make_window(default_network.recipe, 9)
    batch = Batch.stack_windows([window], STREAMS)
    tokens = encode_batch(default_network, batch).tokens
    head_logits = {stream: default_network.stream_heads[stream](tokens[stream]) for stream in STREAMS}
    stem_logits = {name: output.logit for name, output in default_network.run_stems(batch).items()}
    video = 2.5 * (0.4 * head_logits["video"] + 0.2 * stem_logits["seams"] + 0.4 * stem_logits["texture"])
    audio = 0.4 * head_logits["audio"] + 0.6 * stem_logits["speech"]
    expected = torch.stack([video, audio, head_logits["landmarks"]], dim=1)
    torch.testing.assert_close(compute_logits(default_network, window)[:, :3], expected, atol=1e-3, rtol=0)


@pytest.mark.network
def test_logits_are_independent_of_batch_and_loudness(default_network):
    windows = [make_window(default_network.recipe, seed, subset) for seed, subset in enumerate(subsets_of(STREAMS))]
    expected = compute_logits(default_network, *windows)
    for window in windows:
        if "audio" in window.inputs:
            window.inputs["audio"] *= 0.01
    actual = torch.cat([compute_logits(default_network, window) for window in windows])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0, equal_nan=True)


@pytest.mark.network
@pytest.mark.parametrize("has_stream_labels", [True, False])
def test_auxiliary_loss_trains_only_stems_with_heads(network_and_config, has_stream_labels):
    network, config = network_and_config
    example = make_example([make_window(network.recipe, seed) for seed in (5, 6)], [0, 1])
    if not has_stream_labels:
        example.stream_targets[1] = torch.nan
        example.unattributed[1] = True
    trainable = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    loss = config.objective.build_objective(network)(network, example, 0, 0)["stems"]
    gradients = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
    trained_modules = {
        ".".join(name.split(".")[:2])
        for name, gradient in zip(trainable, gradients, strict=True)
        if gradient is not None and gradient.any()
    }
    expected = {f"stems.{name}" for name in ("frames", "seams", "texture", "speech", "spectrum", "movement")}
    assert trained_modules == expected
