"""A model's `config.json` and its stream subsets. Post-processing imports this module, so it must not import torch."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from pydantic import model_validator

from avdetect.models.decision import Decision, Policy
from avdetect.reasons import ReasonCode, format_reason
from avdetect.utils.settings import Settings

MODEL_FORMAT = 3
LIP_SYNC_WINDOW_COUNT = 3  # count of consecutive windows over which lip-sync agreement is averaged
# Releases up to 0.5.0 stored `calibration_warnings` as these sentences in `notes`.
LEGACY_WARNING_CODES = {
    "The thresholds were set on pseudo-fakes; calibrate on real fakes.": ReasonCode.CALIBRATED_ON_PSEUDO_FAKES,
    "This model's cut-off for real was not set on fakes; run avdetect calibrate.": ReasonCode.REAL_THRESHOLD_NOT_FITTED,
}

Subset = tuple[str, ...]


def subsets_of(streams: Sequence[str]) -> list[Subset]:
    """Return every non-empty subset of `streams`, ordered by size."""
    return [subset for size in range(1, len(streams) + 1) for subset in combinations(streams, size)]


def format_subset(subset: Subset) -> str:
    return "+".join(subset)


class ModelConfig(Settings):
    format: int = MODEL_FORMAT
    architecture: str
    network: dict[str, Any]
    recipe: dict[str, Any]
    backbones: dict[str, str] = {}  # repository → SHA-256, for the frozen tensors that the weights file omits
    policy: Policy
    decisions: dict[str, Decision]  # keyed by `format_subset`
    lip_sync: dict[str, Decision] = {}  # keyed by `format_subset` of the face streams; "fake" means mismatched
    conditions: list[str] = []  # perturbations that were included when fitting the thresholds
    groups: dict[str, list[str]] = {}  # "train" and "val" → hashes of the group names
    ungrouped_clip_count: int = 0  # training and validation clips without a known group
    datasets: list[str] = []  # names of the training datasets
    split_seed: int = 0  # seed of the split, for a manifest without a split column
    notes: list[str] = []
    calibration_warnings: list[ReasonCode] = []  # calibrating on real fakes clears them

    @model_validator(mode="before")
    @classmethod
    def _migrate_notes(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("notes"), list):
            return values
        codes = [code for sentence, code in LEGACY_WARNING_CODES.items() if sentence in values["notes"]]
        notes = [note for note in values["notes"] if str(note) not in LEGACY_WARNING_CODES]
        return values | {"notes": notes, "calibration_warnings": [*codes, *values.get("calibration_warnings", [])]}

    def get_supported_decision(self, name: str) -> Decision:
        """Return `decisions[name]` without the thresholds that its validation scores do not support."""
        return self.decisions[name].drop_unsupported_thresholds(self.policy.false_alarms, self.policy.misses)

    def format_notes(self) -> list[str]:
        """Return the sentences to show beside this model's scores."""
        return [*self.notes, *map(format_reason, self.calibration_warnings)]
