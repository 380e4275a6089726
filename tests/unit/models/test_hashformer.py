"""HashFormer's attention, logits, hash codes and training objective."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from avdetect.data.labels import Labels
from avdetect.data.samples import Sample, collate_samples
from avdetect.models.base import Batch, subsets_of
from avdetect.models.codes import MAX_LAG, compute_agreement
from avdetect.models.hashformer.network import STREAMS, get_contents
from avdetect.utils.backbones import DINOV2_SMALL
from avdetect.utils.devices import use_exact_inference
from avdetect.utils.errors import AvdetectError
from helpers.networks import build_hashformer, compute_logits, encode_batch, make_example, make_window

SUBSETS = subsets_of(STREAMS)
# With these, every stream of the toy config has a per-step stem. No pretrained backbone is needed.
PER_STEP_OVERRIDES = ["recipe.mouth=true", "network.stems.mouth={kind: mouth}"]


@pytest.fixture(scope="module")
def per_step_network():
    network, _ = build_hashformer(overrides=PER_STEP_OVERRIDES)
    return network


def make_batch(*windows):
    return Batch.stack_windows(windows, STREAMS)


def make_subset_windows(recipe, subsets):
    return [make_window(recipe, seed, subset) for seed, subset in enumerate(subsets)]


def test_split_attention_matches_masked_attention():
    network, _ = build_hashformer()
    transformer = network.transformer.double()
    batch = make_batch(*make_subset_windows(network.recipe, SUBSETS * 2))
    visible = network.compute_visibility(batch, network.subset_table[-1:])
    visible[-1, 0, 0] = False  # the stream is present but dropped
    tokens = {stream: torch.randn(len(batch.inputs[stream]), 5 + len(stream), 32).double() for stream in STREAMS}
    sync_embedding = torch.randn(len(visible), 1, 32).double()

    def compute_values_and_gradients(stream_tokens, fusion):
        values = torch.cat([tensor.flatten() for tensor in (*stream_tokens.values(), fusion)])
        return values, *torch.autograd.grad(values.sin().sum(), list(transformer.parameters()))

    stream_tokens, cache = transformer(tokens, batch.present)
    actual = compute_values_and_gradients(stream_tokens, transformer.run_fusion(cache, visible, sync_embedding))
    masked_outputs = transformer.run_masked(tokens, batch.present, visible, sync_embedding, selective=True)
    torch.testing.assert_close(actual, compute_values_and_gradients(*masked_outputs))


@pytest.mark.parametrize("attention", ["sfa", "full"])
@pytest.mark.parametrize("stream", STREAMS)
def test_streams_are_independent_only_with_sfa(stream, attention):
    network, _ = build_hashformer(overrides=[f"network.attention={attention}"])
    outputs = []
    for streams in (STREAMS, [stream]):
        batch = make_batch(make_window(network.recipe, 0, streams))
        visible = network.compute_visibility(batch, network.subset_table[-1:])
        tokens, _ = network.fuse_streams(encode_batch(network, batch), visible)
        outputs.append(tokens[stream])
    assert torch.allclose(*outputs, atol=1e-5) == (attention == "sfa")


@pytest.mark.parametrize("setting", ["attention=sfa", "attention=full", "readout=fusion"])
def test_subset_logits_match_separate_passes(setting):
    network, _ = build_hashformer(overrides=[*PER_STEP_OVERRIDES, f"network.{setting}"])
    actual = compute_logits(network, make_window(network.recipe, 0))[0]
    expected = [compute_logits(network, make_window(network.recipe, 0, subset))[0, -1] for subset in SUBSETS]
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-4, rtol=0)
    assert len(set(actual.tolist())) == 7


def test_logit_of_absent_subset_is_nan(per_step_network):
    logits = compute_logits(per_step_network, make_window(per_step_network.recipe, 0, ["audio"]))[0]
    assert logits.isnan().tolist() == ["audio" not in subset for subset in SUBSETS]


def test_logits_are_independent_of_batch(per_step_network):
    windows = make_subset_windows(per_step_network.recipe, SUBSETS)
    expected = torch.cat([compute_logits(per_step_network, window) for window in windows])
    torch.testing.assert_close(compute_logits(per_step_network, *windows), expected, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", [*STREAMS, "mouth"])
def test_logit_depends_on_every_input(per_step_network, name):
    recipe = per_step_network.recipe
    modified = make_window(recipe, 0)
    modified.inputs[name] = make_window(recipe, 1).inputs[name]
    before, after = compute_logits(per_step_network, make_window(recipe, 0), modified)[:, -1]
    assert abs(before - after) > 1e-4


def test_voice_over_has_no_fusion_term(per_step_network):
    window = make_window(per_step_network.recipe, 0, voice_over=True)
    logits = dict(zip(SUBSETS, compute_logits(per_step_network, window)[0], strict=True))
    torch.testing.assert_close(logits["video", "audio"], torch.logaddexp(logits["video",], logits["audio",]))


def test_agreement_affects_only_subsets_with_face_and_audio():
    network, _ = build_hashformer(overrides=PER_STEP_OVERRIDES)
    window = make_window(network.recipe, 0)
    before = compute_logits(network, window)[0]
    torch.nn.init.zeros_(network.agreement_token)
    has_changed = (compute_logits(network, window)[0] - before).abs() > 1e-4
    assert has_changed.tolist() == ["audio" in subset and len(subset) > 1 for subset in SUBSETS]


def test_every_parameter_has_a_gradient():
    network, config = build_hashformer(overrides=PER_STEP_OVERRIDES)
    objective = config.objective.build_objective(network)
    windows = make_subset_windows(network.recipe, [STREAMS] * 3 + SUBSETS[3:6])
    objective(network.train(), make_example(windows, [0, 0, 1, 0, 1, 0]), 0, 0)["loss"].backward()
    names_without_gradient = [
        name
        for name, parameter in [*network.named_parameters(), *objective.named_parameters()]
        if parameter.numel() and (parameter.grad is None or not parameter.grad.any())
    ]
    assert names_without_gradient == []


def test_training_losses_use_inference_logits():
    stem = "network.stems.movement={kind: movement, share: 0.5}"
    network, config = build_hashformer(overrides=[stem, "network.video_gain=2.5", "objective.distillation_weight=0"])
    windows = [make_window(network.recipe, seed) for seed in range(2)]
    losses = config.objective.build_objective(network)(network, make_example(windows, [0, 1]), 0, 0)
    inference_logits = compute_logits(network, *windows)
    for name, column in {"video": 0, "audio": 1, "landmarks": 2, "clip": -1}.items():
        expected = F.binary_cross_entropy_with_logits(inference_logits[:, column], torch.tensor([0.0, 1.0]))
        torch.testing.assert_close(losses[name], expected)


def test_masking_removes_content_and_keeps_positions():
    network, config = build_hashformer(overrides=[*PER_STEP_OVERRIDES, "objective.masked_share=0.5"])
    objective = config.objective.build_objective(network)
    batch = make_batch(make_window(network.recipe, 0))
    contents = get_contents(network.run_stems(batch))
    masked_contents, masks = objective.mask_contents(network, contents)
    outputs = network.encode_streams(batch, masked_contents).tokens_by_stem
    for name, mask in masks.items():
        assert torch.pdist(outputs[name][mask]).min() > 0.1
        assert (masked_contents[name][mask] == 0).all()
        torch.testing.assert_close(masked_contents[name][~mask], contents[name][~mask])


def make_speaker_window(recipe, seed, audio_delay=0):
    """Return a window with random lip openings, and a tone whose pitch follows them `audio_delay` steps later."""
    rng = np.random.default_rng(seed)
    window = make_window(recipe, 0, ["audio", "landmarks"])
    openings = rng.random(recipe.frames + audio_delay)
    face = np.random.default_rng(0).random((468, 3)) + rng.normal(0, 0.01, (468, 3))
    window.inputs["landmarks"] = np.repeat(face[None], recipe.frames, axis=0).astype("f4")
    window.inputs["landmarks"][:, [14, 17, 152], 1] += 0.05 * openings[audio_delay:, None]
    pitch = np.repeat(300 + 2000 * openings[: recipe.frames], recipe.samples // recipe.frames)
    window.inputs["audio"] = np.sin(2 * np.pi * np.cumsum(pitch) / 16000).astype("f4")
    return window


@pytest.mark.parametrize("alignment", ["wfa", "none"])
def test_wfa_learns_audio_matching_and_lag(alignment):
    network, config = build_hashformer(overrides=[*PER_STEP_OVERRIDES, f"objective.alignment={alignment}"])
    objective = config.objective.build_objective(network)
    optimizer = torch.optim.Adam([*network.parameters(), *objective.parameters()], 3e-3)
    for step in range(80 if alignment == "wfa" else 1):
        optimizer.zero_grad()
        windows = [make_speaker_window(network.recipe, 8 * step + index) for index in range(8)]
        objective(network.train(), make_example(windows, [0] * 8), 0, 0)["loss"].backward()
        optimizer.step()

    test_windows = [make_speaker_window(network.recipe, 10_000 + index, audio_delay=2) for index in range(20)]
    output = network.eval()(make_batch(*test_windows))
    matched = output.agreement["landmarks"]
    mismatched = compute_agreement(output.features["landmarks_codes"], output.features["audio_codes"].roll(1, 0))
    auroc = (matched.amax(dim=1)[:, None] > mismatched.amax(dim=1)).float().mean()
    lag_accuracy = (matched.argmax(dim=1) - matched.shape[1] // 2 == 2).float().mean()
    if alignment == "wfa":
        assert auroc > 0.9
        assert lag_accuracy >= 0.8
    else:
        assert auroc < 0.8


def test_codes_are_balanced_and_independent_of_positions():
    network, _ = build_hashformer()
    batch = make_batch(make_window(network.recipe, 0))
    expected = encode_batch(network, batch).codes
    for stem in network.stems.values():
        if stem.per_step:
            torch.nn.init.normal_(stem.positions)
    torch.testing.assert_close(encode_batch(network, batch).codes, expected)
    assert expected
    for codes in expected.values():
        assert ((codes > 0).any(dim=1) & (codes < 0).any(dim=1)).all()


def measure_edge_agreement(center_steps):
    """Return the agreement of two streams that are independent noise, except for a constant at the window's edges."""
    network, _ = build_hashformer(overrides=[f"network.centre_steps={center_steps}", "network.shared_hash_head=true"])
    edges = torch.zeros(25, 32).index_fill(0, torch.tensor([0, 1, 23, 24]), 1) * 3 * torch.randn(32)

    def sample_codes(stream):
        return network.compute_relaxed_code(stream, edges + torch.randn(16, 25, 32)).sign()

    network.train()
    for stream in 100 * STREAMS:
        sample_codes(stream)
    network.eval()
    return compute_agreement(sample_codes("video"), sample_codes("audio"))[:, MAX_LAG].mean()


def test_step_centering_removes_edge_agreement():
    assert abs(measure_edge_agreement(center_steps=True)) < 0.03
    assert measure_edge_agreement(center_steps=False) > 0.1


def test_alignment_loss_uses_only_synced_windows():
    network, config = build_hashformer(overrides=PER_STEP_OVERRIDES)
    objective = config.objective.build_objective(network)
    example = make_example([make_window(network.recipe, seed) for seed in range(3)], [0] * 3)
    assert objective(network, example, 0, 0)["alignment"] > 0
    example.synced[:] = False
    losses = objective(network, example, 0, 0)
    assert losses["alignment"] == losses["mismatch"] == 0


def make_blended_sample(recipe, seed, top):
    """Return a fake sample whose crops are darkened, and masked as forged, in the 32 rows from `top`."""
    window = make_window(recipe, seed, ["video"])
    window.inputs["video"][:, top : top + 32] //= 4
    mask = np.zeros((4, 14, 14), "f4")
    mask[:, top * 14 // 64 :][:, :7] = 1
    return Sample(window, Labels(1, 0, 0, 1), masks={"video": mask})


def test_forgery_map_learns_from_blend_masks():
    network, config = build_hashformer()
    recipe = network.recipe
    objective = config.objective.build_objective(network)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for step in range(40):
        samples = [make_blended_sample(recipe, step, top=0), make_blended_sample(recipe, step + 50, top=32)]
        optimizer.zero_grad()
        objective(network, collate_samples(samples, STREAMS), 0, 0)["tokens"].backward()
        optimizer.step()

    test_windows = [make_blended_sample(recipe, 99, top).window for top in (0, 32)]
    upper_map, lower_map = network(make_batch(*test_windows)).maps["video"]
    assert min(upper_map[:6].min(), lower_map[8:].min()) > 0.5
    assert max(upper_map[8:].max(), lower_map[:6].max()) < 0.5


def test_window_codes_compare_different_views_within_a_stream(monkeypatch):
    network, config = build_hashformer(overrides=["network.codes=windows"])
    objective = config.objective.build_objective(network)
    mix_tokens = objective.mix_tokens
    pairs = []

    def record_pair(x, y):
        pairs.append((x, y))
        return mix_tokens(x, y)

    monkeypatch.setattr(objective, "mix_tokens", record_pair)
    example = make_example([make_window(network.recipe, seed) for seed in range(2)], [0, 0], views=2)
    losses = objective(network, example, 0, 0)
    assert len(pairs) == 6
    assert losses["alignment"] > 0
    assert not any(torch.allclose(*pair) for pair in pairs[:3])


@pytest.mark.network
def test_published_config_has_published_size_and_heads():
    network, _ = build_hashformer("hashformer-published")
    tokens = encode_batch(network, make_batch(make_window(network.recipe, 0))).tokens
    assert {stream: rows.shape[1] for stream, rows in tokens.items()} == {"video": 784, "audio": 320, "landmarks": 16}
    assert len(network.transformer.fusion) == 48
    assert 18e6 < sum(parameter.numel() for parameter in network.parameters()) < 22e6
    assert {name.split(".")[0] for name in network.state_dict()} == {"stems", "transformer", "clip_head", "hash_heads"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("network.stems.lips=null", "no stem with tokens for landmarks"),
        ("network.stems.lips.share=0.5", r"lips\.share is 0\.5, but that stem has no auxiliary head"),
        ("network.stems.mouth={kind: mouth}", "recipe.mouth"),
        ("network.stems.skin={kind: texture}", "runs of 3"),
        ("network.stems.tubelets.field=128", "must fit in recipe.size"),
    ],
)
def test_invalid_stem_is_rejected(override, message):
    with pytest.raises(AvdetectError, match=message):
        build_hashformer(overrides=[override])


@pytest.fixture
def dinov2_network():
    shape = "{backbone: dinov2-small, rank: 4, width: 384, heads: 6, head_size: 64, inner: 1536}"
    tubelets = "{kind: tubelets-dinov2, field: 56, patch: 14, tubelet: 2}"
    network, _ = build_hashformer(overrides=[f"network={shape}", f"network.stems.tubelets={tubelets}"])
    return network


@pytest.mark.network
def test_dinov2_initialization_matches_timm(dinov2_network):
    import timm

    overlay = {"file": str(DINOV2_SMALL.fetch_weights())}
    reference = timm.create_model("vit_small_patch14_dinov2", True, pretrained_cfg_overlay=overlay, img_size=56).eval()
    static_window = make_window(dinov2_network.recipe, 0, ["video"])
    static_window.inputs["video"][:] = static_window.inputs["video"][1]
    batch = make_batch(static_window)
    mean = torch.tensor([0.485, 0.456, 0.406])
    std = torch.tensor([0.229, 0.224, 0.225])
    pixels = ((batch.inputs["video"][:, 1, 4:60, 4:60] / 255 - mean) / std).permute(0, 3, 1, 2)
    (hidden_states,) = reference.forward_intermediates(pixels, [1], output_fmt="NLC", intermediates_only=True)
    expected = torch.layer_norm(hidden_states, [384], eps=1e-6)
    actual = encode_batch(dinov2_network, batch).tokens["video"][:, 1:17]
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.mark.network
def test_merging_lora_preserves_logits(dinov2_network):
    window = make_window(dinov2_network.recipe, 0)
    initial_logits = compute_logits(dinov2_network, window)
    for name, parameter in dinov2_network.named_parameters():
        if name.endswith(".up"):
            torch.nn.init.normal_(parameter, std=0.1)
    expected = compute_logits(dinov2_network, window)
    assert not torch.allclose(expected, initial_logits, atol=1e-2)
    dinov2_network.optimise(fast=False)
    torch.testing.assert_close(compute_logits(dinov2_network, window), expected, atol=1e-3, rtol=0)


@pytest.mark.network
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["toy", "hashformer"])
def test_gpu_logits_match_cpu(name):
    network, _ = build_hashformer(name)
    window = make_window(network.recipe, 0)
    expected = compute_logits(network, window)
    device = torch.device("cuda")
    with use_exact_inference(device):
        actual = network.to(device)(make_batch(window).to(device)).logits
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=0)
