import math

import pytest
import torch
from torch.nn import functional as F

from avdetect.losses import wfa
from avdetect.losses.classification import compute_multiple_instance_bce, known_bce, known_focal
from avdetect.losses.distillation import embedding_error
from avdetect.training.objectives import ClassificationSettings

NAN = math.nan


def compute_cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def compute_reference_similarity(x, y):
    return sum(max(compute_cosine(x_token, y_token) for y_token in y) for x_token in x) / len(x)


def compute_reference_wfa(x_samples, y_samples, hash_head):
    """Compute the published WFA loss with explicit loops."""
    mixed_x = []
    mixed_y = []
    for x, y in zip(x_samples, y_samples, strict=True):
        cosines = torch.tensor([[compute_cosine(x_token, y_token) for y_token in y] for x_token in x])
        mixed_x.append(cosines.T.softmax(dim=1) @ x)
        mixed_y.append(cosines.softmax(dim=1) @ y)
    similarity = torch.tensor([[compute_reference_similarity(x, y) for y in mixed_y] for x in mixed_x])
    probabilities = (similarity / 0.2).softmax(dim=1)
    x_codes = [torch.where(hash_head(tokens.mean(dim=0)) >= 0, 1.0, -1.0) for tokens in mixed_x]
    y_codes = [torch.where(hash_head(tokens.mean(dim=0)) >= 0, 1.0, -1.0) for tokens in mixed_y]
    total = 0
    for row, x_code in enumerate(x_codes):
        log_probabilities = torch.stack([x_code @ y_code / (64 * 0.3) for y_code in y_codes]).log_softmax(dim=0)
        for column in range(len(y_codes)):
            total -= probabilities[row, column] / probabilities[column, column] * log_probabilities[column]
    return total / len(x_codes)


@pytest.mark.parametrize("chunk_values", [2**24, 1])
def test_published_wfa_matches_reference(chunk_values, monkeypatch):
    monkeypatch.setattr(wfa, "CHUNK_VALUES", chunk_values)
    torch.manual_seed(0)
    x_samples = torch.randn(4, 5, 8)
    y_samples = torch.randn(4, 3, 8)
    projection = torch.randn(8, 64)

    def apply_hash_head(pooled):
        return (pooled @ projection).tanh()

    x, y = wfa.mutual_attention(x_samples, y_samples, temperature=1)
    weights = wfa.mend_labels(wfa.weighted_labels(wfa.high_bit_similarity(x, y)), 0, False, None)
    x_codes = apply_hash_head(x.mean(dim=1))
    y_codes = apply_hash_head(y.mean(dim=1))
    loss = wfa.code_loss(x_codes, y_codes, weights, wfa.sign_straight_through)
    torch.testing.assert_close(loss, compute_reference_wfa(x_samples, y_samples, apply_hash_head))


def test_sign_is_positive_at_zero_with_identity_gradient():
    values = torch.tensor([-0.3, 0.0, 0.8], requires_grad=True)
    code = wfa.sign_straight_through(values)
    code.backward(torch.tensor([1.0, 2.0, 3.0]))
    assert code.tolist() == [-1, 1, 1]
    assert values.grad.tolist() == [1, 2, 3]


def test_soft_labels_and_distillation_targets_are_detached():
    prediction = torch.randn(2, 3, 4, requires_grad=True)
    target = torch.randn(2, 3, 4, requires_grad=True)
    assert not wfa.high_bit_similarity(prediction, prediction).requires_grad
    embedding_error(prediction, target).sum().backward()
    assert target.grad is None
    assert prediction.grad.any()


def test_adjusted_labels_pair_only_real_streams_and_sum_to_one():
    video_labels = torch.tensor([0, 0, 1, 0.0])
    audio_labels = torch.tensor([0, 0, 0, NAN])
    allowed_across = wfa.allowed_pairs(video_labels, audio_labels, across_streams=True)
    weights = wfa.mend_labels(torch.ones(4, 4), 0.5, True, allowed_across)
    assert weights.tolist() == [[0.75, 0.25, 0, 0], [0.25, 0.75, 0, 0], [0] * 4, [0] * 4]
    allowed_within = wfa.allowed_pairs(audio_labels, audio_labels, across_streams=False)
    assert allowed_within[3].tolist() == [False, False, False, True]


def test_unknown_targets_are_ignored_and_focal_alpha_weights_classes():
    logits = torch.tensor([0.0, 9.0, 0.0])
    targets = torch.tensor([1, NAN, 0])
    torch.testing.assert_close(known_bce(logits, targets), F.softplus(torch.zeros(2)))
    torch.testing.assert_close(known_focal(logits, targets, 0.25, 2), torch.tensor([0.25, 0.75]) * math.log(2) / 4)


def test_multiple_instance_loss_is_noisy_or():
    logits = torch.tensor([-1.0, -1.0, -1.0, -1.0], requires_grad=True)
    other_logits = torch.tensor([0.5, 12.0, NAN, NAN], requires_grad=True)
    losses = compute_multiple_instance_bce(logits, torch.tensor([NAN, NAN, NAN, 0]), other_logits).select_values()
    either_probability = 1 - (1 - logits[:2].sigmoid()) * (1 - other_logits[:2].sigmoid())
    torch.testing.assert_close(losses, torch.cat([-either_probability.log(), F.softplus(logits[3:])]))
    losses.sum().backward()
    assert logits.grad[0] < -0.05
    assert abs(logits.grad[1]) < 1e-5  # the other instance already explains the label
    assert logits.grad[2] == 0
    assert other_logits.grad is None


def test_gate_weight_decays_to_floor():
    settings = ClassificationSettings(gate_entropy=0.3)
    assert [settings.compute_gate_weight(epoch) for epoch in (0, 1, 40)] == pytest.approx([0.3, 0.27, 0.05])
