"""SHIELD-V's network, compared with golden logits and with reference implementations."""

import copy
import json
import math
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from avdetect.benchmark.baseline_shield import compute_baseline_logits
from avdetect.models.base import Batch
from avdetect.models.pooling import pool_to_grid
from avdetect.models.shield_v.gated_delta import apply_delta_rule, apply_fused_delta_rule, can_use_fused_kernels
from avdetect.models.shield_v.network import MEMO_KEY, ShieldSettings, ShieldV
from avdetect.recipes.base import Window
from avdetect.recipes.shield import ShieldRecipe
from avdetect.utils.backbones import MOBILENET_V3
from helpers.paths import SHARED_DIRECTORY

GOLDEN_PATH = SHARED_DIRECTORY / "spec" / "shield-v-golden.json"
# The means of the one-dimensional tensors in the golden network, by name suffix. The default is 0.
VECTOR_MEANS = {"weight": 1, "running_var": 1, "dt_bias": -4, "alpha_proj.bias": -3, "forget_proj.bias": 4}


def build_shield(**settings):
    return ShieldV(ShieldSettings(**settings), ShieldRecipe())


def make_seeded_tensor(name, shape):
    """Return the golden network's value of the tensor `name`."""
    if name.endswith("num_batches_tracked"):
        return torch.tensor(0)
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        gain = 1.3 if name.startswith("cnn.") else 1
        return torch.tensor(noise * gain / math.sqrt(math.prod(shape[1:]))).float()
    mean = next((mean for suffix, mean in VECTOR_MEANS.items() if name.endswith(suffix)), 0)
    return torch.tensor(0.1 * noise + mean).float()


def make_video(seed, frame_count=20):
    blocks = np.random.RandomState(seed).randint(0, 256, (20, 9, 16, 3)).astype(np.uint8)
    return blocks.repeat(20, 1).repeat(20, 2)[:frame_count]


def make_batch(*videos):
    return Batch.stack_windows([Window(0, 10, {"video": video}) for video in videos], ShieldV.streams)


def make_optimized_copy(network, fast=False, device="cpu"):
    network = copy.deepcopy(network).to(device)
    network.optimise(fast)
    return network


@torch.inference_mode()
def compute_logits(network, batch):
    return network(batch).logits[:, 0]


@pytest.fixture(scope="module")
def network():
    network = build_shield()
    state = {name: make_seeded_tensor(name, tensor.shape) for name, tensor in network.state_dict().items()}
    network.load_state_dict(state)
    return network.eval()


def test_parameter_count(network):
    assert sum(parameter.numel() for parameter in network.parameters()) == 9_884_507


@pytest.mark.skipif(not GOLDEN_PATH.exists(), reason="needs ../shared")
def test_shapes_and_logits_match_golden_file(network):
    golden = json.loads(GOLDEN_PATH.read_text())
    assert {name: list(tensor.shape) for name, tensor in network.state_dict().items()} == golden["shapes"]
    batch = make_batch(*(make_video(int(seed)) for seed in golden["logit_by_clip_seed"]))
    expected = pytest.approx(list(golden["logit_by_clip_seed"].values()), abs=1e-4)
    assert compute_logits(network, batch).tolist() == expected
    assert compute_logits(make_optimized_copy(network), batch).tolist() == expected


@pytest.mark.parametrize("frame_count", [2, 4, 20])
def test_logits_match_baseline_implementation(network, frame_count):
    batch = make_batch(make_video(3, frame_count))
    expected = compute_baseline_logits(network, batch.inputs["video"])
    for candidate in (network, make_optimized_copy(network)):
        torch.testing.assert_close(compute_logits(candidate, batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(6, 10), (8, 8), (3, 5)])
def test_pooling_matches_adaptive_avg_pool2d(size):
    maps = torch.randn(2, 3, *size)
    torch.testing.assert_close(pool_to_grid(maps, 4), F.adaptive_avg_pool2d(maps, 4))


def test_logits_are_independent_of_batch(network):
    optimized = make_optimized_copy(network)
    videos = [make_video(seed, 7) for seed in range(3)]
    expected = torch.cat([compute_logits(optimized, make_batch(video)) for video in videos])
    torch.testing.assert_close(compute_logits(optimized, make_batch(*videos)), expected, atol=1e-3, rtol=0)


def test_fast_mode_is_close_to_fp32(network):
    batch = make_batch(make_video(0, 8), make_video(1, 8))
    actual = compute_logits(make_optimized_copy(network, fast=True), batch)
    torch.testing.assert_close(actual, compute_logits(network, batch), atol=0.1, rtol=0)


def test_memo_skips_repeated_frames_and_is_bounded(network):
    optimized = make_optimized_copy(network)
    video = make_video(0)
    memo = {}
    cnn_batch_sizes = []
    optimized.cnn[0].register_forward_pre_hook(lambda _, inputs: cnn_batch_sizes.append(len(inputs[0])))
    for start, new_frame_count in [(0, 6), (2, 2), (2, 0), (4, 2)]:
        batch = make_batch(video[start : start + 6])
        expected = compute_logits(optimized, batch)
        cnn_batch_sizes.clear()
        batch.memos = [memo]
        torch.testing.assert_close(compute_logits(optimized, batch), expected, atol=1e-4, rtol=0)
        assert sum(cnn_batch_sizes) == new_frame_count
        assert len(memo[MEMO_KEY]) == 6

    mixed_batch = make_batch(make_video(1, 6), video[4:10])
    expected = compute_logits(optimized, mixed_batch)
    mixed_batch.memos = [None, memo]
    torch.testing.assert_close(compute_logits(optimized, mixed_batch), expected, atol=1e-4, rtol=0)


def test_attention_has_one_weight_per_cell(network):
    batch = make_batch(make_video(0, 3), make_video(1, 3))
    with torch.inference_mode():
        maps = make_optimized_copy(network).attention(batch)["video"]
    assert maps.shape == (2, 3, 4, 4)
    assert (maps > 0).all()
    assert (maps.sum((1, 2, 3)) < 1).all()  # the remainder is the readout token's self-attention


@pytest.mark.parametrize("freeze_option", [None, "freeze_batch_norm", "freeze_cnn"])
def test_bf16_training_respects_freeze_options(freeze_option):
    settings = {freeze_option: True} if freeze_option else {}
    network = build_shield(**settings).train()
    with torch.autocast("cpu", torch.bfloat16):
        output = network(make_batch(make_video(0, 2)))
    output.logits.sum().backward()
    assert output.logits.dtype == torch.float32
    assert output.features["features"].shape == (1, 384)
    assert bool(network.cnn[0][1].running_mean.any()) == (freeze_option is None)
    for name, parameter in network.named_parameters():
        if freeze_option == "freeze_cnn" and network.is_pretrained(name):
            assert parameter.grad is None
        else:
            assert parameter.grad.isfinite().all(), name


@pytest.mark.network
def test_pretrained_cnn_matches_timm():
    import timm

    path = MOBILENET_V3.fetch_weights()
    network = build_shield().eval()
    reference = timm.create_model("mobilenetv3_large_100").eval()
    reference.load_state_dict(load_file(path))
    missing, unexpected = network.load_state_dict(network.pretrained_state({MOBILENET_V3: path}), strict=False)
    assert not unexpected
    assert not any(map(network.is_pretrained, missing))
    with torch.no_grad():
        pixels = network.normalise(torch.from_numpy(make_video(0, 1)))
        torch.testing.assert_close(network.cnn(pixels), reference.forward_features(pixels), atol=2e-3, rtol=1e-3)


def compute_output_and_gradients(rule, decay, token_count=150, similar_keys=False, device="cpu"):
    """Apply the delta `rule` to seeded inputs. Return its output, followed by the gradient of each input."""
    torch.manual_seed(0)
    q, k, v, output_weights = (torch.randn(2, token_count, 2, size) for size in (64, 64, 128, 128))
    if similar_keys:
        k = k[:, :1] + 0.01 * k
    g = -decay * torch.rand(2, token_count, 2)
    beta = torch.rand(2, token_count, 2)
    inputs = [x.to(device).requires_grad_() for x in (F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, g, beta)]
    output = rule(*inputs).float()
    return [output, *torch.autograd.grad((output * output_weights.to(device)).sum(), inputs)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("decay", "token_count", "similar_keys"),
    [(0.01, 321, False), (0.01, 150, True), (3.2, 150, False), (60, 150, False), (1, 33, True)],
)
def test_delta_rule_matches_reference_recurrence(decay, token_count, similar_keys):
    naive = pytest.importorskip("fla.ops.gated_delta_rule.naive")

    def apply_reference_rule(q, k, v, g, beta):
        return naive.naive_recurrent_gated_delta_rule(q, k, v, beta, g)[0]

    expected_tensors = compute_output_and_gradients(apply_reference_rule, decay, token_count, similar_keys)
    actual_tensors = compute_output_and_gradients(apply_delta_rule, decay, token_count, similar_keys)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        torch.testing.assert_close(actual, expected, atol=2e-5 * expected.abs().max().item(), rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("decay", [0.01, 3.2])
def test_fused_delta_rule_matches_torch(decay):
    if not can_use_fused_kernels(torch.device("cuda"), needs_backward=True):
        pytest.skip("needs flash-linear-attention, a C compiler and a Triton version that supports the backward pass")
    actual_tensors = compute_output_and_gradients(apply_fused_delta_rule, decay, device="cuda")
    expected_tensors = compute_output_and_gradients(apply_delta_rule, decay, device="cuda")
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("fast", "tolerance"), [(False, 1e-3), (True, 0.1)])
def test_gpu_logits_match_cpu(network, fast, tolerance):
    batch = make_batch(make_video(0), make_video(1))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = compute_logits(make_optimized_copy(network, fast, "cuda"), batch.to(torch.device("cuda")))
    torch.testing.assert_close(actual.cpu(), compute_logits(network, batch), atol=tolerance, rtol=0)
