"""The training objectives. A config selects one with `objective.kind`."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from avdetect.data.samples import Example
from avdetect.losses.classification import (
    compute_bce,
    compute_entropy,
    compute_focal_loss,
    compute_multiple_instance_bce,
    compute_token_bce,
)
from avdetect.models.base import Network
from avdetect.models.stem_classifier import StemClassifier
from avdetect.training.alignment import AlignmentSettings
from avdetect.training.distributed import compute_global_mean
from avdetect.training.multiple_instance import get_other_logits
from avdetect.utils.errors import AvdetectError
from avdetect.utils.settings import Settings


class ClassificationSettings(Settings):
    """Binary cross-entropy or the focal loss on the last logit, with an optional entropy bonus for the gates."""

    kind: Literal["bce", "focal"] = "bce"
    alpha: float = Field(default=0.25, gt=0, lt=1)
    gamma: float = Field(default=2.0, ge=0)
    gate_entropy: float = Field(default=0.0, ge=0)  # the initial weight of the entropy bonus
    gate_decay: float = Field(default=0.9, gt=0, le=1)  # per epoch
    gate_floor: float = Field(default=0.05, ge=0)

    def count_views(self, network: Network) -> int:
        return 1

    def compute_gate_weight(self, epoch: int) -> float:
        return max(self.gate_floor, self.gate_entropy * self.gate_decay**epoch)

    def build_objective(self, network: Network) -> nn.Module:
        return _ClassificationObjective(self)


class _ClassificationObjective(nn.Module):
    def __init__(self, settings: ClassificationSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, network: Network, example: Example, epoch: int, progress: float) -> dict[str, Tensor]:
        settings = self.settings
        output = network(example.batch)
        logits = output.logits[:, -1]
        if settings.kind == "focal":
            errors = compute_focal_loss(logits, example.target, settings.alpha, settings.gamma)
        else:
            errors = compute_bce(logits, example.target)
        losses = {"loss": compute_global_mean(*errors)}
        if settings.gate_entropy:
            gates = torch.stack(list(output.details.values()), dim=-1)
            losses["gate_entropy"] = compute_global_mean(compute_entropy(gates))
            losses["loss"] = losses["loss"] - settings.compute_gate_weight(epoch) * losses["gate_entropy"]
        return losses


class StemObjectiveSettings(Settings):
    """Cross-entropy on a single stem's logit, and on its token logits if it has any."""

    kind: Literal["stem"]
    token_weight: float = Field(default=1.0, ge=0)

    def count_views(self, network: Network) -> int:
        return 1

    def build_objective(self, network: Network) -> nn.Module:
        if not isinstance(network, StemClassifier):
            raise AvdetectError(f"objective.kind stem needs the stem architecture, got {type(network).__name__}")
        return _StemObjective(self)


class _StemObjective(nn.Module):
    def __init__(self, settings: StemObjectiveSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, network: StemClassifier, example: Example, epoch: int, progress: float) -> dict[str, Tensor]:
        stem = network.stem
        output = network.run_stem(example.batch)
        targets = example.stream_targets[:, 0]
        assert output.logit is not None
        errors = compute_multiple_instance_bce(output.logit, targets, get_other_logits(example, stem.stream))
        losses = {"clip": compute_global_mean(*errors)}
        if output.token_logits is None or not self.settings.token_weight:
            return losses | {"loss": losses["clip"]}
        token_targets = stem.compute_grid_targets(example.masks[stem.stream])
        no_labels = torch.full_like(targets, torch.nan)  # the clip loss already covers rows without a mask
        token_errors = compute_token_bce(stem.reshape_to_grid(output.token_logits), token_targets, no_labels)
        losses["tokens"] = compute_global_mean(*token_errors)
        return losses | {"loss": losses["clip"] + self.settings.token_weight * losses["tokens"]}


ObjectiveSettings = Annotated[
    ClassificationSettings | AlignmentSettings | StemObjectiveSettings, Field(discriminator="kind")
]
