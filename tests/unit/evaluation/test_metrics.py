"""The metrics against scikit-learn and against worked examples."""

import math

import numpy as np
import pytest
from sklearn import metrics as reference

from avdetect.evaluation import metrics


@pytest.fixture
def sample():
    """The labels, logits and groups of 300 clips. The logits are rounded, so they have ties."""
    rng = np.random.default_rng(1)
    fake = rng.random(300) < 0.4
    logits = (fake + rng.standard_normal(300)).round(1)
    groups = rng.integers(25, size=300)
    return fake, logits, groups


def test_confusion_metrics_match_vit_model_card():
    fake = np.repeat([True, True, False, False], [404, 267, 25, 1051])
    flagged = np.repeat([True, False, True, False], [404, 267, 25, 1051])
    # The card's positive class is live, not fake.
    card = {"accuracy": 0.8329, "f1": 0.8780, "precision": 0.7974, "recall": 0.9768, "specificity": 0.6021}
    inverted = metrics.compute_confusion_metrics(~fake, ~flagged)
    assert {key: inverted[key] for key in [*card, "npv"]} == pytest.approx(card | {"npv": 0.9417}, abs=5e-5)
    actual = metrics.compute_confusion_metrics(fake, flagged)
    assert [actual[key] for key in ("far", "frr", "f1_genuine")] == pytest.approx([0.3979, 0.0232, 0.8780], abs=5e-5)
    for key in ("accuracy", "f1", "precision", "recall"):
        assert actual[key] == pytest.approx(getattr(reference, f"{key}_score")(fake, flagged))


def test_group_bootstrap_matches_scikit_learn(sample, monkeypatch):
    fake, logits, groups = sample
    aurocs = metrics.bootstrap_aurocs(fake, logits, groups)
    resamples = np.random.default_rng(0).integers(25, size=(20, 25))
    for sampled_groups, auroc in zip(resamples, aurocs[:20], strict=True):
        indices = np.concatenate([np.flatnonzero(groups == group) for group in sampled_groups])
        assert auroc == pytest.approx(reference.roc_auc_score(fake[indices], logits[indices]))
    monkeypatch.setattr(metrics, "MAX_BATCH_ELEMENTS", 7 * len(fake))
    assert metrics.bootstrap_aurocs(fake, logits, groups) == pytest.approx(aurocs)


def test_duplicate_clips_do_not_narrow_interval(sample):
    fake, logits, _ = sample
    low, high = metrics.compute_interval(metrics.bootstrap_aurocs(*sample))
    assert low < metrics.compute_auroc(fake, logits) < high
    duplicated = [np.tile(column, 5) for column in sample]
    assert metrics.compute_interval(metrics.bootstrap_aurocs(*duplicated)) == pytest.approx((low, high))


@pytest.mark.parametrize(("group_count", "has_interval"), [(2, False), (4, False), (5, True)])
def test_interval_requires_five_groups_per_class(sample, group_count, has_interval):
    fake, logits, groups = sample
    auroc, low, high = metrics.estimate_auroc(fake, logits, np.where(fake, groups % group_count, groups))
    assert (low < auroc < high) == has_interval
    assert math.isnan(low) != has_interval


@pytest.mark.parametrize(("pair_count", "low", "high"), [(2, math.nan, math.nan), (5, 0.549, 1), (300, 0.990, 1)])
def test_perfect_ranking_interval_narrows_with_group_count(pair_count, low, high):
    groups = np.arange(2 * pair_count)
    fake = groups % 2 == 1
    estimate = metrics.estimate_auroc(fake, fake * 1.0, groups)
    assert estimate.value == 1
    assert estimate.low == pytest.approx(low, abs=1e-3, nan_ok=True)
    np.testing.assert_equal(estimate.high, high)


def test_difference_interval_is_paired(sample):
    fake, logits, groups = sample
    baseline = logits + 0.1 * np.random.default_rng(2).standard_normal(300)
    difference, low, high = metrics.estimate_difference(fake, logits, baseline, groups)
    unpaired = metrics.estimate_auroc(fake, logits, groups)
    assert difference == pytest.approx(unpaired.value - reference.roc_auc_score(fake, baseline))
    assert low < difference < high
    assert high - low < (unpaired.high - unpaired.low) / 4


def test_operating_points_match_threshold_search(sample):
    fake, logits, _ = sample
    logits = logits + np.random.default_rng(2).random(300) / 100
    false_positive_rates = np.array([(logits[~fake] >= threshold).mean() for threshold in logits])
    recalls = np.array([(logits[fake] >= threshold).mean() for threshold in logits])
    for max_rate in (0.01, 0.1):
        assert metrics.compute_recall_at(fake, logits, max_rate) == recalls[false_positive_rates <= max_rate].max()
    expected_eer = false_positive_rates[np.abs(false_positive_rates + recalls - 1).argmin()]
    assert metrics.compute_equal_error_rate(fake, logits) == pytest.approx(expected_eer, abs=0.01)
    assert metrics.compute_equal_error_rate(fake, np.zeros(300)) == 0.5
    assert metrics.compute_equal_error_rate(fake, fake * 1.0) == 0
    assert math.isnan(metrics.compute_recall_at(fake[:100], logits[:100], 0.01))


def test_calibration_errors_weight_classes_equally():
    fake = np.array([True, False, False, False])
    scores = np.array([1.0, 0.25, 0.25, 0.25])
    brier = reference.brier_score_loss(fake, scores, sample_weight=[3, 1, 1, 1])
    assert metrics.compute_calibration_errors(fake, scores) == pytest.approx({"brier": brier, "ece": 0.125})


def test_uncertain_verdict_is_neither_positive_nor_negative():
    fake = np.array([True, True, False, False])
    verdicts = np.array(["fake", "uncertain", "uncertain", "real"])
    has_threshold = np.full(4, True)
    assert metrics.compute_verdict_rates(fake, verdicts, has_threshold, has_threshold) == {
        "recall": 0.5,
        "false_alarms": 0,
        "fakes_called_real": 0,
        "genuine_called_real": 0.5,
        "uncertain": 0.5,
    }
