"""Models for timing. Speed does not depend on the weights, so those that are not pretrained are random."""

from collections.abc import Sequence

import torch

from avdetect.models.base import subsets_of
from avdetect.models.decision import Decision
from avdetect.models.serialization import Model, build_network, format_subset, load_pretrained_state
from avdetect.training.config import load_config


def build_untrained_model(name: str, overrides: Sequence[str] = ()) -> Model:
    """Build the model of the config `name` with seeded weights. It has no thresholds, so it gives no verdict."""
    config = load_config(name, overrides).pin_revisions()
    torch.manual_seed(0)
    network = build_network(config.architecture, config.network, config.recipe, name)
    network.load_state_dict(network.state_dict() | load_pretrained_state(network))
    decision = Decision(policy="it is untrained, and only for timing")
    decisions = {format_subset(subset): decision for subset in subsets_of(network.streams)}
    return Model(network.eval(), config.build_model_config().model_copy(update={"decisions": decisions}))
