"""Metrics of a ranking and of verdicts. Fake is the positive class, and NaN means that a metric is undefined."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

RESAMPLE_COUNT = 1000
MAX_BATCH_ELEMENTS = 2_000_000  # resamples × clips in memory at once
MIN_GROUPS = 5  # in each class, to estimate the variance between groups
CALIBRATION_BINS = 10


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float = math.nan
    high: float = math.nan


def compute_fraction(count: float, total: float) -> float:
    return float(count / total) if total else math.nan


def has_both_classes(fake: np.ndarray) -> bool:
    return bool(fake.any() and not fake.all())


def compute_auroc(fake: np.ndarray, values: np.ndarray) -> float:
    return float(roc_auc_score(fake, values)) if has_both_classes(fake) else math.nan


def compute_average_precision(fake: np.ndarray, values: np.ndarray) -> float:
    return float(average_precision_score(fake, values)) if has_both_classes(fake) else math.nan


def compute_roc_curve(fake: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false positive rate and the recall at each corner of the curve."""
    return roc_curve(fake, values)[:2]


def count_min_groups(fake: np.ndarray, groups: np.ndarray) -> int:
    return min(len(set(groups[fake])), len(set(groups[~fake])))


def bootstrap_aurocs(fake: np.ndarray, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the AUROC in each resample of groups. Equal `groups` give equal resamples, so results are paired.

    All are NaN unless each class has `MIN_GROUPS` groups.
    """
    if count_min_groups(fake, groups) < MIN_GROUPS:
        return np.full(RESAMPLE_COUNT, np.nan)
    _, group_indices = np.unique(groups, return_inverse=True)
    _, ranks = np.unique(values, return_inverse=True)
    group_count = group_indices.max() + 1

    def count_clips(mask: np.ndarray) -> csr_array:
        """Return the counts of the clips in `mask`, as [ranks, groups]."""
        shape = (ranks.max() + 1, group_count)
        return csr_array((np.ones(mask.sum()), (ranks[mask], group_indices[mask])), shape)

    real_counts = count_clips(~fake)
    fake_counts = count_clips(fake)
    rng = np.random.default_rng(0)
    max_batch_size = max(MAX_BATCH_ELEMENTS // len(fake), 1)
    aurocs = []
    for start in range(0, RESAMPLE_COUNT, max_batch_size):
        batch_size = min(max_batch_size, RESAMPLE_COUNT - start)
        sampled_groups = rng.integers(group_count, size=(batch_size, group_count))
        flat_indices = sampled_groups * batch_size + np.arange(batch_size)[:, None]
        group_weights = np.bincount(flat_indices.ravel(), minlength=flat_indices.size).reshape(group_count, batch_size)
        reals = real_counts @ group_weights  # [ranks, resamples]
        fakes = fake_counts @ group_weights
        concordant_pairs = (fakes * (reals.cumsum(axis=0) - reals / 2)).sum(axis=0)  # a tie counts as half
        with np.errstate(invalid="ignore"):  # a resample can lack a class
            aurocs.append(concordant_pairs / (reals.sum(axis=0) * fakes.sum(axis=0)))
    return np.concatenate(aurocs)


def compute_interval(resampled: np.ndarray) -> tuple[float, float]:
    """Return the central 95% interval, or NaN if its width is 0, which would overstate the certainty."""
    defined = resampled[~np.isnan(resampled)]
    if not len(defined):
        return math.nan, math.nan
    low, high = np.percentile(defined, [2.5, 97.5]).tolist()
    return (low, high) if high - low > 1e-12 else (math.nan, math.nan)


def _compute_mean_aurocs(fake: np.ndarray, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the AUROC followed by its resamples, each averaged over the runs in `values`."""
    runs = np.atleast_2d(values)
    return np.mean([np.r_[compute_auroc(fake, run), bootstrap_aurocs(fake, run, groups)] for run in runs], axis=0)


def estimate_auroc(fake: np.ndarray, values: np.ndarray, groups: np.ndarray) -> Estimate:
    """Return the AUROC with its interval. `values` is [clips], or [runs, clips] for the mean over several runs.

    Every resample of a perfect ranking is perfect, so its interval comes from the k independent pairs of a fake and a
    real group instead: at an AUROC of 0.05^(1/k), all k are ranked correctly with probability 0.05.
    """
    aurocs = _compute_mean_aurocs(fake, values, groups)
    auroc = float(aurocs[0])
    pair_count = count_min_groups(fake, groups)
    if pair_count >= MIN_GROUPS and min(auroc, 1 - auroc) < 1e-12:
        bound = 0.05 ** (1 / pair_count)
        return Estimate(auroc, bound, 1.0) if auroc > 0.5 else Estimate(auroc, 0.0, 1 - bound)
    return Estimate(auroc, *compute_interval(aurocs[1:]))


def estimate_difference(fake: np.ndarray, values: np.ndarray, baseline: np.ndarray, groups: np.ndarray) -> Estimate:
    """Return the AUROC of `values` minus that of `baseline`, with a paired bootstrap interval."""
    differences = _compute_mean_aurocs(fake, values, groups) - _compute_mean_aurocs(fake, baseline, groups)
    return Estimate(float(differences[0]), *compute_interval(differences[1:]))


def compute_equal_error_rate(fake: np.ndarray, values: np.ndarray) -> float:
    """Return the rate at which the linearly interpolated ROC curve has equal false positive and negative rates."""
    if not has_both_classes(fake):
        return math.nan
    false_positive_rates, recall = compute_roc_curve(fake, values)
    return float(np.interp(1, false_positive_rates + recall, false_positive_rates))


def compute_recall_at(fake: np.ndarray, values: np.ndarray, max_rate: float) -> float:
    """Return the highest recall at a false positive rate of at most `max_rate`, or NaN if one error exceeds it."""
    if not fake.any() or (~fake).sum() * max_rate < 1 - 1e-9:
        return math.nan
    false_positive_rates, recall, _ = roc_curve(fake, values, drop_intermediate=False)
    return float(recall[false_positive_rates <= max_rate + 1e-12].max())


def compute_confusion_metrics(fake: np.ndarray, flagged: np.ndarray) -> dict[str, float]:
    """Return the confusion matrix and its ratios. `far` is the fraction of fakes accepted; `frr`, of reals rejected."""
    tp = int((fake & flagged).sum())
    fn = int((fake & ~flagged).sum())
    fp = int((~fake & flagged).sum())
    tn = int((~fake & ~flagged).sum())
    return {
        "tp": tp,
        "fn": fn,
        "fp": fp,
        "tn": tn,
        "accuracy": compute_fraction(tp + tn, len(fake)),
        "f1": compute_fraction(2 * tp, 2 * tp + fp + fn),
        "f1_genuine": compute_fraction(2 * tn, 2 * tn + fp + fn),
        "precision": compute_fraction(tp, tp + fp),
        "recall": compute_fraction(tp, tp + fn),
        "specificity": compute_fraction(tn, tn + fp),
        "npv": compute_fraction(tn, tn + fn),
        "far": compute_fraction(fn, tp + fn),
        "frr": compute_fraction(fp, tn + fp),
    }


def compute_verdict_rates(
    fake: np.ndarray, verdicts: np.ndarray, can_be_fake: np.ndarray, can_be_real: np.ndarray
) -> dict[str, float]:
    """Return how often each class gets each verdict. A clip with an empty verdict is in no rate.

    `can_be_fake` and `can_be_real` mark the clips for which the model has a threshold for that verdict. A rate is NaN
    if none of its clips has the threshold: a recall or false positive rate of 0 would then be meaningless.
    """

    def compute_rate(clips: np.ndarray, verdict: str, has_threshold: np.ndarray) -> float:
        return float((verdicts[clips] == verdict).mean()) if has_threshold[clips].any() else math.nan

    has_verdict = verdicts != ""
    return {
        "recall": compute_rate(has_verdict & fake, "fake", can_be_fake),
        "false_alarms": compute_rate(has_verdict & ~fake, "fake", can_be_fake),
        "fakes_called_real": compute_rate(has_verdict & fake, "real", can_be_real),
        "genuine_called_real": compute_rate(has_verdict & ~fake, "real", can_be_real),
        "uncertain": compute_rate(has_verdict, "uncertain", can_be_fake | can_be_real),
    }


def compute_calibration_errors(fake: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Return the Brier score and the expected calibration error, with both classes weighted equally."""
    if not has_both_classes(fake) or np.isnan(scores).any():
        return {"brier": math.nan, "ece": math.nan}
    weights = np.where(fake, 0.5 / fake.sum(), 0.5 / (~fake).sum())
    bins = np.minimum(scores * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    bin_errors = np.bincount(bins, weights * (scores - fake))
    return {"brier": float(weights @ (scores - fake) ** 2), "ece": float(np.abs(bin_errors).sum())}
