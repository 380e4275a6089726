"""Fitting a `Decision`, which is Platt scaling and two thresholds, to the logits of validation clips."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from avdetect.models.decision import MIN_AUROC, Decision, Policy, build_abstaining_decision, sigmoid

STORED_SCORE_COUNT = 200  # for each class of validation clips
LOGIT_EPSILON = 1e-3  # the gap between a threshold and the logit that determines it
RANK_EPSILON = 1e-9
CLASS_WEIGHT = 1e4  # large enough to make the logistic regression's L2 penalty negligible
MIN_SLOPE = 1e-3  # gives scores near 0.5 that preserve the order of the logits


class ValidationLogits(NamedTuple):
    """The uncalibrated logits of one subset of streams, on validation clips or on their degraded copies."""

    real: np.ndarray
    fake: np.ndarray
    fake_datasets: np.ndarray | None = None  # the dataset of each element of `fake`
    unattributed: np.ndarray = np.zeros(0)  # of fake clips whose label does not say whether this subset is fake


LogitsByCondition = Mapping[str, ValidationLogits]


def count_required_clips(error_rate: float) -> int:
    """Return the smallest clip count whose most extreme score bounds `error_rate`."""
    return max(math.ceil(1 / error_rate - RANK_EPSILON) - 1, 1)


def compute_conformal_threshold(logits: np.ndarray, error_rate: float) -> float:
    """Return the logit that a new clip exceeds with probability at most `error_rate`.

    For the k-th highest of n `logits`, that probability is k / (n + 1).
    """
    rank = max(math.floor(error_rate * (len(logits) + 1) + RANK_EPSILON), 1)
    return float(np.sort(logits)[-rank])


def fit_decision(logits: ValidationLogits, policy: Policy, degraded: LogitsByCondition | None = None) -> Decision:
    """Fit the calibration on `logits`, and thresholds that meet `policy` on `logits` and on each of `degraded`."""
    if not len(logits.fake) or not len(logits.real):
        return build_abstaining_decision("validation did not have both real and fake examples of it")
    slope, offset = _fit_platt_scaling(logits.real, logits.fake)
    decision = _build_unthresholded_decision(_compute_auroc(logits.real, logits.fake), slope, offset)
    if not decision.supports_score:
        return decision
    decision = _fit_fake_threshold(decision, logits, policy, degraded or {})
    return _fit_real_threshold(decision, logits, policy, degraded or {})


def refit_decision(
    previous: Decision, logits: ValidationLogits, degraded: LogitsByCondition, policy: Policy
) -> Decision:
    """Refit the fields of `previous` that `logits` support. A shortage of clips never removes a threshold."""
    has_enough_real = len(logits.real) >= count_required_clips(policy.false_alarms)
    if not previous.learned or (previous.threshold is not None and not has_enough_real):
        return previous
    required_fake_count = 1 if previous.real_threshold is None else count_required_clips(policy.misses)
    if len(logits.fake) >= required_fake_count:
        return fit_decision(logits, policy, degraded)
    if previous.threshold is not None:
        return _fit_fake_threshold(previous, logits, policy, degraded)
    if previous.real_threshold is None and len(logits.real) and len(logits.unattributed):
        return _fit_without_stream_labels(previous, logits, policy, degraded)
    return previous


def defer_to_tracks(decision: Decision) -> Decision:
    """Set `real_threshold` to 0.5, for the joint `decision` of a face and a voice that each have a threshold."""
    update = {"real_threshold": 0.5, "real_policy": "even odds, in addition to the thresholds of each face and voice"}
    return decision.model_copy(update=update)


def _fit_without_stream_labels(
    previous: Decision, logits: ValidationLogits, policy: Policy, degraded: LogitsByCondition
) -> Decision:
    """Set `threshold` from the real clips alone, because any unattributed fake may be real in this subset.

    The unattributed fakes only test whether the subset detects anything. The false negative rate cannot be bounded
    without labels, so there is no `real_threshold`.
    """
    auroc = _compute_auroc(logits.real, logits.unattributed)
    decision = _build_unthresholded_decision(auroc, previous.slope, previous.offset)
    if not decision.supports_score:
        return decision
    decision = _fit_fake_threshold(decision, logits, policy, degraded)
    decision = decision.model_copy(update={"fake_scores": _sample_scores(decision, logits.unattributed)})
    decision = decision.drop_unsupported_thresholds(policy.false_alarms, policy.misses)
    real_policy = "no fake validation clip had video_fake or audio_fake set for it"
    return decision.model_copy(update={"fake_scores": [], "real_policy": real_policy})


def _compute_auroc(real_logits: np.ndarray, fake_logits: np.ndarray) -> float:
    is_fake = np.repeat([False, True], [len(real_logits), len(fake_logits)])
    return float(roc_auc_score(is_fake, np.r_[real_logits, fake_logits]))


def _build_unthresholded_decision(auroc: float, slope: float, offset: float) -> Decision:
    cause = f"its validation AUROC is only {auroc:.2f}" if auroc < MIN_AUROC else ""
    return build_abstaining_decision(cause, slope, offset).model_copy(update={"validation_auroc": auroc})


def _fit_platt_scaling(real_logits: np.ndarray, fake_logits: np.ndarray) -> tuple[float, float]:
    """Return the slope and the offset of a logistic fit in which both classes have the same total weight."""
    real_count = len(real_logits)
    fake_count = len(fake_logits)
    logits = np.r_[real_logits, fake_logits].astype(float)
    is_fake = np.repeat([False, True], [real_count, fake_count])
    # Soft targets prevent scores of 0 and 1 when a few clips are separable.
    targets = np.where(is_fake, (fake_count + 1) / (fake_count + 2), 1 / (real_count + 2))
    weights = CLASS_WEIGHT * np.where(is_fake, 1 / fake_count, 1 / real_count)
    std = logits.std() or 1.0
    regression = LogisticRegression(tol=1e-8, solver="newton-cholesky")
    regression.fit(
        np.r_[logits, logits][:, None] / std,
        np.repeat([1, 0], len(logits)),
        sample_weight=np.r_[weights * targets, weights * (1 - targets)],
    )
    slope = float(regression.coef_[0, 0] / std)
    if slope <= 0:
        return MIN_SLOPE, 0.0
    return slope, float(regression.intercept_[0])


def _sample_scores(decision: Decision, logits: np.ndarray) -> list[float]:
    """Return the calibrated scores at up to `STORED_SCORE_COUNT` evenly spaced quantiles of `logits`."""
    quantiles = np.quantile(logits, np.linspace(0, 1, min(len(logits), STORED_SCORE_COUNT)))
    return [round(sigmoid(decision.calibrate_logit(raw_logit)), 4) for raw_logit in quantiles.tolist()]


def _format_conditions(names: Iterable[str]) -> str:
    joined_names = ", ".join(names)
    return f", also under {joined_names}" if joined_names else ""


def _fit_fake_threshold(
    decision: Decision, logits: ValidationLogits, policy: Policy, degraded: LogitsByCondition
) -> Decision:
    """Set `threshold` so that at most `policy.false_alarms` of the real clips reach it, also in each of `degraded`."""
    error_rate = policy.false_alarms
    percentage = f"{error_rate * 100:g}%"
    real_count = len(logits.real)
    required_count = count_required_clips(error_rate)
    update: dict[str, object] = {"threshold": None, "genuine_scores": _sample_scores(decision, logits.real)}
    if real_count < required_count:
        update["policy"] = (
            f"{percentage} false positives need {required_count} real clips, and validation had {real_count}"
        )
        return decision.model_copy(update=update)

    by_condition = {name: copies.real for name, copies in degraded.items() if len(copies.real)}
    samples = [logits.real, *by_condition.values()]
    raw_threshold = max(compute_conformal_threshold(sample, error_rate) for sample in samples)
    logit_threshold = max(decision.calibrate_logit(raw_threshold) + LOGIT_EPSILON, 0) + policy.margin
    update["threshold"] = sigmoid(logit_threshold)
    scope = _format_conditions(by_condition)
    update["policy"] = f"at most {percentage} false positives on {real_count} real clips{scope}"
    return decision.model_copy(update=update)


def _fit_real_threshold(
    decision: Decision, logits: ValidationLogits, policy: Policy, degraded: LogitsByCondition
) -> Decision:
    """Set `real_threshold` so that at most `policy.misses` of the fakes are below it, also in each of `degraded`.

    The rate also holds within each dataset: new fakes come from one unknown source, so easy datasets must not
    compensate for a hard one.
    """
    error_rate = policy.misses
    percentage = f"{error_rate * 100:g}%"
    fake_count = len(logits.fake)
    required_count = count_required_clips(error_rate)
    update: dict[str, object] = {"fake_scores": _sample_scores(decision, logits.fake)}
    if fake_count < required_count:
        update["real_policy"] = (
            f"{percentage} false negatives need {required_count} fake clips, and validation had {fake_count}"
        )
        return decision.model_copy(update=update)

    dataset_samples = []
    if logits.fake_datasets is not None:
        names, counts = np.unique(logits.fake_datasets, return_counts=True)
        dataset_samples = [logits.fake[logits.fake_datasets == name] for name in names[counts >= required_count]]
    by_condition = {name: copies.fake for name, copies in degraded.items() if len(copies.fake)}
    samples = [logits.fake, *dataset_samples, *by_condition.values()]
    raw_threshold = min(-compute_conformal_threshold(-sample, error_rate) for sample in samples)
    logit_threshold = min(decision.calibrate_logit(raw_threshold) - LOGIT_EPSILON, -policy.margin)
    update["real_threshold"] = sigmoid(logit_threshold)
    scope = f", in each of {len(dataset_samples)} datasets" if len(dataset_samples) > 1 else ""
    scope += _format_conditions(by_condition)
    update["real_policy"] = f"at most {percentage} of {fake_count} fake clips fall below it{scope}"
    return decision.model_copy(update=update)
