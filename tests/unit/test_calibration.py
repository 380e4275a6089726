"""Fitting decisions to validation logits, and selecting the validation rows."""

import numpy as np
import pytest

from avdetect.calibration.fitting import ValidationLogits, fit_decision, refit_decision
from avdetect.calibration.runner import select_calibration_rows
from avdetect.data.manifest import read_manifest, read_rows
from avdetect.data.splits import hash_group
from avdetect.models.config import ModelConfig
from avdetect.models.decision import Decision, Policy, build_abstaining_decision, pool_logits, sigmoid
from avdetect.reasons import ReasonCode
from avdetect.utils.errors import AvdetectError

ZERO_MARGIN = Policy(margin=0)


def sample_logits(rng, count, gap=2.0):
    return ValidationLogits(rng.normal(0, 1, count), rng.normal(gap, 1, count))


def compute_verdict_fraction(decision, logits, verdict):
    verdicts = [decision.classify_logit(decision.calibrate_logit(raw_logit)) for raw_logit in logits]
    return verdicts.count(verdict) / len(verdicts)


def test_error_rates_on_new_clips_are_within_policy():
    rng = np.random.default_rng(0)
    false_positive_rates = []
    false_negative_rates = []
    for _ in range(60):
        decision = fit_decision(sample_logits(rng, 40, gap=1.5), ZERO_MARGIN)
        new_logits = sample_logits(rng, 400, gap=1.5)
        false_positive_rates.append(compute_verdict_fraction(decision, new_logits.real, "fake"))
        false_negative_rates.append(compute_verdict_fraction(decision, new_logits.fake, "real"))
    assert 0.04 < np.mean(false_positive_rates) <= 0.11
    assert 0.02 < np.mean(false_negative_rates) <= 0.06


def test_degraded_copies_only_widen_thresholds():
    logits = sample_logits(np.random.default_rng(0), 199)
    cleaner = ValidationLogits(logits.real - 1, logits.fake + 1)
    harsher = ValidationLogits(logits.real + 1, logits.fake - 1)
    empty = ValidationLogits(np.zeros(0), np.zeros(0))
    baseline = fit_decision(logits, ZERO_MARGIN)
    widened = fit_decision(logits, ZERO_MARGIN, {"cleaner": cleaner, "harsher": harsher, "empty": empty})
    assert compute_verdict_fraction(widened, harsher.real, "fake") == 19 / 199
    assert compute_verdict_fraction(widened, harsher.fake, "real") == 9 / 199
    assert widened.policy == f"{baseline.policy}, also under cleaner, harsher"
    unchanged = fit_decision(logits, ZERO_MARGIN, {"cleaner": cleaner})
    assert (unchanged.threshold, unchanged.real_threshold) == (baseline.threshold, baseline.real_threshold)


def test_false_negative_rate_holds_within_each_dataset():
    rng = np.random.default_rng(0)
    easy_logits = sample_logits(rng, 400, gap=4)
    hard_fakes = rng.normal(0.5, 1, 39)
    fakes = np.r_[easy_logits.fake, hard_fakes, -9]
    datasets = np.repeat(["easy", "hard", "too small"], [400, 39, 1])
    pooled = fit_decision(ValidationLogits(easy_logits.real, fakes), ZERO_MARGIN)
    per_dataset = fit_decision(ValidationLogits(easy_logits.real, fakes, datasets), ZERO_MARGIN)
    assert compute_verdict_fraction(pooled, hard_fakes, "real") > 0.3
    assert compute_verdict_fraction(per_dataset, hard_fakes, "real") == 1 / 39


def test_too_few_clips_give_no_threshold():
    logits = sample_logits(np.random.default_rng(0), 19, gap=5)
    decision = fit_decision(ValidationLogits(logits.real[:4], logits.fake), ZERO_MARGIN)
    assert decision.policy == "10% false positives need 9 real clips, and validation had 4"
    assert [decision.classify_logit(logit) for logit in (-9, 9)] == ["real", "uncertain"]
    decision = fit_decision(ValidationLogits(logits.real, logits.fake[:18]), ZERO_MARGIN)
    assert [decision.classify_logit(logit) for logit in (-9, 9)] == ["uncertain", "fake"]


def test_calibration_recovers_log_odds_with_imbalanced_classes():
    logits = sample_logits(np.random.default_rng(0), 4000)
    decision = fit_decision(ValidationLogits(10 * logits.real[3000:], 10 * logits.fake), Policy())
    assert (decision.slope, decision.offset) == pytest.approx((0.2, -2), rel=0.1)
    assert np.median(decision.genuine_scores) == pytest.approx(sigmoid(-2), abs=0.03)


def test_single_class_or_chance_level_gives_no_verdict():
    logits = sample_logits(np.random.default_rng(0), 200, gap=0)
    for validation_logits in (logits, ValidationLogits(logits.real, np.zeros(0))):
        decision = fit_decision(validation_logits, Policy())
        assert decision.classify_logit(9.0) == decision.classify_logit(-9.0) == "uncertain"


def test_verdict_follows_thresholds():
    decision = Decision(threshold=sigmoid(2), real_threshold=sigmoid(-1), policy="")
    verdicts = [decision.classify_logit(logit) for logit in (-1.01, -0.99, 1.99, 2)]
    assert verdicts == ["real", "uncertain", "uncertain", "fake"]


def test_margin_applies_to_separable_classes():
    decision = fit_decision(sample_logits(np.random.default_rng(0), 100, gap=30), Policy())
    assert (decision.real_threshold, decision.threshold) == pytest.approx((sigmoid(-0.5), sigmoid(0.5)))


def test_pooling_preserves_short_edit_and_ignores_repetition():
    window_logits = np.array([-3, -2, -4, np.nan])
    assert pool_logits(np.tile(window_logits, 20), 1) == pytest.approx(pool_logits(window_logits, 1))
    assert pool_logits(np.r_[np.full(18, -3), 5, 5], 1) > 2
    assert np.isnan(pool_logits(np.array([np.nan]), 1))


def make_unattributed_logits(shift):
    rng = np.random.default_rng(0)
    return ValidationLogits(rng.normal(-2, 1, 100), np.zeros(0), unattributed=rng.normal(-2 + shift, 1, 100))


def test_unattributed_fakes_do_not_move_stream_threshold():
    previous = build_abstaining_decision("")
    near = refit_decision(previous, make_unattributed_logits(3), {}, ZERO_MARGIN)
    far = refit_decision(previous, make_unattributed_logits(9), {}, ZERO_MARGIN)
    assert near.threshold == far.threshold is not None
    assert (near.slope, near.offset, near.real_threshold, near.fake_scores) == (1, 0, None, [])


def test_real_voice_of_face_swaps_gets_no_threshold_or_score():
    decision = refit_decision(build_abstaining_decision(""), make_unattributed_logits(0), {}, ZERO_MARGIN)
    assert (decision.threshold, decision.real_threshold, decision.supports_score) == (None, None, False)


def test_unattributed_fakes_preserve_calibration_and_real_threshold():
    previous = fit_decision(sample_logits(np.random.default_rng(0), 100), ZERO_MARGIN)
    decision = refit_decision(previous, make_unattributed_logits(0), {}, ZERO_MARGIN)
    assert decision.threshold != previous.threshold
    unchanged = {"slope", "offset", "real_threshold", "fake_scores", "validation_auroc"}
    assert decision.model_dump(include=unchanged) == previous.model_dump(include=unchanged)


def make_config(**values):
    return ModelConfig(
        architecture="", network={}, recipe={}, decisions={}, **{"policy": Policy(false_alarms=0.5)} | values
    )


def write_grouped_manifest(directory, split=""):
    lines = ["path,label,group,split"]
    for index in range(40):
        (directory / f"{index}.mp4").write_text(str(index))
        lines.append(f"{index}.mp4,{'fake' if index % 2 else 'real'},person{index // 2},{split}")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return directory / "manifest.csv"


@pytest.mark.parametrize("seed", [0, 1])
def test_manifest_without_splits_uses_val_split_of_training(tmp_path, seed):
    manifest = write_grouped_manifest(tmp_path)
    rows = select_calibration_rows(read_rows(manifest), make_config(split_seed=seed))
    expected = read_manifest(manifest, seed).query("split == 'val'")
    assert rows["path"].tolist() == expected["path"].tolist()
    assert len(rows) < 20
    with pytest.raises(AvdetectError, match=r"requires at least 19 real clips.*set the column split to val"):
        select_calibration_rows(read_rows(manifest), make_config(policy=Policy(false_alarms=0.05)))


def test_training_groups_are_excluded(tmp_path):
    config = make_config(groups={"train": [hash_group("person3")]})
    rows = select_calibration_rows(read_rows(write_grouped_manifest(tmp_path, "val")), config)
    assert len(rows) == 38
    assert "person3" not in set(rows["group"])


def test_stored_calibration_sentences_are_migrated_to_codes():
    notes = ["For research only.", "The thresholds were set on pseudo-fakes; calibrate on real fakes."]
    config = make_config(notes=notes)
    assert (config.notes, config.calibration_warnings) == (notes[:1], [ReasonCode.CALIBRATED_ON_PSEUDO_FAKES])
    assert config.format_notes() == notes
    assert ModelConfig.model_validate_json(config.model_dump_json()) == config
