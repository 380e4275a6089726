"""Builds the calibrated model of a finished run."""

import pandas as pd
import torch

from avdetect.calibration.fitting import ValidationLogits, fit_decision
from avdetect.calibration.runner import calibrate_config
from avdetect.data import pseudo
from avdetect.data.manifest import select
from avdetect.data.samples import SampleDataset
from avdetect.data.splits import has_known_group, hash_group
from avdetect.inference.detector import Detector
from avdetect.models.base import Network, subsets_of
from avdetect.models.decision import UNTRAINED_DECISION, Decision, build_abstaining_decision
from avdetect.models.serialization import Model, build_network, format_subset
from avdetect.reasons import ReasonCode
from avdetect.training.config import Config
from avdetect.training.multiple_instance import get_stem_label
from avdetect.training.stages import StageData
from avdetect.training.validation import ValidationScores, needs_pseudo_fakes
from avdetect.utils.devices import use_exact_inference

PSEUDO_FAKES_ONLY_POLICY = "validation had only pseudo-fakes"


def _has_both_classes(samples: SampleDataset, subset: tuple[str, ...]) -> bool:
    """Return whether `samples` has real and fake examples of the streams in `subset`."""
    classes = set()
    for row in samples.rows:
        if not row.streams.issuperset(subset):
            continue
        row_labels = [samples.get_labels(row)]
        if samples.data.pseudo_share and not row.fake:
            kinds = pseudo.list_applicable_kinds(row.streams, samples.data.pseudo_kinds)
            row_labels += [pseudo.LABELS[kind] for kind in kinds]
        for labels in row_labels:
            classes |= {labels.get_subset_label(subset), get_stem_label(labels, subset[0])}
            if labels.is_unattributed and row.streams.issuperset(("video", "audio")):
                classes.add(1)  # the multiple-instance loss trains every stream
    return {0, 1} <= classes


def score_validation(config: Config, network: Network, data: StageData, device: torch.device) -> ValidationScores:
    """Score the validation clips' cached windows with the same arithmetic as inference."""
    network = network.eval().to(device)
    validation = data.validation
    assert validation is not None
    batches = (validation[index].to(device) for index in range(len(validation)))
    with use_exact_inference(device), torch.compiler.set_stance("force_eager"):
        batch_scores = [batch.compute_scores(network, config.decision.temperature) for batch in batches]
    return ValidationScores.concatenate_scores(batch_scores)


def _build_initial_decisions(
    config: Config, data: StageData, scores: ValidationScores, initial_model: Model | None
) -> dict[str, Decision]:
    """Return each subset's decision before calibration. Pseudo-fakes scale its scores, but set no `real_threshold`."""
    decisions = {}
    subsets = subsets_of(data.training_clips.streams)
    for subset, logits, labels in zip(subsets, scores.logits.T, scores.labels.T, strict=True):
        was_trained = initial_model is not None and initial_model.get_decision(subset).learned
        if not was_trained and not _has_both_classes(data.training_clips, subset):
            decision = UNTRAINED_DECISION
        elif needs_pseudo_fakes(data.validation_clips):
            decision = fit_decision(ValidationLogits(logits[labels == 0], logits[labels == 1]), config.decision)
            decision = decision.model_copy(
                update={"real_threshold": None, "real_policy": PSEUDO_FAKES_ONLY_POLICY, "fake_scores": []}
            )
        else:
            decision = build_abstaining_decision("validation did not have both real and fake examples of it")
        decisions[format_subset(subset)] = decision
    return decisions


def finalize_model(
    config: Config,
    network: Network,
    data: StageData,
    scores: ValidationScores,
    clips: pd.DataFrame,
    initial_model: Model | None,
    device: torch.device,
) -> Model:
    """Return `network` as a model, with the provenance of `clips` and decisions fitted on the full validation clips."""
    model_config = config.build_model_config()
    inherited = initial_model.config if initial_model else model_config
    groups = {split: {*map(hash_group, rows["group"])} for split, rows in clips.groupby("split")}
    calibration_warnings = set(inherited.calibration_warnings)
    if needs_pseudo_fakes(data.validation_clips):
        calibration_warnings.add(ReasonCode.CALIBRATED_ON_PSEUDO_FAKES)
    metadata = {
        "decisions": _build_initial_decisions(config, data, scores, initial_model),
        "groups": {split: sorted(names.union(inherited.groups.get(split, []))) for split, names in groups.items()},
        "datasets": sorted({*select(clips, "train")["dataset"], *inherited.datasets} - {""}),
        "ungrouped_clip_count": inherited.ungrouped_clip_count + int((~has_known_group(clips)).sum()),
        "split_seed": config.data.split_seed,
        "notes": inherited.notes,
        "calibration_warnings": sorted(calibration_warnings),
    }
    model = Model(network, model_config.model_copy(update=metadata))
    if not config.calibrate:
        return model
    # A detector optimizes its network in place, so it gets a copy.
    inference_network = build_network(config.architecture, config.network, config.recipe, "config")
    inference_network.load_state_dict(model.network.state_dict())
    with Detector(Model(inference_network, model.config), str(device)) as detector:
        model.config = calibrate_config(detector, model.config, select(clips, "val"))
    return model
