"""The parameters that convert a clip's logit to a score and a verdict. `avdetect.calibration` fits these values."""

import math
import re
from functools import cache
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from avdetect.utils.settings import Settings

Verdict = Literal["real", "fake", "uncertain"]
MIN_AUROC = 0.6  # a subset with a lower validation AUROC gives no score or verdict
SIGNIFICANCE_LEVEL = 0.05


def sigmoid(logit: float) -> float:
    return 0.5 + 0.5 * math.tanh(logit / 2)


def compute_logit(score: float) -> float:
    """Return the inverse of `sigmoid`, which is infinite for a `score` of 0 or 1."""
    if 0 < score < 1:
        return math.log(score / (1 - score))
    return math.copysign(math.inf, score - 0.5)


def pool_logits(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Pool each column of `logits`, [windows, n], as the log of the mean odds at `temperature`, ignoring NaN.

    The result is sensitive to a short segment with high odds, and does not change if the clip is repeated.
    """
    is_known = ~np.isnan(logits)
    total = np.logaddexp.reduce(np.where(is_known, logits / temperature, -np.inf), axis=0, dtype=np.float64)
    count = is_known.sum(axis=0)
    return np.where(count > 0, temperature * (total - np.log(np.maximum(count, 1))), np.nan)


class Policy(Settings):
    false_alarms: float = Field(default=0.1, gt=0, lt=1)  # maximum false positive rate on validation clips
    misses: float = Field(default=0.05, gt=0, lt=1)  # maximum false negative rate on validation clips
    lip_sync_errors: float = Field(default=0.03, gt=0, lt=1)  # the maximum of both rates, for lip sync
    margin: float = Field(default=0.5, ge=0)  # in logits; added to the threshold, and required below 0 for real
    temperature: float = Field(default=1.0, gt=0)  # for `pool_logits`
    min_seconds: float = Field(default=0.0, ge=0)  # with less usable face or speech, the verdict is uncertain


class Decision(Settings):
    """The calibration and thresholds of one subset of streams. The calibrated logit is `slope` × logit + `offset`."""

    slope: float = Field(default=1.0, ge=0)
    offset: float = 0.0
    threshold: float | None = Field(default=None, ge=0, le=1)  # lowest fake score; null disables fake
    real_threshold: float | None = Field(default=None, ge=0, le=1)  # lower scores are real; null disables real
    policy: str  # how the threshold was chosen, or why there is none
    real_policy: str = ""  # the same for `real_threshold`
    learned: bool = True  # the training data had these streams in both classes
    # The validation clips' scores, sampled at evenly spaced ranks.
    genuine_scores: list[float] = []
    fake_scores: list[float] = []
    validation_auroc: float | None = Field(default=None, ge=0, le=1)  # null if it was not recorded

    @model_validator(mode="before")
    @classmethod
    def _migrate_auroc(cls, values: Any) -> Any:
        """Releases up to 0.5.0 stored an AUROC below `MIN_AUROC` only in the text of `policy`, rounded."""
        if not isinstance(values, dict) or "validation_auroc" in values:
            return values
        match = re.fullmatch(r"its validation AUROC is only (\d\.\d+)", str(values.get("policy")))
        if match:
            return values | {"validation_auroc": min(float(match[1]), MIN_AUROC - 0.001)}
        return values

    @property
    def supports_score(self) -> bool:
        """False if this subset was not trained, or if its validation AUROC is below `MIN_AUROC`."""
        return self.learned and (self.validation_auroc is None or self.validation_auroc >= MIN_AUROC)

    def drop_unsupported_thresholds(self, false_positive_rate: float, false_negative_rate: float) -> "Decision":
        """Return this decision without the thresholds that its validation scores show to be no evidence.

        A threshold may give its verdict to the wrong class at the given error rate. It is evidence only if it gives
        that verdict to the right class significantly more often. Without stored scores, a threshold is kept.
        """
        update: dict[str, object] = {}
        if self.threshold is not None and self.fake_scores:
            hit_count = sum(score >= self.threshold for score in self.fake_scores)
            if not _exceeds_rate(hit_count, len(self.fake_scores), false_positive_rate):
                update["threshold"] = None
                update["policy"] = f"only {hit_count / len(self.fake_scores):.0%} of fake validation clips reached it"
        if self.real_threshold is not None and self.genuine_scores:
            hit_count = sum(score < self.real_threshold for score in self.genuine_scores)
            if not _exceeds_rate(hit_count, len(self.genuine_scores), false_negative_rate):
                fraction = hit_count / len(self.genuine_scores)
                update["real_threshold"] = None
                update["real_policy"] = f"only {fraction:.0%} of real validation clips fell below it"
        return self.model_copy(update=update) if update else self

    def calibrate_logit(self, raw_logit: float) -> float:
        return self.slope * raw_logit + self.offset

    def classify_logit(self, logit: float) -> Verdict:
        """Return the verdict for a calibrated `logit`."""
        score = sigmoid(logit)
        if self.threshold is not None and score >= self.threshold:
            return "fake"
        if self.real_threshold is not None and score < self.real_threshold:
            return "real"
        return "uncertain"


@cache
def _exceeds_rate(hit_count: int, sample_count: int, rate: float) -> bool:
    """Test, with a one-sided exact binomial test, whether `hit_count` of `sample_count` is more than `rate`."""
    p_value = sum(
        math.comb(sample_count, count) * rate**count * (1 - rate) ** (sample_count - count)
        for count in range(hit_count, sample_count + 1)
    )
    return p_value <= SIGNIFICANCE_LEVEL


def build_abstaining_decision(cause: str, slope: float = 1.0, offset: float = 0.0) -> Decision:
    """Return a decision without thresholds, whose verdict is always uncertain. `cause` explains why."""
    return Decision(slope=slope, offset=offset, policy=cause, real_policy=cause)


UNTRAINED_DECISION = build_abstaining_decision(
    "training did not have both real and fake examples of it", slope=0
).model_copy(update={"learned": False})
