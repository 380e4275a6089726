"""TruthLens: spatial, frequency and noise branches under a learned gate, for small AI-generated images."""

import torch
from pydantic import Field
from torch import Tensor, nn

from avdetect.models.base import Batch, Network, Output
from avdetect.models.convolution import fold_batch_norms
from avdetect.models.linear import Linear
from avdetect.models.pixels import NormalizePixels
from avdetect.models.truthlens.branches import BRANCH_WIDTHS, build_branches
from avdetect.recipes.still import StillRecipe, ThumbnailRecipe
from avdetect.utils.precision import disable_autocast
from avdetect.utils.settings import Settings

FUSED_WIDTH = 512


class TruthLensSettings(Settings):
    dropout: float = Field(default=0.2, ge=0, lt=1)


class GatedClassifier(nn.Module):
    """The model card's layers. They take images with values in [−1, 1], as [n, 3, size, size]."""

    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.branches = build_branches(size)
        self.gate = nn.Sequential(
            Linear(sum(BRANCH_WIDTHS.values()), 512), nn.ReLU(), nn.Linear(512, len(BRANCH_WIDTHS))
        )
        self.projections = nn.ModuleList(Linear(width, FUSED_WIDTH) for width in BRANCH_WIDTHS.values())
        self.classifier = nn.Sequential(
            nn.Dropout(dropout), Linear(FUSED_WIDTH, 256), nn.ReLU(), Linear(256, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def fuse_branches(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gated sum of the branches' projected embeddings of `x`, and the gate weights."""
        embeddings = [branch(x) for branch in self.branches]
        gates = self.gate(torch.cat(embeddings, 1)).float().softmax(1)
        projected = [projection(embedding) for projection, embedding in zip(self.projections, embeddings, strict=True)]
        return (gates[..., None] * torch.stack(projected, 1)).sum(1), gates


class TruthLens(Network):
    streams = ("image",)
    settings_type = TruthLensSettings
    recipe_type = ThumbnailRecipe
    detects = "AI-generated images like those it was trained on; on other images it may do no better than chance"
    cpu_batch = 64
    gpu_batch = 1024

    def __init__(self, settings: TruthLensSettings, recipe: StillRecipe) -> None:
        super().__init__(settings, recipe)
        self.normalise = NormalizePixels((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
        self.detector = GatedClassifier(recipe.size, settings.dropout)

    def forward(self, batch: Batch) -> Output:
        features, gates = self.detector.fuse_branches(self.normalise(batch.inputs["image"]))
        with disable_autocast(features.device):
            logits = self.detector.classifier(features)
        details = {f"gate_{name}": gates[:, index] for index, name in enumerate(BRANCH_WIDTHS)}
        return Output(logits, {"features": features}, details)

    def optimise(self, fast: bool) -> None:
        fold_batch_norms(self.detector)
